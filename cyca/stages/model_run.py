"""A run of `train model` or `adapt`: its identity, and the data and model that its stages share."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cyca.config.registry import Registry
from cyca.data.dataset import Dataset, ToUnit
from cyca.data.labels import class_indices
from cyca.data.layout import Sample
from cyca.data.transforms import TRANSFORMS
from cyca.data.unlabelled import Unlabelled
from cyca.engine.cached_loader import cached
from cyca.engine.loaders import Loader
from cyca.engine.request import Request
from cyca.engine.run import Run
from cyca.engine.schedule import UNLIMITED, Schedule, make_schedule
from cyca.errors import UsageError
from cyca.io.files import check_not_input, digest_of_file, run_folder, write_whole
from cyca.models.base import TaskModel
from cyca.stages.base import Context, Recipe
from cyca.tasks.classification.naming import texts_for
from cyca.tasks.training import Training
from cyca.teachers.consensus import Consensus
from cyca.teachers.frames import Labelling

FINE_TUNING_EPOCHS, LEAST_FINE_TUNING_STEPS = 40, 100  # longer, and a handful of images is learnt by heart
type Recipes = dict[str, Recipe[ModelContext]]  # by task


class ModelContext(Context):
    held_out: Dataset
    transforms: list[str]
    source: Loader
    target: Loader
    # What adapting trains on, which may be translated, or have a teacher's labels.
    training_source: Loader
    training_target: Loader
    lesson: Consensus | None = None  # the teachers', on `target_images`
    before: Tensor | None = None  # on the same, the logits of the model that came in
    given: Dataset | None = None  # the same images, under the user's own labels
    unseen: Tensor | None = None  # on the same, the logits of heads that did not learn from them
    tutor_file: Path | None = None  # the default backbone, trained on the source to label for another segmenter
    labelling: Labelling  # the teachers' masks, of which `target` offers those that models are judged on
    head_suffices = False  # fitted in closed form, which steps on the same features would only make worse

    def __init__(
        self, request: Request, run: Run, training: Training, target: Unlabelled | None, recipe: Recipe
    ) -> None:
        super().__init__(request, run)
        self.training, self.unlabelled, self.objective = training, target, training.task.objective
        self.checkpoint = training.model_for(request, recipe.head_may_do, self.targets)
        self.texts = texts_for(self.checkpoint.card.classes, request.descriptions)  # of the classes
        self.models: dict[str, TaskModel] = {}  # as they were after earlier stages
        self.translate: ToUnit | None = None  # reads a source image through a generator
        self.settings_by_stage: dict[object, Any] = {}
        self.recipe = recipe.suited_to(self)
        if not (self.has_source or any(stage.labels_target for stage in self.recipe.stages)):
            raise UsageError(
                f"--recipe {self.general.recipe} needs --src. Without it, choose default, or shot for a classifier."
            )
        self.settings = self.recipe.main.settings(self)

    @property
    def model(self) -> TaskModel:
        return self.checkpoint.network

    @property
    def targets(self) -> Sequence[Sample]:
        return self.unlabelled.samples if self.unlabelled else ()

    @property
    def classes(self) -> int:
        return len(self.checkpoint.card.classes)

    @property
    def has_source(self) -> bool:
        return bool(self.training.samples)

    @property
    def fine_tunes(self) -> bool:
        return bool(self.request.model.ckpt and self.general.guard and not self.targets)

    @functools.cached_property
    def source_images(self) -> Dataset:
        return self.training.dataset(self.checkpoint.card)

    @functools.cached_property
    def target_images(self) -> Dataset:
        card, labelled = self.checkpoint.card, [sample for sample in self.targets if sample.label]
        labels = torch.full([len(self.targets)], -1)
        labels[[bool(one.label) for one in self.targets]] = torch.tensor(class_indices(labelled, card.classes)).long()
        return Dataset(self.targets, labels, card.preprocessing.to_unit, card.preprocessing.input_range)

    def describe(self) -> dict[str, Any]:
        card, labelled = self.checkpoint.card, sum(bool(sample.label or sample.mask) for sample in self.targets)
        counts = {"source_images": len(self.source_images), "target_images": len(self.target_images)}
        return {
            "kind": card.kind,
            "recipe": self.general.recipe,
            "device": str(self.run.ranks.device),
            "network": str(card.architecture),
            "classes": len(card.classes),
        } | {name: count for name, count in (counts | {"labelled_target_images": labelled}).items() if count}

    def details(self) -> dict[str, Any]:
        return {"preprocessing": self.checkpoint.card.preprocessing.model_dump()}

    def default_steps(self, stage: Any) -> int:
        images, settings = len(self.source_images), self.settings
        steps = max(settings.steps, stage.least_epochs * images // settings.batch_size)
        enough = max(FINE_TUNING_EPOCHS * images // settings.batch_size, LEAST_FINE_TUNING_STEPS)
        return min(steps, enough) if self.fine_tunes else steps

    def plan_time(self, passes: int, most_scored: int) -> None:
        """Under --time, leave room for so many `passes` over the images that are scored at the end."""
        if (left := self.run.seconds_left()) is not None:
            fits_head = not any(stage.fraction == 1 for stage in self.stages)
            caches = self.request.profile.caches_features and passes > 1
            schedule = functools.partial(make_schedule, self.model, left, passes, most_scored, fits_head, caches)
            self.run.schedule = Schedule(**self.run.once("schedule", lambda: asdict(schedule())))

    def loaders(self, sets: Sequence[Dataset], transforms: Sequence[str]) -> list[Loader]:
        return [self.training.loader(images, self.model, transforms, self.request) for images in sets]

    def cached(self, loaders: list[Loader], schedule: Schedule = UNLIMITED) -> list[Loader]:
        if not self.request.profile.caches_features:
            return loaders
        return cached(loaders, self.general.seed, schedule.cached_views, schedule.refilled_views)

    def saved(self, **facts: Any) -> bytes:
        """The model as it is now, with how it was made."""
        made = {"name": self.general.recipe, "seed": self.general.seed, "steps": self.steps}
        return self.checkpoint.with_card(recipe=made | facts).to_bytes()

    def keep(self, name: str, /, **facts: Any) -> None:
        """Save the model among the run's side files."""
        file = self.run.folder / f"{name}.safetensors"
        self.run.ranks.on_leader(lambda: write_whole(file, self.saved(**facts)))


def run_model_recipe(
    recipes: Registry, request: Request, training: Training, target: Unlabelled | None = None
) -> dict[str, Any]:
    check_request(request)
    name, task = request.general.recipe, training.task.name
    if task not in recipes.load(name):
        offered = [other for other in recipes if task in recipes.load(other)]
        raise UsageError(f"--recipe {name} is not for a {task}. Choose from {', '.join(offered)}.")
    identity = request.identity("adapt" if target else "train model") | {"--src": training.digest}
    files = request.files
    identity |= {
        f"--{one}": digest_of_file(files[one]) if one in files else None for one in ("ckpt", "head", "weights")
    }
    with Run(request, identity | ({"--tgt": target.digest} if target else {})) as run:
        if run.summary is not None:
            return run.summary if run.ranks.is_main else {}
        request = replace(
            request, detailed=run.began_with("detail decoder"), teaches_masks=run.began_with("taught masks")
        )
        context = ModelContext(request, run, training, target, recipes.load(name)[task])
        return context.recipe.run(context)


def check_request(request: Request) -> None:
    check_not_input(request.out, *request.files.values())
    for name, path in request.files.items():
        if path.resolve().is_relative_to(run_folder(request.out).resolve()):
            raise UsageError(f"--{name}: {path} lies among this run's own side files. Choose another --out.")
    if unknown := set(request.general.augmentations or ()) - set(TRANSFORMS):
        raise UsageError(f"--config: there is no augmentation {min(unknown)!r}. Choose from {', '.join(TRANSFORMS)}.")
