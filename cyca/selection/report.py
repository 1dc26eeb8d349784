"""What the report of `adapt` shows besides curves."""

import torch
from torch import Tensor

from cyca.data.dataset import as_unit
from cyca.data.masks import overlay
from cyca.engine.loaders import Loader
from cyca.models.checkpoints.format import ModelCard, SegmenterCard
from cyca.reports.page import Section, features, picture
from cyca.selection.evidence import Decision
from cyca.tasks.segmentation import resize_labels

SHOWN_IMAGES, SHOWN_FRAMES = 24, 6


def adaptation_sections(decision: Decision, target: Loader, card: ModelCard, keeps_source: bool) -> list[Section]:
    sides = decision.sides
    shares = Section(
        "Predicted classes",
        "Shares of the target. Compare them with what you know of your data.",
        rows=card.classes,
        columns={f"{when} adapting": side.shares for when, side in sides.items()},
    )
    maps = features({f"{when} adapting": (side.source_features, side.target_features) for when, side in sides.items()})
    if isinstance(card, SegmenterCard):
        shares.colours = card.colours
        return [_frames(decision, target, card), shares, maps]
    return [shares, maps, _doubtful(decision, target, card, keeps_source)]


def _doubtful(decision: Decision, target: Loader, card: ModelCard, keeps_source: bool) -> Section:
    confidence, labels = decision.sides["before" if keeps_source else "after"].probabilities.max(1)
    doubtful = confidence.argsort()[:SHOWN_IMAGES].cpu()
    indices = target.members[decision.positions[doubtful]]
    pictures = [
        (picture(image), f"{card.classes[int(labels[row])]}, {confidence[row]:.0%}", target.images.item(index).relative)
        for image, row, index in zip(target.images.take(indices)[0], doubtful.tolist(), indices.tolist(), strict=True)
    ]
    note = "With the chosen model's answer. These are the first to label."
    return Section("Least certain target images", note, pictures=pictures)


def _frames(decision: Decision, target: Loader, card: SegmenterCard) -> Section:
    indices, pictures = target.members[decision.positions[:SHOWN_FRAMES]], []
    for row, (image, index) in enumerate(zip(target.images.take(indices)[0], indices.tolist(), strict=True)):
        pictures.append((picture(image), "", target.images.item(index).relative))
        for when, side in decision.sides.items():
            assert side.masks is not None
            pictures.append((_covered(image, side.masks[row], card), f"{when} adapting", ""))
    return Section("Target frames", "The same frames, segmented before and after.", pictures=pictures, across=3)


def _covered(image: Tensor, mask: Tensor, card: SegmenterCard) -> str:
    pixels = (as_unit(image) * 255).byte().permute(1, 2, 0).numpy()
    covered = overlay(pixels, resize_labels(mask[None], image.shape[1:])[0].cpu().numpy(), card.colours)
    return picture(torch.from_numpy(covered).permute(2, 0, 1))
