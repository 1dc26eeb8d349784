"""Choosing a segmenter that has learnt from teachers, and saying how good it is on the target."""

from dataclasses import dataclass, replace

from torch import Tensor

from cyca.selection.estimate import Estimate
from cyca.selection.evidence import Decision
from cyca.selection.guard import Referee
from cyca.selection.overlap import estimated_ious
from cyca.stages.conclude import Select
from cyca.stages.estimate import can_keep, check_student
from cyca.stages.model_run import ModelContext
from cyca.tasks.segmentation.referee import Onlooker

# Of the estimated mIoU, and of what it falls short by. Less is what copying the teachers' own errors earns.
LEAST_GAIN, LEAST_MENDED = 0.005, 0.06
UNCHECKED_SAY = 0.1  # of a thin class against a student. There its tutor is judged by itself, and cannot be matched.


def is_clear_gain(old: float, new: float) -> bool:
    return new - old > max(LEAST_GAIN, LEAST_MENDED * (1 - old))


@dataclass(frozen=True, kw_only=True, eq=False)
class SelectSegmenter(Select):
    """Estimate both models' mIoU, and hand back the adapted one only if it is clearly ahead."""

    def referee(self, context: ModelContext) -> Referee:
        return Onlooker()

    def reviewed(self, context: ModelContext, decision: Decision) -> Decision:
        before, after = _estimated_ious(context, decision)
        old, new = (Estimate(*ious.sum(1).tolist()) for ious in (before, after))
        reason = f"The estimated mIoU went from {old.score:.1%} to {new.score:.1%}."
        if can_keep(context):
            improved, figures, sides = is_clear_gain(old.score, new.score), decision.figures, decision.sides
            reason = f"Adapting changed {figures['answers_changed']:.1%} of the predictions. {reason}"
            reason += "" if improved else " That is no evidence that adapting helped."
        else:
            gain = (after - before)[0] @ context.labelling.checked.clamp(min=UNCHECKED_SAY)
            check_student(context, float(gain), reason)
            improved, figures, sides = True, {}, {"after": decision.sides["after"]}
        kept = new if improved or not context.general.guard else old
        figures = figures | kept.named("", "miou") | old.named("_before", "miou") | new.named("_after", "miou")
        reason += f" The result's mIoU on --tgt is about {kept}."
        return replace(decision, improved=improved, reason=reason, figures=figures, sides=sides)


def _estimated_ious(context: ModelContext, decision: Decision) -> list[Tensor]:
    """Of the model that came in, and of the adapted one."""
    found, rows = context.labelling, context.target.members[decision.positions]
    before, after = (side.predictions for side in decision.sides.values())
    assert before is not None and after is not None
    masks = before if can_keep(context) else found.first[rows], after
    return [estimated_ious(found.reference[rows], one, found.checked) for one in masks]
