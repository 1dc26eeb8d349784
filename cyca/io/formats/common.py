"""PNG, JPEG, WebP, BMP and GIF."""

import contextlib
import io
import struct
import threading
import zlib
from dataclasses import replace
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from cyca.config.options import MAX_SIDE
from cyca.io.formats.image import QUALITY, Image, check_size, check_still, image_of, unreadable

_END_OF_JPEG = b"\xff\xd9"
_ONE_AT_A_TIME = threading.Lock()
_READERS: dict[str, Any] = {
    "png": PngImagePlugin.PngImageFile,
    "jpeg": JpegImagePlugin.JpegImageFile,
    "webp": WebPImagePlugin.WebPImageFile,
    "bmp": BmpImagePlugin.BmpImageFile,
    "gif": GifImagePlugin.GifImageFile,
}


def read(data: bytes, kind: str, as_stored: bool) -> Image:
    # Reading a header through Pillow costs more than decoding a tiny PNG. Here the pixels follow it at once.
    if kind == "png" and data[37:41] == b"IDAT" and data[24] >= 8 and not data[28] and b"eXIf" not in data:
        check_size(*struct.unpack(">II", data[16:24]))
        return image_of(imagecodecs.png_decode(data), kind)
    image = _opened(data, kind)
    check_size(*image.size)
    check_still(getattr(image, "n_frames", 1))
    palette = None
    if image.mode == "P" and as_stored:
        planes, palette = np.asarray(image), np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    elif kind == "png" and data[24] >= 8 and image.mode != "P":
        # libpng is faster than Pillow, which also cuts 16-bit colour to 8 bits.
        planes = (imagecodecs.png_decode if not image.info.get("interlace") else imagecodecs.apng_decode)(data)
    elif kind == "jpeg" and image.mode in ("L", "RGB") and data.endswith(_END_OF_JPEG):
        # The same pixels in half the time. But only Pillow says when a file is cut short.
        planes = imagecodecs.jpeg8_decode(data, outcolorspace="RGB" if image.mode == "RGB" else "GRAYSCALE")
    else:
        mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
        planes = np.asarray(image if image.mode == mode else image.convert(mode))
    # Asking a PNG for EXIF decodes it again, in case the chunk follows the pixels.
    tagged = kind != "png" or b"eXIf" in data or "Raw profile type exif" in image.info
    return image_of(
        planes,
        kind,
        image.getexif().get(ExifTags.Base.Orientation, 1) if tagged else 1,
        lossless=_webp_is_lossless(data) if kind == "webp" else kind != "jpeg",
        tags={name: image.info[name] for name in ("dpi", "icc_profile") if image.info.get(name)},
        palette=palette,
    )


def _opened(data: bytes, kind: str) -> Any:
    try:
        return _READERS[kind](io.BytesIO(data))
    except PIL.Image.DecompressionBombError:
        # Pillow's process-wide limit is lower than ours, which is checked next. It is lifted for this header alone.
        with _ONE_AT_A_TIME:
            limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, MAX_SIDE**2
            try:
                return _READERS[kind](io.BytesIO(data))
            finally:
                PIL.Image.MAX_IMAGE_PIXELS = limit
    except SyntaxError as error:
        if "-bit layers" in str(error):
            raise unreadable("it is a JPEG of more than 8 bits", "Convert it to 16-bit PNG or TIFF") from None
        raise


def verified_png_size(data: bytes) -> tuple[int, int] | None:
    """The height and width of an upright PNG whose checksums hold."""
    if b"eXIf" not in data[:4096] + data[-4096:]:
        with contextlib.suppress(Exception):  # decoding says what is wrong
            image = _READERS["png"](io.BytesIO(data))
            if image.n_frames == 1 and "Raw profile type exif" not in image.info:
                check_size(*image.size)
                image.verify()
                return image.height, image.width
    return None


def _webp_is_lossless(data: bytes) -> bool:
    position = 12
    while position < len(data) and data[position : position + 4] not in (b"VP8 ", b"VP8L"):
        position += 8 + (int.from_bytes(data[position + 4 : position + 8], "little") + 1) // 2 * 2
    return data[position : position + 4] == b"VP8L"


def write(image: Image, kind: str) -> bytes:
    if kind in ("bmp", "gif") and image.alpha is not None and image.pixels.shape[2] == 1:
        image = replace(image, pixels=image.pixels.repeat(3, 2))
    planes, tags = image.planes(), image.tags
    if kind == "png" and (not tags or (planes.dtype == np.uint16 and planes.ndim == 3)):
        # On photos, run-length matching after Paeth's filter packs as well as full deflate, at ten times the speed.
        speed: dict[str, Any] = {"level": 1, "strategy": zlib.Z_RLE, "filter": imagecodecs.PNG.FILTER.PAETH}
        return bytes(imagecodecs.png_encode(planes, iccprofile=tags.get("icc_profile"), **speed))
    if kind == "bmp" and image.alpha is not None:
        return bytes(imagecodecs.bmp_encode(planes))
    quality = 25 if image.lossless else QUALITY  # without loss, it is the effort
    options: dict[str, dict[str, Any]] = {
        "png": {"compress_type": zlib.Z_RLE},
        "jpeg": {"quality": QUALITY, "subsampling": 0},
        "webp": {"lossless": image.lossless, "quality": quality, "exact": True, "method": 2},
    }
    buffer = io.BytesIO()
    PIL.Image.fromarray(planes).save(buffer, kind, **options.get(kind, {}), **tags)
    return buffer.getvalue()
