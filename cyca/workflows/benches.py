"""Choosing the task from the shape of --src."""

import os
from collections.abc import Sequence
from pathlib import Path

from cyca.config.options import PathLike
from cyca.data.layout import Layout
from cyca.data.masks import has_masks
from cyca.data.selection import select
from cyca.errors import CycaError, UsageError
from cyca.io.files import as_path
from cyca.models.backbones import architecture_named
from cyca.models.checkpoints.foreign_classifiers import recognise_classifier
from cyca.models.checkpoints.format import kind_of, load_own_model
from cyca.workflows.classifier_bench import ClassifierBench
from cyca.workflows.plans import Plan
from cyca.workflows.segmenter_bench import SegmenterBench
from cyca.workflows.workbench import Workbench

Sources = PathLike | Sequence[PathLike]


def paths_of(src: Sources) -> list[Path]:
    return [as_path(path) for path in ([src] if isinstance(src, str | os.PathLike) else src)]


def source_layouts(plan: Plan, src: Sources) -> list[tuple[Path, Layout]]:
    """The training split of each --src."""
    paths, exclude, masks = paths_of(src), plan.options.get("exclude", ()), plan.options.get("masks")
    if len(paths) > 1 and masks and str(masks).lower() != "none":
        raise UsageError("--masks goes with one --src. For several, list each image with its mask in one CSV.")
    return [(path, select(path, exclude=exclude, masks=masks, splits=("train",))) for path in paths]


def open_bench(plan: Plan, src: Sources) -> Workbench:
    return bench_for(plan, source_layouts(plan, src))


def bench_for(plan: Plan, layouts: Sequence[tuple[Path, Layout]]) -> Workbench:
    masked = [path for path, layout in layouts if has_masks(layout)]
    if masked and (ckpt := plan.options.get("ckpt")) and kind_of(as_path(ckpt)) == "classifier":
        _check_is_classifier(plan, as_path(ckpt))
        masked = []  # class folders may hold masks too
    if masked and len(masked) < len(layouts):
        raise UsageError(f"--src: {masked[0]} has masks, and the others do not. Give folders of one kind.")
    return (SegmenterBench if masked else ClassifierBench)(plan, layouts)


def _check_is_classifier(plan: Plan, ckpt: Path) -> None:
    """Weights of no known kind pass for a classifier's. Beside masks, they are more likely an unknown segmenter's."""
    if ckpt.suffix.lower() == ".onnx" or load_own_model(ckpt) is not None:
        return
    arch, head = plan.general.arch, plan.options.get("head")
    try:
        recognise_classifier(
            ckpt, architecture_named(arch) if arch else None, plan.options.get("key"), as_path(head) if head else None
        )
    except UsageError:
        raise
    except CycaError as error:
        raise CycaError(
            f"--ckpt: {ckpt} is no segmenter that cyca knows: those are its own, and torchvision's FCN and DeepLabV3. "
            f"Drop --ckpt to train one. Read as a classifier: {error}"
        ) from None
