"""Following a generator on images that it does not train on, and keeping its best weights."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from cyca.data.dataset import Dataset
from cyca.engine.crop_loader import as_signed
from cyca.engine.run import Run
from cyca.io.files import write_whole
from cyca.io.pixels import resize_image
from cyca.models.checkpoints.tensors import read_metadata, read_tensors, to_safetensors
from cyca.models.generators import Generator
from cyca.models.textures import Semantics
from cyca.translation.checks import structure_kept
from cyca.translation.inception import kid

SHORT_SIDE = 192  # at most, at which images are judged
LEAST_STRUCTURE = 0.5  # below it, a generator pays for the distance that it removes
type Figures = dict[str, float]  # with a `score`, from 0 to 1, to choose by
type Judge = Callable[[Tensor], Figures]  # of the held-out images' translations


def first_images(images: Dataset, count: int) -> Tensor:
    """In -1..1. A set is in the order of its files' digests, so these are a fair sample."""
    return as_signed(images.take(torch.arange(min(count, len(images))))[0])


class Distance:
    """KID in ResNet-18's last features, which the discriminator does not read. Inception is left to `eval`."""

    def __init__(self, source: Tensor, target: Tensor, weights: bool | Path) -> None:
        """The images are in -1..1."""
        self.source, self.network = source, Semantics(weights).to(source.device)
        self.target = self._features(target)
        self.before = max(kid(self._features(source), self.target), 1e-9)

    @torch.no_grad()
    def _features(self, x: Tensor) -> Tensor:
        size = [round(side * min(SHORT_SIDE / min(x.shape[2:]), 1)) for side in x.shape[2:]]
        return torch.cat([self.network(resize_image((part + 1) / 2, 3, size)) for part in x.split(8)]).cpu()

    def __call__(self, made: Tensor) -> Figures:
        left = min(max(kid(self._features(made.nan_to_num()), self.target) / self.before, 0), 2)
        kept = (
            torch.cat(list(map(structure_kept, self.source.split(4), made.split(4), strict=True)))
            .mean()
            .nan_to_num()
            .item()
        )
        return {"kid_left": left, "structure_kept": kept, "score": 1 - left / 2 - max(LEAST_STRUCTURE - kept, 0)}


class Best:
    """The figures go to the run's log, and the best weights among its state, so both outlive a kill."""

    def __init__(self, run: Run, generator: Generator, figures: Callable[[], Figures]) -> None:
        self.run, self.generator, self.figures = run, generator, figures
        self.file = run.folder / "state-best.safetensors"

    def _stored(self) -> Figures:
        return json.loads(read_metadata(self.file)["figures"]) if self.file.exists() else {"score": -torch.inf}

    def look(self, step: int) -> float:
        figures = self.figures()
        shown = {name: round(value, 5) for name, value in figures.items() if name != "score"}
        self.run.record({"stage": "held out", "step": step, "losses": shown})
        if figures["score"] >= self._stored()["score"]:
            metadata = {"figures": json.dumps(figures | {"best_step": step})}
            write_whole(self.file, to_safetensors(self.generator.state_dict(), metadata))
        return figures["score"]

    def restore(self) -> Figures:
        self.generator.load_state_dict(read_tensors(self.file, unwrap=False).tensors)
        return {name: value for name, value in self._stored().items() if name != "score"}
