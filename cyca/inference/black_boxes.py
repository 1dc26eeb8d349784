"""Models that can be run but not trained, as a network from standardised NCHW images to logits."""

import contextlib
import itertools
import logging
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from cyca.config.options import refuse_unused
from cyca.errors import CycaError, UsageError, explain, is_out_of_memory
from cyca.inference.programs import Program, open_program
from cyca.io.hub_models import CONFIG
from cyca.models.backbones import Architecture
from cyca.models.checkpoints.format import kind_by_outputs, kind_of
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.folders.base import Opened, Stated
from cyca.models.folders.files import stated_in
from cyca.models.small import Size

log = logging.getLogger(__name__)
_SIZES = [(side, side) for side in (224, 32, 28, 64, 96, 128, 256, 299)]  # tried where a file does not say
_SCORES = re.compile(r"logit|prob|softmax|score", re.IGNORECASE)
RAW_PIXELS = {"mean": (0.0,), "std": (1 / 255,)}


class BlackBox(nn.Module):
    """A classifier. `open_black_box` finds these attributes by running it."""

    job = "classify images", "a classifier", "no output has a float for each class"  # for messages
    batch: int | None = None  # where it takes no other
    output = ""
    gives_probabilities = False

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program, shape = program, program.shape
        self.is_nhwc = shape[3] in (1, 3) and shape[1] not in (1, 3)
        self.shape = [shape[axis] for axis in ((0, 3, 1, 2) if self.is_nhwc else range(4))]

    def arranged(self, output: Tensor, images: Tensor) -> Tensor | None:
        """With its classes along the second axis, if it can be the scores of these NCHW images."""
        sides = output.shape[1:]
        is_rows = output.is_floating_point() and len(sides) > 0 and output.numel() == len(images) * max(sides)
        return output.flatten(1).float() if is_rows else None

    def outputs(self, x: Tensor) -> dict[str, Tensor]:
        """Those that can be scores. A fixed batch is filled up with copies."""
        dtype = self.program.dtype
        x = (x if dtype.is_floating_point else x.round().clamp(0, 255)).to(dtype)
        size, parts = self.batch or len(x), []
        for part in x.split(size):
            images = part[torch.arange(size) % len(part)]
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                found = self.program.run((images.permute(0, 2, 3, 1) if self.is_nhwc else images).contiguous())
            parts.append({name: kept for name in found if (kept := self.arranged(found[name], images)) is not None})
        return {name: torch.cat([part[name] for part in parts])[: len(x)] for name in parts[0]}

    def settle(self, scores: Tensor, classes: int | None) -> int:
        """Find what the chosen output means from a sample of it, and return its number of classes."""
        self.gives_probabilities = bool(scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 5e-3)
        return scores.shape[1]

    def logits(self, scores: Tensor) -> Tensor:
        return scores.clamp(min=1e-30).log() if self.gives_probabilities else scores

    def forward(self, x: Tensor) -> Tensor:
        try:
            scores = self.outputs(x)[self.output]
        except Exception as error:  # ONNX Runtime's have no common class
            raise RuntimeError(explain(error)) from None
        return self.logits(scores)


class _AnyBox(BlackBox):
    def arranged(self, output: Tensor, images: Tensor) -> Tensor | None:
        return output if output.ndim else None


def kind_of_model(spec: ModelSpec) -> str:
    """As `kind_of`, but a program that is trusted is run to see what it gives."""
    if spec.trust and spec.is_black_box and not spec.is_onnx:
        box = _AnyBox(open_program(spec))
        with contextlib.suppress(CycaError):  # opening it as a classifier says why it does not run
            outputs = _probe(box, spec, spec.preprocessing.get("size"))[2]
            return kind_by_outputs({name: one.shape for name, one in outputs.items()}, spec.key)
    return kind_of(spec.path, spec.arch, spec.key)


def open_black_box(spec: ModelSpec, classes: int | None = None, kind: type[BlackBox] = BlackBox) -> Opened:
    """The number of `classes`, if it is known, helps to tell the scores from other outputs."""
    refuse_unused(f"{spec.ckpt}, which holds its network", arch=spec.arch, head=spec.head)
    program = open_program(spec)
    box, stated = kind(program), _stated_beside(spec.path.absolute().parent) | program.stated
    _, _, height, width = box.shape
    if height and width:
        stated |= Stated({"size": (height, width)})
    if not program.dtype.is_floating_point:
        refuse_unused(f"{spec.path}, which takes raw pixels", mean=spec.mean, std=spec.std)
        stated |= Stated(RAW_PIXELS)
    channels, size, outputs = _probe(box, spec, (stated.preprocessing | spec.preprocessing).get("size"))
    classes = len(stated.classes) if stated.classes else classes
    box.output = _chosen(outputs, spec, classes)
    architecture, count = Architecture(library="black-box", name=program.kind), box.settle(outputs[box.output], classes)
    return Opened(box, architecture, channels, count, size, stated, bool(height and width))


def _stated_beside(folder: Path) -> Stated:
    is_below = folder.name == "onnx" and not (folder / CONFIG).exists()  # as on Hugging Face
    try:
        return stated_in(folder.parent if is_below else folder)
    except CycaError as error:  # it may be some other program's config
        log.warning("Going without the config beside the model: %s", error)
        return Stated()


def _probe(box: BlackBox, spec: ModelSpec, wanted: Size | None) -> tuple[int, Size, dict[str, Tensor]]:
    """The channels and size at which it runs, and its outputs for noise."""
    (batch, channels, height, width), errors = box.shape, []
    sizes = dict.fromkeys((height or high, width or wide) for high, wide in ([wanted] if wanted else _SIZES))
    brightness = torch.tensor([0.1, 0.5, 1]).view(3, 1, 1, 1) * (1 if box.program.dtype.is_floating_point else 255)
    batches = [batch] if batch else [None, 1]  # a trace can fix the batch without saying so
    for size, depth, box.batch in itertools.product(sizes, [channels] if channels else [3, 1], batches):
        noise = torch.rand(3, depth, *size, generator=torch.Generator().manual_seed(0))
        try:
            if outputs := box.outputs(noise * brightness):
                return depth, size, outputs
            errors.append(box.job[2])
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.append(f"at {size[1]}x{size[0]}, {explain(error)[:200]}")
    raise CycaError(f"{spec.path} does not {box.job[0]} ({errors[0]}). Name {box.job[1]}, with its --size.")


def _chosen(outputs: dict[str, Tensor], spec: ModelSpec, classes: int | None) -> str:
    names = list(outputs)
    if spec.key is not None:
        names = [name for name in names if name == spec.key]
    names = [name for name in names if outputs[name].shape[1] == classes] or names
    names = list(filter(_SCORES.search, names)) or names
    if len({outputs[name].shape[1] for name in names}) != 1:
        listed = ", ".join(f"{name} ({one.shape[1]} values)" for name, one in outputs.items())
        raise UsageError(f"{spec.path} has these outputs: {listed}. Choose the classes' scores with --key.")
    if len(outputs) > 1:
        log.info("Taking the output %r of %s for its scores. --key chooses another.", names[0], spec.path)
    return names[0]
