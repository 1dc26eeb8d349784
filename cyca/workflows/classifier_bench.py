"""The workbench for class folders and lists."""

from collections.abc import Sequence
from pathlib import Path

import torch

from cyca.augmentation.transform_check import safe_families
from cyca.config.schema import Optimisation
from cyca.data.dataset import Dataset, ToUnit, survey
from cyca.data.labels import class_indices, class_names, labelled_items, listed
from cyca.data.layout import Layout
from cyca.data.transforms import FAMILIES, FOR_PRETRAINED
from cyca.engine.loaders import Loader
from cyca.engine.loop import LoopSpec, seed_of
from cyca.errors import CycaError, UsageError
from cyca.methods.head_fitting import refit_head
from cyca.methods.recipes import Recipe
from cyca.models.backbones import input_size
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, build_model
from cyca.tasks.classification import Classification
from cyca.workflows.loading import load_model
from cyca.workflows.workbench import SMALL_SIDE, Workbench

LARGE_MACS = 2e8
HEAVY_MACS = 2.5e9  # a CPU has time for one view of each image
TRAINED_GMACS = {"cpu": 0.85, "mps": 0.85, "cuda": 3.0}


class ClassifierBench(Workbench):
    kind, task, least_epochs = "classifier", Classification(), 3

    def take_in(self, layouts: Sequence[tuple[Path, Layout]]) -> list[object]:
        if self.options.get("ignore"):
            raise UsageError("--ignore is for values in masks. To leave out a class of images, use --exclude.")
        self.items = [item for path, layout in layouts for item in labelled_items(layout, path)]
        return [item.label for item in self.items]

    def checkpoint_at(self, path: Path) -> ModelCheckpoint:
        return load_model(path, self.items, key=self.options.get("key"), range=self.options.get("range"), **self.hints)

    def new_checkpoint(self) -> ModelCheckpoint:
        classes = class_names(self.items)
        if len(classes) < 2:
            raise CycaError(f"--src has the one class {classes[0]!r}. A classifier needs two or more.")
        native, levels = survey(self.items)
        architecture = self.architecture_for(native)
        preprocessing = self.preprocessing_for(architecture, input_size(architecture, native), levels)
        card = ModelCard(architecture=architecture, preprocessing=preprocessing, classes=classes)
        return ModelCheckpoint(build_model(card, self.files.get("weights", self.general.pretrained)), card)

    def settle(self, head_may_do: bool) -> None:
        model, card = self.checkpoint.network, self.checkpoint.card
        self.labels = torch.tensor(class_indices(self.items, card.classes))
        present = set(self.labels.unique().tolist())
        if missing := [name for index, name in enumerate(card.classes) if index not in present]:
            raise CycaError(f"--src has no images of {listed(missing)}, so the model would forget them. Add some.")
        for_photos = min(card.preprocessing.size) > SMALL_SIDE or model.macs() > LARGE_MACS
        self.large = self.is_pretrained and for_photos
        trained = self.general.trained_gmacs
        if trained is None and self.large:
            too_slow = self.ranks.device.type == "cpu" and head_may_do and model.macs() > HEAVY_MACS
            trained = 0 if too_slow else TRAINED_GMACS[self.ranks.device.type]
        if trained is not None:
            model.freeze(1e9 * trained)

    def defaults(self, recipe: Recipe) -> dict[str, object]:
        return recipe.large if self.large else recipe.small

    def source_images(self, to_unit: ToUnit | None = None) -> Dataset:
        return self.read(self.items, self.labels, to_unit)

    def check_families(self, source: Dataset, without: Sequence[str] = (), seconds: float | None = None) -> list[str]:
        probe = self.model if self.large else self.small_probe(self.checkpoint.card.preprocessing.size)
        tried = [family for family in (FOR_PRETRAINED if self.large else FAMILIES) if family not in without]
        return safe_families(source, probe, self.large, self.general.seed, tried, seconds)

    def fit(self, recipe: Recipe, settings: Optimisation, stage: LoopSpec, *loaders: Loader) -> int:
        if self.large and len(loaders) == 1 and "ckpt" not in self.files and stage.name == "source":
            torch.manual_seed(seed_of(stage.seed, stage.name))
            refit_head(self.model, loaders[0])  # a random head would send noise into the pretrained layers
        return super().fit(recipe, settings, stage, *loaders)
