"""The command that scores a network."""

from typing import Any

import click

import cyca
from cyca.cli.shell import (
    common,
    hint_options,
    ignore_option,
    network_options,
    print_facts,
    print_json,
    print_line,
    selection_options,
    values_option,
    windows_option,
)


@click.command("eval")
@click.option(
    "--ckpt", metavar="FILE", required=True, help="A classifier or segmenter, its .onnx file, or a generator."
)
@click.option("--src", metavar="PATH", help="Class folders, a list or CSV, or images with masks.")
@click.option(
    "--tgt",
    metavar="PATH",
    help="Unlabelled images, to estimate a model's score on. Or a generator's wanted style.",
)
@click.option("--labeler", metavar="FILE", help="For a generator: a model whose predictions should survive.")
@click.option("--weights", metavar="FILE", help="For a generator: ResNet-18's weights, in place of a download.")
@values_option
@ignore_option
@windows_option
@selection_options
@hint_options
@network_options
@common
def evaluate(as_json: bool, overwrite: bool, **arguments: Any) -> bool:
    """Score a model on labelled images, whose classes are matched by name. Or judge a generator.

    With --tgt, estimate a model's score on images that have no labels. Its source (--src) then helps.

    \b
    Examples:
      cyca eval --ckpt adapted.safetensors --src real-test/
      cyca eval --ckpt model.safetensors --tgt real/
      cyca eval --ckpt g_st.safetensors --src sim/ --tgt real/ --labeler model.safetensors
    """
    scores = cyca.evaluate(**arguments)
    if not scores:  # among several processes, the first alone has them
        return False
    if as_json:
        print_json(scores)
    else:
        print_facts({name: value for name, value in scores.items() if not isinstance(value, list | dict)}, False)
        if "classes" in scores:
            _print_classes(scores)
    return bool(scores.get("failed"))


def _print_classes(scores: dict[str, Any]) -> None:
    """Each class's score, beside its row of the confusion matrix where the eye can still count its columns."""
    classes, width = scores["classes"], max(map(len, scores["classes"]))
    cell = len(str(max(map(max, scores["confusion"])))) + 1
    fits = len(classes) <= 12 and len(classes) * cell <= 100
    columns = (
        {"  IoU": "per_class", " Dice": "dice", "bound": "boundary_f1"} if "dice" in scores else {"score": "per_class"}
    )
    heading = "predicted as each class, in this order" if fits else "most often mistaken for"
    print_line(f"\n{'':{width}}  {'  '.join(columns)}  {heading}")
    for index, (name, row) in enumerate(zip(classes, scores["confusion"], strict=True)):
        count, other = max((count, other) for other, count in enumerate(row) if other != index)
        rest = "".join(f"{count:{cell}}" for count in row) if fits else f" {classes[other]} ({count})" * bool(count)
        score = "  ".join(f"{scores[key][name]:.3f}" if name in scores[key] else "    -" for key in columns.values())
        print_line(f"{name:{width}}  {score} {rest}")
