"""TIFFs that hold one picture."""

import io
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage

from cyca.io.formats.image import Image, check_size, image_of, rescaled, unreadable, upright
from cyca.runtime.threads import cpu_cores

_BANDS = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3, PHOTOMETRIC.SEPARATED: 4}
_AS_RGB = "Save it as grey or RGB"


def is_picture(file: tifffile.TiffFile) -> bool:
    """One page of grey or colour, in 8 or 16 bits. Any other TIFF is a scan."""
    page = file.pages.first
    if page.imagedepth > 1 or (file.imagej_metadata or {}).get("images", 1) > 1:
        return False
    if any(not (one.is_reduced or one.is_mask) for one in (other.aspage() for other in file.pages[1:])):
        return False
    bands, count = _BANDS.get(page.photometric, 1), page.samplesperpixel  # type: ignore[call-overload]
    # Map and microscope tools write three bands without calling them colours.
    if page.photometric == PHOTOMETRIC.MINISBLACK and count > 2 and not any(page.extrasamples[:2]):
        bands = 3
    has_alpha = any(page.extrasamples[-1:]) and count == bands + 1
    fits = count == bands + has_alpha or page.photometric > PHOTOMETRIC.YCBCR
    return fits and page.dtype in (np.uint8, np.uint16, np.bool_)


def read(data: bytes, kind: str, as_stored: bool) -> Image:
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page, others = file.pages.first, [other.aspage() for other in file.pages[1:]]
        check_size(page.imagewidth, page.imagelength)
        masks = [other for other in others if other.is_mask and other.shape == (page.imagelength, page.imagewidth)]
        check_readable(page)
        planes = _planes(page, len(data))
        planes, palette = _colours(page, planes.astype(np.uint8) if planes.dtype == np.bool_ else planes, as_stored)
        orientation, has_alpha = (
            int(page.tags.valueof("Orientation", 1)),
            planes.shape[2] in (2, 4) and page.extrasamples,
        )
        native: dict[str, Any] = {"alpha": page.extrasamples[-1] if has_alpha else EXTRASAMPLE.UNASSALPHA}
        if masks:
            native["valid"] = upright(_planes(masks[0], len(data))[..., 0] != 0, orientation)
        if native["alpha"] == EXTRASAMPLE.ASSOCALPHA and not as_stored:
            planes = _times_alpha(planes, -1)
        tags: dict[str, Any] = {"icc_profile": page.iccprofile} if page.iccprofile else {}
        if "XResolution" in page.tags and page.resolutionunit != tifffile.RESUNIT.NONE:
            tags["dpi"] = page.get_resolution(tifffile.RESUNIT.INCH)
        return image_of(planes, kind, orientation, tags=tags, palette=palette, native=native)


def check_readable(page: TiffPage) -> None:
    if page.photometric > PHOTOMETRIC.YCBCR or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression not in (6, 7)
    ):
        raise unreadable(f"it is a TIFF in the {PHOTOMETRIC(page.photometric).name} colour space", _AS_RGB)
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise unreadable(f"cyca does not read TIFF's compression {name}", "Save it with deflate or LZW")


def _planes(page: TiffPage, file_size: int) -> np.ndarray:
    if any(start + size > file_size for start, size in zip(page.dataoffsets, page.databytecounts, strict=False)):
        raise EOFError("the pixels end early")
    planes = page.asarray(maxworkers=_threads(page.size))
    return np.moveaxis(planes, 0, -1) if page.axes.startswith("S") else np.atleast_3d(planes)


def _colours(page: TiffPage, planes: np.ndarray, as_stored: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Grey or RGB planes, or else indices with their palette."""
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        if as_stored:
            return planes, palette
        return np.dstack([palette[planes[..., 0]], planes[..., 1:].astype(np.uint8)]), None
    white = min(2**page.bitspersample - 1, np.iinfo(planes.dtype).max)
    if white < 255:
        planes, white = rescaled(planes, white, 255), 255
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        planes[..., 0] = white - planes[..., 0]
    if page.photometric == PHOTOMETRIC.SEPARATED:
        light = (white - planes[..., :3]) * (1 - planes[..., 3:4] / np.float32(white))
        planes = np.dstack([light.round().astype(planes.dtype), planes[..., 4:]])
    return planes, None


def _times_alpha(planes: np.ndarray, power: int) -> np.ndarray:
    white = np.iinfo(planes.dtype).max
    alpha = np.maximum(planes[..., -1:], int(power < 0)) / np.float32(white)
    colours = (planes[..., :-1] * alpha**power).round().clip(0, white).astype(planes.dtype)
    return np.dstack([colours, planes[..., -1:]])


def write(image: Image, kind: str) -> bytes:
    planes, native = np.atleast_3d(image.planes()), image.native
    alpha = [] if image.alpha is None else [native.get("alpha", EXTRASAMPLE.UNASSALPHA)]
    planes = _times_alpha(planes, 1) if alpha == [EXTRASAMPLE.ASSOCALPHA] else planes
    buffer = io.BytesIO()
    packing: dict[str, Any] = {"compression": "zlib", "compressionargs": {"level": 1}, "metadata": None}
    with tifffile.TiffWriter(buffer) as file:
        file.write(
            planes[..., 0] if planes.shape[2] == 1 else planes,
            photometric="rgb" if planes.shape[2] >= 3 else "minisblack",
            planarconfig="contig" if planes.shape[2] > 1 else None,
            extrasamples=alpha or None,
            predictor=True,
            resolution=image.tags.get("dpi"),
            iccprofile=image.tags.get("icc_profile"),
            maxworkers=_threads(planes.size),
            **packing,
        )
        if "valid" in native and native["valid"].shape == image.pixels.shape[:2]:
            file.write(native["valid"], photometric="mask", subfiletype=tifffile.FILETYPE.MASK, **packing)
    return buffer.getvalue()


def _threads(values: int) -> int:
    """Usual images keep the cores busy side by side. A very large one comes alone."""
    return min(cpu_cores(), 8) if values > 2**24 else 1
