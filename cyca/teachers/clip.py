"""CLIP (Radford et al., 2021), which also reads what the classes are called."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from cyca.models.attention import fast_attention
from cyca.models.base import Preprocessing, TaskModel
from cyca.teachers.foundation import SIZE, Foundation

TEMPLATES = "a photo of a {}.", "a picture of {}.", "an image showing a {}.", "a drawing of a {}.", "{}"
TEXTS_PER_PASS, MOST_TEXTS = 64, 500  # with many classes, fewer templates are used


class _ImageTower(TaskModel):
    frozen_macs = 4.4e9

    def __init__(self, tower: Any) -> None:
        super().__init__(tower, Preprocessing(size=SIZE, **{key: tower.preprocess_cfg[key] for key in ("mean", "std")}))
        self._frozen = list(tower.modules())

    def frozen_forward(self, x: Tensor) -> Tensor:
        with fast_attention(x):
            return self.network(self.standardise(x))

    def trained_forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x


class Clip(Foundation):
    name, megabytes, licence = "CLIP", 605, "MIT"
    repository = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
    files = "open_clip_config.json", "open_clip_model.safetensors"

    def build(self, folder: Path) -> TaskModel:
        import open_clip

        self._both, self._tokenise = open_clip.create_model(f"local-dir:{folder}").eval(), open_clip.SimpleTokenizer()
        return _ImageTower(self._both.visual)

    @torch.no_grad()
    def text_features(self, texts: Sequence[str]) -> Tensor:
        templates = TEMPLATES[: max(MOST_TEXTS // len(texts), 1)]
        tokens = self._tokenise([template.format(text) for text in texts for template in templates])
        order = tokens.argmax(1).argsort(stable=True)  # by length, since the end mark is the highest token
        rows = torch.cat([self._read(chunk) for chunk in tokens[order].split(TEXTS_PER_PASS)])[order.argsort()]
        return F.normalize(rows.unflatten(0, (len(texts), -1)).mean(1))

    def _read(self, tokens: Tensor) -> Tensor:
        """No token sees those after it, so the padding can go, and with it most of the work."""
        both, length = self._both, int(tokens.argmax(1).max()) + 1
        shortened = {
            "positional_embedding": both.positional_embedding[:length],
            "attn_mask": both.attn_mask[:length, :length],
        }
        return functional_call(both, shortened, kwargs={"text": tokens[:, :length]})[1]
