"""Images that are in no folder, such as a video's frames and a volume's slices."""

import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Self

from cyca.errors import CycaError


class HeldFile(str):
    """Its name, which also knows how to read it."""

    read: Callable[[], bytes]

    def __new__(cls, name: str, read: Callable[[], bytes]) -> Self:
        file = super().__new__(cls, name)
        file.read = read
        return file

    def __reduce__(self) -> tuple:
        """Other ranks are told its name alone."""
        return str, (str(self),)


class Spool:
    """A temporary file with no name, so that not even a kill leaves a user's images behind."""

    def __init__(self) -> None:
        self._file, self._turn = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def hold(self, name: str, data: bytes) -> HeldFile:
        try:
            with self._turn:
                start = self._file.seek(0, os.SEEK_END)
                self._file.write(data)
                self._file.flush()
        except OSError as error:
            where = tempfile.gettempdir()
            raise CycaError(f"its images do not fit in {where} ({error.strerror}). Set TMPDIR elsewhere.") from None
        return HeldFile(name, functools.partial(self._read, start, len(data)))

    def _read(self, start: int, size: int) -> bytes:
        with self._turn:
            self._file.seek(start)
            return self._file.read(size)
