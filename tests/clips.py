"""Small videos, written and read with PyAV alone."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from helpers import photo


def drifting(count=5, height=32, width=48):
    """Smooth frames, each of another brightness."""
    y, x = np.mgrid[:height, :width]
    ground = np.stack([40 + 2 * x, 60 + 2 * y, 150 - x], -1)
    return [(ground + 25 * (index % 3)).astype(np.uint8) for index in range(count)]


def car_park(count=16, seed=0, noise=1.5):
    """A still picture under a sensor's noise. A bright thing grows in its lower half."""
    random, frames = np.random.default_rng(seed), []
    for index in range(count):
        pixels = photo(32, 48, seed=seed) + random.normal(0, noise, (32, 48, 3))
        pixels[26:, : 6 + 6 * (index % 2)] = 255
        frames.append(pixels.round().clip(0, 255).astype(np.uint8))
    return frames


def film(path, frames, codec="libx264", pixels="yuv420p", times=None, rotation=0, sound=None, **tags):
    """`times` are in milliseconds."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(Path(path).absolute()), "w") as file:
        stream = file.add_stream(codec, 25, {"crf": "4"} if codec.startswith("lib") else {})
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *frames[0].shape[:2], pixels
        stream.cctx.time_base = Fraction(1, 1000 if times else 25)
        file.metadata["title"] = "Harbour"
        for name, value in tags.items():
            setattr(stream.cctx, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        voice = sound and file.add_stream(sound, 48000, layout="mono")
        for index, rgb in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(rgb, "rgba" if rgb.shape[2] == 4 else "rgb24")
            frame.colorspace = tags.get("colorspace", 2)
            frame = frame.reformat(format=pixels, dst_color_range=tags.get("color_range"))
            frame.pts, frame.time_base = times[index] if times else index, stream.cctx.time_base
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if voice:
            tone = av.AudioFrame.from_ndarray(np.sin(np.arange(9600, dtype=np.float32) / 9)[None], "flt", "mono")
            tone.sample_rate, tone.pts = 48000, 0
            file.mux(voice.encode(tone) + voice.encode())
    return path


def watch(path, pixels="rgb24"):
    with av.open(str(Path(path).absolute())) as file:
        return [frame.to_ndarray(format=pixels) for frame in file.decode(video=0)]


def facts(path):
    """All that a translation must keep."""
    with av.open(str(Path(path).absolute())) as file:
        frames = [
            (one.time, one.width, one.height, one.rotation, one.color_range, one.colorspace, one.format.name)
            for one in file.decode(video=0)
        ]
    with av.open(str(Path(path).absolute())) as file:
        packets = file.demux(audio=0) if file.streams.audio else []
        return (
            frames,
            [(one.pts * one.time_base, bytes(one)) for one in packets if one.size],
            file.metadata.get("title"),
        )
