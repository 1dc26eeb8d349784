"""Any image classifier as a `TaskModel`.

Libraries name and nest their layers differently, so the network is left as it is, under its own keys. Hooks read the
features at its last linear layer, and cut it in two at a block through which everything passes.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cyca.config.profiles import Profile
from cyca.errors import CycaError
from cyca.models.attention import fast_attention
from cyca.models.base import Preprocessing, TaskModel, trace_work
from cyca.models.hooks import before, input_of

AFTER_STEM_MACS = 1e9 * Profile.trained_gmacs  # so that a model and its fine-tuned form have the same stem


class Classifier(TaskModel):
    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__(network, preprocessing)
        self._cut: str | None = None
        self._stem: tuple[str | None, list[nn.Module], float] = None, [], 0  # an earlier cut, and what lies before it
        self._head = ""

    def forward(self, x: Tensor) -> Tensor:
        with fast_attention(x):
            return self.network(self.standardise(x))

    def _name_of(self, wanted: nn.Module) -> str:
        return next(name for name, module in self.network.named_modules() if module is wanted)

    @property
    def head(self) -> nn.Module:
        if not self._head:
            linear = [
                module for module, _ in trace_work(self.network, self.example(1)) if isinstance(module, nn.Linear)
            ]
            if not linear:
                raise CycaError("cyca can only train networks that end in a linear layer. Choose another --arch.")
            self._head = self._name_of(linear[-1])
        return self.network.get_submodule(self._head)

    def freeze(self, trained_macs: float) -> None:
        if trained_macs < AFTER_STEM_MACS and self._cut is None:
            self._freeze(AFTER_STEM_MACS)
        if self._cut and not self._stem[0]:
            self._stem = self._cut, self._frozen, self.frozen_macs
        self._freeze(trained_macs)

    @property
    def can_thaw(self) -> bool:
        return self._stem[0] not in (None, self._cut)

    def thaw(self) -> None:
        """Let all that follows the stem be trained."""
        self._cut, self._frozen, self.frozen_macs = self._stem
        for module in set(self.network.modules()) - set(self._frozen):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(True)

    def _freeze(self, trained_macs: float) -> None:
        x, head, first = self.example(2), self.head, self._cut
        *order, (_, total) = trace_work(self.network, x[:1])
        if total <= trained_macs:
            return
        self.eval()
        with torch.no_grad():
            expected = self(x)
            for position, (module, done) in enumerate(order):
                self._cut = self._name_of(module)
                # Cuts lie between blocks, not inside them.
                whole = module is head or (next(module.children(), None) is not None and self._cut.count(".") <= 3)
                if (total - done <= trained_macs or module is head) and whole and self._gives(x, expected):
                    later = {module for module, _ in order[position:]} | set(module.modules())
                    later |= {inner for outer in later for inner in outer.modules()}
                    self._frozen = [module for module in self.network.modules() if module not in later]
                    for frozen in self._frozen:
                        for parameter in frozen.parameters(recurse=False):
                            parameter.requires_grad_(False)
                    self.frozen_macs = done
                    return
        self._cut = first

    def _gives(self, x: Tensor, expected: Tensor) -> bool:
        """False where something, such as a skip connection, goes around the cut."""
        try:
            return torch.allclose(
                self.trained_forward(self.frozen_forward(x))[1], expected, rtol=1e-2, atol=1e-2 * float(expected.std())
            )
        except RuntimeError, IndexError, AttributeError, TypeError, ValueError:
            return False

    def frozen_forward(self, x: Tensor) -> Tensor:
        return x if self._cut is None else self._up_to(self._cut, lambda: self(x))

    def stem(self, x: Tensor) -> Tensor:
        return self._up_to(self._stem[0], lambda: self(x)) if self._stem[0] else self.frozen_forward(x)

    def after_stem(self, x: Tensor) -> Tensor:
        if (start := self._stem[0]) is None or (end := self._cut) is None or start == end:
            return x
        return self._up_to(end, lambda: self._from(start, x))

    @property
    def stem_macs(self) -> float:
        return self._stem[2] or self.frozen_macs

    def stem_modules(self) -> list[nn.Module]:
        return self._stem[1] or self._frozen

    def _up_to(self, cut: str, run: Callable[[], object]) -> Tensor:
        with torch.no_grad():
            return input_of(self.network.get_submodule(cut), run)

    def _from(self, cut: str, x: Tensor) -> tuple[Tensor, Tensor]:
        # One blank image takes the frozen layers' route, and `x` replaces it at the cut.
        with before(self.network.get_submodule(cut), lambda _, inputs: (x, *inputs[1:])):
            return self.read(self.mean.expand(1, -1, *self.preprocessing.size))

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features: list[Tensor] = []
        with before(self.head, lambda _, inputs: features.append(inputs[0])):
            logits = self(x)
        return features[-1].flatten(1), logits.float()

    def trained_forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self._cut is None:
            return self.read(x)
        if self._cut == self._head:
            return x.flatten(1), self.head(x).float()
        return self._from(self._cut, x)
