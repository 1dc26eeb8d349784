"""A run of `train translator`: its identity, and the images and networks that its stages share."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from cyca.config.options import parse_range
from cyca.config.registry import TRANSLATOR_RECIPES
from cyca.config.schema import General
from cyca.data.dataset import Dataset, digests_of
from cyca.data.layout import Layout, has_masks
from cyca.data.unlabelled import Unlabelled, by_content
from cyca.engine.crop_loader import CropLoader
from cyca.engine.loop import seed_of
from cyca.engine.request import Request
from cyca.engine.run import Run
from cyca.io.files import check_not_input, digest_of_bytes, digest_of_file, named_files
from cyca.io.levels import in_common
from cyca.methods.redrawing import Redraw
from cyca.models.checkpoints.format import kind_of
from cyca.models.generators import build_generator
from cyca.models.labeler import Labeler
from cyca.stages.base import Context, Recipe
from cyca.tasks.base import task_of
from cyca.translation.held_out import first_images
from cyca.translation.monitor import NAMES, Monitor
from cyca.translation.setup import Domain, generator_shapes, stored_sizes

BY_CLASS = "redrawing by class"  # a feature that runs of earlier releases go on without
LEAST_REDRAWN_SIDE = 112


def suits_redraw(request: Request, stated: Iterable[str]) -> bool:
    """Whether its trunk can be downloaded, and no setting of another method is `stated`."""
    downloads = request.general.pretrained and not request.weights
    return downloads and set(stated) <= {*Redraw.model_fields, *General.model_fields} - {"arch", "recipe"}


@dataclass(frozen=True)
class Domains:
    layouts: Sequence[Layout]  # of the source
    source: Unlabelled
    target: Unlabelled
    labeler: Path | None

    @functools.cached_property
    def labels_itself(self) -> bool:
        """Whether a labeler would be trained on the source's own labels."""
        return self.labeler is None and all(task_of(one).training.has_labels(one) for one in self.layouts)

    @functools.cached_property
    def has_classes(self) -> bool:
        """Whether a labeler will give each pixel one."""
        return kind_of(self.labeler) == "segmenter" if self.labeler else all(map(has_masks, self.layouts))

    @property
    def labels_digest(self) -> str:
        samples = [sample for layout in self.layouts for sample in layout.samples if self.labels_itself]
        labels = [sample.relative.partition("/")[0] if sample.label is None else sample.label for sample in samples]
        labels += digests_of([sample.mask for sample in samples if sample.mask])
        return digest_of_bytes(json.dumps(labels).encode())


class TranslatorContext(Context):
    """In each list, the source comes first."""

    held_out: list[Tensor]  # in -1..1
    is_held_out: bool  # or else there were too few images to spare any
    labeler: Labeler | None
    loaders: list[CropLoader]
    kinds: int  # of region

    def __init__(self, request: Request, run: Run, data: Domains, recipe: Recipe) -> None:
        super().__init__(request, run)
        self.data, self.labeler_file, defaults = data, data.labeler, recipe.main.defaults
        stated = parse_range(str(request.model.range)) if request.model.range else None
        self.domains = [Domain.of(one.samples, stated) for one in (data.source, data.target)]
        levels = in_common(*(domain.levels for domain in self.domains))
        self.domains = [replace(domain, levels=own) for domain, own in zip(self.domains, levels, strict=True)]
        self.is_small = any(domain.is_small for domain in self.domains)
        usual = "resnet" if self.is_small else defaults.for_photos or request.profile.paper_generator
        self.has_classes = data.has_classes and run.began_with(BY_CLASS)
        if self.has_classes and defaults.for_classes and self._may_redraw(data):
            usual = defaults.for_classes
        self.shapes = generator_shapes(self.general.arch or usual, self.domains)
        self.recipe = recipe.suited_to(self)
        kind, table = (
            self.recipe.main.method.Settings,
            self.recipe.main.defaults.table(self.shapes[0], self.is_small, request.profile, self.has_classes),
        )
        table = {name: value for name, value in table.items() if name in kind.model_fields}
        self.settings = request.settings(kind, table, request.config.method, least_batch=1)
        self.generators = [  # images are kept already shrunk
            build_generator(shape.model_copy(update={"shrink": 1})).initialise(seed_of(self.general.seed, side))
            for side, shape in enumerate(self.shapes)
        ]
        self.sizes = stored_sizes(self.domains, self.shapes, self.generators[0].multiple, self.settings.crop)

    def _may_redraw(self, data: Domains) -> bool:
        """Unasked. Scans are only recoloured, and so are boxes' images, whose masks say too little."""
        are_photos = all(domain.levels is None and min(domain.size) >= LEAST_REDRAWN_SIDE for domain in self.domains)
        are_boxes = any(layout.drawn_classes for layout in data.layouts)
        return are_photos and not are_boxes and suits_redraw(self.request, self.request.config.method)

    @property
    def uses_labels(self) -> bool:
        return bool(self.settings.semantic or self.settings.regions)

    @functools.cached_property
    def images(self) -> list[Dataset]:
        return [domain.read(size) for domain, (size, _) in zip(self.domains, self.sizes, strict=True)]

    def monitor(self, method: Any) -> Monitor:
        counts = (min(max(2**20 // math.prod(size), 3), 256) for size, _ in self.sizes)
        samples = [x.to(self.run.ranks.device) for x in map(first_images, self.images, counts, strict=True)]
        levels = [domain.levels for domain in self.domains]
        return Monitor(self.run, method.ema.network, samples, levels, self.shapes, self.labeler, self.summary)

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "translator",
            "recipe": self.general.recipe,
            "network": str(self.shapes[0]),
            "source_images": len(self.images[0]),
            "target_images": len(self.images[1]),
            "device": str(self.run.ranks.device),
        }

    def default_steps(self, stage: Any) -> int:
        return self.settings.steps


def run_translator_recipe(
    request: Request, layouts: Sequence[Layout], target: Unlabelled, labeler: Path | None
) -> dict[str, Any]:
    data = Domains(layouts, by_content(layouts, "--src"), target, labeler)
    given = named_files(labeler=labeler, weights=request.weights)
    identity: dict[str, Any] = {"--src": [data.source.digest, data.labels_digest], "--tgt": target.digest}
    identity |= {f"--{name}": digest_of_file(given[name]) if name in given else None for name in ("labeler", "weights")}
    recipe = TRANSLATOR_RECIPES.load(request.general.recipe)
    return run_for_generators(
        request, identity, given.values(), lambda run: TranslatorContext(request, run, data, recipe)
    )


def run_for_generators(
    request: Request, identity: dict[str, Any], inputs: Iterable[Path], context_for: Callable[[Run], Any]
) -> dict[str, Any]:
    """Run the context's recipe, unless a run of this `identity` has finished."""
    files, inputs = [request.out / name for name in NAMES], list(inputs)
    for file in files:
        check_not_input(file, *inputs)
    with Run(request, request.identity("train translator") | identity, files) as run:
        if run.summary is not None:
            return run.summary if run.ranks.is_main else {}
        context = context_for(run)
        return context.recipe.run(context)
