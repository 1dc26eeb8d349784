"""`cyca train translator`: two generators from two unpaired folders."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, get_args

import torch
from torch import Tensor

from cyca.checkpoints.format import GeneratorCard, Intensities, kind_of, pack
from cyca.data.labels import class_names, labelled_items
from cyca.data.layout import Item, Layout
from cyca.data.masks import has_masks, one_split
from cyca.data.selection import select
from cyca.data.sets import KEPT_BYTES, ImageSet
from cyca.errors import CycaError, UsageError
from cyca.files import as_path, check_not_input, digest_of_file, write_whole
from cyca.methods.cycle_gan import CycleGan
from cyca.methods.recipes import translation_defaults
from cyca.methods.regions import Labeler, clusters
from cyca.methods.translation_checks import fault_of, structure_kept
from cyca.nets.generators import Generator, GeneratorShape, build_generator
from cyca.nets.models import TaskModel
from cyca.nets.pixels import conformed, pad_for
from cyca.nets.segmenter import Segmenter
from cyca.reports import page
from cyca.reports.translation import as_png, sheet
from cyca.settings import PathLike, TranslatorRecipe, parse_range
from cyca.training.config import Translation
from cyca.training.galleries import Gallery, as_signed
from cyca.training.loop import Budget, seed_of, train
from cyca.training.ranks import Ranks
from cyca.training.state import Position
from cyca.workflows.loading import load_model, load_segmenter
from cyca.workflows.plans import Plan, TrainingOptions, checked, make_plan
from cyca.workflows.runs import Run, stage_options
from cyca.workflows.targets import by_content
from cyca.workflows.training import train_model
from cyca.workflows.translator_setup import Domain, generator_shapes, stored_sizes

log = logging.getLogger(__name__)
NAMES = "g_st.safetensors", "g_ts.safetensors"
LABELER_SHARE = 0.2
SECONDS_BETWEEN_SHEETS = 30
MOST_IMAGES, MOST_ANNOTATED_ON_CPU = 50_000, 200


def train_translator(
    src: PathLike | Sequence[PathLike],
    tgt: PathLike,
    out: PathLike,
    *,
    labeler: PathLike | None = None,
    **options: Unpack[TrainingOptions],
) -> dict[str, Any]:
    """Train both generators, and return the summary that `--json` prints. Its `faults` name any that went wrong."""
    plan = make_plan(out, options, get_args(TranslatorRecipe), folder=True)
    general, ranks, files = plan.general, Ranks.join(options.get("device", "auto")), [plan.out / name for name in NAMES]
    paths = [as_path(path) for path in (src if isinstance(src, list | tuple) else [src])]  # type: ignore[list-item]
    layouts = [select(path, exclude=options.get("exclude", ())) for path in paths]
    labelled = all(_is_labelled(layout, path) for layout, path in zip(layouts, paths, strict=True))
    layouts = [one_split(layout, "--src", "train") if has_masks(layout) else layout for layout in layouts]
    sources, source_digest = by_content(layouts, "--src")
    target = select(as_path(tgt), exclude=options.get("exclude", ()), option="--tgt")
    targets, target_digest = by_content([one_split(target, "--tgt", "train") if has_masks(target) else target], "--tgt")
    given = {name: as_path(path) for name, path in (("labeler", labeler), ("weights", options.get("weights"))) if path}
    for name, path in given.items():
        if not path.is_file():
            raise UsageError(f"--{name}: {path} is not a file.")
        for file in files:
            check_not_input(file, path)
    identity = plan.identity("train translator") | {"--src": [source_digest, labelled], "--tgt": target_digest}
    identity |= {f"--{name}": digest_of_file(given[name]) if name in given else None for name in ("labeler", "weights")}
    with Run(plan, identity, ranks, files) as run:
        if run.summary is not None:
            return run.summary if ranks.leads else {}
        stated = parse_range(str(options["range"])) if options.get("range") else None
        domains = [Domain.of(items, stated) for items in (sources, targets)]
        shapes = generator_shapes(general.arch, general.recipe, domains, ranks.device)
        small = any(domain.is_small for domain in domains)
        settings = checked(
            Translation, translation_defaults(general.recipe, shapes[0], small, ranks.device) | plan.method
        )
        if general.recipe == "cycada" and settings.semantic and not labelled and labeler is None:
            raise UsageError("--recipe cycada needs labels in --src, or a --labeler. Without, use default or cyclegan.")
        generators = [_for_training(shape, seed_of(general.seed, side)) for side, shape in enumerate(shapes)]
        sizes = stored_sizes(domains, shapes, generators[0].multiple, settings.crop)
        images = [domain.read(size) for domain, (size, _) in zip(domains, sizes, strict=True)]
        facts = {"kind": "translator", "recipe": general.recipe, "network": str(shapes[0])}
        facts |= {"source_images": len(sources), "target_images": len(targets)}  # type: ignore[dict-item]
        if options.get("dry_run"):
            return facts | {"settings": general.model_dump() | settings.model_dump() | plan.budget_for(settings.steps)}
        run.begin(settings.steps, options.get("tensorboard", False))

        spent, uses_labels = Budget(), bool(settings.semantic or settings.regions)
        if uses_labels and labelled and labeler is None:
            given["labeler"], spent = _train_labeler(paths, plan, run)
        model = _load_labeler(given["labeler"], sources, ranks) if uses_labels and "labeler" in given else None
        torch.manual_seed(seed_of(general.seed, "translator"))
        judge = None if model is None else Labeler(model, sizes[0][1])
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
        method = CycleGan(generators, galleries, settings, judge if settings.semantic else None, kinds, ranks.device)
        watcher = _Watcher(run, method, domains, shapes, images, judge, facts)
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


def _load_labeler(path: Path, items: Sequence[Item], ranks: Ranks) -> TaskModel:
    checkpoint = load_segmenter(path, items) if kind_of(path) == "segmenter" else load_model(path, None)
    return checkpoint.network.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class _Watcher:
    """Looks at the generators now and then. Only sound ones reach --out."""

    def __init__(
        self,
        run: Run,
        method: CycleGan,
        domains: Sequence[Domain],
        shapes: Sequence[GeneratorShape],
        images: Sequence[ImageSet],
        judge: Labeler | None,
        facts: dict[str, Any],
    ) -> None:
        self.run, self.method, self.domains, self.shapes, self.judge, self.facts = (
            run,
            method,
            domains,
            shapes,
            judge,
            facts,
        )
        self.steps, self._shown = 0, -math.inf
        self.samples = []
        for one in images:
            count = min(max(2**20 // one.take(torch.arange(1))[0][0, 0].numel(), 3), 256)
            self.samples.append(as_signed(one.take(torch.arange(min(count, len(one))))[0]).to(run.ranks.device))

    def saved(self, position: Position) -> None:
        self.steps = position.step
        if not position.finished and time.monotonic() - self._shown >= SECONDS_BETWEEN_SHEETS:
            self.publish(finished=False)
            self._shown = time.monotonic()

    @torch.no_grad()
    def publish(self, finished: bool) -> dict[str, Any]:
        assert self.method.average is not None
        run, generators = self.run, self.method.average.network
        sound, faults, sentences, rows = {}, {}, [], []
        for side, (name, generator, x) in enumerate(zip(NAMES, generators, self.samples, strict=True)):
            made = _translated(generator, x)
            fault, sentence = fault_of(x, made, self.samples[1 - side])
            sentences.append(f"{name} {sentence}.")
            rows += [(x + 1) / 2, (made + 1) / 2]
            content = pack(generator.state_dict(), self._card(side))
            if fault is None or (fault == "unchanged" and finished):  # harmless, though no success
                sound[run.out / name] = content
            elif finished:
                write_whole(run.folder / f"rejected-{name}", content)
                earlier = f" {run.out} keeps an earlier, sound one." * (run.out / name).exists()
                sentences[-1] += f" It is set aside in {run.folder}.{earlier}"
            faults |= {name: fault} if fault else {}
        summary = self.facts | {
            "steps": self.steps,
            "structure_kept": structure_kept(*(2 * x - 1 for x in rows[:2])).mean().item(),
        }
        if self.judge is not None and finished:
            before, after = (self.judge.answers(conformed(x, x.shape[1], x.shape[2:])) for x in rows[:2])
            summary["labels_kept"] = (before == after).float().mean().item()
        reason = " ".join(sentences)
        if faults and finished:
            reason += " Try more --steps, another --seed or --arch, or a --labeler; and check that the folders differ."
        picture = sheet(rows)
        write_whole(run.folder / f"samples/{self.steps:07}.png", as_png(picture))
        note = "From the top: source images, their translations, target images, and theirs."
        sections = [page.Section("Samples", note, page.picture(picture)), page.curves(run.history())]
        report = page.render(run.out.name, reason if finished else f"Still training. {reason}", summary, sections)
        if not finished:
            run.publish(sound, report)
            return {}
        log.log(logging.ERROR if faults else logging.INFO, "%s", reason)
        return run.finish(sound, report, summary | {"faults": faults, "reason": reason})

    def _card(self, side: int) -> GeneratorCard:
        given, made = self.domains[side].levels, self.domains[1 - side].levels
        return GeneratorCard(
            architecture=self.shapes[side],
            preprocessing=Intensities(input_range=given, output_range=given and (made or given)),
            recipe={"name": self.facts["recipe"], "steps": self.steps},
        )


def _translated(generator: Generator, x: Tensor) -> Tensor:
    padded = pad_for(x.permute(0, 2, 3, 1), generator.multiple, generator.smallest).permute(0, 3, 1, 2)
    parts = padded.split(max(2**18 // padded[0, 0].numel(), 1))
    return torch.cat([generator(part) for part in parts])[..., : x.shape[2], : x.shape[3]]
