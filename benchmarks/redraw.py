"""One-way translators: FID on horse2zebra, what translated streets teach a segmenter, and a copy beside its teacher."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import header, race, row, summary_of
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import cyca
from cyca.models.checkpoints.format import load_generator
from cyca.models.generators import GeneratorShape, build_generator
from cyca.translation.runtime.translator import Translator

DETECTOR = "facebook/detr-resnet-50"
RUNS = {"redraw": ["--arch", "redraw"], "light": [], "cut": ["--recipe", "cut"], "cyclegan": ["--recipe", "cyclegan"]}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="holds horse2zebra, streets and generators")
parser.add_argument("parts", nargs="+", choices=[*RUNS, "streets", "copy"])
parser.add_argument("--time", default="30m")
parser.add_argument("--config", type=Path, help="for the runs on horse2zebra")
parser.add_argument(
    "--labeler", type=Path, help="a model of `train model` on the streets' source, to spare training one"
)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of the streets' segmenters")
parser.add_argument("--work", type=Path, help="keep the runs here, so that the benchmark can resume")
args = parser.parse_args()


def trained(part: str, *options: object) -> tuple[Path, dict]:
    out = work / f"{part}-{args.time}"
    if not (file := out.with_suffix(".json")).exists():
        file.write_text(json.dumps(summary_of("train", "translator", "--out", out, "--time", args.time, *options)))
    return out / "g_st.safetensors", json.loads(file.read_text())


def pixels_in(folder: Path) -> torch.Tensor:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return torch.from_numpy(np.stack([np.asarray(Image.open(path).convert("RGB")) for path in files]))


def translated(folder: Path, ckpt: Path) -> torch.Tensor:
    cyca.translate(folder, ckpt, out := work / f"{ckpt.parent.name}-{folder.name}", format="png")
    return pixels_in(out)


def psnr(squares: torch.Tensor) -> float:
    return float(10 * (255**2 / squares.mean()).log10())


@torch.no_grad()
def background(images: torch.Tensor) -> torch.Tensor:
    """Outside the boxes in which a pretrained detector finds horses."""
    processor, model = (kind.from_pretrained(DETECTOR) for kind in (AutoImageProcessor, AutoModelForObjectDetection))
    outside = torch.ones(images.shape[:3], dtype=torch.bool)
    for image, mask in zip(images, outside, strict=True):
        outputs = model(**processor(image.numpy(), size={"height": 384, "width": 384}, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.7, [mask.shape])
        for box in found["boxes"][found["labels"] == model.config.label2id["horse"]]:
            left, top, right, bottom = box.clamp(min=0).round().long().tolist()
            mask[top:bottom, left:right] = False
    return outside


def horses(part: str) -> None:
    data = args.data / "horse2zebra"
    ckpt, run = trained(
        part,
        "--src",
        data / "horse_train",
        "--tgt",
        data / "zebra_train",
        *RUNS[part],
        *["--config", args.config] * bool(args.config),
    )
    scores, given = cyca.evaluate(ckpt, data / "horse_test", data / "zebra_test"), pixels_in(data / "horse_test")
    squares = (translated(data / "horse_test", ckpt).float() - given).square().mean(3)
    cost = load_generator(ckpt).network.macs_per_pixel / build_generator(GeneratorShape()).macs_per_pixel
    figures = (f"{scores[name]:.0f}" for name in ("fid_before", "fid", "fid_floor"))
    row(
        part,
        *figures,
        f"{1000 * scores['kid']:.0f}",
        f"{psnr(squares[background(given)]):.1f}",
        f"{cost:.3f}",
        run["steps"],
        f"{run['seconds']:.0f}",
    )


def streets() -> None:
    """One translator at its defaults. Each segmenter learns from one kind of frames, and is scored on CamVid's test."""
    source, target, test = (args.data / "streets" / name for name in ("carla", "camvid_train/images", "camvid_test"))
    labeler = ["--labeler", args.labeler] * bool(args.labeler)
    run = summary_of("train", "translator", "--src", source, "--tgt", target, "--out", work / "streets", *labeler)
    cyca.translate(source, work / "streets/g_st.safetensors", work / "translated", format="png")
    print(f"The translator is {run['network']}, after {run['steps']} steps and {run['seconds']:.0f} s.")
    classes = (source / "classes.txt").read_text().split()
    header("A ResNet-18 on CamVid, IoU in %", ["trained on", "seed", "mean", *classes])
    for seed, frames in itertools.product(args.seeds, (work / "translated", source)):
        model = work / f"{frames.name}-{seed}.safetensors"
        summary_of("train", "model", "--src", frames, "--out", model, "--arch", "resnet18", "--seed", seed)
        scores = cyca.evaluate(model, test)
        row(frames.name, seed, *(f"{100 * one:.1f}" for one in (scores["miou"], *scores["per_class"].values())))


def copy() -> None:
    """Every tenth frame is kept from the run."""
    teacher, frames = (
        args.data / "generators/carla2camvid_net_G.pth",
        sorted((args.data / "streets/carla/images").iterdir()),
    )
    for index, path in enumerate(frames):
        (folder := work / ("seen" if index % 10 else "unseen")).mkdir(exist_ok=True)
        (folder / path.name).write_bytes(path.read_bytes())
    ckpt, run = trained("copy", "--src", work / "seen", "--teacher", teacher)
    found = psnr((translated(work / "unseen", ckpt).float() - translated(work / "unseen", teacher)).square())
    frame, translators = (
        pixels_in(work / "unseen")[:1],
        [Translator(load_generator(one).network, torch.device("cpu")) for one in (teacher, ckpt)],
    )

    def once(translator: Translator) -> object:
        return translator(frame, translator.choose(translator.precisions_for(frame[0].numpy())))

    times = list(race({str(index): lambda one=one: once(one) for index, one in enumerate(translators)}, 7).values())
    header(
        "A copy, on unseen frames", ["PSNR", "its own figure", "teacher, ms", "copy, ms", "ratio", "steps", "seconds"]
    )
    row(
        f"{found:.1f}",
        f"{run['psnr']:.1f}",
        *(f"{1000 * one:.0f}" for one in times),
        f"{times[0] / times[1]:.1f}x",
        run["steps"],
        f"{run['seconds']:.0f}",
    )


with tempfile.TemporaryDirectory() as temporary:
    (work := args.work or Path(temporary)).mkdir(parents=True, exist_ok=True)
    if parts := [part for part in args.parts if part in RUNS]:
        header(
            "horse2zebra",
            ["run", "FID before", "FID", "floor", "KID x 1000", "background, dB", "cost", "steps", "seconds"],
        )
        for part in parts:
            horses(part)
    if "streets" in args.parts:
        streets()
    if "copy" in args.parts:
        copy()
