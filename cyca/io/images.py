"""The one image reader and writer. Errors say what is wrong with a file; callers add its name."""

import functools
import os
import re
import sys
from dataclasses import replace
from types import ModuleType

import numpy as np

from cyca.config.options import MAX_FILE_BYTES, STANDARD_STREAM, PathLike
from cyca.config.registry import FORMAT_OF_SUFFIX, FORMATS, SCAN_OF_SUFFIX, load_format
from cyca.errors import CycaError, explain, is_out_of_memory
from cyca.io import scans, videos
from cyca.io.formats import common, held
from cyca.io.formats.faults import blaming_file, without_remarks
from cyca.io.formats.image import Image as Image
from cyca.io.formats.image import as_labels, check_size, rescaled, suffix_of, unreadable
from cyca.io.held_files import HeldFile

_UNSUPPORTED = {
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


def has_image_suffix(name: str) -> bool:
    suffix = suffix_of(name)
    return suffix in FORMAT_OF_SUFFIX or suffix in SCAN_OF_SUFFIX or suffix in _UNSUPPORTED_SUFFIXES


def is_image(path: str) -> bool:
    """Whether a file is meant as an image, be it one that cyca can read or not."""
    if has_image_suffix(path):
        return True
    if os.path.basename(path).upper() == "DICOMDIR":  # the index of a disc
        return False
    if suffix_of(path)[1:].isalpha() or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:  # scanners and downloads often leave the extension off
        head = file.read(132)
    return head[128:] == b"DICM" or _format_of(head) not in (None, *_BY_CHANCE)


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


def decode(data: bytes, *, palette_indices: bool = False) -> Image:
    """Decode a file's bytes. `palette_indices` is for masks, whose values stay as they are stored."""
    if not data:
        raise CycaError("the file is empty. Copy it again, or remove it.")
    if data.startswith(held.SIGNATURE):
        return held.read(data, "held", palette_indices)
    kind = _format_of(data)
    if kind in (None, "tiff", *_BY_CHANCE) and (scan_kind := scans.format_of(data)):
        with scans.open_scan(data, scan_kind, palette_indices) as scan:
            if scan.count > 1:
                raise unreadable(f"it is a volume of {scan.count} slices, and this takes one image", "Save one slice")
            check_size(*scan.size[::-1])
            image = scan.image_of(scan.read())
        return as_labels(image) if palette_indices else image
    if kind is None:
        raise unreadable("it is not an image in a format that cyca reads", _CONVERT)
    with blaming_file():
        return _module_for(kind).read(data, kind, palette_indices)


@without_remarks()
def checked_size(data: bytes) -> tuple[int, int]:
    """The upright height and width of a whole file. A PNG's checksums vouch for it, in a tenth of the time."""
    if _format_of(data) == "png" and (size := common.verified_png_size(data)):
        return size
    height, width, _ = decode(data).pixels.shape
    return height, width


def _format_of(data: bytes) -> str | None:
    return match.lastgroup if (match := _SIGNATURE.match(data)) else None


@functools.cache
def _module_for(kind: str) -> ModuleType:
    """Imported on demand, since tifffile is slow to load."""
    return load_format(FORMATS[kind], "io.formats")


def losses_in(image: Image, kind: str) -> list[str]:
    """What writing an image in a format would drop."""
    lost = {
        "16-bit depth": image.pixels.dtype == np.uint16 and kind in ("jpeg", "webp", "bmp", "gif"),
        "four lowest bits": image.pixels.dtype == np.uint16 and kind in ("avif", "heic") and kind != image.format,
        "colours": image.pixels.shape[2] == 3 and kind == "gif" != image.format,
        "alpha": image.alpha is not None and kind in ("jpeg", "netpbm"),
        "place on the map": image.format == "geotiff",
        "mask of valid pixels": ("valid" in image.native and kind != "tiff") or image.gaps is not None,
    }
    return [name for name, is_lost in lost.items() if is_lost]


def encode(image: Image, kind: str) -> bytes:
    if image.pixels.dtype not in (np.uint8, np.uint16) or image.pixels.shape[2] not in (1, 3):
        raise CycaError(f"{kind.upper()} cannot hold its values or its bands. Drop --format.")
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
