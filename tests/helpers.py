import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
from click.testing import CliRunner
from PIL import Image

from cyca.cli import main

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "cyca"]


def cyca(*arguments, status=0, stdin=None):
    """Run the command line in this process. A traceback fails the test."""
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def spawn(*arguments, **options):
    return subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def photo(height=24, width=32, channels=3, seed=0):
    """Smooth shapes with some grain."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(20, 236, (5, 5, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    pixels = (np.asarray(coarse) + random.integers(-12, 13, (height, width, 3))).clip(0, 255).astype(np.uint8)
    return pixels if channels == 3 else pixels[..., 0]


def save(path, image=None, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = photo() if image is None else image
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(path):
    with Image.open(path) as image:
        return np.asarray(image)


def files(folder):
    """Relative paths, without cyca's side files."""
    found = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in found if ".cyca" not in path.parts)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}


def distance(one, other):
    one, other = np.atleast_3d(one), np.atleast_3d(other)
    assert one.shape == other.shape
    return np.abs(one.astype(int) - other).max()


def psnr(one, other):
    return 10 * np.log10(255**2 / max(np.mean((one.astype(float) - other) ** 2), 1e-9))


def bars(folder, count=24, classes=("across", "down"), side=16, shifted=False, seed=0):
    """Class folders of a light bar on dark noise. The shifted domain is dim and tinted."""
    random = np.random.default_rng(seed)
    for name in classes:
        for index in range(count):
            pixels, start = random.integers(0, 70, (side, side, 3)), random.integers(side // 4, side * 5 // 8)
            band = slice(start, start + side // 5)
            pixels[{"across": np.s_[band], "down": np.s_[:, band]}.get(name, np.s_[band, band])] = random.integers(
                180, 256, 3
            )
            save(
                f"{folder}/{name}/{index}.png", (pixels * [0.5, 0.3, 0.6] + 60 if shifted else pixels).astype(np.uint8)
            )
    return folder


def report(*arguments, **options):
    return records(cyca(*arguments, "--json", **options))[0]


def weights(path):
    return safetensors.torch.load_file(path)


def same_weights(one, other):
    one, other = weights(one), weights(other)
    return one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)


def scenes(folder, count=16, size=(32, 48), shifted=False, seed=0, prefix=""):
    """Images and masks of a box and a smaller disc on grainy ground. The shifted domain is hazy and tinted."""
    random, (y, x) = np.random.default_rng(seed), np.mgrid[: size[0], : size[1]] * 32 / size[0]
    for index in range(count):
        (top, left), (row, column) = random.uniform((2, 2), (18, 30)), random.uniform((5, 5), (27, 43))
        mask = ((y - top) // 12 == 0) & ((x - left) // 14 == 0)
        mask = np.where(np.hypot(y - row, x - column) < 5, 2, mask).astype(np.uint8)
        pixels = np.array([(50, 60, 50), (200, 90, 60), (90, 140, 220)])[mask] + random.normal(0, 10, (*size, 3))
        pixels = pixels * [0.35, 0.6, 0.4] + [125, 70, 70] if shifted else pixels
        mask[:2, :2] = 255
        save(f"{folder}/images/{prefix}{index}.png", pixels.clip(0, 255).astype(np.uint8))
        save(f"{folder}/masks/{prefix}{index}.png", mask)
    write(f"{folder}/classes.txt", "ground\nbox\ndisc\n")
    return folder


def replace_traced_tanh(monkeypatch, operator):
    """Make the exporter write another operator in place of a generator's Tanh."""
    from cyca.inference import onnx_files

    def faulty(*arguments, trace=onnx_files.trace):
        model = trace(*arguments)
        next(node for node in model.graph.node if node.op_type == "Tanh").op_type = operator
        return model

    monkeypatch.setattr(onnx_files, "trace", faulty)
