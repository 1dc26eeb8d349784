"""What `augment` works out once for an output folder, and keeps there: the model, the styles, the auto-encoders.

Every shard and rerun then goes by the same ones, even if files were added to the source in between.
"""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cyca.augmentation.sampling import Sampler
from cyca.data.dataset import as_unit, refuse
from cyca.data.layout import Item, Layout
from cyca.data.masks import Masks, has_masks
from cyca.data.transforms import IN_PLACE
from cyca.engine.loop import seed_of
from cyca.errors import CycaError
from cyca.io.files import as_path, digest_of_bytes, digest_of_file, locked, write_whole
from cyca.io.images import checked_size, read_file
from cyca.io.pixels import resize_image
from cyca.methods.ascent import Ascent, fit_autoencoder
from cyca.models.autoencoders import AutoEncoder
from cyca.models.checkpoints.format import ModelCheckpoint, load_own_model
from cyca.models.checkpoints.tensors import Tensors, read_tensors, to_safetensors, under
from cyca.models.folding import fold_batch_norms, store_weights_as
from cyca.runtime.devices import has_bfloat16
from cyca.runtime.distributed import Ranks
from cyca.runtime.threads import in_threads
from cyca.tasks.classification import Classification
from cyca.tasks.segmentation import Segmentation
from cyca.workflows.benches import bench_for
from cyca.workflows.plans import Plan
from cyca.workflows.training import train_on

log = logging.getLogger(__name__)
SETUP_VERSION = 1
SOURCE_STEPS = {"classifier": 600, "segmenter": 400}
BANK_IMAGES, FITTED_VALUES = 64, 2**23


def sampler_for(
    plan: Plan, src: Path, layout: Layout, settings: Ascent, strength: float, copies: int
) -> tuple[Sampler, ModelCheckpoint, str]:
    """`plan.out` is the side folder. Also returns the model, and a digest of all that decides the samples."""
    side, given, mada = plan.out, plan.options.get("ckpt"), plan.general.recipe == "mada"
    device = plan.ranks.device
    file, model_file = side / "setup.safetensors", side / "model.safetensors"
    source = digest_of_file(given) if given else [plan.general.steps, plan.general.time]
    identity = json.loads(json.dumps(plan.identity("augment") | {"--ckpt": source, "--strength": strength}))
    with locked(side / "setup.lock"):  # shards wait for the first
        tensors, notes = _kept(file, identity, bool(plan.options.get("overwrite")))
        if not notes:
            tensors, families = _work_out(plan, src, _readable(layout, _ignored(plan)), model_file)
            notes = {"format_version": SETUP_VERSION, "identity": identity, "families": families}
        checkpoint = load_own_model(model_file)
        assert checkpoint is not None
        model, preprocessing = checkpoint.network.requires_grad_(False), checkpoint.card.preprocessing
        fold_batch_norms(model, model.example(1))
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        task = Segmentation() if checkpoint.card.kind == "segmenter" else Classification()
        bank = resize_image(tensors["images"][:BANK_IMAGES].float(), 3, (32, 32)).to(device)
        autoencoders: list[AutoEncoder] = []
        sampler = Sampler(
            model, task, settings, notes["families"], strength, bank, autoencoders, plan.general.mixed_precision
        )
        known = len(tensors) if file.exists() else 0
        for copy in range(copies if mada and settings.beta else 0):
            if not under(tensors, f"{copy}."):
                fitted = fit_autoencoder(
                    _domain(sampler, tensors, copy), settings, seed_of(plan.general.seed, copy), device
                )
                tensors |= {f"{copy}.{name}": tensor for name, tensor in fitted.state_dict().items()}
            autoencoders.append(
                AutoEncoder(preprocessing.channels, preprocessing.size).requires_grad_(False).to(device)
            )
            autoencoders[-1].load_state_dict(under(tensors, f"{copy}."))
        if len(tensors) != known:
            write_whole(file, to_safetensors(tensors, {"cyca_setup": json.dumps(notes)}))
    for network in (model, *autoencoders) if sampler.mixed and has_bfloat16(device) else ():
        store_weights_as(network, torch.bfloat16)
    return sampler, checkpoint, digest_of_bytes(json.dumps([notes, digest_of_file(model_file)]).encode())


def _kept(file: Path, identity: dict[str, Any], overwrite: bool) -> tuple[Tensors, dict[str, Any]]:
    """The setup of an earlier run with the same settings, if there is one."""
    tensors, notes = _read(file)
    if not (changed := [name for name in identity if notes and notes["identity"].get(name) != identity[name]]):
        return tensors, notes
    if not overwrite:
        raise CycaError(
            f"--out: {file.parent.parent} was made with another {', '.join(changed)}. Choose another --out, or add "
            "--overwrite to redo it."
        )
    file.unlink()
    return {}, {}


def _read(file: Path) -> tuple[Tensors, dict[str, Any]]:
    if not file.exists():
        return {}, {}
    tensors, metadata, _ = read_tensors(file, unwrap=False)
    notes = json.loads(metadata.get("cyca_setup", "{}"))
    if notes.get("format_version") != SETUP_VERSION:
        raise CycaError(f"{file} is damaged, or from a newer cyca. Choose another --out.")
    return tensors, notes


def _ignored(plan: Plan) -> list[str]:
    """The values of masks that --ignore names, and those that the model was trained to ignore."""
    own = load_own_model(as_path(ckpt)) if (ckpt := plan.options.get("ckpt")) else None
    return [*getattr(own and own.card, "ignore", ()), *map(str, plan.options.get("ignore") or ())]


def _readable(layout: Layout, ignored: list[str]) -> Layout:
    """Bad files are reported when their turn comes. They must not stop the rest."""

    def problem(item: Item) -> CycaError | None:
        try:
            checked_size(read_file(item.path))
        except CycaError as error:
            return error
        return None

    if has_masks(layout):
        problems = Masks([layout]).interpret(ignored).problems
    else:
        found = zip(layout.items, in_threads(problem, layout.items, 64), strict=True)
        problems = [(item.path, error) for item, error in found if error]
    bad = {path for path, _ in problems}
    items = [item for item in layout.items if item.path not in bad and item.mask not in bad]
    if not items:
        refuse(problems)
    return replace(layout, items=items, unreadable=[])


def _work_out(plan: Plan, src: Path, layout: Layout, model_file: Path) -> tuple[Tensors, list[str]]:
    """Write the model. Returns a sample of the source, and the styles that leave its classes intact."""
    general, trains = plan.general, not plan.options.get("ckpt")
    steps = general.steps or (
        None if plan.seconds else SOURCE_STEPS["segmenter" if has_masks(layout) else "classifier"]
    )
    own = general.model_copy(update={"recipe": "plain", "steps": steps, "augmentations": None})
    alone = Ranks(plan.ranks.device)  # other ranks wait for the lock, as shards do
    inner = replace(
        plan, out=model_file, general=own, method={}, options=plan.options | {"overwrite": True}, ranks=alone
    )
    bench = bench_for(inner, [(src, layout)])
    if trains:
        log.info("Training a source model first, since there is no --ckpt.")
        train_on(bench)
    if not hasattr(bench, "model"):  # it was not trained just now
        bench.files |= {"ckpt": model_file} if trains else {}
        bench.hints = {} if trains else bench.hints
        bench.load()
    if not trains:
        write_whole(model_file, bench.checkpoint.to_bytes())
    images = bench.source_images()
    families = [] if general.recipe == "mada" else general.augmentations
    families = bench.check_families(images) if families is None else families
    if bench.kind == "segmenter":  # nothing may move, since masks are copied as they are
        families = [family for family in families if family in IN_PLACE]
    count = (
        max(FITTED_VALUES // bench.model.example(1).numel(), 2)
        if general.recipe == "mada"
        else (BANK_IMAGES if "clutter" in families else 1)
    )
    x, labels = images.take(images.spread(count, torch.Generator().manual_seed(general.seed)))
    return {"images": as_unit(x).half(), "labels": labels}, families


def _domain(sampler: Sampler, tensors: Tensors, copy: int) -> torch.Tensor:
    """What this copy's auto-encoder learns: the source, or else the copy before."""
    x, device = tensors["images"].float(), sampler.bank.device
    if not copy:
        return x
    chunk = max(2**17 // x[0, 0].numel(), 1)
    parts = zip(x.split(chunk), tensors["labels"].split(chunk), strict=True)
    return torch.cat([sampler(one.to(device), labels.to(device), (), copy - 1).cpu() for one, labels in parts])
