"""What a format's library says about a file."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator

from cyca.errors import CycaError, explain, is_out_of_memory

# The codecs' remarks about harmless quirks would reach standard error once per file.
for _library in "imagecodecs", "tifffile", "rasterio":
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
def without_remarks() -> Iterator[None]:
    before, _decoding.now = getattr(_decoding, "now", False), True
    try:
        yield
    finally:
        _decoding.now = before


@contextlib.contextmanager
def blaming_file() -> Iterator[None]:
    try:
        with without_remarks():
            yield
    except CycaError, MemoryError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError from None
        raise CycaError(f"the image is damaged or cut short ({explain(error)}). Copy it again, or remove it.") from None
