"""A slice or a tile of a scan, as bytes that stand in for a file. They hold its values and none of its metadata."""

import io

import numpy as np

from cyca.io.formats.image import Image

SIGNATURE = b"\x89cyca"
_ARRAYS, _FLAGS = ("pixels", "gaps", "palette"), ("is_measured", "starts_with_colours")


def read(data: bytes, kind: str, as_stored: bool) -> Image:
    stream = io.BytesIO(data)
    stream.seek(len(SIGNATURE))
    flags, present = stream.read(len(_FLAGS)), stream.read(len(_ARRAYS))
    fields: dict = {name: np.load(stream) for name, is_there in zip(_ARRAYS, present, strict=True) if is_there}
    fields |= dict(zip(_FLAGS, map(bool, flags), strict=True))
    return Image(format=kind, **fields)


def write(image: Image, kind: str = "held") -> bytes:
    stream, arrays = io.BytesIO(), [getattr(image, name) for name in _ARRAYS]
    stream.write(SIGNATURE + bytes([*(getattr(image, name) for name in _FLAGS), *(one is not None for one in arrays)]))
    for array in (one for one in arrays if one is not None):
        np.save(stream, array)
    return stream.getvalue()
