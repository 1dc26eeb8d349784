"""`cyca train model`: a task model from labelled images."""

import logging
from typing import Any, Unpack

import torch

from cyca.config.options import PathLike
from cyca.data.dataset import Dataset, turn_in_class
from cyca.data.labels import original_of
from cyca.engine.loaders import Loader, cached
from cyca.engine.loop import seed_of
from cyca.engine.method import snapshot
from cyca.methods.recipes import MODEL_RECIPES, names_in
from cyca.models.base import TaskModel
from cyca.reports import page
from cyca.selection.interpolation import FRACTIONS, keep_best_blend
from cyca.workflows.benches import Sources, open_bench
from cyca.workflows.plans import TrainingOptions, make_plan
from cyca.workflows.runs import Run
from cyca.workflows.workbench import Workbench

log = logging.getLogger(__name__)
MOST_HELD_OUT = {"classifier": 1000, "segmenter": 100}
ONE_IN = 20  # of each class is held out
ONE_IN_FEW, FEW_HELD_OUT = 5, 200  # fine-tuning needs evidence even from a handful of images
FINE_TUNING_EPOCHS, LEAST_FINE_TUNING_STEPS = 40, 100  # longer, and a handful of images is learnt by heart


def train_model(src: Sources, out: PathLike, **options: Unpack[TrainingOptions]) -> dict[str, Any]:
    """Train a model, and return the summary that `--json` prints. `options` are the command's."""
    plan = make_plan(out, options, names_in(MODEL_RECIPES))
    return train_on(open_bench(plan, src))


def train_on(bench: Workbench) -> dict[str, Any]:
    plan, options, fine_tunes = bench.plan, bench.options, "ckpt" in bench.files and bench.general.guard
    recipe = bench.recipe_in(MODEL_RECIPES)
    with bench.open_run("train model") as run:
        if run.summary is not None:
            return run.summary if bench.ranks.is_main else {}
        bench.load()
        settings = bench.settings(recipe, plan.source | plan.method)
        unused = plan.warn_of_unused([*bench.unused(settings, plan.source | plan.method), *plan.keys_of("translator")])
        images = bench.source_images()
        default_steps = max(settings.steps, bench.least_epochs * len(images) // settings.batch_size)
        if fine_tunes:
            enough = max(FINE_TUNING_EPOCHS * len(images) // settings.batch_size, LEAST_FINE_TUNING_STEPS)
            default_steps = min(default_steps, enough)
        if options.get("dry_run"):
            return run.on_leader_alone(lambda: bench.dry_run(settings, default_steps) | unused)
        run.begin(default_steps, options.get("tensorboard", False))
        bench.plan_time(
            run,
            passes=1 + len(FRACTIONS) * fine_tunes,
            most_scored=min(MOST_HELD_OUT[bench.kind], len(images) // (2 if fine_tunes else ONE_IN) + 1),
        )
        most = run.schedule.scored_images or MOST_HELD_OUT[bench.kind]
        images, held_out = _hold_out(images, plan.general.seed, most, fine_tunes)
        families = bench.families(run, images, recipe)
        (loader,) = bench.loaders([images], families, recipe.caches, run.schedule)
        start = snapshot(bench.model) if fine_tunes else None
        stage = run.stage("source", plan.general.seed, plan.general.mixed_precision)
        steps = bench.fit(recipe, settings.within(plan.seconds, run.schedule.forward_seconds), stage, loader)
        facts = {"steps": steps, "augmentations": families} | unused
        facts |= {} if fine_tunes else bench.check_learnt(run, loader, steps)
        return run.on_leader_alone(lambda: _conclude(bench, run, held_out, start, facts))


def _conclude(
    bench: Workbench, run: Run, held_out: Dataset, start: TaskModel | None, facts: dict[str, Any]
) -> dict[str, Any]:
    summary, score, sections = bench.describe() | facts, bench.task.score, [page.curves(run.history())]
    loader = Loader(held_out, bench.model, bench.task, ())
    verdict = "There were too few images to hold any out, so the model has no score."
    if start is not None:
        loader = cached([loader], bench.general.seed)[0] if len(loader) else loader
        summary["change_kept"], summary[f"held_out_{score}_before"] = keep_best_blend(bench.model, start, loader)
    if len(held_out):
        scores = bench.task.scores(loader.confusion(bench.model), bench.checkpoint.card.classes)
        summary |= {"held_out_images": len(held_out), f"held_out_{score}": scores[score]}
        verdict = f"On {len(held_out)} held-out images, {score} is {scores[score]:.1%}."
        rows, values = list(scores["per_class"]), list(scores["per_class"].values())
        sections.append(page.Section("Classes", "On the held-out images.", rows=rows, columns={score: values}))
    if (kept := summary.get("change_kept")) is not None:
        blend = f"The model keeps {kept:.0%} of what fine-tuning changed."
        verdict += f" {blend if kept else 'Fine-tuning did not help, so the weights of --ckpt are kept.'}"
    log.log(logging.WARNING if kept == 0 else logging.INFO, "%s", verdict)
    report = page.render(run.out.name, verdict, summary, sections)
    return run.finish({run.out: bench.saved(steps=facts["steps"])}, report, summary)


def _hold_out(images: Dataset, seed: int, most: int, fine_tunes: bool) -> tuple[Dataset, Dataset]:
    """Every twentieth image of each class, so that a small class keeps all of its own. Copies go with their image."""
    firsts: dict[str, int] = {}
    plainest = sorted(range(len(images)), key=lambda index: len(images.items[index].relative))
    groups = torch.empty(len(images), dtype=torch.int64)
    groups[plainest] = torch.tensor([firsts.setdefault(original_of(images.items[index]), index) for index in plainest])
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed_of(seed, "held out")))
    order = order[groups[order] == order]
    turns = turn_in_class(images.classes_of(order))
    held = turns % ONE_IN == ONE_IN - 1
    if fine_tunes and held.sum() < FEW_HELD_OUT:
        held, most = turns % ONE_IN_FEW == 1, min(most, FEW_HELD_OUT)
    chosen = order[held & (held.cumsum(0) <= most)]
    return images.part((~torch.isin(groups, chosen)).nonzero()[:, 0]), images.part(chosen)
