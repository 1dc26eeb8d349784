"""Timing and tables for the benchmarks."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

CYCA = [sys.executable, "-m", "cyca"]
_WATCH = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_timed(command: Sequence[object], statuses: Sequence[int] = (0,)) -> tuple[float, float]:
    """A whole process: its seconds, start-up included, and its peak resident memory in GiB."""
    start = time.perf_counter()
    # Through a small process, because a child's peak starts at its parent's.
    status, peak = map(int, subprocess.check_output([sys.executable, "-S", "-c", _WATCH, *map(str, command)]).split())
    if status not in statuses:
        raise SystemExit(f"failed: {command}")
    return time.perf_counter() - start, peak / 2**20


def summary_of(*arguments: object) -> dict:
    """What a command prints with --json, and the seconds that its whole process took."""
    start = time.perf_counter()
    summary = json.loads(subprocess.check_output([*CYCA, *map(str, arguments), "--json", "--quiet"]))
    return summary | {"seconds": time.perf_counter() - start}


def training_seconds(model: Path) -> float:
    """Spent in the steps of all stages, by the log of the run that wrote `model`."""
    lines = map(json.loads, Path(f"{model}.run/log.jsonl").read_text().splitlines())
    return sum({line["stage"]: line["seconds"] for line in lines}.values())


def digit_folders(data: Path, name: str, split: str, work: Path, count: int | None = None) -> Path:
    """An archive of digits, or its first `count`, as class folders of PNG files."""
    folder = work / f"{name}_{split}{count or ''}"
    if not folder.exists():
        archive = np.load(data / "digits" / f"{name}_{split}.npz")
        for index, (pixels, label) in enumerate(zip(archive["images"][:count], archive["labels"], strict=False)):
            (folder / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / str(label) / f"{index:05}.png", compress_level=1)
    return folder


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each, after a warm-up. They take turns, so that a noisy machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, function in contenders.items():
            time.sleep(0.05)  # lets the last one's threads stop spinning
            start = time.perf_counter()
            function()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title: str, columns: Iterable[str]) -> None:
    columns = list(columns)
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))
