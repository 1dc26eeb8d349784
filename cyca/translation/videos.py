"""Translating a video a part at a time, so that a run which was killed goes on from the last whole part."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from cyca.errors import CycaError
from cyca.inference.folders import Job, Publish, Record
from cyca.io.files import digest_of_bytes, digest_of_file, writing_to
from cyca.io.videos.reading import Video
from cyca.io.videos.writing import Encoding
from cyca.runtime.progress import progress
from cyca.runtime.threads import Workers
from cyca.translation.opening import AnyTranslator
from cyca.translation.steadying import Steadied

MACS_PER_PART, FRAMES_PER_PART = 2e12, (12, 250)  # a part is some seconds' work, and starts with a key frame
FRAMES_AHEAD = 3  # of the network, and behind it


def translate_video(job: Job, translator_for: Callable[..., AnyTranslator], side: Path, publish: Publish) -> Record:
    """`translator_for` takes a sample and the number of frames, and the parts are kept under `side`."""
    with Video(job.sample.path) as video:
        digest, encoding = digest_of_file(job.sample.path), Encoding(video, job.target)
        folder = _folder_for(side, job.target, f"{digest}{job.settings}")
        try:
            sample = None if video.is_deep else np.ascontiguousarray(video.pixels(video.first)[..., :3])
            parts = _write_parts(video, encoding, translator_for(lambda: sample, video.length or np.inf), folder)
            publish(job, digest, lambda path: encoding.join(parts, path))
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise CycaError(
                f"it cannot be written as {job.target} ({error.strerror}). Name an .mkv file as --out."
            ) from None
    shutil.rmtree(folder.parent)
    return {"frames": len(video.times)}


def _folder_for(side: Path, target: str, identity: str) -> Path:
    """Parts that were made from another file or by another generator are removed."""
    folder = side / f"video-{digest_of_bytes(target.encode(errors='replace'))}" / digest_of_bytes(identity.encode())
    with writing_to(folder):
        if not folder.exists():
            shutil.rmtree(folder.parent, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _write_parts(video: Video, encoding: Encoding, translator: AnyTranslator, folder: Path) -> list[Path]:
    work = translator.macs_per_pixel * video.first.width * video.first.height
    size = int(np.clip(MACS_PER_PART // max(work, 1), *FRAMES_PER_PART))
    parts = sorted(folder.glob("*.frames"))  # each is named by the number of frames up to its end
    done = int(parts[-1].stem) if parts else 0
    given = map(video.pixels, itertools.islice(video.frames(), done, None))
    with Workers(1) as reader, progress(f"Translating {Path(video.path).name}", video.length, done) as advance:
        read = reader.map(next, itertools.repeat(given), itertools.repeat(None), buffersize=FRAMES_AHEAD)
        made = _translated(itertools.takewhile(lambda pixels: pixels is not None, read), translator)
        for first in made:
            with writing_to(folder), encoding.part(folder / "part") as add, Workers(1) as writer:
                frames = itertools.chain([first], itertools.islice(made, size - 1))
                for _ in writer.map(add, frames, buffersize=FRAMES_AHEAD):
                    advance(done := done + 1)
            parts.append((folder / "part").rename(folder / f"{done:09}.frames"))
    return parts


def _translated(frames: Iterator[Any], translator: AnyTranslator) -> Iterator[np.ndarray]:
    steadied = Steadied(translator)
    for pixels in frames:
        colours = np.ascontiguousarray(pixels[..., :3])
        precision = translator.choose(translator.precisions_for(colours))
        made = steadied(torch.from_numpy(colours)[None], precision)[0].cpu().numpy()
        made = np.broadcast_to(made, colours.shape)  # a generator may give grey
        yield made if pixels.shape[2] == 3 else np.concatenate([made, pixels[..., 3:]], 2)
