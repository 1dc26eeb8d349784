"""`train translator --teacher`: a fast copy of a slow generator, from the user's own images."""

import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cyca.config.load import Table
from cyca.data.dataset import KEPT_BYTES, Dataset, as_stored, as_unit
from cyca.data.unlabelled import Unlabelled
from cyca.engine.crop_loader import CropLoader
from cyca.engine.loop import seed_of
from cyca.engine.request import Request
from cyca.engine.run import Run
from cyca.errors import UsageError
from cyca.inference.precision import psnr
from cyca.io.files import digest_of_file
from cyca.io.pixels import FULL_RANGE, from_signed, resize_image, to_signed
from cyca.methods.copying import Copy, Copying
from cyca.models.backbones import SMALL_SIDE
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.generators import GeneratorShape, build_generator
from cyca.models.pruning import prune, pruned_shape
from cyca.runtime.progress import progress
from cyca.stages.base import Context, Recipe, Stage
from cyca.stages.one_generator import closing_schedule, held_out_count, split, train_keeping_best
from cyca.stages.translator_run import run_for_generators
from cyca.translation.held_out import first_images
from cyca.translation.monitor import Monitor
from cyca.translation.opening import OpenedGenerator
from cyca.translation.setup import Domain, generator_shapes

ASKING_FRACTION = 0.2  # of --time
LEAST_VIEWS = 8
PRUNED_PIXELS = 2**20  # on which channels are chosen
VERDICT = "it has a PSNR of {psnr:.1f} dB against its teacher."
PERFECT_PSNR = 50  # in dB, as a score of 1


class CopyContext(Context):
    settings: Copy
    is_held_out: bool
    lessons: Dataset  # each view of an image, with the teacher's result as further channels
    held_out: Tensor  # some of those, in -1..1

    def __init__(
        self, request: Request, run: Run, source: Unlabelled, teacher: OpenedGenerator, recipe: Recipe
    ) -> None:
        super().__init__(request, run)
        self.recipe = recipe
        self.teacher, self.domain = teacher, Domain.of(source.samples, teacher.intensities.input_range)
        table = recipe.main.defaults | {"steps": request.profile.translator_steps * recipe.main.defaults["steps"]}
        self.settings = request.settings(Copy, table, request.config.method, least_batch=1)
        self.shape = recipe.main.shape_for(self)
        unit = build_generator(self.shape).multiple
        high, wide = (max(min(side, self.settings.crop) // unit * unit, 2 * unit, 16) for side in self.domain.size)
        self.view = high, wide

    @functools.cached_property
    def images(self) -> Dataset:
        high, wide = map(max, self.domain.size, self.view, strict=True)
        return self.domain.read((high, wide))

    def describe(self) -> dict[str, Any]:
        facts = {"kind": "translator", "recipe": "copy", "network": str(self.shape), "source_images": len(self.images)}
        return facts | {"device": str(self.run.ranks.device)}

    def default_steps(self, stage: Any) -> int:
        return self.settings.steps


class AskTeacher(Stage[CopyContext]):
    """Have the teacher translate views of the images."""

    name = "teacher"

    def run(self, context: CopyContext) -> None:
        run, images, pixels = context.run, context.images, math.prod(context.view)
        tiles = max(round(math.prod(context.domain.size) / pixels), 1)
        most = min(2 * tiles * len(images), context.request.profile.pseudo_labelled_images, KEPT_BYTES // (12 * pixels))
        held = held_out_count(len(images), pixels, context.request.config.seconds)
        rest, apart = split(images, held)
        context.is_held_out = len(rest) < len(images)
        translator = context.teacher.translator(images=most)
        torch.manual_seed(seed_of(context.general.seed, self.name))

        def affordable() -> int:
            if (left := run.seconds_left()) is None:
                return most
            views = _lessons(context, translator, images, 2)
            next(views)  # the first has the kernels to load
            start = time.monotonic()
            next(views)
            return min(max(int(ASKING_FRACTION * left / (time.monotonic() - start)) - held, LEAST_VIEWS), most)

        count = run.once("views", affordable)

        def ask() -> Tensor:
            torch.manual_seed(seed_of(context.general.seed, self.name))
            found = []
            with progress("Asking the teacher", held + count) as advance:
                for part, number in (apart, held), (rest, count):
                    for view in _lessons(context, translator, part, number):
                        found.append(view)
                        advance(len(found))
            return torch.cat(found)

        views = run.ranks.on_leader(ask)
        context.held_out = 2 * as_unit(views[:held]) - 1
        context.lessons = Dataset.holding(views[held:], torch.zeros(count).long())


def _lessons(context: CopyContext, translator: Any, images: Dataset, count: int) -> Iterator[Tensor]:
    """Each image in turn, cropped at random, and mirrored the next time round."""
    (high, wide), dtype = context.view, torch.uint16 if context.domain.levels else torch.uint8
    for index in range(count):
        x = as_unit(images.take(torch.tensor([index % len(images)]))[0])
        top, left = (int(torch.randint(spare + 1, ())) for spare in (x.shape[2] - high, x.shape[3] - wide))
        x = x[..., top : top + high, left : left + wide].flip([3] * (index // len(images) % 2))
        pixels = from_signed(2 * x.permute(0, 2, 3, 1) - 1, FULL_RANGE[dtype], dtype).contiguous()
        made = translator(pixels, translator.choose(translator.precisions_for(pixels[0].numpy()))).cpu()
        made = (to_signed(made, FULL_RANGE[dtype]).permute(0, 3, 1, 2) + 1) / 2
        yield as_stored(
            torch.cat([resize_image(x, context.shape.in_channels, context.view), made], 1), context.domain.levels
        )


@dataclass(frozen=True, eq=False)
class TrainCopy(Stage[CopyContext]):
    """Train a small generator on the teacher's results."""

    name = "translator"
    defaults: Table
    fraction = 1.0

    def shape_for(self, context: CopyContext) -> GeneratorShape:
        if arch := context.general.arch:
            return generator_shapes(arch, [context.domain] * 2)[0].model_copy(update={"shrink": 1})
        usual = generator_shapes("resnet" if min(context.domain.size) <= SMALL_SIDE else "redraw", [context.domain] * 2)
        return pruned_shape(context.teacher.network) or usual[0].model_copy(update={"shrink": 1, "norm": "instance"})

    def reads(self, context: CopyContext) -> set[str]:
        return context.request.config.keys_of("method")

    def plan(self, context: CopyContext) -> None:
        context.run.schedule = closing_schedule(context)

    def run(self, context: CopyContext) -> None:
        device, seed, inputs = context.run.ranks.device, context.general.seed, context.shape.in_channels
        x, wanted = context.held_out.to(device).tensor_split([inputs], 1)
        shape = context.shape.model_copy(update={"out_channels": wanted.shape[1]})
        generator: Any = build_generator(shape).initialise(seed_of(seed, 0))
        if shape.family == "redraw":
            generator.trunk.load(context.request.files.get("weights", context.general.pretrained))
        elif shape == pruned_shape(context.teacher.network) and not context.run.continues(self.name):
            views = first_images(context.lessons, max(PRUNED_PIXELS // math.prod(context.view), 2))
            prune(context.teacher.network, generator, views[:, :inputs])
        loader = CropLoader(context.lessons, context.view, len(context.lessons), seed)
        method = Copying(generator, [loader], context.settings, device)
        levels = context.domain.levels, context.teacher.intensities.output_range
        facts = context.summary | {"network": str(shape)}
        monitor = Monitor(context.run, method.ema.network, [x, wanted], levels, [shape], None, facts, is_paired=True)

        def judge(made: Tensor) -> dict[str, float]:
            return {"psnr": (found := psnr(made, wanted)), "score": min(found / PERFECT_PSNR, 1)}

        train_keeping_best(self, context, method, monitor, x, judge, VERDICT)


def run_copy_recipe(
    request: Request, source: Unlabelled, spec: ModelSpec, teacher: OpenedGenerator, recipe: Recipe
) -> dict[str, Any]:
    if request.general.recipe != "default":
        raise UsageError("--teacher has a recipe of its own. Drop --recipe.")
    identity: dict[str, Any] = {"--src": source.digest, "--teacher": [digest_of_file(spec.path), teacher.settings]}
    identity |= {"--weights": request.weights and digest_of_file(request.files["weights"])}
    inputs = spec.path, *request.files.values()
    return run_for_generators(request, identity, inputs, lambda run: CopyContext(request, run, source, teacher, recipe))
