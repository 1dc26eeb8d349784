"""A task: its name, how its data is told from others', and its four parts. This file loads no PyTorch."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cyca.config.registry import TASKS
from cyca.data.layout import Layout

if TYPE_CHECKING:
    from cyca.engine.objective import Objective
    from cyca.selection.guard import Referee
    from cyca.tasks.serving import Serving
    from cyca.tasks.training import Training

type Problems = list[tuple[str, object]]


@dataclass(frozen=True)
class Task:
    """In the package `segmentation`, the part `Training` is `training.SegmentationTraining`, and so on."""

    name: str  # a checkpoint's `kind`
    package: str
    needs: str  # the data, for a message
    matches: Callable[[Layout], bool]
    describe: Callable[[Layout], tuple[dict[str, Any], Problems]] = lambda layout: ({}, [])  # for `info`

    def _part(self, name: str) -> Any:
        return pkgutil.resolve_name(f"cyca.tasks.{self.package}.{name.lower()}:{self.package.title()}{name}")

    @property
    def objective(self) -> Objective:
        return self._part("Objective")()

    @property
    def training(self) -> type[Training]:
        return self._part("Training")

    @property
    def serving(self) -> type[Serving]:
        return self._part("Serving")

    @property
    def referee(self) -> Referee:
        return self._part("Referee")()


def task_of(layout: Layout) -> Task:
    return next(task for task in map(TASKS.load, TASKS) if task.matches(layout))
