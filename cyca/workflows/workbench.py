"""What `train model` and `adapt` both need before their first step: data, a model, and the two joined."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from cyca.config.schema import Optimisation
from cyca.data.dataset import Dataset, ToUnit, digests_of
from cyca.data.layout import Item, Layout
from cyca.data.transforms import FAMILIES
from cyca.engine.loaders import Loader, cached
from cyca.engine.loop import LoopSpec, seed_of, train
from cyca.engine.schedule import UNLIMITED, Schedule, make_schedule
from cyca.errors import CycaError, UsageError
from cyca.io.files import check_not_input, digest_of_bytes, digest_of_file, named_files, run_folder
from cyca.io.pixels import Range
from cyca.methods.recipes import Recipe
from cyca.models.backbones import DEFAULT_BACKBONE, Architecture, architecture_named, usual_input
from cyca.models.base import Preprocessing, TaskModel, make_preprocessing
from cyca.models.checkpoints.format import ModelCheckpoint, kind_of
from cyca.models.classifier import Classifier
from cyca.models.small import Compact, Size
from cyca.tasks.base import Task
from cyca.workflows.loading import Hints, stated_preprocessing
from cyca.workflows.plans import Plan
from cyca.workflows.runs import Run

log = logging.getLogger(__name__)
SMALL_SIDE = 64
LEAST_LEARNT = 0.25  # of the way from chance to perfect, by the mean recall of the classes
CHECKED = {"classifier": 256, "segmenter": 16}  # images
TRIAL_STEPS = 20  # whoever asks for fewer is trying the command out, and expects no model
_SHAPES = {"classifier": "class folders, a list or a CSV", "segmenter": "images with masks"}


class Workbench:
    """A subclass for each task fills in the methods that are left open here."""

    kind: str
    task: Task
    least_epochs: int  # over the source, when no budget is given
    loader_kind: type[Loader] = Loader
    items: list[Item]

    def __init__(self, plan: Plan, layouts: Sequence[tuple[Path, Layout]]) -> None:
        self.plan, self.general, self.options = plan, plan.general, plan.options
        self.paths = [path for path, _ in layouts]
        self.ranks = plan.ranks
        given: dict[str, Any] = dict(self.options)
        self.hints: Any = {name: given.get(name) for name in Hints.__annotations__} | {"arch": self.general.arch}
        self.files = named_files(**{name: given.get(name) for name in ("ckpt", "head", "weights")})
        check_not_input(plan.out, *self.files.values())
        for name, path in self.files.items():
            if path.resolve().is_relative_to(run_folder(plan.out).resolve()):
                raise UsageError(f"--{name}: {path} lies among this run's own side files. Choose another --out.")
        if "ckpt" in self.files and (kind := kind_of(self.files["ckpt"])) not in (self.kind, "generator"):
            raise UsageError(
                f"--src suits a {self.kind}, but {self.files['ckpt']} is none. A {kind} needs {_SHAPES[kind]}."
            )
        if unknown := set(self.general.augmentations or ()) - set(FAMILIES):
            raise UsageError(f"--config: there is no augmentation {min(unknown)!r}. Choose from {', '.join(FAMILIES)}.")
        labels = self.take_in(layouts)
        self._source = digest_of_bytes(json.dumps([digests_of([item.path for item in self.items]), labels]).encode())

    def take_in(self, layouts: Sequence[tuple[Path, Layout]]) -> list[object]:
        """Set `items`, and return what stands for their labels in the run's identity."""
        raise NotImplementedError

    def checkpoint_at(self, path: Path) -> ModelCheckpoint:
        raise NotImplementedError

    def new_checkpoint(self) -> ModelCheckpoint:
        raise NotImplementedError

    def settle(self, head_may_do: bool) -> None:
        """Match the source's labels to the model's classes, and freeze what is too slow to train."""
        raise NotImplementedError

    def defaults(self, recipe: Recipe) -> dict[str, object]:
        raise NotImplementedError

    def source_images(self, to_unit: ToUnit | None = None) -> Dataset:
        raise NotImplementedError

    def check_families(self, source: Dataset, without: Sequence[str] = (), seconds: float | None = None) -> list[str]:
        raise NotImplementedError

    def aim_at(self, targets: Sequence[Item]) -> None:
        """Note in the model what kind of files it will be given from now on."""

    def open_run(self, command: str, **more: object) -> Run:
        files = {
            f"--{name}": digest_of_file(self.files[name]) if name in self.files else None
            for name in ("ckpt", "head", "weights")
        }
        return Run(self.plan, self.plan.identity(command) | {"--src": self._source} | files | more)

    def load(self, head_may_do: bool = False) -> None:
        """Load or make the model."""
        torch.manual_seed(seed_of(self.general.seed, "weights"))
        if "ckpt" not in self.files and (self.hints.get("classes") or self.hints.get("head")):
            raise UsageError("--classes and --head describe a --ckpt. Without one, classes are named by --src.")
        self.checkpoint = self.checkpoint_at(self.files["ckpt"]) if "ckpt" in self.files else self.new_checkpoint()
        has_weights = self.general.pretrained or "ckpt" in self.files
        self.is_pretrained = self.checkpoint.card.architecture.library != "cyca" and has_weights
        self.settle(head_may_do)
        self.model = self.on_device(self.checkpoint.network)

    def on_device(self, model: TaskModel) -> TaskModel:
        return model.to(self.ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def architecture_for(self, native: Size) -> Architecture:
        architecture = architecture_named(
            self.general.arch or ("compact" if max(native) <= SMALL_SIDE else DEFAULT_BACKBONE)
        )
        if "weights" in self.files and architecture.library == "cyca":
            raise UsageError(f"--weights is for a timm backbone, and {architecture} is none. Name one with --arch.")
        return architecture

    def preprocessing_for(self, architecture: Architecture, size: Size, levels: Range | None) -> Preprocessing:
        channels, _, mean, std = usual_input(architecture)
        usual = {"size": size, "mean": mean, "std": std, "input_range": levels}
        return make_preprocessing(channels, **(usual | stated_preprocessing(self.hints, self.options.get("range"))))

    def small_probe(self, size: Size) -> TaskModel:
        card = self.checkpoint.card
        torch.manual_seed(seed_of(self.general.seed, "probe"))
        neutral = make_preprocessing(card.preprocessing.channels, size=size, mean=[0.5], std=[0.5])
        return self.on_device(Classifier(Compact(len(card.classes), neutral.channels, size), neutral))

    def settings(self, recipe: Recipe, overrides: dict[str, Any]) -> Any:
        """Batch norm needs two images on each rank."""
        return self.plan.settings(recipe.method.Settings, self.defaults(recipe), overrides, least_batch=2)

    def recipe_in(self, recipes: dict[str, dict[str, Recipe]]) -> Recipe:
        name, offered = self.general.recipe, recipes[self.kind]
        if name not in offered:
            raise UsageError(f"--recipe {name} is not for a {self.kind}. Choose from {', '.join(offered)}.")
        return offered[name]

    def read(self, items: Sequence[Item], labels: torch.Tensor | None = None, to_unit: ToUnit | None = None) -> Dataset:
        preprocessing = self.checkpoint.card.preprocessing
        return Dataset(items, labels, to_unit or preprocessing.to_unit, preprocessing.input_range)

    def dry_run(self, settings: Optimisation, default_steps: int) -> dict[str, Any]:
        every = self.plan.every_setting(settings, default_steps)
        return self.describe() | {"preprocessing": self.checkpoint.card.preprocessing.model_dump(), "settings": every}

    def unused(self, settings: Optimisation, stated: Collection[str]) -> set[str]:
        """Those of the stated settings that have no effect on this model."""
        of_backbone = {"ascent_share", "ascent_levels"} if self.model.frozen_macs else set()
        of_encoder = {"encoder_share"} if self.model.trains_head_alone else set()
        return (settings.unused() | of_backbone | of_encoder) & set(stated)

    def plan_time(self, run: Run, passes: int, most_scored: int, fits_head: bool = False) -> None:
        if (left := run.seconds_left()) is not None:
            fields = run.once(
                "schedule", lambda: asdict(make_schedule(self.model, left, passes, most_scored, fits_head))
            )
            run.schedule = Schedule(**fields)

    def check_learnt(self, run: Run, source: Loader, steps: int) -> dict[str, Any]:
        """Refuse a model that cannot tell its own training images apart. Returns what the summary says of that."""

        def measure() -> float:
            sample = source.images.part(source.members).spread(CHECKED[self.kind], torch.Generator().manual_seed(0))
            confusion = source.confusion(self.model, sample)
            counts = confusion.sum(1)
            recall, chance = (confusion.diagonal()[counts > 0] / counts[counts > 0]).mean(), 1 / (counts > 0).sum()
            return float((recall - chance) / (1 - chance)) if chance < 1 else 1.0

        if not self.general.guard or (learnt := self.ranks.on_leader(measure)) >= LEAST_LEARNT:
            return {}
        fault = (
            f"By step {steps} the model has not learnt --src. On its own training images it got "
            f"{max(learnt, 0):.0%} of the way from chance to perfect"
        )
        if run.budget.steps and steps < TRIAL_STEPS:
            log.warning("%s. It will only do for trying the commands out.", fault)
            return {"learnt": False}
        run.forget("budget of source", "seconds before source")
        raise CycaError(
            f"{fault}, so it is not written. Check the labels with `cyca info`, or run the command again with more "
            f"{'--time' if self.plan.seconds else '--steps'}, which goes on from here."
        )

    def families(self, run: Run, source: Dataset, *recipes: Recipe) -> list[str]:
        linear = self.kind == "classifier" and self.model.trains_head_alone
        if self.general.augmentations is not None or not any(recipe.augments for recipe in recipes) or linear:
            return self.general.augmentations or []
        return run.once(
            "augmentations", lambda: self.check_families(source, recipes[0].leaves_out, run.schedule.check_seconds)
        )

    def loaders(
        self, sets: Sequence[Dataset], families: Sequence[str], caches: bool = True, schedule: Schedule = UNLIMITED
    ) -> list[Loader]:
        mixed = self.general.mixed_precision
        loaders = [self.loader_kind(one, self.model, self.task, families, mixed) for one in sets]
        return cached(loaders, self.general.seed, schedule.cached_views, schedule.refilled_views) if caches else loaders

    def fit(self, recipe: Recipe, settings: Optimisation, stage: LoopSpec, *loaders: Loader) -> int:
        """Train the model through one stage, and leave it with the result. Returns the number of steps."""
        torch.manual_seed(seed_of(stage.seed, stage.name))
        method = recipe.method(self.model, *loaders, settings)
        steps = train(method, stage).step
        if method.average is not None:
            self.model.load_state_dict(method.average.network.state_dict())
        self.model.eval()
        return steps

    def describe(self) -> dict[str, Any]:
        card = self.checkpoint.card
        return {
            "kind": card.kind,
            "recipe": self.general.recipe,
            "device": str(self.ranks.device),
            "network": str(card.architecture),
            "classes": len(card.classes),
            "source_images": len(self.items),
        }

    def saved(self, **facts: Any) -> bytes:
        """The model as it is now, with how it was made."""
        return self.checkpoint.with_card(
            recipe={"name": self.general.recipe, "seed": self.general.seed, **facts}
        ).to_bytes()
