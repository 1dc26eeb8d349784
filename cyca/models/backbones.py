"""Networks by name: built in, from timm or from torchvision. Those libraries are imported only when needed."""

import logging
import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field
from torch import nn

from cyca.errors import CycaError, UsageError, explain
from cyca.models.small import SMALL_NETWORKS, Size

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Architecture(BaseModel, frozen=True, extra="forbid"):
    library: Literal["cyca", "timm", "torchvision"]
    # A plain name: timm would take one with a colon or a slash as something to fetch.
    name: str = Field(pattern=r"^[A-Za-z0-9_.\-]{1,100}$")

    def __str__(self) -> str:
        return self.name if self.library == "cyca" else f"{self.name} ({self.library})"


def architecture_named(name: str) -> Architecture:
    """Read --arch: a built-in name, a timm name, or torchvision:NAME."""
    library, _, bare = name.strip().removeprefix("timm/").rpartition(":")
    if not library and bare.lower() in SMALL_NETWORKS:
        return Architecture(library="cyca", name=bare.lower())
    if library in ("", "timm", "torchvision") and re.fullmatch(r"[A-Za-z0-9_.\-]{1,100}", bare):
        for spelling in bare, bare.lower():
            architecture = Architecture(library="torchvision" if library == "torchvision" else "timm", name=spelling)
            if is_known(architecture):
                return architecture
    raise UsageError(
        f"--arch: there is no {name!r}. Choose from {', '.join(SMALL_NETWORKS)}, or a timm name like resnet18."
    )


def is_known(architecture: Architecture) -> bool:
    if architecture.library == "cyca":
        return architecture.name in SMALL_NETWORKS
    if architecture.library == "torchvision":
        import torchvision

        return architecture.name in torchvision.models.list_models()
    import timm

    try:
        return timm.is_model(architecture.name) and timm.get_pretrained_cfg(architecture.name) is not None
    except RuntimeError:  # an unknown tag
        return False


def usual_input(architecture: Architecture) -> tuple[int, Size | None, tuple[float, ...], tuple[float, ...]]:
    """The channels, size, mean and deviation that a network is usually trained with."""
    if architecture.library == "cyca":
        small = SMALL_NETWORKS[architecture.name]
        return small.channels, small.size, (small.mean,) * small.channels, (small.std,) * small.channels
    if architecture.library == "torchvision":
        return 3, (224, 224), IMAGENET_MEAN, IMAGENET_STD
    config = timm_config(architecture)
    return 3, config.input_size[1:], config.mean, config.std


def input_size(architecture: Architecture, native: Size) -> Size:
    """A size for a new model: near the images' own, within what the network is made for."""
    usual = usual_input(architecture)[1]
    if architecture.library == "cyca":
        scale = min(max(max(native), 32), 64) / max(native)
        return usual or (max(round(native[0] * scale / 8), 1) * 8, max(round(native[1] * scale / 8), 1) * 8)
    assert usual is not None
    patch = re.search(r"^vit_.*_patch(\d+)", architecture.name)
    if not patch and architecture.library == "timm" and timm_config(architecture).fixed_input_size:
        return usual
    unit = int(patch[1]) if patch else 32
    side = round(min(max(max(native), 112), 224 if patch else usual[0]) / unit) * unit
    return side, side


def timm_config(architecture: Architecture) -> Any:
    import timm

    return timm.get_pretrained_cfg(architecture.name)


def build_network(
    architecture: Architecture, classes: int, channels: int, size: Size, weights: bool | Path = False, **options: Any
) -> nn.Module:
    """`weights` is True for pretrained ones from the hub, or a local file of them."""
    if architecture.library == "cyca":
        return SMALL_NETWORKS[architecture.name].build(classes, channels, size)
    if architecture.library == "torchvision":
        import torchvision

        if weights:
            raise UsageError("--arch: pretrained backbones come from timm. Drop 'torchvision:' from the name.")
        # Its other models download a backbone unless they are told not to.
        if "weights_backbone" not in options and architecture.name not in torchvision.models.list_models(
            torchvision.models
        ):
            raise UsageError(f"--arch: {architecture} is no classifier. Choose another.")
        return torchvision.models.get_model(architecture.name, num_classes=classes, **options)
    import timm

    if timm_config(architecture).fixed_input_size:
        options["img_size"] = size
    if isinstance(weights, Path):
        options["pretrained_cfg_overlay"] = {"file": os.fspath(weights), "custom_load": False}
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return timm.create_model(architecture.name, bool(weights), num_classes=classes, in_chans=channels, **options)
    except Exception as error:
        if not weights:
            raise CycaError(
                f"{architecture} cannot be built for {size[1]}x{size[0]} images: {explain(error)}"
            ) from None
        if isinstance(weights, Path):
            raise CycaError(
                f"--weights: {weights} does not hold timm's weights for {architecture.name}: {explain(error)}"
            ) from None
        raise CycaError(
            f"Cannot download the weights of {architecture.name} ({explain(error)}). Fetch model.safetensors from "
            f"https://huggingface.co/{timm_config(architecture).hf_hub_id or 'timm'} and add --weights "
            "model.safetensors, "
            "or use --arch compact, which needs no download."
        ) from None
