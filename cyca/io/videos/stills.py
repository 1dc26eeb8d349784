"""Frames of a video that stand in for image files."""

from collections.abc import Iterator

from cyca.io.formats.image import rescaled
from cyca.io.held_files import HeldFile, Spool
from cyca.io.images import Image, encode
from cyca.io.videos.reading import Video

LEAST_GAP, LEAST_FRAMES = 0.25, 100  # seconds between frames that differ enough, unless that would leave fewer
KEY_FRAME_GAP = 5.0  # seconds, from which on the frames between key frames are not even decoded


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
