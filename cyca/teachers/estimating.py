"""`eval --tgt`: a model's score on images that have no labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cyca.config.profiles import PROFILES
from cyca.config.registry import FOUNDATIONS
from cyca.data.dataset import Dataset, spread_over_classes, survey
from cyca.data.labels import class_indices
from cyca.data.layout import Sample
from cyca.engine.loaders import Loader
from cyca.models.backbones import SMALL_SIDE
from cyca.models.checkpoints.spec import ModelSpec
from cyca.selection.overlap import estimate_miou
from cyca.tasks.classification import TASK
from cyca.tasks.classification.loading import load_classifier
from cyca.tasks.classification.naming import described, texts_for
from cyca.tasks.classification.serving import logits_of, predictor_at
from cyca.tasks.segmentation.serving import segmenter_at
from cyca.teachers import panel
from cyca.teachers.consensus import OWN, Testimony, consensus
from cyca.teachers.frames import MOST_JUDGED, Eyes, labelling
from cyca.teachers.witnesses import witness_in

MOST_TARGET, MOST_SOURCE = 1000, 500  # images; the sample's chance is then small beside the estimate's own error


def estimate_accuracy(
    model: ModelSpec, source: Sequence[Sample], target: Sequence[Sample], device: torch.device
) -> dict[str, Any]:
    """`target` is in the order of its contents' digests, so its start is a fair sample."""
    (model, descriptions), target = described(model), target[:MOST_TARGET]
    predictor = predictor_at(model, device)
    card = predictor.card
    labels, texts = torch.tensor(class_indices(source, card.classes)).long(), texts_for(card.classes, descriptions)
    chosen = spread_over_classes(labels, max(MOST_SOURCE, 2 * len(texts)), torch.Generator().manual_seed(0))
    samples = [*(source[index] for index in chosen.tolist()), *target]
    names = list(FOUNDATIONS) if max(survey(target)[0]) > SMALL_SIDE else []
    features, cosines, missing = panel.ask(names, samples, texts, card.preprocessing.input_range, device)
    if features:
        logits = logits_of(predictor, target)
    else:
        logits = logits_of(predictor, samples)
        features, logits = (
            {OWN: logits if model.is_black_box else _features(model, samples, device)},
            logits[len(chosen) :],
        )
    unknown = torch.full([len(target)], -1)
    lesson = consensus(Testimony(len(texts), labels[chosen], unknown, features, cosines, logits))
    facts = {"images": len(target), "teachers": lesson.rounded_weights} | (
        {"teachers_missing": missing} if missing else {}
    )
    return lesson.estimate(logits.argmax(1)).named() | facts


def estimate_overlap(model: ModelSpec, target: Sequence[Sample], device: torch.device) -> dict[str, Any]:
    predictor = segmenter_at(model, device, target := target[:MOST_JUDGED])
    predictor.expect(len(target))
    preprocessing = predictor.card.preprocessing
    images = Dataset(target, None, preprocessing.to_unit, preprocessing.input_range)
    eyes = Eyes(True, preprocessing.size, PROFILES[device.type].window_pixels, device)
    found = labelling([witness_in("model", predictor)], eyes, images, {}, 2 * MOST_JUDGED)
    estimate = estimate_miou(found.reference, found.first, found.checked)
    return estimate.named(score="miou") | {"images": len(found.masks)} | found.summary


def _features(spec: ModelSpec, samples: Sequence[Sample], device: torch.device) -> Tensor:
    model = load_classifier(spec, None).network.on(device)
    images = Dataset(samples, None, model.preprocessing.to_unit, model.preprocessing.input_range)
    return Loader(images, model, TASK.objective, ()).read(model, torch.arange(len(images)))[0].cpu().nan_to_num()
