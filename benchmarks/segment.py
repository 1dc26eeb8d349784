"""Segmentation: mIoU or Dice of each recipe, the speed of `predict`, and memory on a folder of GTA5's size.

A part is a recipe of `adapt`, `train` or `target` (`train model` on the source or on the target's masks), `predict` or
`memory`. Four more adapt the model of `train`: `both` with its source, `model` alone, `onnx` as a black box, and `one`
with one labelled target image.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from common import CYCA, header, row, run_timed, summary_of
from PIL import Image

import cyca
from cyca.models.checkpoints.format import load_own_model

PAIRS = {  # the source, the target, and the target's test split
    "streets": ("streets/carla", "streets/camvid_train", "streets/camvid_test"),
    "cells": ("cells/yellow", "cells/purple_train", "cells/purple_test"),
    "to-chase": ("vessels/drive_train", "vessels/chase_train", "vessels/chase_test"),
    "to-drive": ("vessels/chase_train", "vessels/drive_train", "vessels/drive_test"),
    "to-carla": ("streets/camvid_train", "streets/carla", "streets/carla"),  # these two targets have no split
    "to-yellow": ("cells/purple_train", "cells/yellow", "cells/yellow"),
    "drive": ("vessels/drive_train", "vessels/drive_train", "vessels/drive_test"),  # these three have no shift
    "purple": ("cells/purple_train", "cells/purple_train", "cells/purple_test"),
    "camvid": ("streets/camvid_train", "streets/camvid_train", "streets/camvid_test"),
}
HAVE = "both", "model", "onnx", "one"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="holds the pairs' folders, and gta5")
parser.add_argument("parts", nargs="+", help="as above")
parser.add_argument("--pair", choices=PAIRS, default="streets")
parser.add_argument("--arch")
parser.add_argument("--time", help="a budget for each run, such as 2m")
parser.add_argument("--source-time", help="one for `train` alone")
parser.add_argument("--source-seed", type=int, help="one model of `train` for all seeds")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--jobs", type=int, default=1, help="runs at once; times only mean something at 1")
parser.add_argument("--work", type=Path, help="keep the runs here, so that the benchmark can resume")
parser.add_argument("--links", type=int, nargs="+", default=[2500, 25_000])
args = parser.parse_args()
source, target, test = (args.data / name for name in PAIRS[args.pair])
arch = ["--arch", args.arch] * bool(args.arch)


def time_for(part: str) -> str | None:
    return args.source_time if part == "train" and args.source_time else args.time


def budget(part: str) -> list[str]:
    return ["--time", limit] if (limit := time_for(part)) else []


def output(part: str, seed: int) -> Path:
    data = {"train": source.name, "target": target.name}.get(part, f"{args.pair}-{part}")
    return work / f"{data}-{args.arch or 'default'}-{time_for(part)}-{seed}.safetensors"


def score(ckpt: Path | str) -> float:
    if not (file := work / f"{Path(ckpt).relative_to(work).as_posix().replace('/', '-')}.{test.name}.json").exists():
        file.write_text(json.dumps(cyca.evaluate(ckpt, test)))
    scores = json.loads(file.read_text())
    return 100 * scores["dice"].get("vessel", scores["miou"])


def trained(part: str, seed: int) -> dict:
    out = output(part, seed)
    if not out.with_suffix(".json").exists():
        command = "train", "model", "--src", source if part == "train" else target, "--out", out, "--seed", seed
        out.with_suffix(".json").write_text(json.dumps(summary_of(*command, *arch, *budget(part))))
    return json.loads(out.with_suffix(".json").read_text())


def one_labelled(seed: int) -> Path:
    folder = work / f"{target.name}-labelled-{seed}"
    for part in "images", "masks":
        (folder / part).mkdir(parents=True, exist_ok=True)
        shutil.copy(sorted((target / part).iterdir())[7 * seed], folder / part)
    shutil.copy(target / "classes.txt", folder)
    return folder


def run(part: str, seed: int) -> dict:
    out, options = output(part, seed), ["--src", source, "--recipe", part, *arch]
    if part in ("train", "target"):
        return trained(part, seed) | dict.fromkeys(("before", "after"), score(out))
    before = Path(f"{out}.run/source.safetensors")
    if part in HAVE:
        trained("train", first := seed if args.source_seed is None else args.source_seed)
        ckpt = before = output("train", first)
        if part == "onnx" and not (ckpt := before.with_suffix(".onnx")).exists():
            summary_of("export", "--ckpt", before, "--out", ckpt, "--bare")
        options = [
            "--ckpt",
            ckpt,
            *{"both": ["--src", source], "one": ["--tgt-labels", one_labelled(seed)]}.get(part, []),
        ]
    if not out.with_suffix(".json").exists():
        summary = summary_of("adapt", "--tgt", target / "images", "--out", out, "--seed", seed, *options, *budget(part))
        out.with_suffix(".json").write_text(json.dumps(summary))
    return json.loads(out.with_suffix(".json").read_text()) | {"before": score(before), "after": score(out)}


def accuracy(recipes: list[str]) -> None:
    with ThreadPoolExecutor(args.jobs) as pool:
        futures = {recipe: [pool.submit(run, recipe, seed) for seed in args.seeds] for recipe in recipes}
        header(
            "mIoU or vessel Dice, %",
            ["recipe", "source only", "result", "each seed", "estimated", "source kept", "seconds"],
        )
        for recipe, pending in futures.items():
            runs = [future.result() for future in pending]
            means = (f"{statistics.mean(one[name] for one in runs):.1f}" for name in ("before", "after"))
            each, kept = (
                " ".join(f"{one['after']:.1f}" for one in runs),
                sum(one.get("chosen") == "source" for one in runs),
            )
            guesses = [one["estimated_miou"] for one in runs if "estimated_miou" in one]
            row(
                recipe,
                *means,
                each,
                f"{100 * statistics.mean(guesses):.1f}" if guesses else "",
                kept,
                f"{max(one['seconds'] for one in runs):.0f}",
            )


@torch.no_grad()
def plain_loop(ckpt: Path, folder: Path, out: Path) -> None:
    """One image at a time, eager float32, with Pillow."""
    model = load_own_model(ckpt).network
    out.mkdir()
    for path in sorted(folder.iterdir()):
        pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB")))[None]
        logits = torch.nn.functional.interpolate(
            model(model.preprocessing.to_unit(pixels)), pixels.shape[1:3], mode="bilinear"
        )
        Image.fromarray(logits.argmax(1)[0].byte().numpy()).save(out / f"{path.stem}.png")


def links(folder: Path, count: int, *parts: str) -> Path:
    for part in parts:
        files = sorted((args.data / "gta5" / part).resolve().iterdir())
        (folder / part).mkdir(parents=True)
        for index in range(count):
            (folder / part / f"{index:05}.png").symlink_to(files[index % len(files)])
    return folder


def predict() -> None:
    ckpt = output("default", args.seeds[0])
    header("predict through the Python API, images a second", ["folder", "plain loop", "cyca", "ratio", "same pixels"])
    with tempfile.TemporaryDirectory() as name:
        folders = {"480x360": test / "images", "full HD": links(Path(name, "hd"), 24, "images") / "images"}
        cyca.predict(ckpt, next(folders["480x360"].iterdir()), Path(name, "warm"))
        for label, folder in folders.items():
            plain, ours, times = Path(name, f"{label} plain"), Path(name, f"{label} ours"), []
            for function, out in (plain_loop, plain), (cyca.predict, ours):
                start = time.perf_counter()
                function(ckpt, folder, out)
                times.append(time.perf_counter() - start)
            same = [np.mean(np.asarray(Image.open(one)) == Image.open(ours / one.name)) for one in plain.iterdir()]
            row(
                label,
                *(f"{len(same) / one:.2f}" for one in times),
                f"{times[0] / times[1]:.1f}x",
                f"{np.mean(same):.2%}",
            )


def memory() -> None:
    header("train model on links to full-HD frames", ["frames", "seconds", "peak GiB", "MB on disk"])
    for count in args.links:
        with tempfile.TemporaryDirectory() as name:
            src, out = links(Path(name, "gta5"), count, "images", "labels"), Path(name, "out/model.safetensors")
            seconds, peak = run_timed([*CYCA, "train", "model", "-q", "--src", src, "--out", out, "--steps", 50, *arch])
            size = sum(path.stat().st_size for path in out.parent.rglob("*"))
            row(count, f"{seconds:.0f}", f"{peak:.2f}", f"{size / 1e6:.0f}")


with tempfile.TemporaryDirectory() as temporary:
    work, others = args.work or Path(temporary), {"predict": predict, "memory": memory}
    work.mkdir(parents=True, exist_ok=True)
    if recipes := [part for part in args.parts if part not in others]:
        accuracy(recipes)
    if "predict" in args.parts and not output("default", args.seeds[0]).exists():
        sys.exit("predict times the default recipe's model. Add that part.")
    for part in [part for part in args.parts if part in others]:
        others[part]()
