"""The one image reader and writer. Errors say what is wrong with a file; callers add its name."""

import contextlib
import io
import logging
import os
import struct
import sys
import warnings
import zlib
from dataclasses import dataclass, field
from typing import Any

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from cyca.errors import CycaError, explain
from cyca.settings import FORMAT_OF_SUFFIX, MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE, STANDARD_STREAM, PathLike
from cyca.threads import cpu_cores

QUALITY = 95

_UNSUPPORTED = {
    "DICOM": ".dcm .dicom .ima",
    "NIfTI": ".nii .nii.gz",
    "OpenEXR": ".exr",
    "HEIC": ".heic .heif",
    "AVIF": ".avif",
    "GIF": ".gif",
    "JPEG 2000": ".jp2 .j2k .jpx",
    "JPEG XL": ".jxl",
    "Netpbm": ".pbm .pgm .ppm .pnm .pfm",
    "camera raw": ".dng .cr2 .cr3 .nef .arw .raf .orf .rw2",
    "scientific image": ".nrrd .mha .mhd .fits .czi .nd2 .lif .svs .ndpi .hdr",
    "graphics": ".psd .tga .dds .pcx",
}
_UNSUPPORTED_SUFFIXES = {suffix: name for name, suffixes in _UNSUPPORTED.items() for suffix in suffixes.split()}
_REMEDY = "Convert it to PNG or 8- or 16-bit TIFF, or leave it out with --exclude."
# Opening through these classes skips Pillow's process-wide pixel limit, which is lower than ours.
_READERS: dict[str, Any] = {
    "png": PngImagePlugin.PngImageFile,
    "jpeg": JpegImagePlugin.JpegImageFile,
    "webp": WebPImagePlugin.WebPImageFile,
    "bmp": BmpImagePlugin.BmpImageFile,
}
_SIGNATURES = {
    b"\x89PNG": "png",
    b"\xff\xd8\xff": "jpeg",
    b"II*\0": "tiff",
    b"MM\0*": "tiff",
    b"II+\0": "tiff",
    b"MM\0+": "tiff",
}

# The codecs' remarks about harmless quirks would reach standard error once per file.
for _library in "imagecodecs", "tifffile":
    logging.getLogger(_library).addHandler(logging.NullHandler())
warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray  # upright [H, W, 1 or 3], uint8 or uint16
    format: str = "png"
    alpha: np.ndarray | None = None  # [H, W, 1]
    lossless: bool = True
    tags: dict[str, Any] = field(default_factory=dict)  # resolution and colour profile, under Pillow's names
    palette: np.ndarray | None = None  # [N, 3], where the pixels are its indices


def suffix_of(name: str) -> str:
    name = name.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else os.path.splitext(name)[1]


def has_picture_suffix(name: str) -> bool:
    suffix = suffix_of(name)
    return suffix in FORMAT_OF_SUFFIX or suffix in _UNSUPPORTED_SUFFIXES


def is_picture(path: str) -> bool:
    """Whether a file is meant as a picture, be it one that cyca can read or not."""
    if has_picture_suffix(path):
        return True
    if suffix_of(path)[1:].isalpha() or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:  # scanners and downloads often leave the extension off
        head = file.read(132)
    return head[128:] == b"DICM" or _format_of(head) not in (None, "bmp")


def read_file(path: PathLike) -> bytes:
    if kind := _UNSUPPORTED_SUFFIXES.get(suffix_of(os.fspath(path))):
        raise CycaError(f"cyca does not read {kind} files. {_REMEDY}")
    try:
        if not os.path.isfile(path):
            raise CycaError("the link's target is missing." if os.path.islink(path) else "there is no such file.")
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise CycaError(
                    f"the file is over the limit of {MAX_FILE_BYTES / 1e9:.0f} GB. Cut the image into parts."
                )
            return file.readall()
    except OSError as error:
        raise CycaError(f"{error.strerror}.") from None


def read_input(path: str) -> bytes:
    """A file, or standard input for `-`."""
    return sys.stdin.buffer.read(MAX_FILE_BYTES) if path == STANDARD_STREAM else read_file(path)


def read_picture(path: PathLike) -> Picture:
    return decode(read_file(path))


def decode(data: bytes, *, palette_indices: bool = False) -> Picture:
    """Decode a file's bytes. `palette_indices` is for masks, whose palette is only a legend."""
    kind = _format_of(data)
    if kind is None:
        what = "a DICOM file" if data[128:132] == b"DICM" else "not a PNG, JPEG, TIFF, WebP or BMP image"
        raise CycaError(f"it is {what}. {_REMEDY}" if data else "the file is empty. Copy it again, or remove it.")
    try:
        planes, orientation, tags = (_decode_tiff if kind == "tiff" else _decode_other)(data, kind, palette_indices)
    except CycaError, MemoryError:
        raise
    except Exception as error:
        raise CycaError(f"the image is damaged or cut short ({explain(error)}). Copy it again, or remove it.") from None
    planes = _upright(planes.reshape(*planes.shape[:2], -1), orientation)
    if orientation in (5, 6, 7, 8) and "dpi" in tags:
        tags["dpi"] = tags["dpi"][::-1]
    has_alpha = planes.shape[2] in (2, 4)
    pixels = np.require(planes[..., :-1] if has_alpha else planes, requirements=["C", "W"])
    lossless = _webp_is_lossless(data) if kind == "webp" else kind != "jpeg"
    palette = tags.pop("palette", None)
    return Picture(pixels, kind, planes[..., -1:].copy() if has_alpha else None, lossless, tags, palette)


def checked_size(data: bytes) -> tuple[int, int]:
    """The upright height and width of a whole file. A PNG's checksums vouch for it, in a tenth of the time."""
    if _format_of(data) == "png" and b"eXIf" not in data[:4096] + data[-4096:]:
        with contextlib.suppress(Exception):  # decoding says what is wrong
            image = _READERS["png"](io.BytesIO(data))
            if image.n_frames == 1 and "Raw profile type exif" not in image.info:
                _check_size(*image.size)
                image.verify()
                return image.height, image.width
    height, width, _ = decode(data).pixels.shape
    return height, width


def check_levels(pixels: np.ndarray, levels: tuple[int, int] | None) -> None:
    """Refuse 16-bit values that a network would see as black, or as beyond white."""
    low, high = int(pixels.min()), int(pixels.max())
    if levels is None and 0 < high < 4096:
        raise CycaError(
            f"its 16-bit values end at {high}, which is nearly black unless the data has fewer bits. "
            "Say which: --range 0:4095 for 12 bits, or --range 0:65535."
        )
    if levels is not None and (low < levels[0] or high > levels[1]):
        raise CycaError(f"its values, {low} to {high}, leave the range {levels[0]}:{levels[1]}. Widen it with --range.")


def _format_of(data: bytes) -> str | None:
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "webp"
    return "bmp" if data[:2] == b"BM" else _SIGNATURES.get(data[:4]) or _SIGNATURES.get(data[:3])


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise CycaError(
            f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels and {MAX_SIDE} pixels a side. "
            "Cut the image into parts."
        )


def _decode_other(data: bytes, kind: str, palette_indices: bool) -> tuple[np.ndarray, int, dict[str, Any]]:
    # Reading a header through Pillow costs more than decoding a tiny PNG. Here the pixels follow it at once.
    if kind == "png" and data[37:41] == b"IDAT" and data[24] >= 8 and not data[28] and b"eXIf" not in data:
        _check_size(*struct.unpack(">II", data[16:24]))
        return imagecodecs.png_decode(data), 1, {}
    image = _READERS[kind](io.BytesIO(data))
    _check_size(*image.size)
    if getattr(image, "n_frames", 1) > 1:
        raise CycaError("it is an animation. Save each frame as a file, or leave it out with --exclude.")
    # libpng is faster than Pillow, which also cuts 16-bit colour to 8 bits.
    if kind == "png" and data[24] >= 8 and image.mode != "P":
        planes = (imagecodecs.png_decode if not image.info.get("interlace") else imagecodecs.apng_decode)(data)
    else:
        planes = _planes_of(image, palette_indices)
    # Asking a PNG for EXIF decodes it again, in case the chunk follows the pixels.
    tagged = kind != "png" or b"eXIf" in data or "Raw profile type exif" in image.info
    tags = {name: image.info[name] for name in ("dpi", "icc_profile") if image.info.get(name)}
    if image.mode == "P" and palette_indices:
        tags["palette"] = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    return planes, image.getexif().get(ExifTags.Base.Orientation, 1) if tagged else 1, tags


def _planes_of(image: Image.Image, palette_indices: bool) -> np.ndarray:
    if image.mode == "P" and palette_indices:
        return np.asarray(image)
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _decode_tiff(data: bytes, kind: str, palette_indices: bool) -> tuple[np.ndarray, int, dict[str, Any]]:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page, colours = file.pages.first, tifffile.PHOTOMETRIC
        _check_size(page.imagewidth, page.imagelength)
        if page.imagedepth > 1 or any(not other.aspage().is_reduced for other in file.pages[1:]):
            raise CycaError("it is a multi-page TIFF. Save each page as a file, or leave it out with --exclude.")
        bands = {colours.RGB: 3, colours.YCBCR: 3, colours.SEPARATED: 4}.get(colours(page.photometric), 1)
        alpha = any(page.extrasamples) or (bands == 3 and len(page.extrasamples) == 1)
        if page.dtype not in (np.uint8, np.uint16, np.bool_) or page.samplesperpixel != bands + alpha:
            raise CycaError(f"it is a TIFF with {page.samplesperpixel} band(s) of {page.dtype}. {_REMEDY}")
        if page.photometric > colours.YCBCR or (page.photometric == colours.YCBCR and page.compression not in (6, 7)):
            raise CycaError(f"it is a TIFF in the {colours(page.photometric).name} colour space. {_REMEDY}")
        if any(start + size > len(data) for start, size in zip(page.dataoffsets, page.databytecounts, strict=False)):
            raise EOFError("the pixels end early")
        planes = page.asarray(maxworkers=_tiff_threads(page.size))
        planes = np.moveaxis(planes, 0, -1) if page.axes.startswith("S") else np.atleast_3d(planes)
        white = 255 if page.bitspersample <= 8 else 2**page.bitspersample - 1
        tags: dict[str, Any] = {"icc_profile": page.iccprofile} if page.iccprofile else {}
        if page.photometric == colours.PALETTE and page.colormap is not None:
            palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
            if palette_indices:
                tags["palette"] = palette
            else:
                planes = np.dstack([palette[planes[..., 0].astype(np.uint16)], planes[..., 1:].astype(np.uint8)])
        elif page.bitspersample < 8:
            planes = planes.astype(np.uint8) * (255 // (2**page.bitspersample - 1))
        if page.photometric == colours.MINISWHITE:
            planes[..., 0] = white - planes[..., 0]
        if page.photometric == colours.SEPARATED:
            light = (white - planes[..., :3]) * (1 - planes[..., 3:4] / np.float32(white))
            planes = np.dstack([light.round().astype(planes.dtype), planes[..., 4:]])
        if "XResolution" in page.tags and page.resolutionunit != tifffile.RESUNIT.NONE:
            tags["dpi"] = page.get_resolution(tifffile.RESUNIT.INCH)
        return planes, int(page.tags.valueof("Orientation", 1)), tags


def _tiff_threads(values: int) -> int:
    """Usual images keep the cores busy side by side. A very large one comes alone."""
    return min(cpu_cores(), 8) if values > 2**24 else 1


def _upright(planes: np.ndarray, orientation: int) -> np.ndarray:
    planes = planes.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else planes
    return planes[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _webp_is_lossless(data: bytes) -> bool:
    position = 12
    while position < len(data) and data[position : position + 4] not in (b"VP8 ", b"VP8L"):
        position += 8 + (int.from_bytes(data[position + 4 : position + 8], "little") + 1) // 2 * 2
    return data[position : position + 4] == b"VP8L"


def losses_in(picture: Picture, kind: str) -> list[str]:
    """What writing a picture in a format would drop."""
    too_deep = picture.pixels.dtype == np.uint16 and kind not in ("png", "tiff")
    return ["16-bit depth"] * too_deep + ["alpha"] * (picture.alpha is not None and kind == "jpeg")


def encode(picture: Picture, kind: str) -> bytes:
    planes, alpha = picture.pixels, None if kind == "jpeg" else picture.alpha
    if alpha is not None:
        planes = np.dstack([planes.repeat(3, 2) if kind == "bmp" and planes.shape[2] == 1 else planes, alpha])
    if "16-bit depth" in losses_in(picture, kind):
        planes = ((planes.astype(np.uint32) + 128) // 257).astype(np.uint8)
    tags, colour = dict(picture.tags), planes.shape[2] >= 3
    if tags.get("icc_profile", b"")[16:20] != (b"RGB " if colour else b"GRAY"):
        tags.pop("icc_profile", None)
    planes = planes[..., 0] if planes.shape[2] == 1 else planes
    try:
        if kind == "tiff":
            return _encode_tiff(planes, colour, alpha is not None, tags)
        if kind == "png" and (not tags or (planes.dtype == np.uint16 and planes.ndim == 3)):
            # On photos, run-length matching after Paeth's filter packs as well as full deflate, at ten times the speed.
            paeth = imagecodecs.PNG.FILTER.PAETH
            return bytes(imagecodecs.png_encode(planes, level=1, strategy=zlib.Z_RLE, filter=paeth))
        if kind == "bmp" and alpha is not None:
            return bytes(imagecodecs.bmp_encode(planes))
        options: dict[str, dict[str, Any]] = {
            "png": {"compress_type": zlib.Z_RLE},
            "jpeg": {"quality": QUALITY, "subsampling": 0},
            "webp": {
                "lossless": picture.lossless,
                "quality": 25 if picture.lossless else QUALITY,
                "exact": True,
                "method": 2,
            },
        }
        buffer = io.BytesIO()
        Image.fromarray(planes).save(buffer, kind, **options.get(kind, {}), **tags)
        return buffer.getvalue()
    except (OSError, ValueError, RuntimeError) as error:
        raise CycaError(
            f"it cannot be written as {kind.upper()} ({explain(error)}). Choose another --format."
        ) from None


def _encode_tiff(planes: np.ndarray, colour: bool, alpha: bool, tags: dict[str, Any]) -> bytes:
    import tifffile

    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer,
        planes,
        photometric="rgb" if colour else "minisblack",
        planarconfig="contig" if planes.ndim == 3 else None,
        extrasamples=["unassalpha"] if alpha else None,
        compression="zlib",
        compressionargs={"level": 1},
        predictor=True,
        resolution=tags.get("dpi"),
        iccprofile=tags.get("icc_profile"),
        metadata=None,
        maxworkers=_tiff_threads(planes.size),
    )
    return buffer.getvalue()
