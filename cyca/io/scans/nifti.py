"""NIfTI-1 and NIfTI-2, through nibabel."""

import gzip
from collections.abc import Iterable
from typing import Any

import nibabel
import numpy as np

from cyca.io.formats.image import unreadable
from cyca.io.scans.base import ArrayScan, Axes, Piece, Result, Source, Storage

MOST_BANDS = 8  # along a fourth axis, such as MR's contrasts. A longer one is time.
NIFTI2_HEADER = 540


class Reader(ArrayScan):
    format = "nifti"

    def __init__(self, source: Source, as_stored: bool) -> None:
        self._file: Any = open(source, "rb") if isinstance(source, str) else source  # noqa: SIM115
        self._is_packed = self._file.read(2) == b"\x1f\x8b"
        self._file.seek(0)
        stream: Any = gzip.GzipFile(fileobj=self._file) if self._is_packed else self._file
        is_second = stream.read(4) in (NIFTI2_HEADER.to_bytes(4, "big"), NIFTI2_HEADER.to_bytes(4, "little"))
        self._image: Any = (nibabel.Nifti2Image if is_second else nibabel.Nifti1Image).from_stream(stream)
        shape = self._image.shape
        if len(shape) < 2:
            raise unreadable(f"it is an array of shape {shape}", "Save an image or a volume")
        self.lay_out(shape, axes := self._axes(shape))
        self.directions = axes.rows, axes.columns, *nibabel.aff2axcodes(self._image.affine)

    def _axes(self, shape: tuple[int, ...]) -> Axes:
        """Slices lie as they were acquired, and are shown as DICOM shows them, whatever the order in the file."""
        world, signs = np.nan_to_num(nibabel.io_orientation(self._image.affine)).T  # right, anterior, superior
        spatial, spacing = range(min(len(shape), 3)), self._image.header.get_zooms()
        across = max(spatial, key=lambda axis: (shape[axis] == 1, round(float(spacing[axis]), 1), world[axis]))
        columns, rows = sorted((axis for axis in spatial if axis != across or len(shape) == 2), key=world.__getitem__)
        flipped = tuple(axis for axis in (rows, columns) if signs[axis] > 0)
        return Axes(rows, columns, len(shape) - 1 if len(shape) > 3 and shape[-1] <= MOST_BANDS else None, flipped)

    def load(self) -> np.ndarray:
        return np.asarray(self._image.dataobj.get_unscaled())  # if it is mapped, then to be copied on writing

    def storage_at(self, index: int) -> Storage:
        return Storage(self.array.dtype, self._image.dataobj.slope, self._image.dataobj.inter)

    def close(self) -> None:
        super().close()
        self._file.close()

    def write(self, path: str, pieces: Iterable[Piece], result: Result) -> None:
        image, storage = self._like(self.gathered(pieces, result.bands)), result.storage or self.storage_at(0)
        image.header.set_slope_inter(storage.slope, storage.intercept)
        if result.storage:
            image.header["cal_min"] = image.header["cal_max"] = 0
        self._save(path, image)

    def write_mask(self, path: str, pieces: Iterable[Piece], colours: dict | None, dtype: np.dtype) -> None:
        image = self._like(self.gathered(pieces, None))
        image.header.set_slope_inter(1, 0)
        image.header.set_intent("label")
        image.header.extensions.clear()
        for name in "cal_min", "cal_max":
            image.header[name] = 0
        self._save(path, image)

    def _like(self, array: np.ndarray) -> Any:
        """With no affine given, the header's qform and sform both stay as they are."""
        return type(self._image)(array, None, self._image.header, dtype=array.dtype)

    def _save(self, path: str, image: Any) -> None:
        with open(path, "wb") as file:
            if self._is_packed:
                with gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
                    image.to_stream(packed)
            else:
                image.to_stream(file)
