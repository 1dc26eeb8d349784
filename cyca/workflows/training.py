"""`cyca train model`: a task model from labelled images."""

import logging
from typing import Any, Unpack

import torch

from cyca.data.sets import ImageSet, turn_in_class
from cyca.methods.recipes import MODEL_RECIPES, names_in
from cyca.reports import page
from cyca.settings import PathLike
from cyca.training.feeds import Feed
from cyca.training.loop import seed_of
from cyca.workflows.benches import Sources, open_bench
from cyca.workflows.plans import TrainingOptions, make_plan
from cyca.workflows.workbench import Workbench

log = logging.getLogger(__name__)
MOST_HELD_OUT = {"classifier": 1000, "segmenter": 100}


def train_model(src: Sources, out: PathLike, **options: Unpack[TrainingOptions]) -> dict[str, Any]:
    """Train a model, and return the summary that `--json` prints. `options` are the command's."""
    plan = make_plan(out, options, names_in(MODEL_RECIPES))
    return train_on(open_bench(plan, src))


def train_on(bench: Workbench) -> dict[str, Any]:
    plan, options = bench.plan, bench.options
    recipe = bench.recipe_in(MODEL_RECIPES)
    with bench.open_run("train model") as run:
        if run.summary is not None:
            return run.summary if bench.ranks.leads else {}
        bench.load()
        settings = bench.settings(recipe, plan.source | plan.method)
        images = bench.source_images()
        default_steps = max(settings.steps, bench.least_epochs * len(images) // settings.batch_size)
        if options.get("dry_run"):
            return run.on_leader_alone(lambda: bench.dry_run(settings, default_steps))
        run.begin(default_steps, options.get("tensorboard", False))
        images, held_out = _hold_out(images, plan.general.seed, MOST_HELD_OUT[bench.kind])
        families = bench.families(run, images, recipe)
        (feed,) = bench.feeds([images], families, recipe.caches)
        steps = bench.fit(recipe, settings, run.stage("source", plan.general.seed, plan.general.mixed_precision), feed)

        def finish() -> dict[str, Any]:
            classes, summary = (
                bench.checkpoint.card.classes,
                bench.describe() | {"steps": steps, "augmentations": families},
            )
            sections, verdict = (
                [page.curves(run.history())],
                "There were too few images to hold any out, so the model has no score.",
            )
            if len(held_out):
                scores = bench.task.scores(Feed(held_out, bench.model, bench.task, ()).confusion(bench.model), classes)
                summary |= {"held_out_images": len(held_out), f"held_out_{bench.task.score}": scores[bench.task.score]}
                verdict = f"On {len(held_out)} held-out images, {bench.task.score} is {scores[bench.task.score]:.1%}."
                per_class = scores["per_class"]
                sections.append(
                    page.Section(
                        "Classes",
                        "On the held-out images.",
                        rows=list(per_class),
                        columns={bench.task.score: list(per_class.values())},
                    )
                )
            log.info("%s", verdict)
            return run.finish(
                {plan.out: bench.saved(steps=steps)}, page.render(plan.out.name, verdict, summary, sections), summary
            )

        return run.on_leader_alone(finish)


def _hold_out(images: ImageSet, seed: int, most: int) -> tuple[ImageSet, ImageSet]:
    """Every twentieth image of each class, so that a small class keeps all of its own."""
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed_of(seed, "held out")))
    held = turn_in_class(images.classes_of(order)) % 20 == 19
    held &= held.cumsum(0) <= most
    return images.part(order[~held].sort().values), images.part(order[held])
