"""HEIC, as phones save it, through pillow-heif."""

import io
from typing import Any

import numpy as np
import pillow_heif

from cyca.io.formats.image import QUALITY, Image, check_size, image_of


def read(data: bytes, kind: str, as_stored: bool) -> Image:
    file: Any = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False)
    check_size(*file.size)
    tags = {"icc_profile": file.info["icc_profile"]} if file.info.get("icc_profile") else {}
    is_lossless = file.info.get("nclx_profile", {}).get("matrix_coefficients") == 0
    return image_of(np.array(file), kind, lossless=is_lossless, tags=tags)


def write(image: Image, kind: str) -> bytes:
    planes, buffer = np.ascontiguousarray(image.planes()), io.BytesIO()
    mode = ("L" if image.pixels.shape[2] == 1 else "RGB") + "A" * (image.alpha is not None)
    mode = {"L": "I;16"}.get(mode, f"{mode};16") if planes.dtype == np.uint16 else mode
    options: dict[str, Any] = {"quality": -1, "matrix_coefficients": 0} if image.lossless else {"quality": QUALITY}
    options |= {"icc_profile": image.tags["icc_profile"]} if "icc_profile" in image.tags else {}
    pillow_heif.encode(mode, planes.shape[1::-1], planes.tobytes(), buffer, chroma=444, **options)
    return buffer.getvalue()
