"""Commands that train."""

from typing import Any

import click

import cyca
from cyca.cli.shell import (
    choice,
    common,
    devices_option,
    exclude_option,
    generator_options,
    hint_options,
    ignore_option,
    masks_option,
    network_options,
    options,
    print_facts,
    record_printer,
    subset_options,
    trust_option,
    values_option,
)
from cyca.config.registry import ADAPT_RECIPES, AUGMENT_RECIPES, MODEL_RECIPES, TRANSLATOR_RECIPES

source_option = click.option(
    "--src",
    metavar="PATH",
    required=True,
    multiple=True,
    help="Class folders, a `path label` list, a CSV, or images with masks. Repeatable.",
)
model_making_options = options(
    click.option("--steps", type=int, metavar="N", help="Train for this many steps in all."),
    click.option("--time", metavar="10m", help="Or for this long, such as 90s, 10m or 1h30m."),
    click.option("--seed", type=int, help="[default: 0]"),
    click.option("--config", metavar="FILE.toml", help="Any other setting. The manual lists them."),
    ignore_option,
    click.option("--weights", metavar="FILE", help="The backbone's pretrained weights, in place of a download."),
)
run_options = options(
    model_making_options,
    masks_option,
    exclude_option,
    devices_option,
    click.option(
        "--dry-run", is_flag=True, help="Check the inputs and print the stages and settings, but do not train."
    ),
    click.option("--tensorboard", is_flag=True, help="Also log for TensorBoard, in <out>.run/."),
)
training_options = options(
    click.option("--out", metavar="FILE", required=True, help="A name ending in .safetensors."),
    run_options,
    hint_options,
    network_options,
)


def _print_summary(summary: dict[str, Any], as_json: bool) -> None:
    if summary:  # under torchrun, the first rank alone has one
        brief = {name: value for name, value in summary.items() if not name.startswith("shares_")}
        print_facts(summary if as_json else brief, as_json or "settings" in summary)


@click.group()
def train() -> None:
    """Train a network.

    \b
    Examples:
      cyca train model --src sim/ --out model.safetensors
      cyca train translator --src sim/ --tgt real/ --out generators/
    """


@train.command()
@source_option
@click.option(
    "--recipe",
    type=choice(MODEL_RECIPES),
    help="plain has no augmentation, and mada is the M-ADA paper.  [default: default]",
)
@click.option("--ckpt", metavar="FILE", help="Start from this model.")
@training_options
@common
def model(as_json: bool, **arguments: Any) -> None:
    """Train a classifier on labelled images, or a segmenter on images with masks.

    Without --arch, small images get a compact network and photos get a pretrained backbone. Run the same command
    again to continue after an interruption, or with more --steps to go on.

    \b
    Example:
      cyca train model --src sim/ --out model.safetensors --time 10m
    """
    _print_summary(cyca.train_model(**arguments), as_json)


@train.command()
@click.option(
    "--src", metavar="PATH", required=True, multiple=True, help="The images to translate. Labels are optional."
)
@click.option("--tgt", metavar="PATH", help="Images or videos in the wanted style.")
@click.option("--teacher", metavar="FILE", help="Or a slow generator, to make a fast copy of.")
@click.option("--out", metavar="DIR", required=True, help="Gets g_st.safetensors, and any g_ts.safetensors.")
@click.option(
    "--labeler", metavar="FILE", help="A model whose predictions must survive.  [default: from --src's labels]"
)
@click.option("--recipe", type=choice(TRANSLATOR_RECIPES), help="The others are the papers'.  [default: default]")
@click.option(
    "--arch", metavar="NAME", help="light, redraw, resnet (a small one), resnet6 or resnet9.  [default: by the images]"
)
@run_options
@generator_options
@values_option
@trust_option
@common
def translator(as_json: bool, **arguments: Any) -> bool:
    """Train generators that translate one folder into the style of another, or copy a slow generator.

    Sample sheets and a report appear in <out>.run/ as it goes. Stop it once they look right: the generators so far
    are in --out. One that inverts, collapses or changes nothing is reported, with exit status 1.

    \b
    Examples:
      cyca train translator --src sim/ --tgt real/ --out generators/
      cyca train translator --src sim/ --teacher latest_net_G_A.pth --out fast/
    """
    summary = cyca.train_translator(**arguments)
    _print_summary(summary, as_json)
    return bool(summary.get("faults"))


@click.command()
@click.option("--src", metavar="PATH", multiple=True, help="The labelled images, if you have them. Repeatable.")
@click.option("--tgt", metavar="PATH", required=True, help="The new images. Their labels, if any, are never read.")
@click.option(
    "--tgt-labels", metavar="PATH", help="A few new images that you have labelled: class folders, a CSV or masks."
)
@click.option("--ckpt", metavar="FILE", help="The model to adapt: cyca's or your own.  [default: train one first]")
@click.option("--recipe", type=choice(ADAPT_RECIPES), help="The others are the papers'.  [default: default]")
@training_options
@common
def adapt(as_json: bool, **arguments: Any) -> None:
    """Fit a model to unlabelled images.

    It needs one of three things: the labelled source (--src), your model (--ckpt), or the classes' names (--classes).
    Without evidence that the result is better than the model it began with, that model is handed back, and the summary
    says why. Run the same command again to continue after an interruption.

    \b
    Examples:
      cyca adapt --src sim/ --tgt real/ --ckpt model.pth --out adapted.safetensors
      cyca adapt --ckpt model.safetensors --tgt real/ --out without-source.safetensors
    """
    _print_summary(cyca.adapt(**arguments), as_json)


@click.command()
@click.option("--src", metavar="PATH", required=True, help="Class folders, a list or CSV, or images with masks.")
@click.option("--out", metavar="DIR", required=True, help="Gets the samples, in the layout of --src.")
@click.option("--ckpt", metavar="FILE", help="The model that they should be hard for.  [default: train one first]")
@click.option("--copies", type=int, default=3, metavar="K", help="Samples of each image.")
@click.option("--recipe", type=choice(AUGMENT_RECIPES), help="mada is the paper's ascent.  [default: default]")
@click.option("--strength", type=float, default=1.0, help="Up to 3. Judge it on <out>/.cyca/sheet.png.")
@click.option("--originals", is_flag=True, help="Also copy the source images.")
@subset_options
@model_making_options
@hint_options
@network_options
@common
def augment(as_json: bool, **arguments: Any) -> bool:
    """Write hard, varied samples of labelled images, for when there are no target images at all.

    Each keeps its source's size and its label or mask. Run the same command again to continue after an interruption.

    \b
    Example:
      cyca augment --src sim/ --out sim-more/ --copies 3
    """
    return bool(cyca.augment(**arguments, on_record=record_printer(as_json, "out")).failed)


@click.command()
@click.option("--out", metavar="DIR", default="cyca-demo", help="Where the images, models and report go.")
@common
def demo(as_json: bool, **arguments: Any) -> None:
    """Draw two kinds of image, then train, adapt, export, translate and augment. Needs no data or download.

    \b
    Example:
      cyca demo --out cyca-demo
    """
    summary = cyca.demo(**arguments)
    print_facts(summary if as_json else summary | {"commands": None}, as_json)
