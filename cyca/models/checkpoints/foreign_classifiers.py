"""Recognising other people's classifiers. A marker key names a family, and a strict match of all shapes confirms it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from cyca.errors import CycaError
from cyca.models.backbones import Architecture, build_network, is_known, usual_input
from cyca.models.checkpoints.foreign_generators import generator_prefixes
from cyca.models.checkpoints.tensors import Stored, Tensors, chosen_prefix, describe, mismatch, read_tensors, under
from cyca.models.small import Size

_ANY_CLASSES = 7919  # stands for the number of classes while shapes are compared

# Their layers, in the order of ours that have weights.
_DIGIT_NETWORKS = (
    ("lenet", "conv_params.0 conv_params.3 fc_params classifier.2"),
    ("lenet", "encoder.0 encoder.3 fc1 fc2"),
    (
        "dtn",
        "conv_params.0 conv_params.1 conv_params.4 conv_params.5 conv_params.8 conv_params.9 fc_params.0 "
        "fc_params.1 classifier.2",
    ),
    ("convnet", "conv1 conv2 fc1 fc2 fc3"),
)


def _names(library: str, *parts: str) -> list[Architecture]:
    spellings = itertools.product(*(part.split("|") for part in parts))
    return [Architecture.model_validate({"library": library, "name": "".join(name)}) for name in spellings]


_FAMILIES = {
    "layer1.0.conv1.weight": _names("timm", "resnet", "18|34|50|101|152|26|18d|34d|50d")
    + _names("timm", "resnext50_32x4d|resnext101_32x8d|resnext101_64x4d|wide_resnet50_2|wide_resnet101_2|seresnet50"),
    "features.denseblock1.denselayer1.conv1.weight": _names("torchvision", "densenet", "121|161|169|201"),
    "classifier.6.weight": _names("torchvision", "vgg", "11|13|16|19", "|_bn") + _names("torchvision", "alexnet"),
    "pre_logits.fc1.weight": _names("timm", "vgg", "11|13|16|19", "|_bn"),
    "features.0.0.weight": _names("torchvision", "mobilenet_v", "2|3_small|3_large")
    + _names("torchvision", "efficientnet_", "b0|b1|b2|b3|b4|b5|b6|b7|v2_s|v2_m|v2_l")
    + _names("torchvision", "convnext_", "tiny|small|base|large")
    + _names("torchvision", "swin_", "|v2_", "t|s|b"),
    "stage2.0.branch1.0.weight": _names("torchvision", "shufflenet_v2_x", "0_5|1_0|1_5|2_0"),
    "class_token": _names("torchvision", "vit_", "b|l", "_16|_32"),
    "conv_stem.weight": _names("timm", "|tf_", "efficientnet_b", "0|1|2|3|4|5")
    + _names("timm", "|tf_", "efficientnetv2_", "s|m")
    + _names("timm", "mobilenetv", "2_100|3_small_050|3_small_100|3_large_100|4_conv_small|4_conv_medium"),
    "cls_token": _names("timm", "vit_", "tiny|small|base|large", "_patch16_224")
    + _names("timm", "vit_", "small|base", "_patch32_224|_patch8_224|_patch14_dinov2|_patch14_reg4_dinov2"),
    "stages.0.blocks.0.conv_dw.weight": _names(
        "timm", "convnext|convnextv2", "_atto|_femto|_pico|_nano|_tiny|_small|_base|_large"
    ),
    "layers.0.blocks.0.attn.relative_position_bias_table": _names(
        "timm", "swin_", "tiny|small|base", "_patch4_window7_224"
    ),
    "Mixed_5b.branch1x1.conv.weight": _names("timm", "inception_v3"),
}


@dataclass(frozen=True)
class Recognised:
    architecture: Architecture
    channels: int
    classes: int
    size: Size | None  # where the weights fix it
    tensors: Tensors  # under our names
    original_names: dict[str, str]


def recognise_classifier(
    path: Path, architecture: Architecture | None = None, key: str | None = None, head: Path | None = None
) -> list[Recognised]:
    """Every architecture that the weights fit. Some differ only in what a file cannot show, such as padding."""
    stored = _with_head(read_tensors(path), path, head)
    found = classifiers_in(stored, architecture)
    if not found and generator_prefixes(stored.tensors):
        raise CycaError(f"{path} is a generator, and this needs a classifier. Generators are for `cyca translate`.")
    if not found:
        hint = (
            f"It is no {architecture}."
            if architecture
            else "For another timm or torchvision network, name it with --arch."
        )
        raise CycaError(f"{path} is not a classifier that cyca knows. It has {describe(stored.tensors)}. {hint}")
    return found[chosen_prefix(found, key, path, "classifier")]


def classifiers_in(stored: Stored, architecture: Architecture | None) -> dict[str, list[Recognised]]:
    """By the prefix of their keys."""
    found = {}
    for prefix in _prefixes(stored.tensors):
        part = Stored(
            under(stored.tensors, prefix),
            {},
            {name.removeprefix(prefix): old for name, old in stored.keys.items() if name.startswith(prefix)},
        )
        if fits := [*_digit_networks(part), *_library_networks(part, architecture)]:
            found[prefix] = fits
    return found


def _with_head(stored: Stored, path: Path, head: Path | None) -> Stored:
    """A common ADDA port keeps its encoder and its classifier in two files."""
    if head is None and "encoder.0.weight" in stored.tensors and "fc2.weight" not in stored.tensors:
        raise CycaError(f"{path} holds an encoder alone. Name its classifier's file with --head.")
    if head is None:
        return stored
    other = read_tensors(head)
    return Stored(stored.tensors | other.tensors, {}, stored.keys | other.keys)


def _prefixes(tensors: Tensors) -> list[str]:
    """Wrappers such as Lightning's put a few names in front of every key."""
    prefixes = {
        "".join(f"{part}." for part in name.split(".")[:depth]): None
        for name in tensors
        for depth in range(min(name.count("."), 4))
    }
    return list(prefixes)[:2000]


@functools.lru_cache(64)
def _outline(architecture: Architecture, channels: int, size: Size) -> Tensors:
    with torch.device("meta"):
        return build_network(architecture, _ANY_CLASSES, channels, size).state_dict()


def _digit_networks(part: Stored) -> Iterator[Recognised]:
    for name, layers in _DIGIT_NETWORKS:
        theirs = layers.split()
        if all(f"{layer}.weight" in part.tensors for layer in theirs):
            architecture, channels = Architecture(library="cyca", name=name), _channels(part.tensors)
            size = usual_input(architecture)[1]
            assert size is not None
            outline = _outline(architecture, channels, size)
            layer_of = dict(zip(dict.fromkeys(key.split(".")[0] for key in outline), theirs, strict=True))
            names = {key: f"{layer_of[key.split('.')[0]]}.{key.split('.')[1]}" for key in outline}
            yield from _fit(architecture, channels, size, outline, names, part)


def _library_networks(part: Stored, given: Architecture | None) -> Iterator[Recognised]:
    tensors = part.tensors
    families = [member for marker, family in _FAMILIES.items() if marker in tensors for member in family]
    channels, size = _channels(tensors), _size_of_positions(tensors)
    for architecture in families if given is None else [given]:
        with contextlib.suppress(CycaError):
            if not is_known(architecture):
                continue
            outline = _outline(architecture, channels, size or usual_input(architecture)[1] or (32, 32))
            # People often put dropout before a new head, which turns fc.weight into fc.1.weight.
            spare = [name for name in tensors if name not in outline]
            moved = {name.rsplit(".", 1)[-1]: name for name in spare} if len(spare) == 2 else {}
            names = {
                name: moved.get(name.rsplit(".", 1)[-1], name)
                if name not in tensors and _ANY_CLASSES in tensor.shape
                else name
                for name, tensor in outline.items()
            }
            yield from _fit(architecture, channels, size, outline, names, part)


def _fit(
    architecture: Architecture, channels: int, size: Size | None, outline: Tensors, names: dict[str, str], part: Stored
) -> Iterator[Recognised]:
    # Files from before PyTorch 0.4.1 do not count batches.
    theirs = {name: torch.tensor(0) for name in names.values() if name.endswith("num_batches_tracked")} | part.tensors
    head = next((names[name] for name, tensor in outline.items() if tensor.shape[:1] == (_ANY_CLASSES,)), "")
    if head not in theirs or theirs[head].ndim == 0:
        return
    classes = len(theirs[head])
    expected = {
        names[name]: tensor.new_empty([classes if side == _ANY_CLASSES else side for side in tensor.shape])
        for name, tensor in outline.items()
    }
    if mismatch(expected, theirs) is None:
        originals = {name: part.keys.get(foreign, foreign) for name, foreign in names.items()}
        renamed = {name: original for name, original in originals.items() if name != original}
        yield Recognised(
            architecture, channels, classes, size, {name: theirs[foreign] for name, foreign in names.items()}, renamed
        )


def _channels(tensors: Tensors) -> int:
    """Depthwise convolutions have one input too, so only the usual first layers are asked."""
    first = ("conv1", "conv_params.0", "encoder.0", "conv_stem", "patch_embed.proj", "stem.0")
    return (
        1 if any(f"{name}.weight" in tensors and tensors[f"{name}.weight"].shape[1:2] == (1,) for name in first) else 3
    )


def _size_of_positions(tensors: Tensors) -> Size | None:
    positions, patches = tensors.get("pos_embed"), tensors.get("patch_embed.proj.weight")
    if positions is None or patches is None or positions.ndim != 3 or patches.ndim != 4:
        return None
    side = math.isqrt(positions.shape[1]) * patches.shape[2]
    return side, side
