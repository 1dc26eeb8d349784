"""A recipe is a list of stages. They hand their work on through a context, and one runner divides the budget."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from cyca.config.load import Table
from cyca.engine.loop import Budget, LoopSpec
from cyca.engine.request import Request
from cyca.engine.run import Run

log = logging.getLogger(__name__)
DONE = "done"


class Context(ABC):
    """What the stages of one run share."""

    settings: Any  # of the stage that the recipe is about
    stages: list[Stage]  # those that apply

    def __init__(self, request: Request, run: Run) -> None:
        self.request, self.run, self.general = request, run, request.general
        self.steps = 0  # of the budget, so far
        self.outcomes: dict[str, str] = {}
        self.summary: dict[str, Any] = {}

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The start of the summary. Every image is read for it, so that bad ones are found before any is trained on."""

    @abstractmethod
    def default_steps(self, stage: Any) -> int:
        """Of the main stage."""

    def details(self) -> dict[str, Any]:
        """What a dry run adds."""
        return {}

    def budget_of(self, stage: Stage) -> Budget:
        if stage.has_own_default and not self.request.has_budget:
            return Budget()
        return self.run.budget_of(stage.name, stage.fraction, self.steps)

    def loop_of(self, stage: Stage) -> LoopSpec:
        general, run, state = self.general, self.run, self.run.folder / f"state-{stage.name}.safetensors"
        budget = self.budget_of(stage)
        return LoopSpec(stage.name, budget, general.seed, run.ranks, general.mixed_precision, state, run.record)

    def fail(self, stage: Stage, reason: object, instead: str) -> None:
        self.outcomes[stage.name] = f"failed: {reason}"
        log.warning("The %s stage failed, so %s: %s", stage.name, instead, reason)


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage[C: Context](ABC):
    """A dry run prints the first line of a stage's docstring."""

    name: ClassVar[str]  # seeds it and names its state file, so stored runs depend on it
    has_own_default: ClassVar[bool] = False  # for a budget, where the user gave none
    labels_target: ClassVar[bool] = False  # so that later stages can do without a source
    on_first_rank: ClassVar[bool] = False
    fraction: ClassVar[float] = 0.0  # of the budget that earlier stages left. The main stage has all of that.
    when: Callable[[C], object] = lambda context: True

    def reads(self, context: C) -> set[str]:
        """Check its settings, and return the keys of --config that have an effect on it."""
        return set()

    def applies(self, context: C) -> bool:
        return bool(self.when(context))

    def plan(self, context: C) -> None:  # noqa: B027
        """Set time aside, before any stage runs."""

    @abstractmethod
    def run(self, context: C) -> None: ...

    def __str__(self) -> str:
        does = (self.__doc__ or "").partition("\n")[0]
        return f"{does} It gets {self.fraction:.0%} of the budget that is left." if 0 < self.fraction < 1 else does


class Recipe[C: Context]:
    def __init__(
        self, *stages: Stage[C], head_may_do: bool = False, instead: Sequence[tuple[Callable[[C], object], Self]] = ()
    ) -> None:
        """With `head_may_do`, a backbone that is too slow for the profile stays frozen whole.

        `instead` holds other lists of stages, each with the case that it is for.
        """
        self.stages, self.head_may_do, self.instead = stages, head_may_do, instead
        self.main: Any = next(stage for stage in stages if stage.fraction == 1)

    def suited_to(self, context: C) -> Self:
        return next((other for case, other in self.instead if case(context)), self)

    def run(self, context: C) -> dict[str, Any]:
        """Returns the summary, on the first rank."""
        request, run = context.request, context.run
        read = {stage: stage.reads(context) for stage in self.stages}  # a mistake is one even in a skipped stage
        context.stages = [stage for stage in self.stages if stage.applies(context)]
        unused = _unused(request, set().union(*(read[stage] for stage in context.stages)))
        context.summary = context.describe() | unused
        earlier = [one.fraction for one in context.stages if one is not self.main and not one.has_own_default]
        steps = round(context.default_steps(self.main) / math.prod(1 - fraction for fraction in earlier))
        if request.dry_run:
            return _dry_run(context, steps) if run.ranks.is_main else {}
        run.begin(steps, request.tensorboard)
        for stage in context.stages:
            stage.plan(context)
        for stage in context.stages:
            _run(stage, context)
        return context.summary if run.ranks.is_main else {}


def _run(stage: Stage, context: Context) -> None:
    if stage.on_first_rank:
        context.run.ranks.on_leader(lambda: stage.run(context))
    else:
        stage.run(context)


def _unused(request: Request, read: set[str]) -> dict[str, Any]:
    """What the summary says of stated settings that no stage reads."""
    config, of_models = request.config, {"trained_gmacs", "augmentations", "teachers", "guard"}
    stated = config.keys_of("method") | config.keys_of("source") | config.keys_of("translator")
    if not (names := sorted((stated | (of_models & config.general.model_fields_set)) - read)):
        return {}
    log.warning("--config: nothing in this run reads %s. Remove that, or choose another --recipe.", ", ".join(names))
    return {"unused_settings": names}


def _dry_run(context: Context, default_steps: int) -> dict[str, Any]:
    request = context.request
    steps = None if request.config.seconds else request.general.steps or default_steps
    settings: Table = request.general.model_dump() | context.settings.model_dump()
    stages = {stage.name: str(stage) for stage in context.stages}
    settings |= {"steps": steps, "profile": request.profile_name}
    return context.summary | context.details() | {"stages": stages, "settings": settings}
