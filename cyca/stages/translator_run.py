"""A run of `train translator`: its identity, and the images and networks that its stages share."""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from cyca.config.options import parse_range
from cyca.config.registry import TRANSLATOR_RECIPES
from cyca.data.dataset import Dataset, digests_of
from cyca.data.layout import Layout
from cyca.data.unlabelled import Unlabelled, by_content
from cyca.engine.crop_loader import CropLoader
from cyca.engine.loop import seed_of
from cyca.engine.request import Request
from cyca.engine.run import Run
from cyca.io.files import check_not_input, digest_of_bytes, digest_of_file, named_files
from cyca.models.generators import build_generator
from cyca.models.labeler import Labeler
from cyca.stages.base import Context, Recipe
from cyca.tasks.base import task_of
from cyca.translation.held_out import first_images
from cyca.translation.monitor import NAMES, Monitor
from cyca.translation.setup import Domain, generator_shapes, stored_sizes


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

    @property
    def labels_digest(self) -> str:
        samples = [sample for layout in self.layouts for sample in layout.samples if self.labels_itself]
        labels = [sample.relative.partition("/")[0] if sample.label is None else sample.label for sample in samples]
        labels += digests_of([sample.mask for sample in samples if sample.mask])
        return digest_of_bytes(json.dumps(labels).encode())


class TranslatorContext(Context):
    """In each list, the source comes first."""

    held_out: list[Tensor]  # in -1..1
    labeler: Labeler | None
    loaders: list[CropLoader]
    kinds: int  # of region

    def __init__(self, request: Request, run: Run, data: Domains, recipe: Recipe) -> None:
        super().__init__(request, run)
        self.data, self.labeler_file, defaults = data, data.labeler, recipe.main.defaults
        stated = parse_range(str(request.model.range)) if request.model.range else None
        self.domains = [Domain.of(one.samples, stated) for one in (data.source, data.target)]
        self.is_small = any(domain.is_small for domain in self.domains)
        usual = "resnet" if self.is_small else defaults.for_photos or request.profile.paper_generator
        self.shapes = generator_shapes(self.general.arch or usual, self.domains)
        self.recipe = recipe.suited_to(self)
        kind, table = (
            self.recipe.main.method.Settings,
            self.recipe.main.defaults.table(self.shapes[0], self.is_small, request.profile),
        )
        table = {name: value for name, value in table.items() if name in kind.model_fields}
        self.settings = request.settings(kind, table, request.config.method, least_batch=1)
        self.generators = [  # images are kept already shrunk
            build_generator(shape.model_copy(update={"shrink": 1})).initialise(seed_of(self.general.seed, side))
            for side, shape in enumerate(self.shapes)
        ]
        self.sizes = stored_sizes(self.domains, self.shapes, self.generators[0].multiple, self.settings.crop)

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
    data, files = Domains(layouts, by_content(layouts, "--src"), target, labeler), [request.out / one for one in NAMES]
    given = named_files(labeler=labeler, weights=request.weights)
    for file in files:
        check_not_input(file, *given.values())
    identity = request.identity("train translator")
    identity |= {"--src": [data.source.digest, data.labels_digest], "--tgt": target.digest}
    identity |= {f"--{name}": digest_of_file(given[name]) if name in given else None for name in ("labeler", "weights")}
    with Run(request, identity, files) as run:
        if run.summary is not None:
            return run.summary if run.ranks.is_main else {}
        context = TranslatorContext(request, run, data, TRANSLATOR_RECIPES.load(request.general.recipe))
        return context.recipe.run(context)
