"""TIFF, with the place on the map of a GeoTIFF."""

import io
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage

from cyca.io.formats.image import Image, check_size, image_of, rescaled, unreadable, upright
from cyca.runtime.threads import cpu_cores

# Scale, tie points, transformation, the keys with their numbers and words, and a satellite's camera model.
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_NO_DATA = 42113
_BANDS = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3, PHOTOMETRIC.SEPARATED: 4}
_AS_RGB = "Save it as grey or RGB"


def read(data: bytes, kind: str, as_stored: bool) -> Image:
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page, others = file.pages.first, [other.aspage() for other in file.pages[1:]]
        check_size(page.imagewidth, page.imagelength)
        others = [other for other in others if not other.is_reduced]
        masks = [other for other in others if other.is_mask and other.shape == (page.imagelength, page.imagewidth)]
        if page.imagedepth > 1 or len(others) > len(masks):
            raise unreadable("it is a multi-page TIFF", "Save each page as a file")
        _check_readable(page)
        planes, palette = _colours(page, _unsigned(_planes(page, len(data)), as_stored), as_stored)
        orientation, native = int(page.tags.valueof("Orientation", 1)), _native(page, planes)
        if masks:
            native["valid"] = upright(_planes(masks[0], len(data))[..., 0] != 0, orientation)
        if native["alpha"] == EXTRASAMPLE.ASSOCALPHA and not as_stored:
            planes = _times_alpha(planes, -1)
        if "empty" in native:
            native["empty"] = upright(native["empty"], orientation)
        tags: dict[str, Any] = {"icc_profile": page.iccprofile} if page.iccprofile else {}
        if "XResolution" in page.tags and page.resolutionunit != tifffile.RESUNIT.NONE:
            tags["dpi"] = page.get_resolution(tifffile.RESUNIT.INCH)
        if orientation != 1 and native["geo"]:
            native["orientation"] = orientation
        return image_of(planes, kind, orientation, tags=tags, palette=palette, native=native)


def _check_readable(page: TiffPage) -> None:
    if page.photometric > PHOTOMETRIC.YCBCR or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression not in (6, 7)
    ):
        raise unreadable(f"it is a TIFF in the {PHOTOMETRIC(page.photometric).name} colour space", _AS_RGB)
    bands, count = _BANDS.get(PHOTOMETRIC(page.photometric), 1), page.samplesperpixel
    # Map and microscope tools write three bands without calling them colours.
    if page.photometric == PHOTOMETRIC.MINISBLACK and count > 2 and not any(page.extrasamples[:2]):
        bands = 3
    alpha = (any(page.extrasamples[-1:]) or page.photometric == PHOTOMETRIC.RGB) and count == bands + 1
    if count != bands + alpha:
        raise unreadable(f"it is a TIFF of {count} bands, and cyca reads grey or RGB", "Save one or three of its bands")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise unreadable(f"cyca does not read TIFF's compression {name}", "Save it with deflate or LZW")


def _planes(page: TiffPage, file_size: int) -> np.ndarray:
    if any(start + size > file_size for start, size in zip(page.dataoffsets, page.databytecounts, strict=False)):
        raise EOFError("the pixels end early")
    planes = page.asarray(maxworkers=_threads(page.size))
    return np.moveaxis(planes, 0, -1) if page.axes.startswith("S") else np.atleast_3d(planes)


def _unsigned(planes: np.ndarray, as_stored: bool) -> np.ndarray:
    """Annotation tools save label maps in whatever type they computed with."""
    if planes.dtype in (np.uint8, np.uint16, np.bool_):
        return planes.astype(np.uint8) if planes.dtype == np.bool_ else planes
    if as_stored and planes.dtype.kind in "iuf" and 0 <= planes.min() <= planes.max() <= 65535:
        labels = planes.astype(np.min_scalar_type(int(planes.max())))
        if np.array_equal(labels, planes):
            return labels
    raise unreadable(f"it is a TIFF of {planes.dtype} values", "Convert them to uint8 or uint16")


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


def _native(page: TiffPage, planes: np.ndarray) -> dict[str, Any]:
    geo = [(tag.code, tag.dtype, tag.count, tag.value) for code in _GEO_TAGS if (tag := page.tags.get(code))]
    has_alpha = planes.shape[2] in (2, 4) and page.extrasamples
    native = {"geo": geo, "alpha": page.extrasamples[-1] if has_alpha else EXTRASAMPLE.UNASSALPHA}
    stated = str(page.tags.valueof(_NO_DATA, "")).strip().removesuffix(".0")
    if stated.isdecimal() and int(stated) <= np.iinfo(planes.dtype).max and page.colormap is None:
        native["no_data"] = int(stated)
        native["empty"] = (planes[..., : 1 if planes.shape[2] < 3 else 3] == int(stated)).all(2)
    return native


def _times_alpha(planes: np.ndarray, power: int) -> np.ndarray:
    white = np.iinfo(planes.dtype).max
    alpha = np.maximum(planes[..., -1:], int(power < 0)) / np.float32(white)
    colours = (planes[..., :-1] * alpha**power).round().clip(0, white).astype(planes.dtype)
    return np.dstack([colours, planes[..., -1:]])


def write(image: Image, kind: str) -> bytes:
    planes, native = np.atleast_3d(image.planes()), image.native
    alpha = [] if image.alpha is None else [native.get("alpha", EXTRASAMPLE.UNASSALPHA)]
    planes = _times_alpha(planes, 1) if alpha == [EXTRASAMPLE.ASSOCALPHA] else planes
    extra: list[Any] = [(*tag, True) for tag in native.get("geo", ())]
    if "no_data" in native and native["empty"].shape == planes.shape[:2]:
        planes = _with_no_data(planes, image.pixels.shape[2], native["no_data"], native["empty"])
        extra.append((_NO_DATA, "s", 0, str(native["no_data"]), True))
    # The tie points count rows and columns as they are stored, so a GeoTIFF is turned back.
    back = {6: 8, 8: 6}.get(turn := native.get("orientation", 1), turn)
    extra += [(274, "H", 1, turn, True)] * (turn != 1)
    planes, buffer = upright(planes, back), io.BytesIO()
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
            extratags=extra,
            maxworkers=_threads(planes.size),
            **packing,
        )
        if "valid" in native and native["valid"].shape == image.pixels.shape[:2]:
            file.write(
                upright(native["valid"], back), photometric="mask", subfiletype=tifffile.FILETYPE.MASK, **packing
            )
    return buffer.getvalue()


def _with_no_data(planes: np.ndarray, channels: int, value: int, empty: np.ndarray) -> np.ndarray:
    """The value marks the pixels that had no data, and no others."""
    planes = planes.copy()
    colours = planes[..., :channels]
    colours[colours == value] = value - 1 if value else 1
    colours[empty] = value
    return planes


def _threads(values: int) -> int:
    """Usual images keep the cores busy side by side. A very large one comes alone."""
    return min(cpu_cores(), 8) if values > 2**24 else 1
