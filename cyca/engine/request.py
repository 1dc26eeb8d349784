"""What a training command was asked to do, apart from its images."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from cyca.config.load import Config, Table, checked, make_config
from cyca.config.options import PathLike
from cyca.config.profiles import PROFILES, Profile
from cyca.config.schema import General
from cyca.engine.loop import Budget
from cyca.errors import UsageError
from cyca.io.files import named_files
from cyca.models.checkpoints.spec import ModelSpec
from cyca.runtime.distributed import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    out: Path
    config: Config
    model: ModelSpec
    ranks: Ranks
    weights: PathLike | None = None
    ignore: Sequence[str | int] = ()
    overwrite: bool = False
    dry_run: bool = False
    tensorboard: bool = False
    tutor: ModelSpec | None = None  # a --ckpt that only teaches; `model` then describes its student
    descriptions: dict[str, str] = field(default_factory=dict)  # of the classes that --classes names
    detailed: bool = True  # whether a new segmenter may get the decoder that sees every pixel
    teaches_masks: bool = True  # whether a segmenter may learn from teachers, and a U-Net be trained whole
    started: float = field(default_factory=time.monotonic)

    @property
    def general(self) -> General:
        return self.config.general

    @property
    def profile_name(self) -> str:
        return self.general.profile or self.ranks.device.type

    @property
    def profile(self) -> Profile:
        return PROFILES[self.profile_name]

    @property
    def files(self) -> dict[str, Path]:
        given = self.tutor or self.model
        return named_files(ckpt=given.ckpt, head=given.head, weights=self.weights)

    @property
    def has_budget(self) -> bool:
        return bool(self.general.steps or self.config.seconds)

    def settings[Settings: BaseModel](
        self, kind: type[Settings], defaults: Table, stated: Table, least_batch: int
    ) -> Settings:
        """A default batch grows until the ranks can share it. A stated one is never changed."""
        settings: Any = checked(kind, defaults | stated)
        size, count = settings.batch_size, self.ranks.count
        shared = count * max(-(-size // count), least_batch)
        if shared != size and "batch_size" in stated:
            raise UsageError(f"batch_size {size} cannot be split among {count} processes. Use {shared}.")
        if shared != size:
            log.info("Using batches of %d, so that %d processes can share them.", shared, count)
        return settings.model_copy(update={"batch_size": shared})

    def identity(self, command: str) -> dict[str, Any]:
        """The options that decide the result, apart from the budget and the files. Stored runs depend on this form."""
        config, given = self.config, self.tutor or self.model
        general = self.general.model_dump(exclude={"recipe", "arch", "seed", "steps", "time"}, exclude_defaults=True)
        return {
            "command": command,
            **{f"--{name}": getattr(given, name) for name in ("classes", "size", "mean", "std", "range", "key")},
            **{f"--{name}": getattr(given, name) for name in ("crop", "interpolation")},
            "description of the classes": self.descriptions or None,
            "--ignore": list(self.ignore) or None,
            **{f"--{name}": getattr(self.general, name) for name in ("recipe", "arch", "seed")},
            "--config": [general, config.method, config.source, *[config.translator] * bool(config.translator)],
        }

    def nested(self, out: Path, budget: Budget, table: Table, recipes: Collection[str]) -> Request:
        """For a run that is a stage of this one. Its files lie among this one's side files, so it resumes by itself."""
        inherited = self.general.model_dump(include={"mixed_precision", "pretrained", "profile"}, exclude_defaults=True)
        seconds = budget.seconds and f"{max(budget.seconds, 0.1):.1f}s"
        flags = {"seed": self.general.seed, "steps": budget.steps, "time": seconds}
        config = make_config(inherited | table, flags, recipes)
        model = ModelSpec(range=self.model.range, arch=config.general.arch)
        return Request(out, config, model, self.ranks, ignore=self.ignore, overwrite=True)
