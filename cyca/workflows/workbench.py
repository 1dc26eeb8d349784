"""What `train model` and `adapt` both need before their first step: data, a model, and the two joined."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cyca.checkpoints.format import ModelCard, ModelCheckpoint, build_model
from cyca.data.labels import class_indices, class_names, labelled, listed
from cyca.data.layout import Item
from cyca.data.sets import ImageSet, digests_of, survey
from cyca.errors import CycaError, UsageError
from cyca.files import as_path, check_not_input, digest_of_bytes, digest_of_file, run_folder
from cyca.methods.head_fitting import refit_head
from cyca.methods.recipes import Recipe
from cyca.methods.style_check import safe_families
from cyca.nets.backbones import DEFAULT_BACKBONE, architecture_named, input_size, usual_input
from cyca.nets.classifier import Classifier
from cyca.nets.models import make_preprocessing
from cyca.nets.small import Compact
from cyca.settings import PathLike
from cyca.tasks.classification import Classification
from cyca.training.augmentation import FAMILIES
from cyca.training.config import Optimisation
from cyca.training.feeds import Feed, feeds_for
from cyca.training.loop import Budget, Stage, seed_of, train
from cyca.training.method import Method
from cyca.training.ranks import Ranks
from cyca.workflows.loading import Hints, load_model, stated_preprocessing
from cyca.workflows.plans import Plan, checked
from cyca.workflows.runs import Run

log = logging.getLogger(__name__)
Sources = PathLike | Sequence[PathLike]

SMALL_SIDE = 64
LARGE_MACS = 2e8
HEAVY_MACS = 2.5e9  # a CPU has time for one view of each image
TRAINED_GMACS = {"cpu": 0.85, "mps": 0.85, "cuda": 3.0}


class Workbench:
    def __init__(self, plan: Plan, src: Sources) -> None:
        self.plan, self.general, self.options = plan, plan.general, plan.options
        self.ranks, self.task = Ranks.join(self.options.get("device", "auto")), Classification()
        if not self.ranks.leads:
            logging.getLogger("cyca").setLevel(logging.ERROR)
        self.files = {
            name: as_path(str(path)) for name in ("ckpt", "head", "weights") if (path := self.options.get(name))
        }
        check_not_input(plan.out, *self.files.values())
        for name, path in self.files.items():
            if not path.is_file():
                raise UsageError(f"--{name}: {path} is not a file.")
            if path.resolve().is_relative_to(run_folder(plan.out).resolve()):
                raise UsageError(f"--{name}: {path} lies among this run's own side files. Choose another --out.")
        if unknown := set(self.general.augmentations or ()) - set(FAMILIES):
            raise UsageError(f"--config: there is no augmentation {min(unknown)!r}. Choose from {', '.join(FAMILIES)}.")
        folders = [src] if isinstance(src, str | Path) else list(src)  # type: ignore[arg-type]
        self.items = [item for folder in folders for item in labelled(as_path(folder), self.options.get("exclude", ()))]
        self._source_digests = digests_of([item.path for item in self.items])

    def identity(self, command: str, **more: object) -> dict[str, Any]:
        """All that decides the result, apart from the budget."""
        labels = [item.label for item in self.items]
        flags: dict[str, Any] = dict(self.options)
        return {
            "command": command,
            "--src": digest_of_bytes(json.dumps([self._source_digests, labels]).encode()),
            **{
                f"--{name}": digest_of_file(self.files[name]) if name in self.files else None
                for name in ("ckpt", "head", "weights")
            },
            **{f"--{name}": flags.get(name) for name in ("classes", "size", "mean", "std", "range", "key")},
            **{f"--{name}": getattr(self.general, name) for name in ("recipe", "arch", "seed")},
            "--config": [
                self.general.model_dump(exclude={"recipe", "arch", "seed", "steps", "time"}, exclude_defaults=True),
                self.plan.method,
                self.plan.source,
            ],
            **more,
        }

    def load(self, head_may_do: bool = False) -> None:
        """Load or make the model, and freeze what is too slow to train."""
        torch.manual_seed(seed_of(self.general.seed, "weights"))
        given: dict[str, Any] = dict(self.options)
        hints: Any = {name: given.get(name) for name in Hints.__annotations__} | {"arch": self.general.arch}
        if "ckpt" in self.files:
            self.checkpoint = load_model(
                self.files["ckpt"], self.items, key=given.get("key"), range=given.get("range"), **hints
            )
        else:
            self.checkpoint = self._new_model(hints)
        model, card = self.checkpoint.network, self.checkpoint.card
        self.labels = torch.tensor(class_indices(self.items, card.classes))
        if missing := [
            name for index, name in enumerate(card.classes) if index not in set(self.labels.unique().tolist())
        ]:
            raise CycaError(f"--src has no images of {listed(missing)}, so the model would forget them. Add some.")
        for_photos = min(card.preprocessing.size) > SMALL_SIDE or model.macs() > LARGE_MACS
        has_weights = self.general.pretrained or "ckpt" in self.files
        self.large = card.architecture.library != "cyca" and for_photos and has_weights
        trained = self.general.trained_gmacs
        if trained is None and self.large:
            too_slow = self.ranks.device.type == "cpu" and head_may_do and model.macs() > HEAVY_MACS
            trained = 0 if too_slow else TRAINED_GMACS[self.ranks.device.type]
        if trained is not None:
            model.freeze(1e9 * trained)
        self.model = model.to(self.ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _new_model(self, hints: Hints) -> ModelCheckpoint:
        classes = class_names(self.items)
        if len(classes) < 2:
            raise CycaError(f"--src has the one class {classes[0]!r}. A classifier needs two or more.")
        if hints.get("classes") or hints.get("head"):
            raise UsageError("--classes and --head describe a --ckpt. Without one, classes are named by --src.")
        native, levels = survey(self.items)
        architecture = architecture_named(
            self.general.arch or ("compact" if max(native) <= SMALL_SIDE else DEFAULT_BACKBONE)
        )
        channels, _, mean, std = usual_input(architecture)
        stated = stated_preprocessing(hints, self.options.get("range"))
        usual = {"size": input_size(architecture, native), "mean": mean, "std": std, "input_range": levels}
        card = ModelCard(
            architecture=architecture, preprocessing=make_preprocessing(channels, **(usual | stated)), classes=classes
        )
        if "weights" in self.files and architecture.library == "cyca":
            raise UsageError(f"--weights is for a timm backbone, and {architecture} is none. Name one with --arch.")
        return ModelCheckpoint(build_model(card, self.files.get("weights", self.general.pretrained)), card)

    def settings(self, recipe: Recipe, overrides: dict[str, Any]) -> Any:
        settings = checked(recipe.settings, recipe.defaults(self.large) | overrides)
        self.ranks.share(torch.arange(settings.batch_size))
        return settings

    def read(self, items: Sequence[Item], labels: torch.Tensor | None = None) -> ImageSet:
        preprocessing = self.checkpoint.card.preprocessing
        return ImageSet(items, labels, preprocessing.to_unit, preprocessing.input_range)

    def open_run(self, identity: dict[str, Any]) -> Run:
        budget = Budget(self.general.steps, self.plan.seconds)
        return Run(self.plan.out, identity, budget, self.ranks, self.options.get("overwrite", False), self.plan.started)

    def dry_run(self, settings: Optimisation, default_steps: int) -> dict[str, Any]:
        steps = None if self.plan.seconds else self.general.steps or default_steps
        every = self.general.model_dump() | settings.model_dump() | {"steps": steps}
        return self.describe() | {"preprocessing": self.checkpoint.card.preprocessing.model_dump(), "settings": every}

    def families(self, run: Run, source: ImageSet, recipe: Recipe) -> list[str]:
        if self.general.augmentations is not None or not recipe.augments or self.model.trains_head_alone:
            return self.general.augmentations or []
        return run.once("augmentations", lambda: self._check_families(source))

    def _check_families(self, source: ImageSet) -> list[str]:
        probe, preprocessing = self.model, self.checkpoint.card.preprocessing
        if not self.large:
            torch.manual_seed(seed_of(self.general.seed, "probe"))
            network = Compact(len(self.checkpoint.card.classes), preprocessing.channels, preprocessing.size)
            neutral = make_preprocessing(preprocessing.channels, size=preprocessing.size, mean=[0.5], std=[0.5])
            probe = Classifier(network, neutral).to(self.ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return safe_families(source, probe, self.large, self.general.seed)

    def feeds(self, sets: Sequence[ImageSet], families: Sequence[str]) -> list[Feed]:
        return feeds_for(sets, self.model, self.task, families, self.general.mixed_precision, self.general.seed)

    def fit(self, recipe: Recipe, settings: Optimisation, stage: Stage, *feeds: Feed) -> int:
        """Train the model through one stage, and leave it with the result. Returns the number of steps."""
        torch.manual_seed(seed_of(stage.seed, stage.name))
        if self.large and len(feeds) == 1 and "ckpt" not in self.files:
            refit_head(self.model, feeds[0])  # a random head would send noise into the pretrained layers
        method: Method = recipe.method(self.model, *feeds, settings)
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
            "network": str(card.architecture),
            "classes": len(card.classes),
            "source_images": len(self.items),
        }

    def saved(self, **facts: Any) -> bytes:
        """The model as it is now, with how it was made."""
        return self.checkpoint.with_card(
            recipe={"name": self.general.recipe, "seed": self.general.seed, **facts}
        ).to_bytes()
