"""Accuracy of `cyca adapt` on digits, through the command line, with target labels removed.

A case is SOURCE:TARGET[:SHAPE[:RECIPE[:ARCH]]], such as svhn:mnist:skew or mnist:usps:even:adda:lenet.
A shape is even, skew (20:1), half (of the classes), two (classes) or few (50 images).
"""

import argparse
import functools
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import digit_folders, header, row, summary_of

import cyca

DIGITS = ["mnist:usps", "usps:mnist", "svhn:mnist", "mnist:mnist_m"]
SUITES = {
    "digits": DIGITS,
    "skew": [f"{pair}:skew" for pair in DIGITS],
    "safety": [f"{pair}:{shape}" for pair in DIGITS for shape in ("half", "two", "few")] + ["usps:usps", "svhn:svhn"],
    "adda": ["mnist:usps:even:adda:lenet", "usps:mnist:even:adda:lenet", "svhn:mnist:even:adda:dtn"],
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path, help="holds digits/NAME_{train,test}.npz")
parser.add_argument("cases", nargs="+", help=f"cases, or these suites: {', '.join(SUITES)}")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--jobs", type=int, default=1, help="runs at once; times only mean something at 1")
parser.add_argument("--work", type=Path, help="keep the folders and runs here, so that the benchmark can resume")
parser.add_argument("--without-source", action="store_true", help="adapt what `train model` made of the source")
parser.add_argument("--more", default="", help="further options for adapt")
args = parser.parse_args()


@functools.cache
def class_folders(name: str, split: str) -> Path:
    return digit_folders(args.data, name, split, work)


@functools.cache
def target_lists(name: str, shape: str, seed: int) -> tuple[Path, Path]:
    """A list of paths alone to adapt on, and a labelled one to score on, with their classes thinned alike."""
    lists = []
    for split in "train", "test":
        random = np.random.default_rng(seed)
        classes = sorted(class_folders(name, split).resolve().iterdir())
        rank = random.permutation(len(classes))
        shares = {"skew": 20 ** (-rank / rank.max()), "half": rank < len(rank) // 2, "two": rank < 2}.get(
            shape, rank >= 0
        )
        paths = [
            path
            for folder, share in zip(classes, shares, strict=True)
            for path in sorted(folder.iterdir())
            if random.random() < share
        ]
        if split == "train" and shape == "few":
            paths = [paths[index] for index in random.permutation(len(paths))[:50]]
        lists.append(work / f"{name}-{shape}-{seed}-{split}.txt")
        lists[-1].write_text(
            "".join(f"{path} {path.parent.name}\n" if split == "test" else f"{path}\n" for path in paths)
        )
    return lists[0], lists[1]


def model_of(source: str) -> Path:
    if not (model := work / f"{source}.safetensors").exists():
        summary_of("train", "model", "--src", class_folders(source, "train"), "--out", model)
    return model


def prepare(case: str, seed: int) -> tuple[list[object], Path, Path]:
    source, target, shape, recipe, arch = [*case.split(":"), *["even", "default", ""][case.count(":") - 1 :]]
    unlabelled, test = target_lists(target, shape, seed)
    out = work / f"{case.replace(':', '-')}{'-alone' * args.without_source}-{seed}.safetensors"
    given = ["--ckpt", model_of(source)] if args.without_source else ["--src", class_folders(source, "train")]
    command = ["adapt", *given, "--tgt", unlabelled, "--recipe", recipe, "--seed", seed]
    return [*command, "--out", out, *["--arch", arch] * bool(arch), *args.more.split()], out, test


def run(command: list[object], out: Path, test: Path) -> dict:
    result = out.with_suffix(".json")
    if not result.exists():
        summary = summary_of(*command)
        first = command[2] if args.without_source else f"{out}.run/source.safetensors"
        for name, ckpt in ("before", first), ("after", out):
            summary[name] = 100 * cyca.evaluate(ckpt, test)["accuracy"]
        result.write_text(json.dumps(summary))
    return json.loads(result.read_text())


with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(args.jobs) as pool:
    work = args.work or Path(temporary)
    work.mkdir(parents=True, exist_ok=True)
    cases = [case for name in args.cases for case in SUITES.get(name, [name])]
    futures = {case: [pool.submit(run, *prepare(case, seed)) for seed in args.seeds] for case in cases}
    header("Accuracy, %", ["case", "source only", "adapted", "each seed", "worst change", "source kept", "seconds"])
    for case, pending in futures.items():
        runs = [future.result() for future in pending]
        means = (f"{statistics.mean(one[name] for one in runs):.1f}" for name in ("before", "after"))
        each, worst = " ".join(f"{one['after']:.1f}" for one in runs), min(one["after"] - one["before"] for one in runs)
        kept, seconds = sum(one["chosen"] == "source" for one in runs), max(one["seconds"] for one in runs)
        row(case, *means, each, f"{worst:+.1f}", kept, f"{seconds:.0f}")
