"""`cyca adapt`: fit a model to unlabelled images, and never hand back a worse one."""

import logging
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Unpack, get_args

import torch

from cyca.data.layout import Item, Layout
from cyca.data.selection import select
from cyca.data.sets import digests_of, refuse
from cyca.errors import CycaError
from cyca.files import as_path, digest_of_bytes, write_whole
from cyca.methods.guard import judge
from cyca.methods.head_fitting import refit_head
from cyca.methods.recipes import ADAPT_RECIPES, MODEL_RECIPES
from cyca.nets.models import TaskModel
from cyca.reports import page
from cyca.reports.adaptation import adaptation_sections
from cyca.settings import AdaptRecipe, PathLike
from cyca.training.feeds import Feed
from cyca.training.loop import Budget, seed_of
from cyca.training.method import snapshot
from cyca.workflows.benches import Sources, open_bench
from cyca.workflows.plans import TrainingOptions, make_plan
from cyca.workflows.runs import Run
from cyca.workflows.workbench import Workbench

log = logging.getLogger(__name__)
SOURCE_SHARE = 0.3  # of the budget, when there is no --ckpt


def adapt(src: Sources, tgt: PathLike, out: PathLike, **options: Unpack[TrainingOptions]) -> dict[str, Any]:
    """Adapt a model, and return the summary that `--json` prints. `options` are the command's."""
    plan = make_plan(out, options, get_args(AdaptRecipe))
    general, bench = plan.general, open_bench(plan, src)
    recipe = ADAPT_RECIPES[bench.kind][general.recipe]
    targets, digest = target_images(tgt, options, bench.target_items)
    with bench.open_run(bench.identity("adapt", **{"--tgt": digest})) as run:
        if run.summary is not None:
            return run.summary if bench.ranks.leads else {}
        bench.load(head_may_do=general.recipe == "default")
        source_recipe, trains_source = MODEL_RECIPES[bench.kind][recipe.source], "ckpt" not in bench.files
        settings, source_settings = bench.settings(recipe, plan.method), bench.settings(source_recipe, plan.source)
        images = bench.source_images(), bench.read(targets)
        default_steps = round(settings.steps / (1 - SOURCE_SHARE * trains_source))
        if options.get("dry_run"):
            return bench.dry_run(settings, default_steps) | {"target_images": len(targets)}
        run.begin(default_steps, options.get("tensorboard", False))
        families = bench.families(run, images[0], recipe, *[source_recipe] * trains_source)
        source, target = bench.feeds(images, families)

        source_budget, steps = Budget(), 0
        if trains_source:
            stage = run.stage("source", general.seed, general.mixed_precision, SOURCE_SHARE)
            source_budget, steps = stage.budget, bench.fit(source_recipe, source_settings, stage, source)
            bench.ranks.on_leader(
                lambda: write_whole(run.folder / "source.safetensors", bench.saved(name=recipe.source, steps=steps))
            )
        bench.aim_at(targets)
        before = snapshot(bench.model)
        fitted = getattr(settings, "fitted_teacher", False)
        if not (fitted and bench.model.trains_head_alone):
            stage = run.stage("adapt", general.seed, general.mixed_precision, after=source_budget)
            steps += bench.fit(recipe, settings, stage, source, target)

        facts = {"target_images": len(targets), "steps": steps, "augmentations": families}
        return run.on_leader_alone(lambda: _conclude(bench, run, before, source, target, fitted, facts))


def _conclude(
    bench: Workbench, run: Run, before: TaskModel, source: Feed, target: Feed, fitted: bool, facts: dict[str, Any]
) -> dict[str, Any]:
    """Choose between the two models, and write the chosen one and the report."""
    torch.manual_seed(seed_of(bench.general.seed, "guard"))
    if fitted:
        refit_head(bench.model, source, target)
    verdict, classes = judge(before, bench.model, source, target), bench.checkpoint.card.classes
    keeps_source = bench.general.guard and not verdict.improved
    sections = adaptation_sections(verdict, target, bench.checkpoint.card, keeps_source)
    if keeps_source:
        bench.model.load_state_dict(before.state_dict())
    chosen = "source" if keeps_source else "adapted"
    reason = f"{verdict.reason} The {chosen} model is kept."
    log.log(logging.INFO if verdict.improved else logging.WARNING, "%s", reason)
    summary = bench.describe() | facts | {"chosen": chosen, "reason": reason} | verdict.figures
    report = page.render(run.out.name, reason, summary, [*sections, page.curves(run.history())])
    for when, side in verdict.sides.items():
        summary[f"shares_{when}"] = dict(zip(classes, side.shares, strict=True))
    return run.finish(bench.saved(steps=facts["steps"], chosen=chosen), report, summary)


def target_images(
    tgt: PathLike, options: TrainingOptions, choose: Callable[[Layout], list[Item]]
) -> tuple[list[Item], str]:
    """In the order of their contents, so that not even the names of class folders can steer training."""
    layout = select(as_path(tgt), exclude=options.get("exclude", ()), option="--tgt")
    refuse(layout.unreadable)
    items = choose(layout)
    if len(items) < 2:
        raise CycaError(f"--tgt: {tgt} has one image. Adapting needs more, and best some hundreds.")
    digests = digests_of([item.path for item in items])
    ordered = [
        Item(item.path, item.relative) for _, item in sorted(zip(digests, items, strict=True), key=itemgetter(0))
    ]
    return ordered, digest_of_bytes("".join(sorted(digests)).encode())
