"""The last stage of a model's recipe judges the result, and writes it with its report."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from cyca.engine.loaders import Loader
from cyca.engine.loop import seed_of
from cyca.reports import page
from cyca.selection.evidence import Decision
from cyca.selection.guard import MOST_KNOWN, Referee, judge
from cyca.selection.interpolation import FRACTIONS, keep_best_blend
from cyca.stages.base import Stage
from cyca.stages.model_run import ModelContext
from cyca.stages.prepare import ONE_IN

log = logging.getLogger(__name__)


class Score(Stage[ModelContext]):
    """Score the model on the held-out images. After fine-tuning, keep the best blend with its first weights."""

    name, on_first_rank = "score", True

    def plan(self, context: ModelContext) -> None:
        held = len(context.source_images) // (2 if context.fine_tunes else ONE_IN) + 1
        context.plan_time(1 + len(FRACTIONS) * context.fine_tunes, min(context.training.most_held_out, held))

    def run(self, context: ModelContext) -> None:
        held_out, model, objective, run = context.held_out, context.model, context.objective, context.run
        summary, score, sections = _summary(context), objective.score, [page.curves(run.history())]
        loader = Loader(held_out, model, objective, ())
        verdict = "There were too few images to hold any out, so the model has no score."
        loader = context.cached([loader])[0] if len(loader) else loader
        if context.fine_tunes:
            blended = keep_best_blend(model, context.models["source"], loader)
            summary["change_kept"], summary[f"held_out_{score}_before"] = blended
        if len(held_out):
            scores = objective.scores(loader.confusion(model), context.checkpoint.card.classes)
            summary |= {"held_out_images": len(held_out), f"held_out_{score}": scores[score]}
            verdict = f"On {len(held_out)} held-out images, {score} is {scores[score]:.1%}."
            rows, values = list(scores["per_class"]), list(scores["per_class"].values())
            sections.append(page.Section("Classes", "On the held-out images.", rows=rows, columns={score: values}))
        if (kept := summary.get("change_kept")) is not None:
            blend = f"The model keeps {kept:.0%} of what fine-tuning changed."
            verdict += f" {blend if kept else 'Fine-tuning did not help, so the weights of --ckpt are kept.'}"
        log.log(logging.WARNING if kept == 0 else logging.INFO, "%s", verdict)
        report = page.render(run.out.name, verdict, summary, sections)
        context.summary = run.finish({run.out: context.saved()}, report, summary)


@dataclass(frozen=True, kw_only=True, eq=False)
class Select(Stage[ModelContext]):
    """Hand back the adapted model only on evidence that it is better than the source model."""

    name, on_first_rank = "select", True
    candidates: int = 1  # models that are judged against the source model

    def referee(self, context: ModelContext) -> Referee:
        return context.training.task.referee

    def plan(self, context: ModelContext) -> None:
        training = context.training
        most = min(training.most_judged, max(len(context.targets), min(len(training.samples), MOST_KNOWN)))
        context.plan_time(2 * (1 + self.candidates) * self.referee(context).passes(context.model), most)

    def run(self, context: ModelContext) -> None:
        run, card, referee = context.run, context.checkpoint.card, self.referee(context)
        torch.manual_seed(seed_of(context.general.seed, "guard"))
        first, models = context.models.pop("source"), context.models | {"adapted": context.model}
        tied = context.settings.trains_on_source and context.training_source is context.source
        most = run.schedule.scored_images or context.training.most_judged
        known = "the source" if context.has_source else "the stand-in source"
        decisions = judge(referee, first, models, context.source, context.target, most, tied, known)
        approved = [name for name, decision in decisions.items() if decision.improved and context.general.guard]
        best = max(approved, key=lambda name: decisions[name].figures.get("lead_by_source", 0), default="adapted")
        decision = self.reviewed(context, replace(decisions[best], has_source=context.has_source))
        chosen = "adapted" if decision.improved or not context.general.guard else "source"
        context.model.load_state_dict((first if chosen == "source" else models[best]).state_dict())
        decision = self.completed(context, decision, chosen)
        reason = " ".join([*_asides(context, best), decision.reason, f"The {chosen} model is kept."])
        log.log(logging.INFO if decision.improved else logging.WARNING, "%s", reason)
        summary = _summary(context) | {"stages": context.outcomes, "chosen": chosen, "reason": reason}
        summary |= {k: v for k, v in decision.figures.items() if context.has_source or not k.startswith("source_")}
        sections = [*referee.sections(decision, context.target, card, chosen), page.curves(run.history())]
        report = page.render(run.out.name, reason, summary, sections)
        for when, side in decision.sides.items():
            summary[f"shares_{when}"] = dict(zip(card.classes, side.frequencies, strict=True))
        context.summary = run.finish({run.out: context.saved(chosen=chosen)}, report, summary)

    def reviewed(self, context: ModelContext, decision: Decision) -> Decision:
        """In the light of evidence that the guard does not have."""
        return decision

    def completed(self, context: ModelContext, decision: Decision, chosen: str) -> Decision:
        """Once the context holds the chosen model."""
        return decision


def _summary(context: ModelContext) -> dict[str, Any]:
    return context.summary | {"steps": context.steps, "augmentations": context.transforms}


def _asides(context: ModelContext, best: str) -> list[str]:
    failed = [name for name, outcome in context.outcomes.items() if outcome.startswith("failed")]
    asides = [f"The {name} stage failed, and the recipe ran without it." for name in failed]
    asides += ["The feature stage is dropped, since the model was better before it."] * (best == "translated")
    return asides + ["The source model has not learnt its source."] * ("learnt" in context.summary)
