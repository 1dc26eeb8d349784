"""`cyca demo`: every step on images that it draws itself."""

import json
import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cyca.api.adapt import adapt
from cyca.api.augment import augment
from cyca.api.evaluate import evaluate
from cyca.api.export import export
from cyca.api.train_model import train_model
from cyca.api.train_translator import train_translator
from cyca.api.translate import translate
from cyca.config.options import PathLike
from cyca.data.drawings import draw_domains, draw_streets
from cyca.errors import UsageError
from cyca.io.files import as_path, write_whole
from cyca.runtime.distributed import Ranks

log = logging.getLogger(__name__)
STEPS = {"train": 150, "adapt": 250, "translator": 160}


def demo(out: PathLike = "cyca-demo", *, device: str = "auto", overwrite: bool = False) -> dict[str, Any]:
    """Return what `--json` prints: the accuracy before and after, the files made, and the commands that made them."""
    folder = as_path(out)
    Ranks.join(device).refuse_sharing("The demo")
    holds_files = folder.is_file() or any(path.is_file() for path in folder.rglob("[!.]*"))
    if holds_files and not (folder / "pictures/.drawn").exists():
        raise UsageError(f"--out: {folder} holds other files. Choose a new folder.")
    commands = []

    def run(name: str, function: Callable[..., Any], **options: Any) -> Any:
        commands.append(
            f"cyca {name} " + shlex.join(part for key, value in options.items() for part in (f"--{key}", str(value)))
        )
        log.info("\n$ %s", commands[-1])
        return function(**options, device=device, **({} if function is evaluate else {"overwrite": overwrite}))

    log.info("Drawing clean signs with labels, and weathered ones without, in %s.", folder / "pictures")
    clean, weathered, test = draw_domains(folder / "pictures")
    model, adapted, exported = (folder / name for name in ("model.safetensors", "adapted.safetensors", "adapted.onnx"))
    checked = run("train model", train_model, src=clean, out=model, steps=STEPS["train"])["augmentations"]
    signs = _config(folder / "signs.toml", f"augmentations = {json.dumps(checked)}  # as `train model` checked them")
    before = run("eval", evaluate, ckpt=model, src=test)["accuracy"]
    log.info("Accuracy on weathered signs before adapting: %.1f%%", 100 * before)
    summary = run("adapt", adapt, src=clean, tgt=weathered, ckpt=model, out=adapted, steps=STEPS["adapt"], config=signs)
    run("export", export, ckpt=adapted, out=exported)
    after = run("eval", evaluate, ckpt=exported, src=test)["accuracy"]
    log.info("Accuracy on weathered signs after adapting: %.1f%%\n", 100 * after)
    day, evening = draw_streets(folder / "pictures")
    generators, restyled, samples = (folder / name for name in ("day-to-evening", "day-as-evening", "samples"))
    streets = _config(folder / "offline.toml", "regions = 0  # needs no download\ncrop = 96")
    run(
        "train translator",
        train_translator,
        src=day,
        tgt=evening,
        out=generators,
        steps=STEPS["translator"],
        config=streets,
    )
    run("translate", translate, src=day, ckpt=generators / "g_st.safetensors", out=restyled)
    run("augment", augment, src=clean, ckpt=model, out=samples, copies=1, config=signs)
    return {
        "accuracy_before": before,
        "accuracy_after": after,
        "onnx": str(exported),
        "restyled": str(restyled),
        "samples": str(samples),
        "report": summary["report"],
        "commands": commands,
    }


def _config(file: Path, text: str) -> Path:
    """One that is there already may have been edited, and is kept."""
    if not file.exists():
        write_whole(file, f"{text}\n".encode())
    return file
