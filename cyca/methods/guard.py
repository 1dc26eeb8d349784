"""Choosing between a model and its adapted form without target labels.

Confidence is no guide, because training raises it whether or not the answers are right. Nor is an even spread of
classes, which a skewed target does not have. So each model's answers are judged by the other model's features.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.methods.neighbours import mutual_neighbours
from cyca.nets.models import TaskModel
from cyca.training.evidence import Side, Verdict
from cyca.training.feeds import Feed

SOURCE_SAMPLE, TARGET_SAMPLE = 1000, 3000
SCENES = 60
NEIGHBOURS = 5


def judge(before: TaskModel, after: TaskModel, source: Feed, target: Feed, fair: bool = True) -> Verdict:
    """The source is not `fair` ground if it was translated to please one of the models."""
    scenes = source.of_scenes
    known = source.sample(SCENES if scenes else SOURCE_SAMPLE)
    positions = target.sample(SCENES if scenes else TARGET_SAMPLE)
    sides, on_source = {}, {}
    for when, model in ("before", before), ("after", after):
        source_features, logits, _ = _points(source, model, known)
        on_source[when], classes = logits.argmax(1), list(map(str, range(logits.shape[1])))
        score = source.task.scores(source.confusion(model, known), classes)[source.task.score]
        target_features, logits, masks = _points(target, model, positions)
        sides[when] = Side(score, source_features, target_features, logits.softmax(1), masks)
    old, new = sides["before"], sides["after"]
    figures = {
        f"source_{source.task.score}_before": old.source_score,
        f"source_{source.task.score}_after": new.source_score,
        "answers_changed": (old.labels != new.labels).float().mean().item(),
        "coherence_before": coherence(old.labels, new.target_features),
        "coherence_after": coherence(new.labels, old.target_features),
    }
    figures = {name: round(value, 4) for name, value in figures.items()}
    objection = _objection(old, new, figures, (on_source["before"] != on_source["after"]).float().mean().item(), fair)
    approval = (
        f"Adapting changed {figures['answers_changed']:.1%} of the answers. Look-alike target images agreed "
        f"{figures['coherence_before']:.1%} of the time before and {figures['coherence_after']:.1%} after, and "
        "there is no "
        "sign of harm."
    )
    return Verdict(objection is None, objection or approval, figures, sides, positions)


def _points(feed: Feed, model: TaskModel, positions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Features and logits of each image, or of the same random points in them for every model, with the masks."""
    random, count, parts = torch.Generator().manual_seed(0), -(-TARGET_SAMPLE // len(positions)), []
    for features, logits, _ in feed.passes(model, positions):
        masks = logits.max(1).indices
        if logits.ndim == 4:
            grid = (torch.rand(len(logits), 1, count, 2, generator=random) * 2 - 1).to(logits.device)
            features, logits = (
                F.grid_sample(one, grid, "nearest", "border", False).movedim(1, -1).flatten(0, 2)
                for one in (features, logits)
            )
        parts.append((features.nan_to_num(), logits.nan_to_num(), masks))
    features, logits, masks = map(torch.cat, zip(*parts, strict=True))
    return features, logits, masks if masks.ndim == 3 else None


def coherence(labels: Tensor, features: Tensor) -> float:
    """How often look-alike images get one answer, beyond what the class shares give by chance (Cohen's kappa)."""
    nearest, mutual = mutual_neighbours(features, NEIGHBOURS)
    agreement = (labels[nearest] == labels[:, None])[mutual].float().mean().item()
    chance = (labels.bincount() / len(labels)).square().sum().item()
    return (agreement - chance) / (1 - chance) if chance < 1 else 0.0


def _objection(old: Side, new: Side, figures: dict[str, float], changed_on_source: float, fair: bool) -> str | None:
    changed, chance = figures["answers_changed"], 1 / len(old.shares)
    lost = old.source_score - new.source_score
    fell = f"from {old.source_score:.1%} to {new.source_score:.1%}"
    if lost > 0.6 * max(old.source_score - chance, 0.1):
        return f"Adaptation collapsed: the score on the source fell {fell}."
    if max(new.shares) > 0.95 and max(old.shares) < 0.8:
        return f"Adaptation collapsed: {max(new.shares):.0%} of the target went to one class."
    if changed == 0:
        return "Adapting changed no answer on the target."
    # Without a shift to make up for, what was lost on the source is lost on the target too.
    explained = (1 if _domains_differ(old) else 2.5) * changed_on_source
    if fair and lost > 0.005 and changed < explained:
        return f"The target is much like the source, where adapting lowered the score {fell}."
    scenes = old.masks is not None
    # A segmenter trains on the source throughout, so this is classes spilling over. A wide shift costs a little more.
    if fair and scenes and lost > max(0.04, 0.1 * changed):
        return f"Adapting looks harmful: the score on the source fell {fell}."
    # The new answers are judged by the poorer features, so they get a margin. Random changes cost far more.
    # A decoder's features all but spell out its own answers, which counts against even a small change.
    if figures["coherence_after"] < figures["coherence_before"] - max(0.2 * changed, 0.02 * scenes):
        return (
            "Adapting looks harmful: look-alike target images agree less than before "
            f"({figures['coherence_before']:.1%} to {figures['coherence_after']:.1%})."
        )
    return None


def _domains_differ(side: Side) -> bool:
    """Whether images' neighbours are mostly of their own domain."""
    count = min(len(side.source_features), len(side.target_features))
    parts = [part[torch.randperm(len(part))[:count]] for part in (side.source_features, side.target_features)]
    return coherence(torch.arange(2 * count, device=parts[0].device) // count, torch.cat(parts)) > 0.7
