"""Scoring images that training or adapting has seen, without running the frozen layers on them again."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cyca.data.dataset import as_stored, as_unit
from cyca.engine.feature_store import FeatureStore
from cyca.inference.predictors import Predictor
from cyca.models.checkpoints.format import ModelCheckpoint
from cyca.runtime.devices import mixed_precision

CLEAR_LEAD = 0.5  # of the best logit. Stored features are rounded, so a closer call is left to the whole network.


class Recalling(Predictor):
    """It chooses the classes that the predictor would, whatever is in the feature store."""

    def __init__(self, checkpoint: ModelCheckpoint, predictor_of: Callable[[ModelCheckpoint], Predictor]) -> None:
        model = copy.deepcopy(checkpoint.network).eval()  # the predictor rewrites the weights
        self.whole = predictor_of(checkpoint)
        self.card, self.device, self.prepare = self.whole.card, self.whole.device, self.whole.prepare  # type: ignore[method-assign]
        model.on(self.device).freeze(0)
        self.store = FeatureStore(model)

    def expect(self, images: int) -> None:
        self.whole.expect(images)

    @torch.no_grad()
    def run(self, pixels: Tensor, variant: Any = None, contexts: Any = ()) -> Tensor:
        preprocessing, store = self.card.preprocessing, self.store
        x = pixels.permute(0, 3, 1, 2) if pixels.is_floating_point() else preprocessing.to_unit(pixels)
        probabilities, left = torch.empty(len(x), len(self.card.classes)), torch.ones(len(x), dtype=torch.bool)
        with mixed_precision(self.device):
            found = store.find(as_unit(as_stored(x, preprocessing.input_range)))
            if known := [index for index, one in enumerate(found) if one is not None]:
                logits = store.model.trained_forward(store.stacked(found))[1].cpu()
                best, second = logits.topk(2).values.T
                probabilities[known], left[known] = logits.softmax(1), ~(best - second > CLEAR_LEAD)
        if left.any():
            probabilities[left] = self.whole.run(pixels[left]).cpu()
        return probabilities
