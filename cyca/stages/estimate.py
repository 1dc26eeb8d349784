"""Choosing a classifier, and saying how good it is on the target."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cyca.errors import CycaError
from cyca.methods.distillation import calibrate
from cyca.selection.estimate import Reference
from cyca.selection.evidence import Decision
from cyca.selection.queries import worth_labelling, write_queries
from cyca.stages.conclude import Select
from cyca.stages.model_run import ModelContext
from cyca.teachers.consensus import OWN, Testimony, consensus

TOLERANCE = 0.01  # of its score, that a student may lose to a model which cannot be handed back
LEAST_GAIN = 0.25  # of the predictions that changed; with less, the teachers' labels are too doubtful
LEAST_OWN_LEAD = 0.005  # with no source, the witness is made of the model's own labels, and less is its noise
UNAIDED = (
    "No teacher adds to what the model knows of these images, so there is no evidence that adapting helped. Add --src, "
    "more labels with --tgt-labels, or descriptions of the classes with --classes."
)
TINY = 1e-30  # a probability whose logarithm is still finite


@dataclass(frozen=True, kw_only=True, eq=False)
class SelectClassifier(Select):
    """Estimate both models' accuracy, and hand back the adapted one only on evidence that it is better."""

    calibrates: bool = False  # whether the head is scaled, so that its confidence matches the estimate

    def reviewed(self, context: ModelContext, decision: Decision) -> Decision:
        rows, (before, after) = _rows(context, decision), _predictions(context, decision)
        if context.lesson is not None:
            decision = _by_teachers(context, decision, context.lesson.part(rows))
        elif not context.has_source:
            decision = beyond_noise(decision)
        if before is None or not can_keep(context):
            return decision
        given = _given(context, decision)
        if decision.improved and (old := int((before == given).sum())) > (new := int((after == given).sum())):
            reason = f"Of the images in --tgt-labels, the adapted model gets {new} right, and the source model {old}."
            return replace(decision, improved=False, reason=reason)
        return decision

    def completed(self, context: ModelContext, decision: Decision, chosen: str) -> Decision:
        side, given = decision.sides["before" if chosen == "source" else "after"], _given(context, decision)
        logits = side.probabilities.clamp(min=TINY).log()
        if context.lesson is not None:
            reference = context.lesson.part(_rows(context, decision))
        else:
            known = len(side.source_labels) * context.has_source
            features = {OWN: torch.cat([side.source_features[:known], side.target_features])}
            reference = consensus(Testimony(context.classes, side.source_labels[:known], given, features, None, logits))
        estimate, reason = reference.estimate(side.labels), decision.reason
        figures = decision.figures | estimate.named()
        for when, predictions in zip(("before", "after"), _predictions(context, decision), strict=True):
            figures |= {} if predictions is None else reference.estimate(predictions).named(f"_{when}")
        reason, accuracy = f"{reason} The result's accuracy on --tgt is about {estimate}.", estimate.score
        if context.unseen is not None and chosen == "adapted":
            unseen = context.unseen[decision.positions]
            figures["estimated_accuracy_unseen"] = later = round(reference.estimate(unseen.argmax(1)).score, 4)
            reason += f" On further images it is about {later:.0%}."
            logits, accuracy = torch.cat([logits, unseen]), (accuracy + later) / 2
        if self.calibrates and chosen == "adapted":
            scaled = calibrate(context.model.head, logits, accuracy) * logits[: len(given)]
            decision.sides["after"] = side = replace(side, probabilities=scaled.softmax(1))
        indices = context.target.members[decision.positions[worth_labelling(reference, given >= 0)]]
        paths = [context.target.images.sample_at(index).path for index in indices.tolist()]
        context.summary["to_label"] = str(write_queries(context.run.folder, paths))
        sides = decision.sides if can_keep(context) else {"after": side}
        return replace(decision, figures=figures, reason=reason, sides=sides)


def beyond_noise(decision: Decision) -> Decision:
    if not decision.improved or (lead := decision.figures["lead_by_source"]) > LEAST_OWN_LEAD:
        return decision
    reason = (
        f"There is no evidence that adapting helped. With no --src, a lead of {100 * lead:.1f} points is too small."
    )
    return replace(decision, improved=False, reason=reason)


def can_keep(context: ModelContext) -> bool:
    """Whether the model that came in is one that could be handed back."""
    return not context.request.tutor and bool(context.request.model.ckpt or context.has_source)


def _rows(context: ModelContext, decision: Decision) -> Tensor:
    return context.target.members[decision.positions]


def _given(context: ModelContext, decision: Decision) -> Tensor:
    """The user's labels of the judged images, or -1."""
    return (context.target.images if context.given is None else context.given).classes_of(_rows(context, decision))


def _predictions(context: ModelContext, decision: Decision) -> tuple[Tensor | None, Tensor]:
    before, after = (decision.sides[when].labels for when in ("before", "after"))
    if can_keep(context):
        return before, after
    return None if context.before is None else context.before[_rows(context, decision)].argmax(1), after


def _by_teachers(context: ModelContext, decision: Decision, lesson: Reference) -> Decision:
    """The guard sees through the model's own features, so it has the last word only where the teachers add little."""
    assert context.lesson is not None
    before, after = _predictions(context, decision)
    new = lesson.estimate(after).score
    learnt = f"The model agrees with its teachers on {(after == lesson.labels).float().mean():.1%} of the target."
    if before is None:
        return replace(decision, improved=True, reason=learnt, figures={})
    old, changed = lesson.estimate(before).score, (before != after).float().mean().item()
    reason = f"Adapting changed {changed:.1%} of the predictions. The estimate went from {old:.1%} to {new:.1%}."
    figures = {k: v for k, v in decision.figures.items() if k.startswith("source_")} | {"answers_changed": changed}
    if can_keep(context):
        if context.lesson.rests_on_model and context.lesson.lead <= 0:
            if not context.has_source:
                return replace(decision, improved=False, reason=UNAIDED, figures=figures)
            if not decision.improved:
                return decision
        return replace(decision, improved=new - old > LEAST_GAIN * changed, reason=reason, figures=figures)
    check_student(context, new - old, reason)
    return replace(decision, improved=True, reason=reason, figures={"answers_changed": changed})


def check_student(context: ModelContext, gain: float, reason: str) -> None:
    if gain < -TOLERANCE and context.general.guard:
        raise CycaError(
            f"The student is worse than --ckpt, so it is not written. {reason} Go on using that model, or run the "
            "command again with more --steps or a larger --arch."
        )
