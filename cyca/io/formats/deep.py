"""AVIF, JPEG 2000 and JPEG XL, which state their own depth. Pillow would cut it to 8 bits."""

import io
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags

from cyca.io.formats.image import (
    QUALITY,
    Image,
    check_size,
    check_still,
    full_range,
    image_of,
    rescaled,
    unreadable,
)

_CODECS = {"avif": "avif", "jpeg2000": "jpeg2k", "jpegxl": "jpegxl"}
_KEPT = {"avif": ("primaries", "transfer"), "jpeg2000": ("codecformat",), "jpegxl": ()}
_LOSSY_LEVELS = {"avif": QUALITY, "jpeg2000": 48, "jpegxl": QUALITY}  # JPEG 2000's is in dB, near JPEG's at 95
_FAST = {"avif": {"speed": 8}, "jpeg2000": {}, "jpegxl": {"effort": 3}}  # the defaults take longer than a network


def read(data: bytes, kind: str, as_stored: bool) -> Image:
    facts = getattr(imagecodecs, f"{_CODECS[kind]}_info")(data)
    check_still(facts.get("frames", 1))
    height, width, bands = (*facts["shape"], 1)[:3]
    check_size(width, height)
    if facts["dtype"] not in (np.uint8, np.uint16) or bands > 4 or facts.get("planar"):
        raise unreadable(
            f"it holds {facts['shape']} values of {facts['dtype']}", "Save it as grey or RGB of 8 or 16 bits"
        )
    planes, bits = getattr(imagecodecs, f"{_CODECS[kind]}_decode")(data), facts["bitspersample"]
    return image_of(
        planes if as_stored else full_range(planes, 2**bits - 1),
        kind,
        _avif_orientation(data) if kind == "avif" else 1,
        lossless=_is_lossless(facts, kind),
        tags={"icc_profile": facts["iccprofile"]} if facts["iccprofile"] else {},
        native={name: facts[name] for name in _KEPT[kind]} | ({"bitspersample": bits} if bits > 8 else {}),
    )


def _is_lossless(facts: dict[str, Any], kind: str) -> bool:
    if kind == "avif":
        return bool(facts["matrix"] == imagecodecs.AVIF.MATRIX_COEFFICIENTS.IDENTITY)
    return bool(facts["reversible"] if kind == "jpeg2000" else not facts["xyb"])


def _avif_orientation(data: bytes) -> int:
    from PIL.AvifImagePlugin import AvifImageFile

    turned = b"irot" in data or b"imir" in data
    return AvifImageFile(io.BytesIO(data)).getexif().get(ExifTags.Base.Orientation, 1) if turned else 1


def write(image: Image, kind: str) -> bytes:
    planes, options = image.planes(), _FAST[kind] | image.native
    if planes.dtype == np.uint16:
        planes = rescaled(planes, 65535, 2 ** options.setdefault("bitspersample", 12 if kind == "avif" else 16) - 1)
    else:
        options.pop("bitspersample", None)
    if "icc_profile" in image.tags:
        options["iccprofile"] = image.tags["icc_profile"]
    level = None if image.lossless else _LOSSY_LEVELS[kind]
    return bytes(getattr(imagecodecs, f"{_CODECS[kind]}_encode")(planes, level, **options))
