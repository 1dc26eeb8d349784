"""A generator's file, of whatever kind, ready to run."""

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from cyca.config.options import BatchNormStatistics, parse_range, refuse_unused
from cyca.models.checkpoints.format import Intensities, load_generator
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.generators import Generator
from cyca.translation.runtime.translator import Translator

if TYPE_CHECKING:
    from cyca.translation.runtime.programs import ProgramTranslator

log = logging.getLogger(__name__)
type AnyTranslator = Translator | ProgramTranslator


class OpenedGenerator(NamedTuple):
    translator: Callable[..., AnyTranslator]  # from a sample and the job's size, as `Translator` takes them
    intensities: Intensities
    settings: dict[str, Any]  # that decide its results, beside the file itself
    network: Generator | None = None  # where cyca knows its architecture


def open_generator(
    spec: ModelSpec,
    device: torch.device,
    precision: str = "auto",
    tile: int | None = None,
    batch_norm: BatchNormStatistics | None = None,
    values: str | None = None,
) -> OpenedGenerator:
    if spec.is_black_box:
        from cyca.translation.runtime.programs import ProgramTranslator  # it brings in the tasks

        precision = precision.replace("float32", "auto")
        refuse_unused(f"{spec.path}, which can only be run", precision=precision, tile=tile, batch_norm=batch_norm)
        program, levels = ProgramTranslator(spec, values), None if spec.range is None else parse_range(str(spec.range))
        intensities = Intensities(input_range=levels, output_range=levels)
        return OpenedGenerator(lambda *_, **__: program, intensities, {"values": program.values, "range": levels})
    refuse_unused(f"{spec.path}, whose architecture cyca knows", values=values)
    checkpoint = load_generator(spec.path, spec.key, batch_norm, spec.range)
    card = checkpoint.card
    if card.architecture.norm == "batch" and batch_norm is None and card.recipe.get("name") == "imported":
        log.info("Using stored batch-norm statistics. For pix2pix's test.py results, add --batch-norm image.")
    translator = functools.partial(Translator, checkpoint.network, device, precision, tile)
    return OpenedGenerator(translator, card.preprocessing, card.model_dump(mode="json"), checkpoint.network)
