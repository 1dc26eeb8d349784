"""`cyca train translator`: two generators from two unpaired folders."""

import functools
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch

from cyca.config.options import PathLike, parse_range
from cyca.data.dataset import KEPT_BYTES, Dataset, as_unit, digests_of
from cyca.data.labels import class_names, labelled_items
from cyca.data.layout import Layout
from cyca.data.masks import has_masks
from cyca.data.selection import select
from cyca.engine.crop_loader import Annotate, CropLoader
from cyca.engine.loop import Budget, seed_of, train
from cyca.engine.schedule import Schedule
from cyca.errors import CycaError, UsageError
from cyca.io.files import as_path, check_not_input, digest_of_bytes, digest_of_file, named_files
from cyca.methods.cyclegan import CycleGan, Translation
from cyca.methods.recipes import TRANSLATOR_RECIPES, translation_defaults
from cyca.methods.supervised import Supervision
from cyca.models.generators import Generator, GeneratorShape, build_generator
from cyca.models.segmenter import Segmenter
from cyca.models.textures import EarlyFeatures
from cyca.runtime.devices import seconds_of
from cyca.translation.regions import FITTED_FRAMES, Labeler, clusters
from cyca.workflows.benches import Sources, paths_of, source_layouts
from cyca.workflows.loading import Hints, load_labeler
from cyca.workflows.plans import General, Plan, TrainingOptions, checked, make_plan
from cyca.workflows.runs import Run, stage_options
from cyca.workflows.targets import by_content
from cyca.workflows.training import train_model
from cyca.workflows.translator_setup import Domain, generator_shapes, stored_sizes
from cyca.workflows.translator_watch import NAMES, Watcher

log = logging.getLogger(__name__)
LABELER_SHARE = 0.2
# Under --time: for each domain's regions; frames to cluster, for each second of it; for the last sheet and report.
ANNOTATING_FRACTION, FITTED_FRAMES_PER_SECOND, CLOSING_SECONDS = 0.08, 0.3, 2.0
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
    if foreign := [name for name in ("ckpt", "key", *Hints.__annotations__) if name != "arch" and options.get(name)]:
        raise UsageError(f"{foreign[0]} is not an option of `train translator`. Drop it.")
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
            return run.summary if ranks.is_main else {}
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
        facts: dict[str, Any] = {"kind": "translator", "recipe": general.recipe, "network": str(shapes[0])}
        facts |= {"source_images": len(sources), "target_images": len(targets)}
        facts["device"], uses_labels = str(ranks.device), bool(settings.semantic or settings.regions)
        trains_labeler = uses_labels and labelled and labeler is None
        facts |= _check_settings(plan, settings, trains_labeler)
        if options.get("dry_run"):
            return facts | {"settings": plan.every_setting(settings, settings.steps)} if ranks.is_main else {}
        run.begin(settings.steps, options.get("tensorboard", False))

        run.schedule, spent = Schedule(closing_seconds=CLOSING_SECONDS), Budget()
        if trains_labeler:
            given["labeler"], spent = _train_labeler(paths, plan, run)
        model: Any = load_labeler(given["labeler"], sources).network if uses_labels and "labeler" in given else None
        torch.manual_seed(seed_of(general.seed, "translator"))
        judge = (
            None if model is None else Labeler(model.to(ranks.device, memory_format=torch.channels_last), sizes[0][1])
        )
        annotators: Sequence[Any] = [None, None]
        weights = given.get("weights", general.pretrained)
        kinds, heavy = 1, not small and ranks.device.type == "cpu"
        if settings.regions and judge is not None and (isinstance(model, Segmenter) or small):
            outputs = judge(torch.zeros(1, 1, *sizes[0][1], device=ranks.device)).shape[1]
            annotators, kinds = ([judge.answers] * 2, outputs) if outputs <= 255 else (annotators, 1)
        elif settings.regions and not small:
            frames = min(FITTED_FRAMES, max(int((plan.seconds or 1e9) * FITTED_FRAMES_PER_SECOND), 2))
            annotators = clusters(images, sizes[0][0], settings.regions, weights, ranks.device, frames)
            kinds = settings.regions
        loaders = []
        for side, (one, (size, crop)) in enumerate(zip(images, sizes, strict=True)):
            capacity = min(
                KEPT_BYTES // (6 * math.prod(size)), MOST_ANNOTATED_ON_CPU if heavy and kinds > 1 else MOST_IMAGES
            )
            timely = run.once(f"gallery {side}", functools.partial(_affordable, one, annotators[side], run))
            count, seed = max(min(capacity, timely or capacity), 2), seed_of(general.seed, side)
            loaders.append(CropLoader(one, crop, count, seed, annotators[side], not timely or timely > 4 * count))
        # With --weights there may be no connection, so texture is then measured by plain filters.
        downloads = settings.moments and settings.regions and "weights" not in given
        texture = EarlyFeatures().to(ranks.device) if downloads and general.pretrained else None
        method = CycleGan(
            generators, loaders, settings, judge if settings.semantic else None, kinds, ranks.device, texture
        )
        watcher = Watcher(run, method, domains, shapes, images, judge, facts)
        stage = replace(
            run.stage("translator", general.seed, general.mixed_precision, after=spent), saved=watcher.saved
        )
        try:
            watcher.steps = train(method, stage).step
        except KeyboardInterrupt:
            if ranks.is_main and watcher.steps:
                watcher.publish(finished=False)
            raise
        return run.on_leader_alone(lambda: watcher.publish(finished=True))


def _check_settings(plan: Plan, settings: Translation, trains_labeler: bool) -> dict[str, Any]:
    """Before any training, so that a mistake under [source] is found at once."""
    checked(Supervision, {name: value for name, value in plan.source.items() if name not in General.model_fields})
    unused = [*settings.unused() & plan.method.keys(), *plan.stated("trained_gmacs", "augmentations", "guard")]
    return plan.warn_of_unused([*unused, *plan.keys_of("translator"), *plan.keys_of("source") * (not trains_labeler)])


def _affordable(images: Dataset, annotate: Annotate | None, run: Run) -> int | None:
    """How many of a domain's images there is time to find the regions of."""
    if annotate is None or (left := run.seconds_left()) is None:
        return None
    x = as_unit(images.take(torch.arange(2))[0])
    return max(int(ANNOTATING_FRACTION * left * len(x) / seconds_of(lambda: annotate(x))), 2)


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
    train_model(paths, file, weights=plan.options.get("weights"), **stage_options(plan, budget, plan.source))
    return file, budget
