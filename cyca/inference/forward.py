"""A task model's forward pass, in the fastest way that is accurate and that a job is long enough for."""

import contextlib
import functools

import torch
from torch import Tensor, nn

from cyca.errors import UsageError
from cyca.inference.precision import float_type
from cyca.inference.speeds import CPU, Outlay, Way, fastest_first, usual_ways, without_kernels
from cyca.models.checkpoints.format import ModelCheckpoint
from cyca.models.folding import fold_batch_norms, store_weights_as
from cyca.models.integer_layers import is_close, kernels
from cyca.runtime.kernels import kernels_wanted

# In multiply-adds, by the precision that PyTorch would use. Over so many, the compiled kernels win back their loading.
WORTH_LOADING = {"float32": 1.5e11, "bfloat16": 6e11}
COMPILING_AS_DEAR = 9  # times their loading
LEAST_IMAGES = 16  # for fewer, even counting the multiply-adds is a waste
TRIAL_WORK = 2e10  # multiply-adds, or one image: a fraction of a second


class Forward:
    def __init__(self, checkpoint: ModelCheckpoint, device: torch.device, precision: str) -> None:
        card, self.model, self.device = checkpoint.card, checkpoint.network.eval(), device
        if precision == "int8":
            raise UsageError("--precision: int8 is for generators. Choose auto, float32 or bfloat16.")
        if precision == "auto" and not card.architecture.provider.PRETRAINED and max(card.preprocessing.size) <= 128:
            precision = "float32"  # small classifiers wait for their files anyway
        if precision != "auto":
            float_type(precision, device)
        if precision == "int16" and not (kernels_wanted(device) and kernels()):
            raise without_kernels()
        self.images = 1  # how many the job has
        self.way = None if precision == "auto" else Way(precision, precision == "int16")
        self._subject = f"{card.kind}, {card.architecture}, {card.preprocessing.size}"
        self._layers = functools.cache(lambda name: kernels().CompiledLayers(getattr(torch, name)))
        self._is_settled = False
        if any(isinstance(module, nn.BatchNorm2d) for module in self.model.modules()):
            fold_batch_norms(self.model, self.model.example(1))
        self.model.on(device)

    def __call__(self, x: Tensor) -> Tensor:
        """The logits. The first batch settles the way."""
        self.way = self.way or self._choose(x[:1])
        if not self._is_settled:
            self._is_settled = True
            store_weights_as(self.model, float_type(self.way.precision, self.device))
        return self._run(self.way, x)

    def _run(self, way: Way, x: Tensor) -> Tensor:
        dtype = float_type(way.precision, self.device)
        layers = self._layers(way.precision) if way.compiled else contextlib.nullcontext()
        with layers, torch.autocast(self.device.type, dtype, dtype != torch.float32):
            return self.model(x).float()

    def _choose(self, image: Tensor) -> Way:
        plain = next(way for way in usual_ways(self.device, False) if way.precision != "int8")
        if self.device.type != "cpu" or self.images < LEAST_IMAGES or not kernels_wanted(CPU):
            return plain
        macs, loading = self.model.macs(), WORTH_LOADING[plain.precision]
        if not Outlay(loading, COMPILING_AS_DEAR * loading).is_repaid_by(self.images * macs) or not kernels():
            return plain
        count = max(int(min(TRIAL_WORK / macs, LEAST_IMAGES)), 1)
        ways = [usual_ways(CPU, True)[0], plain]
        way = fastest_first(
            self._subject, ways, lambda way: functools.partial(self._run, way, self.model.example(count))
        )[0]
        if way.compiled and is_close(self._run(way, image), self._run(Way("float32"), image)):
            return way
        self._layers.cache_clear()
        return plain
