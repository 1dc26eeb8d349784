"""Stand-ins for the foundation models' weights. They know which way `helpers.bars` run, and the words for that."""

import torch
from torch import nn
from torch.nn import functional as F

from cyca.config.registry import FOUNDATIONS
from cyca.errors import CycaError
from cyca.models.base import make_preprocessing
from cyca.models.classifier import Classifier
from cyca.teachers.foundation import SIZE, Foundation

WORDS = {"across": 0, "lying": 0, "down": 1, "standing": 1, "dot": 2}


def offline(foundation):
    raise CycaError(f"{foundation.repository} cannot be downloaded (no network)")


class Directions(nn.Module):
    def forward(self, x):
        x = x.mean(1)[:, ::4, ::4]
        x = (x - x.mean((1, 2), keepdim=True)) / x.std((1, 2), keepdim=True)
        across, down = x.mean(2).var(1), x.mean(1).var(1)
        cues = torch.stack([across, down, 1 - across - down], 1)
        return torch.cat([0.2 * cues, 0.01 * x[:, ::20, 0], torch.ones_like(cues)], 1)


class Seeing(Foundation):
    name = "a stand-in"

    def _fetched(self):
        return None

    def build(self, folder):
        network = nn.Sequential(Directions(), nn.Linear(9, 2))
        return Classifier(network, make_preprocessing(3, size=SIZE, mean=[0], std=[1]))


class Reading(Seeing):
    def text_features(self, texts):
        rows = torch.tensor([[0.0] * 6 + [1.0] * 3] * len(texts))
        for row, text in zip(rows, texts, strict=True):
            row[WORDS.get(text.split()[0], 3)] = 1
        return F.normalize(rows)


def install(patch=setattr):
    patch(FOUNDATIONS, "load", {"dinov2": Seeing, "clip": Reading}.get)
