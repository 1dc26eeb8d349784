"""How much work a run can afford. Recipes go by these budgets and never by the device, which only picks the default."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    """The defaults are what a few CPU cores get through in minutes."""

    trained_gmacs: float = 0.85  # of a pretrained classifier: a ResNet's last stage, or two blocks of a small ViT
    head_only_gmacs: float = 2.5  # above this, there is time for one view of each image, so only a head is fitted
    window_pixels: int = 180_000  # at which a new segmenter sees a frame; 480x360 just fits
    trained_macs_per_pixel: float = 50_000  # of a segmenter that is not frozen; ResNet-18 just fits
    crop_pixels: float = 224**2  # of such a segmenter's training crops
    caches_features: bool = True  # whether the frozen layers see a few views of each image, or a new one at each step
    pseudo_labelled_images: int = 600  # by a teacher
    paper_generator: str = "resnet"  # for the papers' recipes on photos
    paper_generator_steps: int = 2000
    translator_steps: int = 1  # of other generators, times the recipe's own
    semantic_photos: int = 1  # of each batch, that the labeler judges; 0 is all
    annotated_photos: int = 200  # of each domain, whose regions are known at one time


PROFILES = {
    "cpu": Profile(),
    "mps": Profile(head_only_gmacs=math.inf, window_pixels=2**18, annotated_photos=50_000),
    "cuda": Profile(
        trained_gmacs=3.0,
        head_only_gmacs=math.inf,
        window_pixels=2**19,
        trained_macs_per_pixel=math.inf,
        crop_pixels=math.inf,
        caches_features=False,
        pseudo_labelled_images=10_000,
        paper_generator="resnet9",
        paper_generator_steps=100_000,
        translator_steps=10,
        semantic_photos=0,
        annotated_photos=50_000,
    ),
}
