"""How well the guard tells improved models from harmed ones.

`build` adapts over every pair of domains, in both directions, at short budgets and with awkward targets. It keeps what
the guard would see of each result, beside its true score. `judge` applies today's guard to that bank in a minute.
Only training splits are read.
"""

import argparse
import copy
import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import digit_folders, header, row

from cyca.data.dataset import Dataset
from cyca.data.selection import select
from cyca.engine.loaders import CachedLoader, Loader
from cyca.engine.loop import Budget, LoopSpec
from cyca.methods.head_fitting import refit_head
from cyca.methods.recipes import ADAPT_RECIPES, MODEL_RECIPES
from cyca.selection import guard
from cyca.selection.evidence import Evidence, observe
from cyca.tasks.base import confusion_matrix
from cyca.workflows.benches import bench_for
from cyca.workflows.plans import make_plan

# Each domain's folder, and how many of its images are used.
FAMILIES = {
    "cells": {"yellow": ("cells/yellow", 150), "purple": ("cells/purple_train", 50)},
    "streets": {"carla": ("streets/carla", 70), "camvid": ("streets/camvid_train", 60)},
    "vessels": {"drive": ("vessels/drive_train", 20), "chase": ("vessels/chase_train", 20)},
    "office": {name: (f"office31/{name}", count) for name, count in (("amazon", 700), ("dslr", 498), ("webcam", 500))},
    "pacs": {name: (f"pacs/{name}", 420) for name in ("photo", "cartoon")},
    "aerial": {name: (f"aerial/{name}", 420) for name in ("near", "far")},
    **{name: {"mnist": (None, 4000), name: (None, 4000)} for name in ("usps", "svhn", "mnist_m")},
}
LEFT_OUT = "vessels", "aerial"  # no part of the rule was chosen on these
SEGMENTED, PHOTOS = list(FAMILIES)[:3], list(FAMILIES)[3:6]
SCENE_RUNS = [("default", 15, {}), ("default", 80, {}), ("default", 50, {"matching": 0})]
ALIGNING = ("adda", 40, {"alignment": 0.1, "gate": 0})
DIGIT_RUNS = {
    "default": [("default", 150), ("default", 20), ("adda", 120)],
    "plain": [("default", 100), ("adda", 120), ("dann", 80)],
}


def bench_of(family: str, domain: str, arch: str | None) -> Any:
    folder, count = FAMILIES[family][domain]
    path = args.data / folder if folder else digit_folders(args.data, domain, "train", args.bank, count)
    layout = select(path)
    chosen = sorted(random.Random(0).sample(range(len(layout.items)), min(count, len(layout.items))))
    config = {"trained_gmacs": 0} if family in PHOTOS else {}
    plan = make_plan(args.bank / "unused.safetensors", {"arch": arch, "config": config}, ["default"])
    return bench_for(plan, [(path, replace(layout, items=[layout.items[index] for index in chosen]))])


def loader_of(bench: Any, other: Any, families: list[str], strong_views: int) -> Loader:
    """`other`'s images, for `bench`'s model."""
    other.checkpoint, other.is_pretrained = bench.checkpoint, bench.is_pretrained
    if other.kind == "segmenter":
        other.masks.interpret((), bench.checkpoint.card.classes)
    other.settle(False)
    loader = bench.loader_kind(other.source_images(), bench.model, bench.task, families)
    if bench.model.frozen_macs:
        (loader := CachedLoader(loader, strong_views * bool(families), len(loader), 0)).turn_to(0)
    return loader


def unlabelled(loader: Loader, shape: str, seed: int) -> tuple[Loader, torch.Tensor]:
    """A part of a loader with its classes thinned, and the labels that were taken from it."""
    labels, generator = loader.images.labels.numpy(), np.random.default_rng(seed)
    rank = generator.permutation(labels.max() + 1)
    kept = {"skew": 20 ** (-rank / max(rank.max(), 1)), "half": rank < len(rank) / 2, "two": rank < 2}.get(
        shape, rank >= 0
    )
    chosen = generator.permutation(np.flatnonzero(generator.random(len(labels)) < kept[labels]))
    rows = torch.from_numpy(chosen[: 50 if shape == "few" else 1500])
    (x, truth), target, none = loader.images.take(rows), copy.copy(loader), torch.full([len(rows)], -1)
    target.images, target.members, target._weights = Dataset.holding(x, none), torch.arange(len(rows)), {}
    if isinstance(loader, CachedLoader):
        target._stores = [loader._stores[0][rows], none]
    return target, truth


def fit(bench: Any, recipes: dict, run: tuple[str, int, dict], *loaders: Loader, seed: int = 0) -> None:
    recipe = recipes[bench.kind][run[0]]
    stage = LoopSpec("source" if len(loaders) == 1 else "adapt", Budget(run[1]), seed, bench.ranks)
    bench.fit(recipe, bench.settings(recipe, run[2]), stage, *loaders)
    bench.model.head.requires_grad_(True)  # ADDA freezes it


def cases(family: str, arch: str | None) -> Iterator[tuple[tuple[str, int, dict], int, str, list[tuple]]]:
    """How the source model is trained and its seed, the target's shape, and the ways of adapting."""
    if family in SEGMENTED:
        runs = [(*run[:2], run[2] | {"batch_size": 4}) for run in [*SCENE_RUNS, *[ALIGNING] * (arch is None)]]
        for seed in range(3 if family == "cells" and arch is None else 1):
            yield ("default", 150, {"batch_size": 4}), seed, "even", runs
    elif family in PHOTOS:
        self_training = ("default", 100, {"fitted_teacher": False, "learning_rate": 2e-3})
        for shape in "even", "skew", "half", "two", "few":
            yield ("default", 150, {}), 0, shape, [("fit", 0, {}), *[self_training] * (shape in ("even", "skew"))]
    else:
        for (recipe, runs), shape in itertools.product(DIGIT_RUNS.items(), ("even", "skew", "half", "few")):
            sized = [(name, steps, {"batch_size": 32 if name == "default" else 64}) for name, steps in runs]
            yield (recipe, 300, {"batch_size": 64, "ascent_share": 0}), 0, shape, sized


def build(family: str, first: str, second: str, arch: str | None) -> None:
    (bench := bench_of(family, first, arch)).load()
    styles = (
        "zoom flip colour tone blur" if family in SEGMENTED else "shift zoom turn warp texture colour tone blur cutout"
    )
    families = [] if family in PHOTOS else styles.split()
    source, whole = loader_of(bench, bench, families, 1), loader_of(bench, bench_of(family, second, arch), families, 0)
    model, blank, starts = bench.model, copy.deepcopy(bench.model.state_dict()), {}
    for number, (training, seed, shape, runs) in enumerate(cases(family, arch)):
        plain = source if training[0] == "default" else Loader(source.images, model, bench.task, ())
        if (training[0], seed) not in starts:
            model.load_state_dict(blank)
            fit(bench, MODEL_RECIPES, training, plain, seed=seed)
            starts[training[0], seed] = copy.deepcopy(model.state_dict())
        target, truth = unlabelled(whole, shape, number)
        known, everything = source.sample(60 if family in SEGMENTED else 700), torch.arange(len(target))
        look = functools.partial(observe, model, source, known, target, everything)
        for run in runs:
            model.load_state_dict(starts[training[0], seed])
            sides, scores = [look()], [score(bench, target, truth)]
            pixel_labels = guard.pixel_labels(model, sides[0], (source, known), (target, everything))
            if run[0] == "fit":
                refit_head(model, source, target)
            else:
                fit(bench, ADAPT_RECIPES, run, source, target, seed=seed)
            sides.append(look())
            if not model.frozen_macs:
                pixel_labels += guard.pixel_labels(model, sides[1], (source, known), (target, everything))
            entry = {"sides": list(map(vars, sides)), "scores": [*scores, score(bench, target, truth)]}
            entry |= {"pixel_labels": pixel_labels, "tied": run[0] != "adda" or family in SEGMENTED}
            torch.save(entry, args.bank / f"{first}+{second}+{shape}+{arch}-{training[0]}-{seed}+{run[0]}{run[1]}.pt")


def score(bench: Any, target: Loader, truth: torch.Tensor) -> float:

    passes = zip(target.passes(bench.model, torch.arange(len(target))), truth.split(target.chunk), strict=True)
    confusion = sum(confusion_matrix(y, bench.task.answers(logits, y), logits.shape[1]) for (_, logits, _), y in passes)
    return bench.task.scores(confusion, bench.checkpoint.card.classes)[bench.task.score]


def judge(family: str) -> None:
    changes, passed = [], []
    for file in sorted(args.bank.glob("*.pt")):
        if set(file.name.split("+")[:2]) <= FAMILIES[family].keys():
            entry = torch.load(file)
            decision = guard.decide(
                *(Evidence(**side) for side in entry["sides"]), entry["pixel_labels"], entry["tied"]
            )
            changes.append(100 * (entry["scores"][1] - entry["scores"][0])), passed.append(decision[0])
            if args.each:
                print(file.stem, f"{changes[-1]:+.1f}", *decision[::2])
    change, kept = np.array(changes), np.array(passed, bool)
    counts = (f"{(kept & which).sum()} of {which.sum()}" for which in (change < -1, change > 1))
    means = (f"{np.mean(one):+.1f}" for one in (change, change * kept, change.clip(0)))
    row(
        family + " (left out)" * (family in LEFT_OUT),
        *counts,
        f"{change.min():+.1f}",
        f"{(change * kept).min():+.1f}",
        *means,
    )


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("action", choices=["build", "judge"])
parser.add_argument("data", type=Path)
parser.add_argument("bank", type=Path)
parser.add_argument("families", nargs="*", help=f"of {', '.join(FAMILIES)}; all by default")
parser.add_argument("--arch", help="build only with this network")
parser.add_argument("--each", action="store_true", help="print every model's verdict")
args = parser.parse_args()
args.bank.mkdir(parents=True, exist_ok=True)
if args.action == "judge":
    columns = "harmed models passed", "improved models passed", "worst", "worst passed", "mean", "guarded", "oracle"
    header("Change of the target's score, in points", ["pairs", *columns])
for name in args.families or FAMILIES:
    if args.action == "judge":
        judge(name)
        continue
    archs = [None, "compact"] if name in SEGMENTED else [None, "resnet18.a1_in1k"] if name in PHOTOS else [None]
    for pair, arch in itertools.product(itertools.permutations(FAMILIES[name], 2), [args.arch] if args.arch else archs):
        build(name, *pair, arch)
