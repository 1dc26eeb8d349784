"""`cyca adapt`: fit a model to unlabelled images, and never hand back a worse one."""

import logging
from typing import Any, Unpack

import torch

from cyca.data.layout import Item
from cyca.data.selection import select
from cyca.data.sets import digests_of, refuse
from cyca.errors import CycaError
from cyca.files import as_path, digest_of_bytes, write_whole
from cyca.methods.guard import judge
from cyca.methods.head_fitting import refit_head
from cyca.methods.recipes import ADAPT_RECIPES, MODEL_RECIPES
from cyca.reports import page
from cyca.reports.adaptation import adaptation_sections
from cyca.settings import PathLike
from cyca.training.loop import Budget, seed_of
from cyca.training.method import snapshot
from cyca.workflows.plans import TrainingOptions, make_plan
from cyca.workflows.workbench import Sources, Workbench

log = logging.getLogger(__name__)
SOURCE_SHARE = 0.3  # of the budget, when there is no --ckpt


def adapt(src: Sources, tgt: PathLike, out: PathLike, **options: Unpack[TrainingOptions]) -> dict[str, Any]:
    """Adapt a model, and return the summary that `--json` prints. `options` are the command's."""
    plan = make_plan(out, options, list(ADAPT_RECIPES))
    general, recipe = plan.general, ADAPT_RECIPES[plan.general.recipe]
    bench = Workbench(plan, src)
    targets, digest = _target_images(tgt, options)
    with bench.open_run(bench.identity("adapt", **{"--tgt": digest})) as run:
        if run.summary is not None:
            return run.summary if bench.ranks.leads else {}
        bench.load(head_may_do=general.recipe == "default")
        source_recipe, trains_source = MODEL_RECIPES[recipe.source], "ckpt" not in bench.files
        settings, source_settings = bench.settings(recipe, plan.method), bench.settings(source_recipe, plan.source)
        images = bench.read(bench.items, bench.labels), bench.read(targets)
        default_steps = round(settings.steps / (1 - SOURCE_SHARE * trains_source))
        if options.get("dry_run"):
            return bench.dry_run(settings, default_steps) | {"target_images": len(targets)}
        run.begin(default_steps, options.get("tensorboard", False))
        families = bench.families(run, images[0], recipe)
        source, target = bench.feeds(images, families)

        source_budget, steps = Budget(), 0
        if trains_source:
            stage = run.stage("source", general.seed, general.mixed_precision, SOURCE_SHARE)
            source_budget, steps = stage.budget, bench.fit(source_recipe, source_settings, stage, source)
            bench.ranks.on_leader(
                lambda: write_whole(run.folder / "source.safetensors", bench.saved(name=recipe.source, steps=steps))
            )
        before = snapshot(bench.model)
        fitted = getattr(settings, "fitted_teacher", False)
        if not (fitted and bench.model.trains_head_alone):
            stage = run.stage("adapt", general.seed, general.mixed_precision, after=source_budget)
            steps += bench.fit(recipe, settings, stage, source, target)

        def finish() -> dict[str, Any]:
            torch.manual_seed(seed_of(general.seed, "guard"))
            if fitted:
                refit_head(bench.model, source, target)
            verdict, classes = judge(before, bench.model, source, target), bench.checkpoint.card.classes
            keeps_source = general.guard and not verdict.improved
            reason = verdict.reason + (" The source model is kept." if keeps_source else " The adapted model is kept.")
            (log.info if verdict.improved else log.warning)("%s", reason)
            if keeps_source:
                bench.model.load_state_dict(before.state_dict())
            summary = bench.describe() | {"target_images": len(targets), "steps": steps, "augmentations": families}
            summary |= {"chosen": "source" if keeps_source else "adapted", "reason": reason, **verdict.figures}
            report = page.render(
                plan.out.name,
                reason,
                summary,
                [*adaptation_sections(verdict, target, classes, keeps_source), page.curves(run.history())],
            )
            shares = {
                f"shares_{when}": dict(zip(classes, side.shares, strict=True)) for when, side in verdict.sides.items()
            }
            return run.finish(bench.saved(steps=steps, chosen=summary["chosen"]), report, summary | shares)

        return run.on_leader_alone(finish)


def _target_images(tgt: PathLike, options: TrainingOptions) -> tuple[list[Item], str]:
    """In the order of their contents, so that not even the names of class folders can steer training."""
    layout = select(as_path(tgt), exclude=options.get("exclude", ()), option="--tgt")
    refuse(layout.unreadable)
    if len(layout.items) < 2:
        raise CycaError(f"--tgt: {tgt} has one image. Adapting needs more, and best some hundreds.")
    ordered = sorted(
        zip(digests_of([item.path for item in layout.items]), layout.items, strict=True), key=lambda pair: pair[0]
    )
    return [Item(item.path, item.relative) for _, item in ordered], digest_of_bytes(
        "".join(digest for digest, _ in ordered).encode()
    )
