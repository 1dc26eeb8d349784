"""`train translator` and `adapt --recipe cycada`: style, labels, what each stage adds, and speed."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import CYCA, digit_folders, header, race, row, run_timed, summary_of
from PIL import Image
from plain_cyclegan import plain_step

import cyca
from cyca.data.discovery.recognition import recognise
from cyca.engine.crop_loader import CropLoader
from cyca.engine.stepper import Stepper
from cyca.methods.cyclegan import CycleGan, Translation
from cyca.models.generators import GeneratorShape, build_generator
from cyca.runtime.devices import keep_freed_memory
from cyca.runtime.distributed import Ranks
from cyca.translation.setup import Domain
from cyca.translation.style_distance import Styles, kernel_distance

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="holds streets/, digits/, gta5/ and generators/")
parser.add_argument(
    "parts", nargs="+", help="masks, no-masks, carla:camvid, two digit sets alike, no-semantic, step or frames"
)
parser.add_argument("--work", type=Path, help="keep the runs here, so that the benchmark can resume")
parser.add_argument(
    "--reference", type=Path, help="for frames, the reference loop: a script taking CKPT SRC OUT DEVICE"
)
parser.add_argument(
    "--segmenters", type=Path, nargs=2, help="the two trained on CamVid; by default they are trained here"
)
parser.add_argument("--steps", type=int, help="for a pair of domains, in place of the default budget")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
carla, camvid = (args.data / "streets" / name for name in ("carla", "camvid_train"))


def colour_matched_distance() -> float:
    """Each channel of the source is given the target's mean and deviation."""
    source, target = (
        torch.stack([torch.from_numpy(np.array(Image.open(path))) for path in sorted(folder.glob("images/*"))])
        for folder in (carla, camvid)
    )
    (spread, mean), (wanted_spread, wanted) = (
        torch.std_mean(x[:, ::4, ::4].float(), (0, 1, 2)) for x in (source, target)
    )
    matched = (((x - mean) / spread * wanted_spread + wanted).clamp(0, 255) for x in source)
    styles = Styles(source.shape[1], True, torch.device("cpu"))
    return kernel_distance(
        *(torch.cat([styles(x.permute(2, 0, 1)[None] / 255) for x in xs]) for xs in (matched, target))
    )


def streets(part: str) -> None:
    out, judges = work / part, args.segmenters or [work / f"camvid-{index}.safetensors" for index in range(2)]
    src = carla if part == "masks" else carla / "images"
    summary = summary_of(
        "train", "translator", "--src", src, "--tgt", camvid / "images", "--out", out, "--arch", "light"
    )
    for judge, arch in zip(judges, (None, "resnet18"), strict=True):
        if not judge.exists():
            cyca.train_model(camvid, judge, arch=arch)
    scores = cyca.evaluate(out / "g_st.safetensors", carla, camvid)
    cyca.translate(carla, out / "g_st.safetensors", work / f"{part}-translated", format="png")
    folders = carla, work / f"{part}-translated"
    mious = (cyca.evaluate(judge, folder, shard="0/2")["miou"] for judge in judges for folder in folders)
    columns = "style before", "after", "colour matching", "structure", "mIoU before", "after", "ResNet-18's", "after"
    header(part, ["seconds", *columns])
    figures = scores["style_before"], scores["style_after"], colour_matched_distance(), scores["structure_kept"], *mious
    row(f"{summary['seconds']:.0f}", *(f"{figure:.3f}" for figure in figures))


def stages(pair: str) -> None:
    source, target = pair.split(":")
    if source == "carla":
        src, tgt, test, score = carla, camvid / "images", args.data / "streets/camvid_test", "miou"
    else:
        parts = (source, "train"), (target, "train"), (target, "test")
        src, tgt, test, score = *(digit_folders(args.data, *part, work) for part in parts), "accuracy"
    out = work / f"{source}-{target}.safetensors"
    summary = summary_of(
        "adapt",
        "--recipe",
        "cycada",
        "--src",
        src,
        "--tgt",
        tgt,
        "--out",
        out,
        *["--steps", args.steps] * bool(args.steps),
    )
    stages = [*(f"{out}.run/{name}.safetensors" for name in ("source", "translated", "aligned")), out]
    header(pair, ["seconds", "source only", "on translated images", "with the feature stage", "handed back"])
    row(f"{summary['seconds']:.0f}", *(f"{100 * cyca.evaluate(stage, test)[score]:.1f}" for stage in stages))


def no_semantic() -> None:
    """After svhn:mnist. A model that knows MNIST reads the translated digits, against their true labels."""
    run, out, judge = work / "svhn-mnist.safetensors.run", work / "no-semantic", work / "mnist.safetensors"
    svhn, mnist = (digit_folders(args.data, name, "train", work) for name in ("svhn", "mnist"))
    steps = json.loads((run / "generators.run/run.json").read_text())["steps"] // 2
    cyca.train_translator(svhn, mnist, out, steps=steps, config={"recipe": "cycada", "semantic": 0})
    cyca.train_model(mnist, judge, steps=500)
    header("SVHN's test digits as MNIST, % that keep their label", ["with the semantic loss", "without"])
    scores = []
    for name, folder in ("with", run / "generators"), ("without", out):
        cyca.translate(digit_folders(args.data, "svhn", "test", work), folder / "g_st.safetensors", work / name)
        scores.append(f"{100 * cyca.evaluate(judge, work / name)['accuracy']:.1f}")
    row(*scores)


def step() -> None:
    """The paper's networks at 256x256 and batch 1, in turns. Ours is the loop's whole step, with drawing its crops."""
    device = torch.device(args.device)
    domains = [Domain.of(recognise(folder).samples[:20], None) for folder in (carla, camvid)]
    loaders = [CropLoader(domain.read(domain.size), (256, 256), 20, 0) for domain in domains]
    generators = [build_generator(GeneratorShape()).initialise(seed) for seed in range(2)]
    method = CycleGan(generators, loaders, Translation(), None, 1, device)
    stepper = Stepper(method, Ranks(device), mixed=True)
    keep_freed_memory()

    def ours() -> None:
        stepper.step(method.fetch(lambda weights, count: torch.multinomial(weights, count)), 0.0)

    times = race({"plain eager float32": plain_step(args.device), "cyca": ours}, 50 if device.type == "cuda" else 5)
    header("A cyclegan step, ms", [*times, "ratio"])
    row(
        *(f"{1000 * seconds:.0f}" for seconds in times.values()), f"{times['plain eager float32'] / times['cyca']:.1f}x"
    )


def frames() -> None:
    """After no-masks. Whole processes on full-HD PNGs; the reference loop's start-up is left out of its time."""
    files, light = sorted((args.data / "gta5/images").resolve().iterdir()), work / "no-masks/g_st.safetensors"
    with tempfile.TemporaryDirectory() as name:
        for count in 1, 3, 60:
            Path(name, str(count)).mkdir()
            for index in range(count):
                Path(name, f"{count}/{index}.png").symlink_to(files[index % len(files)])
        reference = [sys.executable, args.reference, args.data / "generators/carla2camvid_net_G.pth"]
        one, three = (run_timed([*reference, f"{name}/{n}", f"{name}/out{n}", args.device])[0] for n in (1, 3))
        ours = run_timed([*CYCA, "translate", "-q", "--src", f"{name}/60", "--ckpt", light, "--device", args.device])[0]
    header("Full HD, images a second", ["reference loop, 9 blocks", "cyca, light", "ratio"])
    row(f"{2 / (three - one):.3f}", f"{60 / ours:.2f}", f"{60 / ours * (three - one) / 2:.0f}x")


with tempfile.TemporaryDirectory() as temporary:
    work = args.work or Path(temporary)
    work.mkdir(parents=True, exist_ok=True)
    for part in args.parts:
        if part in ("masks", "no-masks"):
            streets(part)
        elif ":" in part:
            stages(part)
        else:
            {"no-semantic": no_semantic, "step": step, "frames": frames}[part]()
