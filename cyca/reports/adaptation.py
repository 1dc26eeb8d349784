"""What the report of `adapt` shows besides curves."""

import torch
from torch import Tensor

from cyca.checkpoints.format import ModelCard, SegmenterCard
from cyca.data.masks import overlay
from cyca.data.sets import as_unit
from cyca.reports.page import Section, features, picture
from cyca.tasks.segmentation import sampled
from cyca.training.evidence import Verdict
from cyca.training.feeds import Feed

SHOWN_IMAGES, SHOWN_FRAMES = 24, 6


def adaptation_sections(verdict: Verdict, target: Feed, card: ModelCard, keeps_source: bool) -> list[Section]:
    sides = verdict.sides
    shares = Section(
        "Predicted classes",
        "Shares of the target. Compare them with what you know of your data.",
        rows=card.classes,
        columns={f"{when} adapting": side.shares for when, side in sides.items()},
    )
    maps = features({f"{when} adapting": (side.source_features, side.target_features) for when, side in sides.items()})
    if isinstance(card, SegmenterCard):
        shares.colours = card.colours
        return [_frames(verdict, target, card), shares, maps]
    return [shares, maps, _doubtful(verdict, target, card, keeps_source)]


def _doubtful(verdict: Verdict, target: Feed, card: ModelCard, keeps_source: bool) -> Section:
    confidence, labels = verdict.sides["before" if keeps_source else "after"].probabilities.max(1)
    doubtful = confidence.argsort()[:SHOWN_IMAGES].cpu()
    indices = target.members[verdict.positions[doubtful]]
    pictures = [
        (picture(image), f"{card.classes[int(labels[row])]}, {confidence[row]:.0%}", target.images.item(index).relative)
        for image, row, index in zip(target.images.take(indices)[0], doubtful.tolist(), indices.tolist(), strict=True)
    ]
    note = "With the chosen model's answer. These are the first to label."
    return Section("Least certain target images", note, pictures=pictures)


def _frames(verdict: Verdict, target: Feed, card: SegmenterCard) -> Section:
    indices, pictures = target.members[verdict.positions[:SHOWN_FRAMES]], []
    for row, (image, index) in enumerate(zip(target.images.take(indices)[0], indices.tolist(), strict=True)):
        pictures.append((picture(image), "", target.images.item(index).relative))
        for when, side in verdict.sides.items():
            assert side.masks is not None
            pictures.append((_covered(image, side.masks[row], card), f"{when} adapting", ""))
    return Section("Target frames", "The same frames, segmented before and after.", pictures=pictures, across=3)


def _covered(image: Tensor, mask: Tensor, card: SegmenterCard) -> str:
    pixels = (as_unit(image) * 255).byte().permute(1, 2, 0).numpy()
    covered = overlay(pixels, sampled(mask[None], image.shape[1:])[0].cpu().numpy(), card.colours)
    return picture(torch.from_numpy(covered).permute(2, 0, 1))
