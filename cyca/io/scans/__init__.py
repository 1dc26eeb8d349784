"""Files whose values are measurements: medical scans, rasters and arrays. Each format is on its field's library."""

import io
import re

from cyca.config.registry import SCAN_FORMATS, SCAN_OF_SUFFIX, load_format
from cyca.io.formats.faults import blaming_file
from cyca.io.formats.image import suffix_of
from cyca.io.scans.base import Scan as Scan
from cyca.io.scans.base import Source

HEAD_BYTES = 352
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), one.signature) for name, one in SCAN_FORMATS.items() if one.signature),
    re.S,
)
_GDAL_TAGS = 33922, 34264, 34735, 42112, 42113, 50844  # tie points, transform, keys, metadata, nodata, camera model


def may_be_scan(path: str) -> bool:
    """By its name alone. Scanners often leave the extension off, or end a name in digits."""
    suffix = suffix_of(path)
    return suffix in SCAN_OF_SUFFIX or not suffix[1:].isalpha()


def format_of(file: str | bytes) -> str | None:
    """None for a picture, or for a file that cannot be opened, which its reader will report."""
    if isinstance(file, str) and not may_be_scan(file):
        return None
    try:
        with open(file, "rb") if isinstance(file, str) else io.BytesIO(file) as stream:
            kind = match.lastgroup if (match := _SIGNATURE.match(stream.read(HEAD_BYTES))) else None
            return _tiff_format(stream) if kind == "stack" else kind
    except Exception:
        return None


def _tiff_format(stream: Source) -> str | None:
    import tifffile

    from cyca.io.formats.tiff import is_picture

    stream.seek(0)  # type: ignore[union-attr]
    with tifffile.TiffFile(stream) as file:
        if any(code in file.pages.first.tags for code in _GDAL_TAGS):
            return "geotiff"
        return None if is_picture(file) else "stack"


def open_scan(file: str | bytes, kind: str, as_stored: bool = False) -> Scan:
    """`as_stored` is for masks, whose palettes are not applied."""
    with blaming_file():
        return load_format(SCAN_FORMATS[kind], "io.scans").Reader(
            file if isinstance(file, str) else io.BytesIO(file), as_stored
        )
