"""Choosing the task from the shape of --src."""

from collections.abc import Sequence
from pathlib import Path

from cyca.data.layout import Layout
from cyca.data.masks import has_masks
from cyca.data.selection import select
from cyca.errors import UsageError
from cyca.files import as_path
from cyca.settings import PathLike
from cyca.workflows.classifier_bench import ClassifierBench
from cyca.workflows.plans import Plan
from cyca.workflows.segmenter_bench import SegmenterBench
from cyca.workflows.workbench import Workbench

Sources = PathLike | Sequence[PathLike]


def open_bench(plan: Plan, src: Sources) -> Workbench:
    paths = [as_path(path) for path in ([src] if isinstance(src, str | Path) else src)]  # type: ignore[union-attr]
    return bench_for(plan, [(path, select(path, exclude=plan.options.get("exclude", ()))) for path in paths])


def bench_for(plan: Plan, layouts: Sequence[tuple[Path, Layout]]) -> Workbench:
    masked = [path for path, layout in layouts if has_masks(layout)]
    if masked and len(masked) < len(layouts):
        raise UsageError(f"--src: {masked[0]} has masks, and the others do not. Give folders of one kind.")
    return (SegmenterBench if masked else ClassifierBench)(plan, layouts)
