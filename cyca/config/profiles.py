"""How much work a run can afford. Recipes go by these budgets and never by the device, which only picks the default."""

import math
from dataclasses import dataclass, field
from typing import Any


def _size(default: object, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Profile:
    """The defaults are what a few CPU cores get through in minutes."""

    # That is a ResNet's last stage, or two blocks of a small ViT.
    trained_gmacs: float = _size(0.85, "GMACs at the end of a pretrained classifier that are trained")
    head_only_gmacs: float = _size(2.5, "GMACs of a classifier above which the default `adapt` only fits its head")
    caches_features: bool = _size(True, "Whether frozen layers see a few cached views of each image, not new ones")
    window_pixels: int = _size(180_000, "Pixels at which a new segmenter's backbone sees a frame")  # 480x360 just fits
    detail_pixels: int = _size(2**20, "Pixels at which its decoder sees a frame, if the backbone is a ViT")
    trained_macs_per_pixel: float = _size(125_000, "MACs a pixel up to which a segmenter is not frozen")  # a U-Net
    crop_pixels: float = _size(224**2, "Pixels of such a segmenter's training crops")
    pseudo_labelled_images: int = _size(300, "Target frames that a segmenter's teachers label")
    taught_images: int = _size(3000, "Target images that foundation models label, beside a third as many of the source")
    paper_generator: str = _size("resnet", "The generator of the papers' recipes on photos")
    paper_generator_steps: int = _size(2000, "Its steps")
    translator_steps: int = _size(1, "The steps of other generators, as a multiple of the recipe's")
    semantic_photos: int = _size(1, "Photos of each batch that get the semantic loss, where 0 is all")
    annotated_photos: int = _size(200, "Photos of each domain whose regions are known at one time")


PROFILES = {
    "cpu": Profile(),
    "mps": Profile(head_only_gmacs=math.inf, window_pixels=2**18, annotated_photos=50_000),
    "cuda": Profile(
        trained_gmacs=3.0,
        head_only_gmacs=math.inf,
        window_pixels=2**19,
        detail_pixels=2**22,
        trained_macs_per_pixel=math.inf,
        crop_pixels=math.inf,
        caches_features=False,
        pseudo_labelled_images=10_000,
        taught_images=8000,
        paper_generator="resnet9",
        paper_generator_steps=100_000,
        translator_steps=10,
        semantic_photos=0,
        annotated_photos=50_000,
    ),
}
