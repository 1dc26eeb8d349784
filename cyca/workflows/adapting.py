"""`cyca adapt`: fit a model to unlabelled images, and never hand back a worse one."""

import logging
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from cyca.config.options import PathLike
from cyca.config.schema import Optimisation
from cyca.data.dataset import ToUnit
from cyca.data.selection import select
from cyca.engine.loaders import Loader
from cyca.engine.loop import Budget, LoopSpec, seed_of
from cyca.engine.method import snapshot
from cyca.errors import CycaError, LostRank
from cyca.io.files import as_path, write_whole
from cyca.methods.head_fitting import refit_head
from cyca.methods.recipes import ADAPT_RECIPES, MODEL_RECIPES, Recipe, names_in
from cyca.models.backbones import DEFAULT_BACKBONE
from cyca.models.base import TaskModel
from cyca.models.checkpoints.format import load_generator
from cyca.reports import page
from cyca.runtime.threads import use_openmp_threads
from cyca.selection.guard import MOST_JUDGED, MOST_KNOWN, judge
from cyca.selection.report import adaptation_sections
from cyca.translation.runtime.translator import Translator
from cyca.workflows.benches import Sources, open_bench
from cyca.workflows.plans import TrainingOptions, make_plan
from cyca.workflows.runs import Run, stage_options
from cyca.workflows.targets import by_content
from cyca.workflows.translator_training import NAMES, train_translator
from cyca.workflows.tutoring import gains_from_tutor, tutored
from cyca.workflows.workbench import Workbench

log = logging.getLogger(__name__)
DONE = "done"
SOURCE_SHARE = 0.3  # of the budget, when there is no --ckpt


def adapt(src: Sources, tgt: PathLike, out: PathLike, **options: Unpack[TrainingOptions]) -> dict[str, Any]:
    """Adapt a model, and return the summary that `--json` prints. `options` are the command's."""
    plan = make_plan(out, options, names_in(ADAPT_RECIPES))
    general, bench = plan.general, open_bench(plan, src)
    recipe = bench.recipe_in(ADAPT_RECIPES)
    layout = select(as_path(tgt), exclude=options.get("exclude", ()), option="--tgt", splits=("train",))
    targets, digest = by_content([layout], "--tgt")
    with bench.open_run("adapt", **{"--tgt": digest}) as run:
        if run.summary is not None:
            return run.summary if bench.ranks.is_main else {}
        bench.load(head_may_do=general.recipe == "default")
        source_recipe, trains_source = MODEL_RECIPES[bench.kind][recipe.source], "ckpt" not in bench.files
        source_recipe = replace(source_recipe, small=source_recipe.small | recipe.small_source)
        settings, source_settings = bench.settings(recipe, plan.method), bench.settings(source_recipe, plan.source)
        fitted = getattr(settings, "fitted_teacher", False)
        fits_alone = fitted and bench.model.trains_head_alone
        unused = [*(plan.method if fits_alone else bench.unused(settings, plan.method))]
        unused += plan.keys_of("source") * (not trains_source and not recipe.translates)
        facts = plan.warn_of_unused([*unused, *plan.keys_of("translator") * (not recipe.translates)])
        images = bench.source_images(), bench.read(targets)
        steps = max(settings.steps, len(bench.items) // settings.batch_size * (bench.kind == "segmenter"))
        default_steps = round(steps * (4 if recipe.translates else 1) / (1 - SOURCE_SHARE * trains_source))
        facts |= {"target_images": len(targets)}
        if options.get("dry_run"):
            return run.on_leader_alone(lambda: bench.dry_run(settings, default_steps) | facts)
        run.begin(default_steps, options.get("tensorboard", False))
        most = min(MOST_JUDGED[bench.kind], max(len(targets), min(len(bench.items), MOST_KNOWN)))
        passes = (4 + 2 * recipe.translates) * (2 if bench.kind == "segmenter" and not bench.model.frozen_macs else 1)
        bench.plan_time(run, passes, most, fits_alone)
        families = bench.families(run, images[0], recipe, *[source_recipe] * (trains_source or recipe.translates))
        source, target = bench.loaders(images, families, schedule=run.schedule)
        stages = _Stages(bench, run)

        if trains_source:
            stages.fit("source", SOURCE_SHARE, source_recipe, source_settings, source)
            facts |= bench.check_learnt(run, source, stages.steps)
        if trains_source or recipe.translates:
            stages.keep("source", recipe.source)
        bench.aim_at(targets)
        models = {"source": snapshot(bench.model)}
        if recipe.translates and (restyle := stages.translator(tgt)) is not None:
            source = source.narrowed(MOST_JUDGED[bench.kind])  # its cache makes room for the next
            (translated,) = bench.loaders([bench.source_images(restyle)], families, schedule=run.schedule)
            stages.fit("translated", 0.5, source_recipe, source_settings, translated)
            stages.keep("translated", general.recipe)
            models["translated"] = snapshot(bench.model)
        learnt = target
        if getattr(settings, "tutor", False) and gains_from_tutor(bench) and (tutor := stages.tutor(tgt)):
            learnt = tutored(bench, run, tutor, source, target) or target
            stages.outcomes["tutor"] += ", but not used: it is worse on the source" * (learnt is target)
        if not fits_alone:
            stages.fit("adapt", 1.0, recipe, settings, translated if "translated" in models else source, learnt)
        if recipe.translates:
            stages.keep("aligned", general.recipe)

        facts |= {"steps": stages.steps, "augmentations": families}
        facts |= {"stages": stages.outcomes | ({"head": DONE} if fitted else {})}
        facts |= {"tutor": DEFAULT_BACKBONE} if learnt is not target else {}
        tied = getattr(settings, "sharing", "tied") == "tied" and "translated" not in models

        def conclude() -> dict[str, Any]:
            torch.manual_seed(seed_of(general.seed, "guard"))
            if fitted:
                refit_head(bench.model, source, target)
            return _conclude(bench, run, models | {"adapted": bench.model}, (source, target), tied, facts)

        return run.on_leader_alone(conclude)


class _Stages:
    """Each takes its share of what the earlier ones left of the budget."""

    def __init__(self, bench: Workbench, run: Run) -> None:
        self.bench, self.run, self.steps = bench, run, 0
        self.outcomes: dict[str, str] = {}

    def _failed(self, name: str, reason: object, instead: str) -> None:
        self.outcomes[name] = f"failed: {reason}"
        log.warning("The %s stage failed, so %s: %s", name, instead, reason)

    def _next(self, name: str, share: float) -> LoopSpec:
        general = self.bench.general
        return self.run.stage(name, general.seed, general.mixed_precision, share, Budget(self.steps))

    def fit(self, name: str, share: float, recipe: Recipe, settings: Optimisation, *loaders: Loader) -> None:
        self.steps += self.bench.fit(recipe, settings, self._next(name, share), *loaders)
        self.outcomes[name] = DONE

    def keep(self, name: str, recipe: str) -> None:
        file = self.run.folder / f"{name}.safetensors"
        self.bench.ranks.on_leader(lambda: write_whole(file, self.bench.saved(name=recipe, steps=self.steps)))

    def tutor(self, tgt: PathLike) -> Path | None:
        """Adapt the default backbone, frozen. With no budget given, it gets its own default one."""
        bench, file = self.bench, self.run.folder / "tutor.safetensors"
        budget = self._next("tutor", 0.4).budget if bench.general.steps or bench.plan.seconds else Budget()
        config = {"trained_gmacs": 0} if bench.ranks.device.type == "cuda" else {}
        log.info("Adapting the default backbone first, to label the target for this model.")
        try:
            adapt(bench.paths, tgt, file, **stage_options(bench.plan, budget, config))
        except LostRank:
            raise
        except CycaError as error:
            self._failed("tutor", error, "the model teaches itself")
            return None
        self.outcomes["tutor"] = DONE
        self.steps += budget.steps or 0
        return file

    def translator(self, tgt: PathLike) -> ToUnit | None:
        """Train the generators. Returns how to read a source image through them, unless they went wrong."""
        bench, folder, budget = self.bench, self.run.folder / "generators", self._next("translator", 0.5).budget
        summary = train_translator(
            bench.paths,
            tgt,
            folder,
            labeler=self.run.folder / "source.safetensors",
            **stage_options(bench.plan, budget, {"recipe": "cycada"} | bench.plan.translator),
        )
        summary = bench.ranks.on_leader(lambda: summary)
        self.steps += summary["steps"]
        if NAMES[0] in summary["faults"]:
            self._failed("translator", f"the generator is {summary['faults'][NAMES[0]]}.", "nothing is translated")
            return None
        self.outcomes["translator"] = DONE
        checkpoint, preprocessing = load_generator(folder / NAMES[0]), bench.checkpoint.card.preprocessing
        translator, turn = Translator(checkpoint.network, bench.ranks.device), threading.Lock()
        threads = torch.get_num_threads()

        def restyle(pixels: Tensor) -> Tensor:
            levels = [preprocessing.input_range] * 2 * (pixels.dtype == torch.uint16)
            with turn:  # images are read on many threads
                use_openmp_threads(threads)
                made = translator(pixels, translator.choose(translator.precisions_for(pixels[0].numpy())), *levels)
            return preprocessing.to_unit(made.cpu())

        return restyle


def _conclude(
    bench: Workbench, run: Run, models: dict[str, TaskModel], loaders: tuple[Loader, Loader], tied: bool, facts: dict
) -> dict[str, Any]:
    """Choose among the stages' models, and write the chosen one and the report."""
    first, most = models.pop("source"), run.schedule.scored_images or MOST_JUDGED[bench.kind]
    verdicts, card = judge(first, models, *loaders, most, tied), bench.checkpoint.card
    approved = [name for name, verdict in verdicts.items() if verdict.improved and bench.general.guard]
    best = max(approved, key=lambda name: verdicts[name].figures["lead_by_source"], default="adapted")
    verdict = verdicts[best]
    chosen = "adapted" if verdict.improved or not bench.general.guard else "source"
    bench.model.load_state_dict((first if chosen == "source" else models[best]).state_dict())
    failed = [name for name, outcome in facts["stages"].items() if outcome.startswith("failed")]
    asides = [f"The {name} stage failed, and the recipe ran without it." for name in failed]
    asides += ["The feature stage is dropped, since the model was better before it."] * (best == "translated")
    asides += ["The source model has not learnt its source."] * ("learnt" in facts)
    reason = " ".join([*asides, verdict.reason, f"The {chosen} model is kept."])
    log.log(logging.INFO if verdict.improved else logging.WARNING, "%s", reason)
    summary = bench.describe() | facts | {"chosen": chosen, "reason": reason} | verdict.figures
    sections = [*adaptation_sections(verdict, loaders[1], card, chosen == "source"), page.curves(run.history())]
    report = page.render(run.out.name, reason, summary, sections)
    for when, side in verdict.sides.items():
        summary[f"shares_{when}"] = dict(zip(card.classes, side.shares, strict=True))
    return run.finish({run.out: bench.saved(steps=facts["steps"], chosen=chosen)}, report, summary)
