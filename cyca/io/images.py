"""The one image reader and writer. Errors say what is wrong with a file; callers add its name."""

import contextlib
import functools
import importlib
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Self

import numpy as np

from cyca.config.options import MAX_FILE_BYTES, STANDARD_STREAM, PathLike
from cyca.config.registry import FORMAT_OF_SUFFIX, FORMATS
from cyca.errors import CycaError, explain, is_out_of_memory
from cyca.io import videos
from cyca.io.formats import common
from cyca.io.formats.image import Image as Image
from cyca.io.formats.image import rescaled, unreadable

_UNSUPPORTED = {
    "DICOM": ".dcm .dicom .ima",
    "NIfTI": ".nii .nii.gz",
    "OpenEXR": ".exr",
    "HEIC": ".heic .heif",
    "camera raw": ".dng .cr2 .cr3 .nef .arw .raf .orf .rw2",
    "scientific image": ".nrrd .mha .mhd .fits .czi .nd2 .lif .svs .ndpi .hdr .pfm",
    "graphics": ".psd .tga .dds .pcx .pam .qoi",
    "video": " ".join(videos.SUFFIXES),
}
_UNSUPPORTED_SUFFIXES = {suffix: name for name, suffixes in _UNSUPPORTED.items() for suffix in suffixes.split()}
_CONVERT = "Convert it to PNG or TIFF"
_TO_FRAMES = "Save its frames as images, as `ffmpeg -i VIDEO frames/%06d.png` does"
_SIGNATURE = re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), FORMATS[name].signature) for name in FORMATS), re.S)
_BY_CHANCE = ("bmp", "jpegxl", "netpbm")  # signatures so short that other files have them too


# The codecs' remarks about harmless quirks would reach standard error once per file.
for _library in "imagecodecs", "tifffile":
    logging.getLogger(_library).addHandler(logging.NullHandler())
_decoding = threading.local()


class _WhileDecoding(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return getattr(_decoding, "now", False) and issubclass(category, UserWarning | RuntimeWarning)


class _CodecRemark(Warning, metaclass=_WhileDecoding):
    """As a filter's category, it matches what a thread warns of while it decodes for cyca, and nothing else."""


# Pillow's remarks are warnings. `catch_warnings` would hide them from every thread, and is not safe in one.
warnings.filterwarnings("ignore", category=_CodecRemark)


@contextlib.contextmanager
def _without_remarks() -> Iterator[None]:
    _decoding.now = True
    try:
        yield
    finally:
        _decoding.now = False


def suffix_of(name: str) -> str:
    name = name.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else os.path.splitext(name)[1]


def has_image_suffix(name: str) -> bool:
    suffix = suffix_of(name)
    return suffix in FORMAT_OF_SUFFIX or suffix in _UNSUPPORTED_SUFFIXES


def is_image(path: str) -> bool:
    """Whether a file is meant as an image, be it one that cyca can read or not."""
    if has_image_suffix(path):
        return True
    if suffix_of(path)[1:].isalpha() or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:  # scanners and downloads often leave the extension off
        head = file.read(132)
    return head[128:] == b"DICM" or _format_of(head) not in (None, *_BY_CHANCE)


class HeldFile(str):
    """The name of a file that is in no folder, such as a video's frame."""

    read: Callable[[], bytes]

    def __new__(cls, name: str, read: Callable[[], bytes]) -> Self:
        file = super().__new__(cls, name)
        file.read = read
        return file


def read_file(path: PathLike) -> bytes:
    if isinstance(path, HeldFile):
        return path.read()
    if kind := _UNSUPPORTED_SUFFIXES.get(suffix_of(os.fspath(path))):
        if kind == "video":
            raise unreadable("only `translate` and the --tgt of a command take videos", _TO_FRAMES)
        raise unreadable(f"cyca does not read {kind} files", _CONVERT)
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


def read_image(path: PathLike) -> Image:
    return decode(read_file(path))


@_without_remarks()
def decode(data: bytes, *, palette_indices: bool = False) -> Image:
    """Decode a file's bytes. `palette_indices` is for masks, whose values stay as they are stored."""
    if not data:
        raise CycaError("the file is empty. Copy it again, or remove it.")
    if (kind := _format_of(data)) is None:
        what = "a DICOM file" if data[128:132] == b"DICM" else "not an image in a format that cyca reads"
        raise unreadable(f"it is {what}", _CONVERT)
    try:
        return _module_for(kind).read(data, kind, palette_indices)
    except CycaError, MemoryError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError from None
        raise CycaError(f"the image is damaged or cut short ({explain(error)}). Copy it again, or remove it.") from None


@_without_remarks()
def checked_size(data: bytes) -> tuple[int, int]:
    """The upright height and width of a whole file. A PNG's checksums vouch for it, in a tenth of the time."""
    if _format_of(data) == "png" and (size := common.verified_png_size(data)):
        return size
    height, width, _ = decode(data).pixels.shape
    return height, width


def check_levels(pixels: np.ndarray, levels: tuple[int, int] | None) -> None:
    """Refuse 16-bit values that a network would see as too dark, or as beyond white."""
    low, high = int(pixels.min()), int(pixels.max())
    if levels is None and 0 < high < 2**14:
        bits = next(bits for bits in (8, 10, 12, 14) if high < 2**bits)
        raise CycaError(
            f"its 16-bit values end at {high}, which is very dark unless the data has fewer bits. "
            f"Say which: --range 0:{2**bits - 1} for {bits} bits, or --range 0:65535."
        )
    if levels is not None and (low < levels[0] or high > levels[1]):
        raise CycaError(f"its values, {low} to {high}, leave the range {levels[0]}:{levels[1]}. Widen it with --range.")


def _format_of(data: bytes) -> str | None:
    return match.lastgroup if (match := _SIGNATURE.match(data)) else None


@functools.cache
def _module_for(kind: str) -> ModuleType:
    """Imported on demand, since tifffile is slow to load."""
    return importlib.import_module(f"cyca.io.formats.{FORMATS[kind].codec}")


def losses_in(image: Image, kind: str) -> list[str]:
    """What writing an image in a format would drop."""
    lost = {
        "16-bit depth": image.pixels.dtype == np.uint16 and kind in ("jpeg", "webp", "bmp", "gif"),
        "four lowest bits": image.pixels.dtype == np.uint16 and kind == "avif" != image.format,
        "colours": image.pixels.shape[2] == 3 and kind == "gif" != image.format,
        "alpha": image.alpha is not None and kind in ("jpeg", "netpbm"),
        "place on the map": image.native.get("geo") and kind != "tiff",
        "mask of valid pixels": "valid" in image.native and kind != "tiff",
    }
    return [name for name, is_lost in lost.items() if is_lost]


def encode(image: Image, kind: str) -> bytes:
    lost, pixels, tags = losses_in(image, kind), image.pixels, dict(image.tags)
    alpha = None if "alpha" in lost else image.alpha
    if "16-bit depth" in lost:
        pixels, alpha = rescaled(pixels, 65535, 255), None if alpha is None else rescaled(alpha, 65535, 255)
    if tags.get("icc_profile", b"")[16:20] != (b"RGB " if pixels.shape[2] == 3 else b"GRAY"):
        tags.pop("icc_profile", None)
    native = image.native if kind == image.format else {}
    try:
        return _module_for(kind).write(replace(image, pixels=pixels, alpha=alpha, tags=tags, native=native), kind)
    except (OSError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise MemoryError from None
        raise CycaError(
            f"it cannot be written as {kind.upper()} ({explain(error)}). Choose another --format."
        ) from None
