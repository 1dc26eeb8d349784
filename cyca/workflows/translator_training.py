"""`cyca train translator`: two generators from two unpaired folders."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch

from cyca.data.labels import class_names, labelled_items
from cyca.data.layout import Layout
from cyca.data.masks import has_masks
from cyca.data.selection import select
from cyca.data.sets import KEPT_BYTES, digests_of
from cyca.errors import CycaError, UsageError
from cyca.files import as_path, check_not_input, digest_of_bytes, digest_of_file, named_files
from cyca.methods.cycle_gan import CycleGan, Translation
from cyca.methods.recipes import TRANSLATOR_RECIPES, translation_defaults
from cyca.methods.regions import Labeler, clusters
from cyca.nets.generators import Generator, GeneratorShape, build_generator
from cyca.nets.segmenter import Segmenter
from cyca.nets.textures import EarlyFeatures
from cyca.settings import PathLike, parse_range
from cyca.training.galleries import Gallery
from cyca.training.loop import Budget, seed_of, train
from cyca.workflows.benches import Sources, paths_of, source_layouts
from cyca.workflows.loading import load_labeler
from cyca.workflows.plans import Plan, TrainingOptions, make_plan
from cyca.workflows.runs import Run, stage_options
from cyca.workflows.targets import by_content
from cyca.workflows.training import train_model
from cyca.workflows.translator_setup import Domain, generator_shapes, stored_sizes
from cyca.workflows.translator_watch import NAMES, Watcher

log = logging.getLogger(__name__)
LABELER_SHARE = 0.2
MOST_IMAGES, MOST_ANNOTATED_ON_CPU = 50_000, 200


def train_translator(
    src: Sources,
    tgt: PathLike,
    out: PathLike,
    *,
    labeler: PathLike | None = None,
    **options: Unpack[TrainingOptions],
) -> dict[str, Any]:
    """Train both generators, and return the summary that `--json` prints. Its `faults` name any that went wrong."""
    plan = make_plan(out, options, list(TRANSLATOR_RECIPES), folder=True)
    general, ranks, files = plan.general, plan.ranks, [plan.out / name for name in NAMES]
    paths = paths_of(src)
    layouts = [layout for _, layout in source_layouts(plan, src)]
    labelled = all(_is_labelled(layout, path) for layout, path in zip(layouts, paths, strict=True))
    sources, source_digest = by_content(layouts, "--src")
    target = select(as_path(tgt), exclude=options.get("exclude", ()), option="--tgt", splits=("train",))
    targets, target_digest = by_content([target], "--tgt")
    given = named_files(labeler=labeler, weights=options.get("weights"))
    for file in files:
        check_not_input(file, *given.values())
    items = [item for layout in layouts for item in layout.items if labelled and labeler is None]
    labels = [item.relative.partition("/")[0] if item.label is None else item.label for item in items]
    labels += digests_of([item.mask for item in items if item.mask])
    identity = plan.identity("train translator") | {
        "--src": [source_digest, digest_of_bytes(json.dumps(labels).encode())],
        "--tgt": target_digest,
    }
    identity |= {f"--{name}": digest_of_file(given[name]) if name in given else None for name in ("labeler", "weights")}
    with Run(plan, identity, files) as run:
        if run.summary is not None:
            return run.summary if ranks.leads else {}
        stated = parse_range(str(options["range"])) if options.get("range") else None
        domains = [Domain.of(items, stated) for items in (sources, targets)]
        shapes = generator_shapes(general.arch, general.recipe, domains, ranks.device)
        small = any(domain.is_small for domain in domains)
        defaults = translation_defaults(general.recipe, shapes[0], small, ranks.device.type == "cuda")
        settings = plan.settings(Translation, defaults, plan.method, least_batch=1)
        if general.recipe == "cycada" and settings.semantic and not labelled and labeler is None:
            raise UsageError("--recipe cycada needs labels in --src, or a --labeler. Without, use default or cyclegan.")
        generators = [_for_training(shape, seed_of(general.seed, side)) for side, shape in enumerate(shapes)]
        sizes = stored_sizes(domains, shapes, generators[0].multiple, settings.crop)
        images = [domain.read(size) for domain, (size, _) in zip(domains, sizes, strict=True)]
        facts = {"kind": "translator", "recipe": general.recipe, "network": str(shapes[0])}
        facts |= {"source_images": len(sources), "target_images": len(targets)}  # type: ignore[dict-item]
        if options.get("dry_run"):
            return facts | {"settings": plan.every_setting(settings, settings.steps)} if ranks.leads else {}
        run.begin(settings.steps, options.get("tensorboard", False))

        spent, uses_labels = Budget(), bool(settings.semantic or settings.regions)
        if uses_labels and labelled and labeler is None:
            given["labeler"], spent = _train_labeler(paths, plan, run)
        model: Any = load_labeler(given["labeler"], sources).network if uses_labels and "labeler" in given else None
        torch.manual_seed(seed_of(general.seed, "translator"))
        judge = (
            None if model is None else Labeler(model.to(ranks.device, memory_format=torch.channels_last), sizes[0][1])
        )
        annotators: Sequence[Any] = [None, None]
        kinds, heavy = 1, not small and ranks.device.type == "cpu"
        if settings.regions and judge is not None and (isinstance(model, Segmenter) or small):
            outputs = judge(torch.zeros(1, 1, *sizes[0][1], device=ranks.device)).shape[1]
            annotators, kinds = ([judge.answers] * 2, outputs) if outputs <= 255 else (annotators, 1)
        elif settings.regions and not small:
            annotators = clusters(images, sizes[0][0], settings.regions, given.get("weights", True), ranks.device)
            kinds = settings.regions
        galleries = []
        for side, (one, (size, crop)) in enumerate(zip(images, sizes, strict=True)):
            capacity = min(
                KEPT_BYTES // (6 * math.prod(size)), MOST_ANNOTATED_ON_CPU if heavy and kinds > 1 else MOST_IMAGES
            )
            galleries.append(Gallery(one, crop, max(capacity, 2), seed_of(general.seed, side), annotators[side]))
        # With --weights there may be no connection, so texture is then measured by plain filters.
        downloads = settings.moments and settings.regions and "weights" not in given
        texture = EarlyFeatures().to(ranks.device) if downloads else None
        method = CycleGan(
            generators, galleries, settings, judge if settings.semantic else None, kinds, ranks.device, texture
        )
        watcher = Watcher(run, method, domains, shapes, images, judge, facts)
        stage = replace(
            run.stage("translator", general.seed, general.mixed_precision, after=spent), saved=watcher.saved
        )
        try:
            watcher.steps = train(method, stage).step
        except KeyboardInterrupt:
            if ranks.leads and watcher.steps:
                watcher.publish(finished=False)
            raise
        return run.on_leader_alone(lambda: watcher.publish(finished=True))


def _is_labelled(layout: Layout, path: Path) -> bool:
    try:
        return has_masks(layout) or len(class_names(labelled_items(layout, path))) > 1
    except CycaError:
        return False


def _for_training(shape: GeneratorShape, seed: int) -> Generator:
    """Images are kept already shrunk."""
    return build_generator(shape.model_copy(update={"shrink": 1})).initialise(seed)


def _train_labeler(paths: list[Path], plan: Plan, run: Run) -> tuple[Path, Budget]:
    """With no budget given, it gets its own default one."""
    file, budget = run.folder / "labeler.safetensors", Budget()
    if plan.general.steps or plan.seconds:
        budget = run.stage("labeler", 0, True, LABELER_SHARE).budget
    log.info("Training a model on the labels of --src first, to judge what translation keeps.")
    train_model(paths, file, config=plan.source, weights=plan.options.get("weights"), **stage_options(plan, budget))
    return file, budget
