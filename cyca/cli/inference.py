"""Commands that use a trained network."""

from typing import Any

import click

import cyca
from cyca.cli.shell import (
    common,
    generator_options,
    key_option,
    print_json,
    print_line,
    record_printer,
    selection_options,
)
from cyca.settings import SUFFIXES


@click.command()
@click.option("--src", metavar="PATH|-", help="A folder, a list or CSV, one image, or - for standard input.")
@click.option("--ckpt", metavar="FILE", required=True, help="A cyca, CycleGAN, pix2pix or CUT generator.")
@click.option("--out", metavar="PATH|-", help="Where to write.  [default: <src>-translated]")
@click.option("--format", metavar="NAME", help=f"{', '.join(SUFFIXES)}.  [default: each input's]")
@click.option(
    "--tile", type=int, metavar="PIXELS", help="Work on about PIXELS x PIXELS at a time.  [default: as needed]"
)
@selection_options
@generator_options
@common
def translate(as_json: bool, **arguments: Any) -> bool:
    """Restyle images with a generator.

    Each output has its input's relative path, format and size. Masks and annotations are carried over. Run the same
    command again to continue after an interruption.

    \b
    Examples:
      cyca translate --src gta/ --ckpt latest_net_G_A.pth --out gta-real/
      cyca translate --src - --ckpt g_st.safetensors < in.png > out.png
    """
    if as_json and (arguments["out"] or arguments["src"]) == "-":
        raise cyca.UsageError("--json and the image cannot share standard output. Drop --json, or name an --out file.")
    return bool(cyca.translate(**arguments, on_record=record_printer(as_json, "out")).failed)


@click.command()
@click.option("--ckpt", metavar="FILE", required=True, help="The network to export.")
@click.option("--out", metavar="FILE", required=True, help="A name ending in .onnx or .safetensors.")
@click.option("--bare", is_flag=True, help="The network alone: float NCHW, with no scaling or padding.")
@generator_options
@common
def export(as_json: bool, **arguments: Any) -> None:
    """Write a network as ONNX, or in cyca's own format.

    The ONNX file takes images of any size as they are decoded. It is run and compared with PyTorch before it is
    written.

    \b
    Example:
      cyca export --ckpt latest_net_G_A.pth --out generator.onnx
    """
    record_printer(as_json, "out")(cyca.export(**arguments))


@click.command()
@click.argument("path")
@key_option
@common
def info(path: str, key: str | None, as_json: bool, **unused: Any) -> bool:
    """Describe and check a checkpoint or a data folder.

    Every image and mask is decoded. The exit status is 1 if there are problems.

    \b
    Example:
      cyca info gta/
    """
    facts = cyca.info(path, key=key)
    if as_json:
        print_json(facts)
    else:
        for name, value in facts.items():
            if name != "problems" and (text := _brief(value)):
                print_line(f"{name.replace('_', ' ') + ':':16}{text}")
        for problem in facts.get("problems", []):
            print_line(f"{'problem:':16}{problem['src']}: {problem['error']}")
    return bool(facts.get("problems"))


def _brief(value: Any, most: int = 12) -> str:
    if isinstance(value, dict):
        value = [f"{name}: {inner}" for name, inner in value.items() if inner is not None]
    if isinstance(value, list):
        return ", ".join(map(str, value[:most])) + (f" and {len(value) - most} more" if len(value) > most else "")
    return str(value)
