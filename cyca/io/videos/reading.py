"""A video's frames, upright and in RGB, and the way back to how the file holds them."""

import contextlib
import os
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Self

import av
import numpy as np
from av.stream import Disposition
from av.video.frame import PictureType
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from cyca.errors import CycaError, explain

# Without the last three, FFmpeg takes a short cut that darkens a picture by a level.
EXACT = (
    Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
TAGS = "color_range", "colorspace", "color_primaries", "color_trc"
UNSTATED_MATRIX, LEAST_HD_ROWS = 2, 720  # players take such a file for BT.709 from that height on
MOST_PIXELS = 2**26  # of a frame, which is twice 8K
USUAL_RATE = 25
# FFmpeg goes by a file's content, and would follow a playlist to other files or hosts.
FORMATS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,flv,asf,ogg,mxf,h264,yuv4mpegpipe"


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        reason = error.strerror or explain(error)
        raise CycaError(f"the video is damaged or cut short ({reason}). Copy it again, or remove it.") from None


def opened(path: str) -> Any:
    if not os.path.isfile(path):
        raise CycaError("there is no such file.")
    with reading():  # in full, or a name with a colon would be taken for a URL
        return av.open(os.path.abspath(path), options={"format_whitelist": FORMATS})


def is_cover(stream: Any) -> bool:
    return bool(stream.disposition & Disposition.attached_pic)


class Video(contextlib.ExitStack):
    """A file's first stream of pictures. Its first frame says what all are like."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            container = stack.enter_context(opened(self.path))
            self.stream: Any = next((one for one in container.streams.video if not is_cover(one)), None)
            if self.stream is None or self.stream.cctx is None:
                raise CycaError("it holds no pictures that cyca can decode. Convert it to H.264, or use --exclude.")
            if self.stream.cctx.width * self.stream.cctx.height > MOST_PIXELS:
                raise CycaError(f"its frames are over the limit of {MOST_PIXELS / 1e6:.0f} megapixels. Shrink it.")
            self._decoded = container.decode(self.stream)
            with reading():
                if (first := next(self._decoded, None)) is None:
                    raise CycaError("the video has no frames. Copy it again, or remove it.")
            self.push(stack.pop_all())
        self.first, self.time_base = first, Fraction(self.stream.time_base)
        self.rate = Fraction(self.stream.guessed_rate or self.stream.average_rate or USUAL_RATE)
        self.length = self.stream.frames or round((container.duration or 0) / av.time_base * self.rate)  # roughly
        self.tags = {name: getattr(first, name) for name in TAGS}
        self.is_deep = max(part.bits for part in first.format.components) > 8
        self.has_alpha = any(part.is_alpha for part in first.format.components)
        self._rgb = "rgb" + "a" * self.has_alpha
        self._rgb += f"{16 * len(self._rgb)}le" if self.is_deep else "24" * (not self.has_alpha)
        self._matrix = (
            Colorspace.ITU709 if first.colorspace == UNSTATED_MATRIX and first.height >= LEAST_HD_ROWS else None
        )
        self._turns, self._to_rgb, self._from_rgb = round(first.rotation / 90), VideoReformatter(), VideoReformatter()
        self.times: list[tuple[int, int]] = []  # of the frames so far: the start and the duration, in the time base
        return self

    @property
    def display_matrix(self) -> list[int] | None:
        data = self.first.side_data.get("DISPLAYMATRIX")
        return None if data is None else np.frombuffer(bytes(data), np.int32).tolist()

    def frames(self) -> Iterator[av.VideoFrame]:
        """They can be gone through once."""
        frame, usual, end = self.first, max(round(1 / self.rate / self.time_base), 1), 0
        while frame is not None:
            if (frame.width, frame.height) != (self.first.width, self.first.height):
                raise CycaError(f"its size changes at frame {len(self.times)}. Cut the video in two there.")
            follows = frame.pts is not None and (not self.times or frame.pts > self.times[-1][0])
            self.times.append((frame.pts if follows else end, frame.duration or usual))
            end = sum(self.times[-1])
            yield frame
            with reading():
                frame = next(self._decoded, None)

    def pixels(self, frame: av.VideoFrame) -> np.ndarray:
        """HWC, with alpha last if there is any."""
        options: Any = {"src_colorspace": self._matrix, "src_color_range": frame.color_range, "interpolation": EXACT}
        rgb = self._to_rgb.reformat(frame, format=self._rgb, threads=1, **options)
        return np.ascontiguousarray(np.rot90(rgb.to_ndarray(), self._turns))

    def frame_of(self, pixels: np.ndarray, pixel_format: str, tags: dict[str, int]) -> av.VideoFrame:
        """The reverse of `pixels`, for an encoder."""
        rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(np.rot90(pixels, -self._turns)), self._rgb)
        rgb.colorspace = tags["colorspace"]
        options: Any = {"dst_colorspace": self._matrix, "dst_color_range": tags["color_range"], "interpolation": EXACT}
        frame = self._from_rgb.reformat(rgb, format=pixel_format, threads=1, **options)
        for name, value in tags.items():
            setattr(frame, name, value)
        frame.pict_type = PictureType.NONE
        return frame
