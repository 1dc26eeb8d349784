"""Video: the flicker of still parts, and the frames a second at full HD beside a plain loop."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch
from common import CYCA, header, row, run_timed
from PIL import Image
from torch.nn import functional as F

import cyca
from cyca.io.pixels import pad_for
from cyca.models.checkpoints.format import load_generator

STILL_LEVELS, STILL_REACH = 8, 15  # the most that the input changes, within so many pixels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("video", type=Path, help="from a fixed camera")
parser.add_argument("part", choices=["flicker", "speed"])
parser.add_argument("ckpts", type=Path, nargs="+")
parser.add_argument("--start", type=int, default=60, help="the first frame")
parser.add_argument("--frames", type=int, nargs="+", default=[40])
args = parser.parse_args()


def clip(path: Path, count: int, codec: str, pixels: str, size: tuple[int, int] | None = None) -> Path:
    """The video's frames from --start on, over and over."""
    with av.open(args.video) as given, av.open(path, "w") as made:
        frames = list(itertools.islice(given.decode(video=0), args.start, args.start + count))
        stream = made.add_stream(codec, 25, {"preset": "veryfast"} if codec == "libx264" else {})
        stream.cctx.width, stream.cctx.height = size or (frames[0].width, frames[0].height)
        stream.cctx.pix_fmt = pixels
        for frame in itertools.islice(itertools.cycle(frames), count):
            made.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(format="rgb24"))))
        made.mux(stream.encode())
    return path


def frames_of(path: Path) -> np.ndarray:
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def changes(frames: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(frames).short().diff(dim=0).abs().float()


def flicker() -> None:
    """The video is lossless in and out, so that no codec hides any."""
    given = frames_of(source := clip(work / "in.mkv", args.frames[0], "ffv1", "bgr0"))
    moved = F.max_pool2d(changes(given).amax(3), (2 * STILL_REACH + 1, 1), 1, (STILL_REACH, 0))
    moved = F.max_pool2d(moved, (1, 2 * STILL_REACH + 1), 1, (0, STILL_REACH))
    still = moved <= STILL_LEVELS
    (work / "frames").mkdir()
    for index, frame in enumerate(given):
        Image.fromarray(frame).save(work / f"frames/{index:04}.png", compress_level=1)
    columns = "generator", "input", "frame by frame", "video", "ratio", "PSNR between them"
    header(f"Levels of change from frame to frame, on the {still.float().mean():.0%} that is still", columns)
    for ckpt in args.ckpts:
        cyca.translate(work / "frames", ckpt, work / "single", overwrite=True)
        cyca.translate(source, ckpt, work / "out.mkv", overwrite=True)
        single = np.stack([np.asarray(Image.open(path)) for path in sorted((work / "single").glob("*.png"))])
        steady = frames_of(work / "out.mkv")
        found = [changes(one)[still].mean() for one in (given, single, steady)]
        psnr = 10 * np.log10(255**2 / np.mean((single.astype(np.float32) - steady) ** 2))
        row(ckpt.name, *(f"{one:.2f}" for one in found), f"{found[2] / found[1]:.2f}", f"{psnr:.1f}")


@torch.no_grad()
def plain_loop(ckpt: Path, source: Path, out: Path) -> None:
    """Eager float32 between PyAV's decoder and the same encoder."""
    network = load_generator(ckpt).network
    with av.open(source) as given, av.open(out, "w") as made:
        stream = made.add_stream("libx264", 25, {"crf": "16", "preset": "superfast"})
        stream.cctx.width, stream.cctx.height = 1920, 1080
        for frame in given.decode(video=0):
            x = pad_for(torch.from_numpy(frame.to_ndarray(format="rgb24"))[None] / 127.5 - 1, network.multiple, 32)
            y = network(x.permute(0, 3, 1, 2))[0, :, :1080, :1920].permute(1, 2, 0)
            made.mux(stream.encode(av.VideoFrame.from_ndarray(((y + 1) * 127.5).round().byte().contiguous().numpy())))
        made.mux(stream.encode())


def speed() -> None:
    header("Full HD, frames a second", ["generator", "frames", "plain loop", "command line", "peak GiB"])
    short = clip(work / "short.mp4", 20, "libx264", "yuv420p", (1920, 1080))
    for count in args.frames:
        source = clip(work / f"{count}.mp4", count, "libx264", "yuv420p", (1920, 1080))
        for ckpt in args.ckpts:
            start = time.perf_counter()
            plain_loop(ckpt, short, work / "plain.mp4")
            plain = 20 / (time.perf_counter() - start)
            command = "translate", "-q", "--src", source, "--ckpt", ckpt, "--out", work / "out.mp4", "--overwrite"
            seconds, peak = run_timed([*CYCA, *command])
            row(ckpt.name, count, f"{plain:.1f}", f"{count / seconds:.1f}", f"{peak:.2f}")


with tempfile.TemporaryDirectory() as temporary:
    work = Path(temporary)
    {"flicker": flicker, "speed": speed}[args.part]()
