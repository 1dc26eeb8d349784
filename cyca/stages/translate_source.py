"""The stages of `adapt` that work on pixels."""

import threading
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from cyca.config.registry import TRANSLATOR_RECIPES
from cyca.data.dataset import ToUnit
from cyca.engine.method import snapshot
from cyca.io.levels import whole_range
from cyca.models.base import Preprocessing
from cyca.models.checkpoints.format import load_generator
from cyca.runtime.threads import use_openmp_threads
from cyca.stages.base import DONE, Stage
from cyca.stages.fit import Fit
from cyca.stages.model_run import ModelContext
from cyca.stages.translator_run import BY_CLASS, LEAST_REDRAWN_SIDE, run_translator_recipe, suits_redraw
from cyca.translation.monitor import NAMES
from cyca.translation.runtime.translator import Translator


@dataclass(frozen=True, eq=False)
class TrainTranslator(Stage[ModelContext]):
    """Train generators between the two domains, held to the source model's predictions."""

    name = "translator"
    recipe: str  # of `train translator`
    fraction = 0.5

    def reads(self, context: ModelContext) -> set[str]:
        return context.request.config.keys_of("translator")

    def plan(self, context: ModelContext) -> None:
        context.run.began_with(BY_CLASS)  # to be noted before anything is trained

    def _recipe_for(self, context: ModelContext) -> str:
        """The paper's generator needs days before it helps a segmenter of photos. The default one redraws by class."""
        request, preprocessing = context.request, context.checkpoint.card.preprocessing
        are_photos = preprocessing.input_range is None and min(preprocessing.size) >= LEAST_REDRAWN_SIDE
        # A frozen backbone cannot learn to overlook what redrawing gets wrong, and loses by it.
        learns_anew = context.model.is_dense and not context.model.frozen_macs
        redraws = learns_anew and are_photos and suits_redraw(request, request.config.translator)
        return "default" if redraws and context.run.began_with(BY_CLASS) else self.recipe

    def run(self, context: ModelContext) -> None:
        assert context.unlabelled is not None
        run, folder = context.run, context.run.folder / "generators"
        table = {"recipe": self._recipe_for(context)} | context.request.config.translator
        request = context.request.nested(folder, context.budget_of(self), table, TRANSLATOR_RECIPES)
        labeler = run.folder / "source.safetensors"
        own = run_translator_recipe(request, context.training.layouts, context.unlabelled, labeler)
        summary = run.ranks.on_leader(lambda: own)
        context.steps += summary["steps"]
        if fault := summary["faults"].get(NAMES[0]):
            context.fail(self, f"the generator is {fault}.", "nothing is translated")
        else:
            context.outcomes[self.name] = DONE
            context.translate = _reader(folder / NAMES[0], context.checkpoint.card.preprocessing, run.ranks.device)


class TrainOnTranslated(Fit):
    """Train on the translated source, with the source's labels."""

    name, tables = "translated", ("source",)
    fraction = 0.5

    def run(self, context: ModelContext) -> None:
        if context.translate is None:
            return
        # The source's cache makes room for the next.
        context.source = context.training_source = context.source.narrowed(context.training.most_judged)
        images = context.training.dataset(context.checkpoint.card, context.translate)
        (context.training_source,) = context.cached(context.loaders([images], context.transforms), context.run.schedule)
        self.fit(context, context.training_source)
        context.keep(self.name)
        context.models[self.name] = snapshot(context.model)


def _reader(file: Path, preprocessing: Preprocessing, device: torch.device) -> ToUnit:
    translator, turn, threads = (
        Translator(load_generator(file).network, device),
        threading.Lock(),
        torch.get_num_threads(),
    )

    def read(pixels: Tensor) -> Tensor:
        if pixels.is_floating_point():  # a scan, with its range at 0 to 1
            pixels = (pixels.clamp(0, 1) * 65_535).round().to(torch.uint16)
        levels = [whole_range(preprocessing.input_range)] * 2 * (pixels.dtype == torch.uint16)
        with turn:  # images are read on many threads
            use_openmp_threads(threads)
            made = translator(pixels, translator.choose(translator.precisions_for(pixels[0].numpy())), *levels)
        return preprocessing.to_unit(made.cpu())

    return read
