"""Frames of a video that stand in for image files."""

import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator

from cyca.errors import CycaError
from cyca.io.formats.image import rescaled
from cyca.io.images import HeldFile, Image, encode
from cyca.io.videos.reading import Video

LEAST_GAP, LEAST_FRAMES = 0.25, 100  # seconds between frames that differ enough, unless that would leave fewer
KEY_FRAME_GAP = 5.0  # seconds, from which on the frames between key frames are not even decoded


class Spool:
    """A temporary file with no name, so that not even a kill leaves a user's frames behind."""

    def __init__(self) -> None:
        self._file, self._turn = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def hold(self, name: str, data: bytes) -> HeldFile:
        try:
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            where = tempfile.gettempdir()
            raise CycaError(f"its frames do not fit in {where} ({error.strerror}). Set TMPDIR elsewhere.") from None
        return HeldFile(name, functools.partial(self._read, start, len(data)))

    def _read(self, start: int, size: int) -> bytes:
        with self._turn:
            self._file.seek(start)
            return self._file.read(size)


def stills(path: str, most: int, spool: Spool) -> Iterator[HeldFile]:
    """Evenly spaced in time, as 8-bit PNG."""
    with Video(path) as video:
        seconds = float(video.length / video.rate)
        gap, due, count = max(seconds / most, min(LEAST_GAP, seconds / LEAST_FRAMES)) or LEAST_GAP, 0.0, 0
        if gap >= KEY_FRAME_GAP:
            video.stream.cctx.skip_frame = "NONKEY"
        for frame in video.frames():
            if (now := float((video.times[-1][0] - video.times[0][0]) * video.time_base)) >= due:
                due, count = (now // gap + 1) * gap, count + 1
                pixels = video.pixels(frame)[..., :3]
                image = Image(rescaled(pixels, 65535, 255) if video.is_deep else pixels)
                yield spool.hold(f"{path}@{now:.3f}s.png", encode(image, "png"))
            if count == most:
                return
