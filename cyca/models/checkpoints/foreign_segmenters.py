"""Recognising torchvision's FCN and DeepLabV3."""

from pathlib import Path

from cyca.errors import CycaError
from cyca.models.backbones import Architecture
from cyca.models.checkpoints.tensors import Tensors, chosen_prefix, describe, read_tensors, under

_FIRST_LAYERS = ("backbone.conv1.weight", "backbone.0.0.weight")


def segmenter_prefixes(tensors: Tensors) -> list[str]:
    prefixes = [name.removesuffix(first) for name in tensors for first in _FIRST_LAYERS if name.endswith(first)]
    return [
        one for one in prefixes if (last := tensors.get(f"{one}classifier.4.weight")) is not None and last.ndim == 4
    ]


def recognise_segmenter(path: Path, key: str | None = None) -> tuple[Architecture, int, Tensors]:
    """The architecture that the keys point to, its number of classes, and its tensors. Loading confirms it."""
    tensors = read_tensors(path).tensors
    found = segmenter_prefixes(tensors)
    if not found:
        raise CycaError(f"{path} is not a segmenter that cyca knows. It has {describe(tensors)}. Use FCN or DeepLabV3.")
    tensors = under(tensors, chosen_prefix(found, key, path, "segmenter"))
    tensors = {
        name: one for name, one in tensors.items() if name.startswith(("backbone.", "classifier.", "aux_classifier."))
    }
    head = "deeplabv3" if "classifier.0.project.0.weight" in tensors else "fcn"
    body = "resnet101" if "backbone.layer3.22.conv1.weight" in tensors else "resnet50"
    name = "deeplabv3_mobilenet_v3_large" if _FIRST_LAYERS[1] in tensors else f"{head}_{body}"
    return Architecture(library="torchvision", name=name), len(tensors["classifier.4.weight"]), tensors
