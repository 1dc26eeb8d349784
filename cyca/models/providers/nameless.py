"""Networks that no name describes: a transformers config builds one, and a black box brings its own."""

import math

from cyca.models.backbones import UsualInput
from cyca.models.providers.builtin import segmenters_in as segmenters_in
from cyca.models.segmenter import scaled
from cyca.models.small import Size

PRETRAINED = True
CLASSIFIERS: dict[str, str] = {}


def knows(name: str) -> bool:
    return False


def usual_input(name: str) -> UsualInput:
    return UsualInput((224, 224))


def window_size(name: str, frame: Size, most_pixels: int, wanted: Size | None = None) -> Size:
    """Many networks need sides that can be halved five times."""
    return wanted or scaled(frame, min(math.prod(frame), most_pixels), 32, 1)
