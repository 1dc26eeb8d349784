"""PBM, PGM and PPM. Pillow would cut colour to 8 bits, and stretch a label map's values."""

import io
import re

import numpy as np
from PIL import PpmImagePlugin

from cyca.io.formats.image import Image, check_size, full_range, image_of, rescaled

_NUMBER = rb"(?:\s|#[^\r\n]*+)++(\d{1,9})"
_HEADER = re.compile(rb"P([2356])" + _NUMBER * 3 + rb"\s")


def read(data: bytes, kind: str, as_stored: bool) -> Image:
    if data[1:2] in b"14":
        image = PpmImagePlugin.PpmImageFile(io.BytesIO(data))
        check_size(*image.size)
        return image_of(np.asarray(image.convert("L")), kind)
    header = _HEADER.match(data)
    if header is None or not 0 < int(header[4]) <= 65535:
        raise ValueError("its header is not Netpbm's")
    variant, width, height, white = map(int, header.groups())
    check_size(width, height)
    shape, dtype = (height, width, 1 if variant in (2, 5) else 3), np.min_scalar_type(white)
    if variant in (2, 3):
        values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", data[header.end() :]), dtype, sep=" ")
    else:
        values = np.frombuffer(data, dtype.newbyteorder(">"), int(np.prod(shape)), header.end())
    planes = values.astype(dtype).reshape(shape)
    return image_of(planes if as_stored else full_range(planes, white), kind, native={"white": white})


def write(image: Image, kind: str) -> bytes:
    planes, white = image.pixels, np.iinfo(image.pixels.dtype).max
    if 255 < image.native.get("white", 0) < white:
        planes = rescaled(planes, white, white := image.native["white"])
    height, width, channels = planes.shape
    header = f"P{5 if channels == 1 else 6}\n{width} {height}\n{white}\n"
    return header.encode() + planes.astype(planes.dtype.newbyteorder(">")).tobytes()
