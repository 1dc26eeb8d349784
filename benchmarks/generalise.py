"""Training on one domain and scoring on unseen ones: `train model`, `augment`, M-ADA's ablation, and speed.

A case is a recipe of `train model`, `files` (plain training on the originals and on `augment`'s copies), or one of the
ablations. With `office:` in front, it trains ResNet-18 on amazon, and not on the first 10,000 MNIST images.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from common import digit_folders, header, row
from torch.nn import functional as F

import cyca
from cyca.methods.ascent import Ascent
from cyca.models.autoencoders import AutoEncoder
from cyca.models.checkpoints.format import load_own_model

ABLATIONS = {
    "no-const": {"recipe": "mada", "alpha": 0},
    "no-relax": {"recipe": "mada", "beta": 0},
    "no-meta": {"recipe": "mada", "meta_rate": 0},
    "no-ascent": {"recipe": "mada", "ascent_steps": 0},
    "raw-ascent": {"recipe": "mada", "smooth_ascent": False},
    "styles-alone": {"ascent_share": 0},
}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path, help="holds digits/ and office31/")
parser.add_argument("cases", nargs="+", help=f"plain, default, mada, files, {', '.join(ABLATIONS)}, or speed")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--work", type=Path, help="keep the runs here, so that the benchmark can resume")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()


def run(case: str, seed: int) -> dict:
    name, out = case.removeprefix("office:"), work / f"{case.replace(':', '-')}-{seed}.safetensors"
    if out.with_suffix(".json").exists():
        return json.loads(out.with_suffix(".json").read_text())
    options = {"seed": seed, "device": args.device}
    if case == name:
        sources = [digit_folders(args.data, "mnist", "train", work, 10_000)]
        tests = [digit_folders(args.data, one, "test", work) for one in ("svhn", "mnist_m", "usps", "mnist")]
    else:
        sources, options["arch"] = [args.data / "office31/amazon"], "resnet18"
        tests = [args.data / "office31" / one for one in ("webcam", "dslr")]
    start = time.perf_counter()
    if name == "files":
        sources.append(cyca.augment(sources[0], out.with_suffix(""), **options).out)
    cyca.train_model(sources, out, config=ABLATIONS.get(name, {"recipe": name.replace("files", "plain")}), **options)
    result = {"seconds": time.perf_counter() - start}
    result["scores"] = {test.name: 100 * cyca.evaluate(out, test)["accuracy"] for test in tests}
    out.with_suffix(".json").write_text(json.dumps(result))
    return result


def plain_ascent(ckpt: Path, batches: int) -> float:
    """Images a second as research code climbs: eager float32 at batch 32, with the images already in memory."""
    model, settings = load_own_model(ckpt).network.to(args.device), Ascent()
    autoencoder = AutoEncoder(3, model.preprocessing.size).to(args.device)
    for batch in range(batches + 1):
        if batch == 1:  # the first is a warm-up
            start = time.perf_counter()
        x = torch.rand(32, 3, *model.preprocessing.size, device=args.device, requires_grad=True)
        labels, anchor, climber = (
            torch.arange(32, device=args.device) % 10,
            model.read(x)[0].detach(),
            torch.optim.SGD([x], 1),
        )
        for _ in range(settings.ascent_steps):
            features, logits = model.read(x)
            objective = F.cross_entropy(logits, labels) - settings.alpha * F.mse_loss(features, anchor)
            climber.zero_grad()
            (-objective - settings.beta * F.mse_loss(autoencoder(x)[0], x)).backward()
            climber.step()
            x.data.clamp_(0, 1)
        x.cpu()
    return 32 * batches / (time.perf_counter() - start)


def speed() -> None:
    """Ours reads and writes the files too. Its auto-encoder is fitted beforehand, as the plain loop's is given."""
    src = digit_folders(args.data, "mnist", "train", work, 20_000 if args.device == "cuda" else 5000)
    header("augment --recipe mada, images a second", ["network", "plain ascent", "cyca", "ratio"])
    for arch in "compact", "convnet":
        with tempfile.TemporaryDirectory() as name:
            ckpt, out = Path(name, "model.safetensors"), Path(name, "out")
            cyca.train_model(src, ckpt, recipe="plain", arch=arch, steps=30, device=args.device)
            options = {
                "ckpt": ckpt,
                "recipe": "mada",
                "copies": 1,
                "device": args.device,
                "config": {"autoencoder_steps": 20},
            }
            cyca.augment(src, out, include=["00000.png"], **options)
            start = time.perf_counter()
            ours = cyca.augment(src, out, **options).written / (time.perf_counter() - start)
            row(arch, f"{(plain := plain_ascent(ckpt, 20)):.0f}", f"{ours:.0f}", f"{ours / plain:.1f}x")


with tempfile.TemporaryDirectory() as temporary:
    work = args.work or Path(temporary)
    work.mkdir(parents=True, exist_ok=True)
    header("Accuracy, %", ["case", "each set", "mean of the unseen", "each seed", "seconds"])
    for case in [case for case in args.cases if case != "speed"]:
        runs = [run(case, seed) for seed in args.seeds]
        sets = {name: statistics.mean(one["scores"][name] for one in runs) for name in runs[0]["scores"]}
        means = [
            statistics.mean(score for name, score in one["scores"].items() if name != "mnist_test") for one in runs
        ]
        each, seconds = (
            ", ".join(f"{name} {score:.1f}" for name, score in sets.items()),
            max(one["seconds"] for one in runs),
        )
        row(case, each, f"{statistics.mean(means):.1f}", " ".join(f"{mean:.1f}" for mean in means), f"{seconds:.0f}")
    if "speed" in args.cases:
        speed()
