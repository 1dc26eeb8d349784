"""Recognising segmentation_models_pytorch's state dicts. Keys name the decoder, and shapes give its arguments."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from cyca.models.backbones import Architecture
from cyca.models.checkpoints.recognition import Recognised, family
from cyca.models.checkpoints.tensors import Tensors, mismatch, under

_HEAD = "segmentation_head.0.weight"
_PARTS = "encoder.", "decoder.", "segmentation_head.", "classification_head."
# Each class's layers whose widths are its arguments. The first one marks it, where no earlier class's does.
DECODERS: dict[str, dict[str, str]] = {
    "MAnet": {"center.top_conv": "decoder_pab_channels", "blocks.{}.conv1.0": "decoder_channels"},
    "Unet": {"blocks.{}.conv1.0": "decoder_channels"},
    "UnetPlusPlus": {"blocks.x_0_{}.conv1.0": "decoder_channels"},
    "Linknet": {"blocks.{}.block.0.0": ""},
    "FPN": {"p5": "decoder_pyramid_channels", "seg_blocks.0.block.0.block.0": "decoder_segmentation_channels"},
    "DeepLabV3": {"aspp.project.0": "decoder_channels"},
    "DeepLabV3Plus": {"aspp.0.project.0": "decoder_channels"},
    "UPerNet": {"fusion_block.0": "decoder_channels"},
    "PSPNet": {"conv.0": "psp_out_channels"},
    "Segformer": {"fuse_stage.0": "decoder_segmentation_channels"},
}
# A key that marks a family of encoders, and its members.
_ENCODERS = {
    "layer1.0.conv1.weight": "resnet{18|34|50|101|152} resnext{50_32x4d|101_32x4d|101_32x8d} "
    "se_resnet{50|101|152} se_resnext{50|101}_32x4d",
    "_conv_stem.weight": "efficientnet-b{0|1|2|3|4|5|6|7}",
    "conv_stem.weight": "timm-efficientnet-b{0|1|2|3|4|5|6|7}",
    "features.0.0.weight": "mobilenet_v2",
    "features.0.weight": "vgg{11|13|16|19}{|_bn}",
    "features.conv0.weight": "densenet{121|161|169|201}",
    "patch_embed1.proj.weight": "mit_b{0|1|2|3|4|5}",
    "block1.skip.weight": "xception",
    "model.layer1.0.conv1.weight": "tu-resnet{18|34|50|101|152|18d|34d|50d} tu-{|se}resnext50_32x4d",
    "model.conv_stem.weight": "tu-efficientnet_b{0|1|2|3|4|5} tu-tf_efficientnetv2_{s|m} "
    "tu-mobilenetv{2_100|3_small_100|3_large_100}",
    "model.stem_0.weight": "tu-convnext{|v2}_{atto|femto|pico|nano|tiny|small|base}",
}
_EARLIER_DEEPLAB = {"decoder.0.": "decoder.aspp.", "decoder.1.": "decoder.conv.", "decoder.2.": "decoder.bn."}


def segmenters_in(tensors: Tensors) -> dict[str, Tensors]:
    prefixes = [name.removesuffix(_HEAD) for name in tensors if name.endswith(_HEAD) and tensors[name].ndim == 4]
    return {
        prefix: {name: tensor for name, tensor in under(tensors, prefix).items() if name.startswith(_PARTS)}
        for prefix in prefixes
    }


def recognise(tensors: Tensors, given: str | None) -> list[Recognised]:
    originals = {present_name(name): name for name in tensors}
    tensors = {name: tensors[original] for name, original in originals.items()}
    decoder = next((name for name, layers in DECODERS.items() if _widths(tensors, next(iter(layers)))), None)
    if decoder is None:
        return []
    options, renamed = _options(decoder, tensors), {new: old for new, old in originals.items() if new != old}
    # The first layer has the fewest inputs, but for depthwise ones.
    inputs = [one.shape[1] for one in under(tensors, "encoder.").values() if one.ndim == 4 and one.shape[2] > 1]
    channels = min((count for count in inputs if 1 < count < 16), default=1)

    def fits(name: str) -> Iterator[Recognised]:
        architecture, outputs = Architecture(library="smp", name=name, config=options), len(tensors[_HEAD])
        provider: Any = architecture.provider
        with contextlib.suppress(ValueError, RuntimeError, AssertionError):  # not every pair can be built
            outline = provider.knows(name) and provider.outline(name, channels, outputs, options)
            if outline and mismatch(outline.state_dict(), tensors) is None:
                yield Recognised(architecture, channels, outputs, None, tensors, renamed)

    if given:
        return list(fits(given))
    encoders = (one for marker, names in _ENCODERS.items() if f"encoder.{marker}" in tensors for one in family(names))
    for first in (found for encoder in encoders for found in fits(f"{decoder}-{encoder}")):
        name = first.architecture.name  # timm's ports from TensorFlow have the same shapes, and pad otherwise
        return [first, *(fits(name.replace("-tu-", "-tu-tf_")) if "-tu-" in name else ())]
    return []


def present_name(name: str) -> str:
    start = name[: len("decoder.0.")]
    return _EARLIER_DEEPLAB.get(start, start) + name.removeprefix(start)


def _widths(tensors: Tensors, layer: str) -> list[int]:
    """Of one layer of the decoder, or of those that are numbered at {}."""
    keys = (f"decoder.{layer.format(index)}.weight" for index in range(5 if "{}" in layer else 1))
    return [len(tensors[key]) for key in itertools.takewhile(lambda key: key in tensors and tensors[key].ndim, keys)]


def _options(decoder: str, tensors: Tensors) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for layer, argument in DECODERS[decoder].items():
        if (widths := _widths(tensors, layer)) and "{}" in layer:
            options |= {"encoder_depth": len(widths)} | ({argument: widths} if argument else {})
        elif widths:
            options[argument] = widths[0]
    keys = under(tensors, "decoder.")
    if any(".cSE." in key for key in keys):
        options["decoder_attention_type"] = "scse"
    if "encoder_depth" in options and not any(re.match(r"blocks\..*running_mean", key) for key in keys):
        options["decoder_use_norm"] = False
    if decoder == "FPN" and tensors[_HEAD].shape[1] != options.get("decoder_segmentation_channels"):
        options["decoder_merge_policy"] = "cat"
    if (scores := tensors.get("classification_head.3.weight")) is not None and scores.ndim:
        options["aux_params"] = {"classes": len(scores)}
    return options
