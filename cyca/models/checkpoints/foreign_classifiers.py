"""Recognising other people's classifiers. A marker key names a family, and a strict match of all shapes confirms it."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from cyca.config.options import MAX_BANDS
from cyca.config.registry import PROVIDERS
from cyca.errors import CycaError
from cyca.io.files import as_path
from cyca.io.hub_models import CONFIG
from cyca.models.backbones import Architecture
from cyca.models.checkpoints.foreign_generators import generator_prefixes
from cyca.models.checkpoints.recognition import Recognised, family
from cyca.models.checkpoints.spec import ModelSpec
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


def recognise_classifier(spec: ModelSpec) -> list[Recognised]:
    """Every architecture that the weights fit. Some differ only in what a file cannot show, such as padding."""
    path, architecture = spec.path, spec.architecture
    stored = _with_head(read_tensors(path), path, as_path(spec.head) if spec.head else None)
    found = classifiers_in(stored, architecture)
    if not found and generator_prefixes(stored.tensors):
        raise CycaError(f"{path} is a generator, and this needs a classifier. Generators are for `cyca translate`.")
    if not found:
        hint = (
            f"It is no {architecture}."
            if architecture
            else "For another timm or torchvision network, name it with --arch."
        )
        hint += " To go by its config, name its folder." * (path.parent / CONFIG).is_file()
        raise CycaError(f"{path} is not a classifier that cyca knows. It has {describe(stored.tensors)}. {hint}")
    return found[chosen_prefix(found, spec.key, path, "classifier")]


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
        return architecture.provider.build(architecture.name, _ANY_CLASSES, channels, size).state_dict()


def _digit_networks(part: Stored) -> Iterator[Recognised]:
    for name, layers in _DIGIT_NETWORKS:
        theirs = layers.split()
        if all(f"{layer}.weight" in part.tensors for layer in theirs):
            architecture, channels = Architecture(library="cyca", name=name), _channels(part.tensors)
            size = architecture.usual_input.size
            assert size is not None
            outline = _outline(architecture, channels, size)
            layer_of = dict(zip(dict.fromkeys(key.split(".")[0] for key in outline), theirs, strict=True))
            names = {key: f"{layer_of[key.split('.')[0]]}.{key.split('.')[1]}" for key in outline}
            yield from _fit(architecture, channels, size, outline, names, part)


def _library_networks(part: Stored, given: Architecture | None) -> Iterator[Recognised]:
    tensors = part.tensors
    marked = ((library, *entry) for library in PROVIDERS for entry in PROVIDERS.load(library).CLASSIFIERS.items())
    families = [
        Architecture(library=library, name=name)
        for library, marker, names in marked
        if marker in tensors
        for name in family(names)
    ]
    channels, size = _channels(tensors), _size_of_positions(tensors)
    for architecture in families if given is None else [given]:
        with contextlib.suppress(CycaError):
            if not architecture.provider.knows(architecture.name):
                continue
            outline = _outline(architecture, channels, size or architecture.usual_input.size or (32, 32))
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
    weights = (tensors[f"{name}.weight"] for name in first if f"{name}.weight" in tensors)
    return next((weight.shape[1] for weight in weights if weight.ndim == 4 and weight.shape[1] <= MAX_BANDS), 3)


def _size_of_positions(tensors: Tensors) -> Size | None:
    positions, patches = tensors.get("pos_embed"), tensors.get("patch_embed.proj.weight")
    if positions is None or patches is None or positions.ndim != 3 or patches.ndim != 4:
        return None
    side = math.isqrt(positions.shape[1]) * patches.shape[2]
    return side, side
