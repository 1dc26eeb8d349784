"""Choosing a segmenter that has learnt from teachers, and saying how good it is on the target."""

from dataclasses import dataclass, replace

from cyca.selection.estimate import Estimate
from cyca.selection.evidence import Decision
from cyca.selection.overlap import estimate_miou
from cyca.stages.conclude import Select
from cyca.stages.estimate import can_keep, check_student
from cyca.stages.model_run import ModelContext

LEAST_GAIN = 0.005  # of the estimated mIoU. Less is what copying the teachers' own errors earns.


@dataclass(frozen=True, kw_only=True, eq=False)
class SelectSegmenter(Select):
    """Estimate both models' mIoU, and hand back the adapted one only if it is clearly ahead."""

    def reviewed(self, context: ModelContext, decision: Decision) -> Decision:
        old, new = _estimates(context, decision)
        reason = f"The estimated mIoU went from {old.score:.1%} to {new.score:.1%}."
        figures = {name: value for name, value in decision.figures.items() if not name.startswith("lead_")}
        if not can_keep(context):
            check_student(context, new.score - old.score, reason)
            return replace(decision, improved=True, reason=reason, figures={})
        improved = new.score - old.score > LEAST_GAIN
        reason = f"Adapting changed {figures['answers_changed']:.1%} of the predictions. {reason}"
        reason += "" if improved else " That is no evidence that adapting helped."
        return replace(decision, improved=improved, reason=reason, figures=figures)

    def completed(self, context: ModelContext, decision: Decision, chosen: str) -> Decision:
        old, new = _estimates(context, decision)
        kept = old if chosen == "source" else new
        figures = kept.named("", "miou") | old.named("_before", "miou") | new.named("_after", "miou")
        reason = f"{decision.reason} The result's mIoU on --tgt is about {kept}."
        sides = decision.sides if can_keep(context) else {"after": decision.sides["after"]}
        return replace(decision, figures=decision.figures | figures, reason=reason, sides=sides)


def _estimates(context: ModelContext, decision: Decision) -> tuple[Estimate, Estimate]:
    rows, (before, after) = (
        context.target.members[decision.positions],
        (side.predictions for side in decision.sides.values()),
    )
    assert before is not None and after is not None
    reference, before = (
        context.labelling.reference[rows],
        before if can_keep(context) else context.labelling.first[rows],
    )
    return estimate_miou(reference, before), estimate_miou(reference, after)
