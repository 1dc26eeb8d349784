"""A GAN whose generator and discriminator both stand on one pretrained trunk (after Sauer et al., 2021).

There is no cycle. What keeps the picture is a likeness of deep features, and a price on every place that changes.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.config.schema import Positive, Weight, muon_setting, setting
from cyca.engine.crop_loader import CropLoader
from cyca.engine.method import Batch, Draw, Losses, Update, adam
from cyca.io.pixels import resize_image
from cyca.methods.cyclegan import semantic_loss
from cyca.methods.like_with_like import count_shared, mean_by_kind
from cyca.methods.one_way import Generation, OneWay, mirrored_at_random
from cyca.models.discriminators import FeatureDiscriminator
from cyca.models.generators import RedrawGenerator
from cyca.models.ops import TrainingOps

PLACE, LEAST_CHANGE = 8, 0.1  # pixels along its side, and the change in it from which on more costs less and less
LEAST_FREQUENCY = 2e-4  # of each domain, for a kind of region to be compared
MEASURED_CROPS = 8  # of each domain, for the spread of the trunk's features


class Redraw(Generation, frozen=True):
    regions: ClassVar[int] = 1  # a labeler's classes, and no clusters in their place
    critic_rate: Positive = setting(2e-3, "The discriminator's rate.")
    muon: Weight = muon_setting()
    adversarial: Weight = setting(1.0, "The weight of the GAN loss.")
    content: Weight = setting(0.5, "The weight of keeping the deepest features' directions.")
    change: Weight = setting(0.15, "The weight of the price on places that change.")
    overshoot: Weight = setting(3.0, "The weight of values beyond black and white, which would be blown out.")
    identity: Weight = setting(1.0, "The weight of leaving the target's own images as they are.")
    semantic: Weight = setting(0.2, "The weight of L_sem, by which the labeler's predictions must not change.")


class _Unclipped(TrainingOps):
    def clipped(self, x: Tensor) -> Tensor:
        return x


class Redrawing(OneWay):
    Settings = Redraw
    shared: Tensor

    def __init__(
        self,
        generator: RedrawGenerator,
        loaders: Sequence[CropLoader],
        settings: Redraw,
        device: torch.device,
        labeler: Callable[[Tensor], Tensor] | None = None,
        kinds: int = 1,
    ) -> None:
        """The loaders' maps have so many `kinds` of region."""
        super().__init__(generator, loaders, settings, device)
        self.register_buffer("shared", torch.ones(kinds, device=device), persistent=kinds > 1)
        self.labeler = labeler
        crops = [loader.take(torch.arange(MEASURED_CROPS) % loader.count)[0].to(device) for loader in loaders]
        with torch.no_grad():
            maps = generator.trunk.run(TrainingOps(), torch.cat([_coloured(mirrored_at_random(x)) for x in crops]))
        self.discriminator = FeatureDiscriminator(maps[1:], kinds).to(device)
        self.optimisers = [
            adam([(generator.parameters(), settings.learning_rate)], beta1=0.5, muon=settings.muon, in_head=True),
            adam([(self.discriminator.parameters(), settings.critic_rate)], beta1=0.0),
        ]

    def prepare(self, step: int, progress: float) -> None:
        super().prepare(step, progress)
        count_shared(self.shared, self.loaders, step, LEAST_FREQUENCY)

    def fetch(self, draw: Draw) -> Batch:
        """Both domains' crops show the same kinds of region, and rare kinds come up as often as others."""
        if len(self.shared) == 1:
            return super().fetch(draw)
        kinds, batch = draw(self.shared.cpu() + 1e-6, self.settings.batch_size), {}
        for side, loader in enumerate(self.loaders):
            batch[f"x{side}"], batch[f"map{side}"] = loader.take_around(kinds)
        return batch

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        generator, ops, settings = self.generators[0], _Unclipped(), self.settings
        (x, ours), (y, theirs) = (_mirrored_alike(batch[f"x{side}"], batch.get(f"map{side}")) for side in (0, 1))
        count, given = len(x), torch.cat([x, y])
        with torch.no_grad():
            maps = generator.trunk.run(ops, given)
        both = count + bool(settings.identity) * -(-count // 4)  # a few of the target's images suffice for that
        made = _coloured(generator.draw(ops, given[:both], [one[:both] for one in maps]).float())
        beyond = made - made.detach().clamp(-1, 1)
        made = made - beyond.detach()  # clipped, but with the gradient of what is not
        fake = made[:count]
        seen = generator.trunk.run(ops, fake)[1:]
        losses = {
            "adversarial": self._mean([-one for one in self.discriminator(seen)], ours),
            "content": 1 - F.cosine_similarity(seen[-1].float(), maps[-1][:count].float()).mean(),
            "change": price_of_change(_coloured(resize_image(x, generator.shape.out_channels, x.shape[2:])), fake),
        }
        losses["overshoot"] = beyond.square().mean()
        if settings.identity:
            losses["identity"] = F.l1_loss(made[count:], given[count:both])
        if self.labeler is not None:
            losses["semantic"] = semantic_loss(self.labeler, x[:1], fake[:1])
        self.descend(losses, update)

        scores = self.discriminator(
            [torch.cat([real[count:], one.detach()]) for real, one in zip(maps[1:], seen, strict=True)]
        )
        losses["discriminator"] = self._mean([-one[:count] for one in scores], theirs)
        losses["discriminator"] += self._mean([one[count:] for one in scores], ours)
        update(losses["discriminator"], self.optimisers[1])
        return losses

    def _mean(self, wrongs: Sequence[Tensor], regions: Any) -> Tensor:
        """The logistic loss of the logits for the wrong answer, over the discriminator's levels."""
        return torch.stack([mean_by_kind(F.softplus(one), regions, self.shared) for one in wrongs]).mean()


def price_of_change(before: Tensor, after: Tensor) -> Tensor:
    """It grows ever more slowly with a place's change. So a few places are redrawn whole, and the rest is kept."""
    change = (F.avg_pool2d((after - before).square().mean(1, keepdim=True), PLACE) + 1e-4).sqrt()
    return (change / LEAST_CHANGE).log1p().mean()


def _coloured(x: Tensor) -> Tensor:
    return resize_image(x, 3, x.shape[2:])


def _mirrored_alike(stored: Tensor, regions: Tensor | None) -> tuple[Tensor, Tensor | None]:
    keeps = torch.rand(len(stored), 1, 1, device=stored.device) < 0.5
    regions = None if regions is None else torch.where(keeps, regions, regions.flip(2))
    return _coloured(mirrored_at_random(stored, keeps[..., None])), regions
