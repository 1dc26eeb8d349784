"""`cyca translate` beside the reference loop, ONNX Runtime, OpenVINO and torch.compile, on one checkpoint."""

import argparse
import functools
import itertools
import math
import runpy
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peers
import torch
from common import CYCA, header, race, row, run_timed
from PIL import Image
from workloads import Workloads

import cyca
from cyca.cli.compile import compile_kernels
from cyca.inference.precision import precisions
from cyca.models.checkpoints.format import load_generator
from cyca.translation.runtime.translator import Translator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ckpt", type=Path, required=True, help="a 9-block generator in CycleGAN's layout")
parser.add_argument("--frames", type=Path, required=True, help="a folder of full-HD frames")
parser.add_argument("--photos", type=Path, required=True, help="a folder of 480x360 frames")
parser.add_argument(
    "--reference", type=Path, required=True, help="the reference loop: a script taking CKPT SRC OUT DEVICE"
)
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
parser.add_argument("--parts", nargs="+", default=["start", "network", "folders", "memory"])
parser.add_argument("--folders", nargs="+", default=["32x32", "480x360", "full HD", "mixed"])
parser.add_argument("--peers", nargs="+", default=["onnxruntime", "openvino"])
parser.add_argument("--share", type=float, default=1, help="of the usual images and rounds, for a slow machine")
args = parser.parse_args()
on_gpu = args.device == "cuda"
frames, photos = (
    [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())[:60]] for folder in (args.frames, args.photos)
)


def pictures(kind: str, count: int) -> list[Image.Image]:
    random = np.random.default_rng(0)
    if kind in ("480x360", "full HD"):
        return (photos if kind == "480x360" else frames)[:count]
    sizes = [(32, 32)] * count if kind == "32x32" else random.integers(40, 700, (count, 2)).tolist()
    corners = random.integers(0, 300, (count, 2)).tolist()
    return [
        frames[n % len(frames)].crop((x, y, x + w, y + h))
        for n, ((w, h), (x, y)) in enumerate(zip(sizes, corners, strict=True))
    ]


def make_folder(folder: Path, kind: str, count: int) -> Path:
    folder.mkdir()
    distinct = pictures(kind, min(count, 2000))
    for index in range(count):
        if index < len(distinct):
            distinct[index].save(folder / f"{index:05}.png")
        else:
            (folder / f"{index:05}.png").hardlink_to(folder / f"{index % len(distinct):05}.png")
    return folder


def psnr(folder: Path, reference: Path) -> float:
    """Of the worst image that both folders hold."""
    pairs = (
        (np.asarray(Image.open(path), float), np.asarray(Image.open(folder / path.name)))
        for path in reference.iterdir()
    )
    return min(10 * np.log10(255**2 / max(np.mean((one - other) ** 2), 1e-9)) for one, other in pairs)


@torch.no_grad()
def network_alone(graph: Path) -> None:
    device = torch.device(args.device)
    eager = runpy.run_path(args.reference)["load"](args.ckpt).to(device)
    translator = Translator(load_generator(args.ckpt).network, device)
    for kind in (kind for kind in ("480x360", "full HD") if kind in args.folders):
        pixels = np.array(pictures(kind, 1)[0])
        pixels = pixels[: len(pixels) // 4 * 4, : pixels.shape[1] // 4 * 4].copy()
        image = torch.from_numpy(pixels)[None].to(device)
        x = (image.permute(0, 3, 1, 2) / 127.5 - 1).contiguous()
        chosen = translator.choose(translator.precisions_for(pixels))
        contenders = {"eager float32": functools.partial(eager, x)}
        if on_gpu:
            half = runpy.run_path(args.reference)["load"](args.ckpt).to(
                device, torch.half, memory_format=torch.channels_last
            )
            compiled = torch.compile(half, dynamic=False)
            contenders["torch.compile float16"] = functools.partial(
                compiled, x.to(torch.half, memory_format=torch.channels_last)
            )
        else:
            for name in args.peers:
                contenders[name] = functools.partial(peers.load(name, graph, x.shape), x.numpy())
        for precision in reversed(precisions(device)):
            contenders[f"cyca {precision}"] = functools.partial(translator, image, precision)
        times = race(contenders, math.ceil(args.share * (3 if kind == "full HD" and not on_gpu else 11)))
        header(f"Network alone, {kind}, ms; auto takes {chosen}", times)
        row(*(f"{1000 * seconds:.1f}" for seconds in times.values()))
        start = time.perf_counter()
        translator(image[:, :333, :377], chosen).cpu()
        print(f"\ncyca's first image of a new shape, 377x333: {1000 * (time.perf_counter() - start):.0f} ms")


def start_up(work: Path) -> None:
    """One 256x256 image and the light generator."""
    frames[0].crop((0, 0, 256, 256)).save(work / "small.png")
    light, outs = Workloads(work, work).network("light"), (work / f"small{n}.png" for n in itertools.count())
    translate = [*CYCA, "translate", "-q", "--src", work / "small.png", "--ckpt", light, "--device", args.device]
    contenders = {
        "cyca --help": lambda: run_timed([*CYCA, "--help"]),
        "import torch, without tidying up": lambda: run_timed([sys.executable, "-c", "import os, torch; os._exit(0)"]),
        "import torch": lambda: run_timed([sys.executable, "-c", "import torch"]),
        "cyca translate": lambda: run_timed([*translate, "--out", next(outs)]),
    }
    times = race(contenders, 9)
    header("One small image, seconds of a whole process", times)
    row(*(f"{seconds:.2f}" for seconds in times.values()))


def folder_to_folder(graph: Path, work: Path) -> None:
    counts = {"32x32": 4000, "480x360": 60, "full HD": 6, "mixed": 30}
    if on_gpu:
        counts = {"32x32": 20_000, "480x360": 2000, "full HD": 2000, "mixed": 1000}
    others = [] if on_gpu else args.peers
    header(
        "Folder to folder, images a second", ["folder", "images", "reference", *others, "cyca", "ratio", "worst PSNR"]
    )
    for kind in args.folders:
        count = math.ceil(args.share * counts[kind])
        src, out = make_folder(work / kind, kind, count), work / "out"
        few = count // 50 if on_gpu and kind == "full HD" else count // 10 if on_gpu else count
        short = make_folder(work / "short", kind, few)
        reference = [sys.executable, args.reference, args.ckpt]
        seconds = run_timed([*reference, short, out / "reference", args.device])[0]
        if few < count:  # the loop is too slow for the whole folder, and must not pay its start-up many times over
            first = run_timed([*reference, make_folder(work / "one", kind, 1), out / "one", args.device])[0]
            seconds = first + (seconds - first) * (count - 1) / (few - 1)
            shutil.rmtree(work / "one")
        times = [seconds]
        times += [run_timed([sys.executable, peers.__file__, name, graph, src, out / name])[0] for name in others]
        times += [
            run_timed(
                [
                    *CYCA,
                    "translate",
                    "-q",
                    "--src",
                    src,
                    "--ckpt",
                    args.ckpt,
                    "--out",
                    out / "cyca",
                    "--device",
                    args.device,
                ]
            )[0]
        ]
        rates = (f"{count / seconds:.3g}" for seconds in times)
        row(kind, count, *rates, f"{times[0] / times[-1]:.1f}x", f"{psnr(out / 'cyca', out / 'reference'):.1f}")
        for folder in src, short, out:
            shutil.rmtree(folder)


def memory(work: Path) -> None:
    header("Peak resident memory", ["input", "seconds", "GiB"])
    frames[0].resize((6000, 4000), Image.BICUBIC).save(work / "photo.jpg", quality=95)
    cases = {
        "24 megapixels": [work / "photo.jpg"],
        "24 megapixels, float32": [work / "photo.jpg", "--precision", "float32"],
        **{f"{count} images of 32x32": [make_folder(work / str(count), "32x32", count)] for count in (2000, 20_000)},
    }
    for index, (name, more) in enumerate(cases.items()):
        command = [
            *CYCA,
            "translate",
            "-q",
            "--ckpt",
            args.ckpt,
            "--out",
            work / f"out{index}",
            "--device",
            args.device,
        ]
        seconds, peak = run_timed([*command, "--src", *more])
        row(name, f"{seconds:.0f}", f"{peak:.2f}")


with tempfile.TemporaryDirectory() as folder:
    work, graph = Path(folder), Path(folder, "bare.onnx")
    if not on_gpu:
        cyca.export(args.ckpt, graph, bare=True)
        compile_kernels()
    # On a GPU, the first run after installing compiles the kernels.
    cyca.translate(make_folder(work / "warm", "480x360", 1), args.ckpt, work / "warmed", device=args.device)
    parts = {
        "start": lambda: start_up(work),
        "folders": lambda: folder_to_folder(graph, work),
        "memory": lambda: memory(work),
        "network": lambda: network_alone(graph),
    }
    for part in args.parts:
        parts[part]()
