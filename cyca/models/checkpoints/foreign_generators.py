"""Recognising the generators of junyanz's CycleGAN and pix2pix, and of CUT, by their keys and shapes."""

from collections.abc import Iterator
from pathlib import Path

import torch
from pydantic import ValidationError

from cyca.errors import CycaError
from cyca.models.checkpoints.tensors import Tensors, chosen_prefix, describe, fill, mismatch, under
from cyca.models.generators import Generator, GeneratorShape, build_generator
from cyca.models.ops import Norm

_NORM_PARTS = {"scale": "weight", "shift": "bias", "running_mean": "running_mean", "running_var": "running_var"}
_UPSAMPLING_TAPS = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 4


def import_generator(tensors: Tensors, path: Path, key: str | None = None) -> Generator:
    weights = under(tensors, _choose_prefix(tensors, path, key))
    norm = _norm_of(weights)
    # Old PyTorch kept running statistics for instance norm, and never used them.
    unused = ("num_batches_tracked",) if norm == "batch" else ("num_batches_tracked", "running_mean", "running_var")
    weights = {name: tensor for name, tensor in weights.items() if not name.endswith(unused)}
    try:
        shape = _unet_shape(weights, norm) if "model.model.0.weight" in weights else _resnet_shape(weights, norm)
    except ValidationError as error:
        first = error.errors()[0]
        raise _refusal(path, weights, f"{' '.join(map(str, first['loc']))} {first['input']}: {first['msg']}") from None
    with torch.device("meta"):
        generator = build_generator(shape)
    own = generator.state_dict()
    layers = dict(_unet_layers(shape) if shape.family == "unet" else _resnet_layers(shape, weights))
    names = {name: _foreign_name(name, layers) for name in own}
    weights = {name: tensor for name, tensor in weights.items() if not _is_bilinear_filter(tensor)}
    if reason := mismatch({names[name]: tensor for name, tensor in own.items()}, weights):
        raise _refusal(path, weights, f"as a {shape}, {reason}")
    fill(generator, {name: weights[foreign] for name, foreign in names.items()}, path)
    return generator


def generator_prefixes(tensors: Tensors) -> list[str]:
    """Where in a file generators start: at a ResNet's 7x7 convolution, or at a U-Net's outermost one."""
    found = []
    for name, tensor in tensors.items():
        for first, kernel in ("model.1.weight", 7), ("model.model.0.weight", 4):
            prefix = name.removesuffix(first)
            if name.endswith(first) and prefix[-1:] in ("", ".") and tensor.shape[2:] == (kernel, kernel):
                nested = kernel == 7 or f"{prefix}model.model.1.model.1.weight" in tensors
                found += [prefix] if nested else []
    return found


def _choose_prefix(tensors: Tensors, path: Path, key: str | None) -> str:
    found = generator_prefixes(tensors)
    if not found:
        patchgan = {"model.0.weight", "model.2.weight", "model.5.weight"} <= tensors.keys()
        raise _refusal(path, tensors, "it looks like a discriminator; use the net_G file" if patchgan else "")
    return chosen_prefix(found, key, path, "generator")


def _refusal(path: Path, tensors: Tensors, reason: str) -> CycaError:
    return CycaError(
        f"{path} is not a generator that cyca knows. It has {describe(tensors)}{f' ({reason})' if reason else ''}. "
        "Use a cyca, CycleGAN, pix2pix or CUT generator, or export yours to ONNX."
    )


def _norm_of(weights: Tensors) -> Norm:
    if any(name.endswith(".weight") and tensor.ndim == 1 for name, tensor in weights.items()):
        return "batch"
    return "instance" if {"model.1.bias", "model.model.0.bias"} & weights.keys() else "none"


def _resnet_shape(weights: Tensors, norm: Norm) -> GeneratorShape:
    width, in_channels = weights["model.1.weight"].shape[:2]
    wide = {name: tensor for name, tensor in weights.items() if tensor.shape[2:] == (7, 7)}
    filters = {tensor.shape[2:] for name, tensor in weights.items() if name.endswith(".filt")}
    return GeneratorShape.model_validate(
        {
            "in_channels": in_channels,
            "out_channels": len(wide[max(wide, key=lambda name: (len(name), name))]),
            "width": width,
            "depth": sum(name.endswith(".conv_block.1.weight") for name in weights),
            "norm": norm,
            "blur_down": (3, 3) in filters,
            "blur_up": (4, 4) in filters,
        }
    )


def _unet_shape(weights: Tensors, norm: Norm) -> GeneratorShape:
    width, in_channels = weights["model.model.0.weight"].shape[:2]
    return GeneratorShape.model_validate(
        {
            "family": "unet",
            "in_channels": in_channels,
            "out_channels": weights.get("model.model.3.bias", torch.empty(in_channels)).numel(),
            "width": width,
            "depth": sum(tensor.ndim == 4 for tensor in weights.values()) // 2,
            "norm": norm,
        }
    )


def _resnet_layers(shape: GeneratorShape, weights: Tensors) -> Iterator[tuple[str, str]]:
    """Each of our layers with its place in their `nn.Sequential`."""
    yield "stem", "model.1"
    index = 4
    for level in range(2):
        yield f"down.{level}", f"model.{index}"
        yield f"blur.{level}", f"model.{index + 3}"
        index += 3 + shape.blur_down
    for block in range(shape.depth):
        inside = f"model.{index}.conv_block"
        dropout = f"{inside}.5.weight" not in weights
        yield f"blocks.{block}.0", f"{inside}.1"
        yield f"blocks.{block}.1", f"{inside}.{5 + dropout}"
        index += 1
    for level in range(2):
        yield f"up.{level}", f"model.{index + shape.blur_up}"
        index += 3 + shape.blur_up
    yield "head", f"model.{index + 1}"


def _unet_layers(shape: GeneratorShape) -> Iterator[tuple[str, str]]:
    yield "down.0", "model.model.0"
    yield "up.0", "model.model.3"
    for level in range(1, shape.depth):
        inside = "model.model.1.model" + ".3.model" * (level - 1)
        yield f"down.{level}", f"{inside}.1"
        yield f"up.{level}", f"{inside}.{3 if level == shape.depth - 1 else 5}"


def _foreign_name(name: str, layers: dict[str, str]) -> str:
    layer, part = name.rsplit(".", 1)
    if part in _NORM_PARTS:
        parent, index = layers[layer].rsplit(".", 1)
        return f"{parent}.{int(index) + 1}.{_NORM_PARTS[part]}"
    return f"{layers[layer]}.{'filt' if layer.startswith('blur') else part}"


def _is_bilinear_filter(tensor: torch.Tensor) -> bool:
    """CUT's fixed upsampling filter, which is bilinear interpolation."""
    return tensor.shape[1:] == (1, 4, 4) and bool((tensor == torch.outer(_UPSAMPLING_TAPS, _UPSAMPLING_TAPS)).all())
