"""A segmenter of any kind, asked for its probabilities at several scales."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.data.labels import class_positions
from cyca.engine.feature_store import FeatureStore
from cyca.engine.method import snapshot
from cyca.inference.dense_boxes import CERTAIN
from cyca.inference.predictors import Predictor, TorchPredictor
from cyca.io.pixels import from_signed, levels_of, resize_image, type_for
from cyca.models.base import Preprocessing, TaskModel
from cyca.models.decoder import resized
from cyca.runtime.devices import mixed_precision
from cyca.selection.overlap import expected_miou
from cyca.tasks.segmentation.windows import joined, size_of_windows

SMALLER, LARGER = (0.7, 0.5, 0.35), (1.3, 1.75)  # the last fills two windows each way
LEAST_GAIN = 0.05  # of the doubt, for another scale to be believed
FRAMES_PER_BATCH = 4
SURE, SURE_BLUR, SURE_DOUBT = 0.99, 5, 0.1  # a mask of indices has no doubts, so it is given some


@dataclass(frozen=True)
class Witness:
    name: str  # for the summary
    network: Callable[[Tensor], Tensor]  # from images in 0..1, at the size of `preprocessing`, to logits on the CPU
    preprocessing: Preprocessing
    scale: float = 1.0  # at which the target's things look most like those that it knows

    @property
    def passes(self) -> int:
        """Through the network, for each frame."""
        return 1 + (self.scale != 1) * (4 if self.scale > 1 else 1)

    @torch.no_grad()
    def shares(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of the probabilities at the frame's own scale and at `scale`, and the mask at its own."""
        own = self._at(x, 1)
        shares = own if self.scale == 1 else (own + resized(self._at(x, self.scale), own.shape[2:])) / 2
        return shares, own.max(1).indices.byte()

    def speaking(self, own: list[str], classes: list[str]) -> Witness:
        """In another model's `classes`, which hold all of its `own`."""
        places = class_positions(own, classes)
        rows = torch.tensor([places.get(name, row) for row, name in enumerate(own)])

        def network(x: Tensor) -> Tensor:
            logits = self.network(x)
            return logits.new_full([len(x), len(classes), *logits.shape[2:]], -1e4).index_copy(1, rows, logits)

        return replace(self, network=network)

    @torch.no_grad()
    def scaled_to(self, frames: Tensor) -> Witness:
        """A network is surest at the scale that it was trained on. This steps that way for as long as doubt falls."""
        size, best = self._at(frames[:1], 1).shape[2:], 1.0

        def doubt(scale: float) -> float:
            shares = [F.interpolate(self._at(x, scale), size, mode="bilinear", antialias=True) for x in frames.split(1)]
            return 1 - expected_miou(torch.cat(shares), torch.cat(shares).max(1).indices)

        least = doubt(1)
        for scales in SMALLER, LARGER:
            for scale in scales if best == 1 else ():
                if (found := doubt(scale)) > (1 - LEAST_GAIN) * least:
                    break
                best, least = scale, found
        return replace(self, scale=best)

    def _at(self, x: Tensor, scale: float) -> Tensor:
        size, counts = self.preprocessing.size, (1, 1) if scale <= 1 else (2, 2)
        high, wide = (max(round(side * scale), 2) for side in size)
        x, canvas = resize_image(x, self.preprocessing.channels, (high, wide)), size_of_windows(size, counts)
        high, wide = min(high, canvas[0]), min(wide, canvas[1])
        logits = joined(
            F.pad(x, (0, canvas[1] - x.shape[3], 0, canvas[0] - x.shape[2]), "replicate"), self.network, size, counts
        )
        if scale != 1:
            logits = resized(logits, canvas)[..., :high, :wide]
        shares = logits.nan_to_num().softmax(1).contiguous()
        if shares.amax(1).min() > SURE:
            shares = F.avg_pool2d(shares, SURE_BLUR, 1, SURE_BLUR // 2, count_include_pad=False)
            return (1 - SURE_DOUBT) * shares + SURE_DOUBT / shares.shape[1]
        return shares


def witness_of(name: str, model: TaskModel, mixed: bool = True) -> Witness:
    store, device = FeatureStore(model.eval()), model.mean.device

    def network(x: Tensor) -> Tensor:
        with mixed_precision(device, mixed):
            return model.trained_forward(store.frozen_forward(x.to(device)))[1].float().cpu()

    return Witness(name, network, model.preprocessing)


@torch.no_grad()
def renormalised(model: TaskModel, frames: Tensor, mixed: bool = True) -> list[Witness]:
    """The model with the batch statistics of these frames (AdaBN; Li et al., 2016), if its encoder has any.

    A decoder's statistics alone say mostly how large each class is. New ones would force the source's areas on these.
    """
    twin = snapshot(model)
    frozen = set(twin.frozen_modules())
    norms = [one for one in twin.modules() if isinstance(one, nn.BatchNorm2d) and one not in frozen]
    if set(norms) <= set(twin.head.modules()):
        return []
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
    witness = witness_of("model, renormalised", twin, mixed)
    nn.ModuleList(norms).train()
    for batch in frames.tensor_split(max(len(frames) // FRAMES_PER_BATCH, 1)):
        witness.network(batch)
    twin.eval()
    return [witness]


def witness_in(name: str, predictor: Predictor) -> Witness:
    preprocessing = predictor.card.preprocessing

    def network(x: Tensor) -> Tensor:
        if isinstance(predictor, TorchPredictor):
            return predictor.logits(x.to(predictor.device)).cpu()
        dtype = type_for(preprocessing.input_range)
        pixels = from_signed(x.movedim(1, -1) * 2 - 1, levels_of(dtype, preprocessing.input_range), dtype)
        mask = predictor.run(pixels.contiguous()).long()  # cyca's own ONNX file gives nothing else
        return CERTAIN * F.one_hot(mask, len(predictor.card.classes)).movedim(-1, 1).float()

    return Witness(name, network, preprocessing)
