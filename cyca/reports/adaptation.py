"""What the report of `adapt` shows besides curves."""

from collections.abc import Sequence

from cyca.reports.page import Section, features, picture
from cyca.training.evidence import Verdict
from cyca.training.feeds import Feed

SHOWN = 24


def adaptation_sections(verdict: Verdict, target: Feed, classes: Sequence[str], keeps_source: bool) -> list[Section]:
    sides = verdict.sides
    confidence, labels = sides["before" if keeps_source else "after"].probabilities.max(1)
    doubtful = confidence.argsort()[:SHOWN].cpu()
    indices = target.members[verdict.positions[doubtful]]
    pictures = [
        (picture(image), f"{classes[int(labels[row])]}, {confidence[row]:.0%}", target.images.item(index).relative)
        for image, row, index in zip(target.images.take(indices)[0], doubtful.tolist(), indices.tolist(), strict=True)
    ]
    shares = {f"{when} adapting": side.shares for when, side in sides.items()}
    return [
        Section(
            "Predicted classes",
            "Shares of the target images. Compare them with what you know of your data.",
            rows=classes,
            columns=shares,
        ),
        features({f"{when} adapting": (side.source_features, side.target_features) for when, side in sides.items()}),
        Section(
            "Least certain target images",
            "With the chosen model's answer. These are the first to label.",
            pictures=pictures,
        ),
    ]
