"""Commands that use a trained network."""

from typing import Any

import click

import cyca
from cyca.cli.shell import (
    choice,
    common,
    generator_options,
    hint_options,
    key_option,
    masks_option,
    network_options,
    print_facts,
    print_line,
    record_printer,
    selection_options,
    trust_option,
    values_option,
    windows_option,
)
from cyca.config.options import ExportFormat, MaskValues
from cyca.config.registry import FORMATS


@click.command()
@click.option("--src", metavar="PATH|-", help="A folder, a list or CSV, an image, a video, or - for standard input.")
@click.option(
    "--ckpt", metavar="FILE", required=True, help="A cyca, CycleGAN, pix2pix or CUT generator, or any as ONNX."
)
@click.option("--out", metavar="PATH|-", help="Where to write.  [default: <src>-translated]")
@click.option("--format", metavar="NAME", help=f"{', '.join(FORMATS)}.  [default: each input's]")
@click.option("--sequence", is_flag=True, help="Each folder holds a video's frames. Keep them from flickering.")
@click.option(
    "--tile", type=int, metavar="PIXELS", help="Work on about PIXELS x PIXELS at a time.  [default: as needed]"
)
@click.option(
    "--labeler", metavar="FILE", help="A model. With --json, each record says how much of its prediction survived."
)
@selection_options
@generator_options
@values_option
@trust_option
@common
def translate(as_json: bool, **arguments: Any) -> bool:
    """Translate images and videos with a generator.

    Each output has its input's relative path, format and size. Masks and annotations are carried over. Run the same
    command again to continue after an interruption.

    \b
    Examples:
      cyca translate --src sim/ --ckpt latest_net_G_A.pth --out sim-real/
      cyca translate --src - --ckpt g_st.safetensors < in.png > out.png
    """
    if as_json and (arguments["out"] or arguments["src"]) == "-":
        raise cyca.UsageError("--json and the image cannot share standard output. Drop --json, or name an --out file.")
    return bool(cyca.translate(**arguments, on_record=record_printer(as_json, "out")).failed)


@click.command()
@click.option("--ckpt", metavar="PATH|hf:NAME", required=True, help="The network to export.")
@click.option("--out", metavar="PATH", required=True, help="A .onnx, .safetensors or .pth file, or a folder.")
@click.option(
    "--format", type=choice(ExportFormat), help="original is the form that the model came in.  [default: by --out]"
)
@click.option("--bare", is_flag=True, help="The network alone: float NCHW, with no scaling or padding.")
@click.option("--runtime", type=click.Choice(["tensorrt"]), help="Keep to the operators and types that this takes.")
@click.option("--src", metavar="PATH", help="Labelled images that your own model knows, to find its preprocessing.")
@masks_option
@windows_option
@hint_options
@generator_options
@common
def export(as_json: bool, **arguments: Any) -> None:
    """Write a network as ONNX, in cyca's own format, or for the library that it came from.

    The ONNX file takes images of any size as they are decoded. It is run and compared with PyTorch before it is
    written.

    \b
    Examples:
      cyca export --ckpt latest_net_G_A.pth --out generator.onnx
      cyca export --ckpt adapted.safetensors --format original --out adapted.pth
    """
    record_printer(as_json, "out")(cyca.export(**arguments))


@click.command()
@click.argument("path", metavar="PATH")
@masks_option
@key_option
@trust_option
@common
def info(path: str, masks: str | None, key: str | None, trust: bool | None, as_json: bool, **unused: Any) -> bool:
    """Describe and check a checkpoint or a data folder.

    Every image and mask is decoded. The exit status is 1 if there are problems.

    \b
    Example:
      cyca info sim/
    """
    facts = cyca.info(path, masks=masks, key=key, trust=trust)
    problems = facts.get("problems", [])
    print_facts(facts if as_json else facts | {"problems": None}, as_json)
    for problem in [] if as_json else problems:
        print_line(f"{'problem:':19}{problem['src']}: {problem['error']}")
    return bool(problems)


@click.command()
@click.option(
    "--ckpt", metavar="PATH|hf:NAME", required=True, help="A classifier or segmenter: a file, or a model's folder."
)
@click.option("--src", metavar="PATH|-", help="A folder, a list or CSV, one image, or - for standard input.")
@click.option("--out", metavar="DIR", help="Where a segmenter's masks go.")
@click.option("--overlay", is_flag=True, help="Also write each image under its mask's colours, in <out>/overlays/.")
@click.option(
    "--mask-values",
    type=choice(MaskValues),
    default="index",
    help="Class indices in a palette PNG (the default), or the values or colours of the masks that it was trained on.",
)
@windows_option
@selection_options
@hint_options
@network_options
@common
def predict(as_json: bool, **arguments: Any) -> bool:
    """Print each image's path, class and confidence, separated by tabs. Or write its mask, and print that path.

    \b
    Examples:
      cyca predict --ckpt classifier.safetensors --src real/ > classes.tsv
      cyca predict --ckpt segmenter.safetensors --src real/ --out masks/ --overlay
    """
    fields = ("out",) if arguments["out"] else ("src", "label", "confidence")
    return bool(cyca.predict(**arguments, on_record=record_printer(as_json, *fields)).failed)
