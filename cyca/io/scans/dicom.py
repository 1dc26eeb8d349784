"""DICOM, through pydicom. What is written is a new, derived series."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut, pixel_array
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, generate_uid

from cyca.errors import explain
from cyca.io.files import digest_of_bytes
from cyca.io.formats.image import unreadable
from cyca.io.scans.base import ArrayScan, Axes, Piece, Result, Source, Storage

DERIVATION = "Synthetic image made by cyca with a neural network. Not for diagnosis."
SERIES_OFFSET = 9000  # viewers list series by their numbers
_PIXELS = "PixelData", "FloatPixelData", "DoubleFloatPixelData"
_OUTDATED = (
    *(f"{end}{what}" for end in ("Smallest", "Largest") for what in ("ImagePixelValue", "PixelValueInSeries")),
    *("IconImageSequence", "DigitalSignaturesSequence", "MACParametersSequence", "DataSetTrailingPadding"),
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", "PaletteColorLookupTableUID"),
)
_OF_OLD_UNITS = (
    *("WindowCenter", "WindowWidth", "VOILUTSequence", "FrameVOILUTSequence", "ModalityLUTSequence"),
    *("PixelValueTransformationSequence", "RealWorldValueMappingSequence", "PresentationLUTShape"),
    *("PixelPaddingValue", "PixelPaddingRangeLimit"),
)


class Reader(ArrayScan):
    format = "dicom"

    def __init__(self, source: Source, as_stored: bool) -> None:
        self._data: Any = pydicom.dcmread(source, defer_size=2**16 if isinstance(source, str) else None, force=True)
        data = self._data
        if not any(name in data for name in _PIXELS) or "Rows" not in data:
            raise unreadable("it is a DICOM file without an image", "Move it away")
        self._colours = data.get("PhotometricInterpretation", "MONOCHROME2")
        self._has_palette = self._colours == "PALETTE COLOR" and not as_stored
        bands = 3 if self._has_palette else data.get("SamplesPerPixel", 1)
        self.lay_out((int(data.get("NumberOfFrames") or 1), data.Rows, data.Columns, bands), Axes(1, 2, 3))
        self.has_bands, self.mask_suffix = False, ".png" if self.count == 1 else ".tif"
        self.series = digest_of_bytes(str(uid).encode()) if (uid := data.get("SeriesInstanceUID")) else None

    def load(self) -> np.ndarray:
        data = self._data
        if "TransferSyntaxUID" not in data.file_meta:
            data.file_meta.TransferSyntaxUID = (
                ImplicitVRLittleEndian if data.original_encoding[0] else ExplicitVRLittleEndian
            )
        try:
            array = pixel_array(data)
        except (RuntimeError, NotImplementedError) as error:
            what = f"its {data.file_meta.TransferSyntaxUID.name} cannot be decoded ({explain(error)[:160]})"
            raise unreadable(what, "Save it uncompressed, as `gdcmconv --raw` does") from None
        return apply_color_lut(array, data)[..., :3] if self._has_palette else array

    def _groups(self, index: int | None = None) -> Iterator[Any]:
        """Where a frame's attributes may stand, from the nearest on."""
        frames = self._data.get("PerFrameFunctionalGroupsSequence") or []
        yield from frames if index is None else frames[index : index + 1]
        yield from self._data.get("SharedFunctionalGroupsSequence") or []

    def storage_at(self, index: int) -> Storage:
        data, dtype = self._data, self.array.dtype
        stated = (one for group in self._groups(index) for one in group.get("PixelValueTransformationSequence") or [])
        rescale = next(stated, data)
        slope, intercept = float(rescale.get("RescaleSlope") or 1), float(rescale.get("RescaleIntercept") or 0)
        bits = None if self._has_palette or dtype.kind == "f" else data.get("BitsStored")
        if self._colours == "MONOCHROME1":  # its lowest value is white
            slope, intercept = -slope, intercept + slope * (dtype.kind != "f") * sum(Storage(dtype, bits=bits).limits)
        padding = data.get("PixelPaddingValue")
        if isinstance(padding, int) and dtype.kind == "i" and padding >= 2**15:  # written as unsigned
            padding -= 2**16
        return Storage(dtype, slope, intercept, bits, padding if isinstance(padding, int) else None)

    def storage_for(self, low: float, high: float, old: Storage) -> Storage:
        """DICOM's images hold whole numbers. There is room for a range on either side."""
        span, padding = high - low, None if old.no_data is None else 0
        slope, intercept = (float(f"{one:.8g}") for one in (3 * span / 65_535, low - span))
        return Storage(np.dtype(np.uint16), slope, intercept, no_data=padding)

    def write(self, path: str, pieces: Iterable[Piece], result: Result) -> None:
        array, data = self.gathered(pieces, result.bands), self._data
        self._mark_derived(result.identity)
        for name in (*_OUTDATED, *(name for name in data.dir("PaletteColor") if self._has_palette)):
            data.pop(name, None)
        if result.storage:
            self._restate(result.storage)
        if self.bands == 3:
            data.PhotometricInterpretation, data.SamplesPerPixel, data.PlanarConfiguration = "RGB", 3, 0
        data.BitsAllocated = 8 * array.itemsize
        if self._has_palette or result.storage:
            data.BitsStored, data.HighBit, data.PixelRepresentation = data.BitsAllocated, data.BitsAllocated - 1, 0
        name = next(name for name in _PIXELS if name in data)
        kind = {"f4": "OF", "f8": "OD", "u1": "OB", "i1": "OB"}.get(array.dtype.str[1:], "OW")
        data.add_new(name, kind, array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
        if not data.original_encoding[1]:  # pydicom does not change the byte order of what it has read
            data = pydicom.Dataset({element.tag: element for element in data})
        data.file_meta, data.preamble = pydicom.FileMetaDataset(), None
        data.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        pydicom.dcmwrite(path, data, enforce_file_format=True)

    def _mark_derived(self, identity: str) -> None:
        """UIDs follow from the old ones and the work, so that every shard and rerun adds to one series."""
        data, source = self._data, pydicom.Dataset()
        source.ReferencedSOPClassUID = data.setdefault("SOPClassUID", pydicom.uid.SecondaryCaptureImageStorage).value
        source.ReferencedSOPInstanceUID = data.get("SOPInstanceUID")
        data.SourceImageSequence, data.DerivationDescription = [source], DERIVATION
        for name in "SeriesInstanceUID", "SOPInstanceUID", *["ConcatenationUID"] * ("ConcatenationUID" in data):
            old = str(data.get(name) or digest_of_bytes(self.array.tobytes()))
            setattr(data, name, generate_uid(entropy_srcs=[name, old, identity]))
        data.SeriesDescription = f"SYNTHETIC (cyca) {data.get('SeriesDescription') or ''}"[:64].strip()
        data.SeriesNumber = (int(data.get("SeriesNumber") or 0) + SERIES_OFFSET) % 2**31
        data.ImageType = _derived(data.get("ImageType"))
        for group in self._groups():
            for element in (one for one in group.iterall() if one.keyword == "FrameType"):
                element.value = _derived(element.value)

    def _restate(self, storage: Storage) -> None:
        data = self._data
        for holder in data, *self._groups():
            for name in _OF_OLD_UNITS:
                holder.pop(name, None)
        rescale = data
        for shared in data.get("SharedFunctionalGroupsSequence") or []:
            shared.PixelValueTransformationSequence = [rescale := pydicom.Dataset()]
        rescale.RescaleSlope, rescale.RescaleIntercept = f"{storage.slope:.8g}", f"{storage.intercept:.8g}"
        rescale.RescaleType, data.PhotometricInterpretation = "US", "MONOCHROME2"
        if storage.no_data is not None:
            data.add_new("PixelPaddingValue", "US", storage.no_data)

    def write_mask(self, path: str, pieces: Iterable[Piece], colours: dict | None, dtype: np.dtype) -> None:
        import tifffile

        tifffile.imwrite(path, self.gathered(pieces, None), photometric="minisblack", compression="zlib")


def _derived(image_type: Any) -> list[str]:
    return ["DERIVED", "SECONDARY", *([] if isinstance(image_type, str | None) else image_type[2:])]
