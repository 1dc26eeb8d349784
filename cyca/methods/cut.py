"""CUT (Park et al., 2020). In place of a cycle, each patch of the output must be most like the same of the input."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.config.schema import Positive, Weight, setting
from cyca.engine.crop_loader import CropLoader
from cyca.engine.method import Batch, Losses, Update, adam
from cyca.io.pixels import like
from cyca.methods.cyclegan import halvings_for, semantic_loss
from cyca.methods.one_way import Generation, OneWay, mirrored_at_random
from cyca.models.discriminators import PatchDiscriminator
from cyca.models.generators import ResnetGenerator
from cyca.models.ops import TrainingOps

PATCHES, PROJECTION, TEMPERATURE = 256, 256, 0.07


class Contrast(Generation, frozen=True):
    critic_rate: Positive = setting(2e-4, "The discriminator's rate.")
    critic_width: int = setting(64, "The channels of the discriminator's first layer.", ge=1, le=512)
    adversarial: Weight = setting(1.0, "The weight of L_GAN.")
    contrastive: Weight = setting(0.5, "The weight of PatchNCE on the source's images.")
    identity: Weight = setting(0.5, "The weight of PatchNCE on the target's images.")
    semantic: Weight = setting(0.0, "The weight of L_sem, by which the labeler's predictions must not change.")


class Cut(OneWay):
    Settings = Contrast

    def __init__(
        self,
        generator: ResnetGenerator,
        loaders: Sequence[CropLoader],
        settings: Contrast,
        device: torch.device,
        labeler: Callable[[Tensor], Tensor] | None = None,
        kinds: int = 1,  # it compares whole images
    ) -> None:
        super().__init__(generator, loaders, settings, device)
        self.labeler, shape = labeler, generator.shape
        halvings = halvings_for(loaders[0].crop)
        self.discriminator = PatchDiscriminator(shape.out_channels, 1, settings.critic_width, halvings, True).to(device)
        with torch.no_grad():
            widths = [one.shape[1] for one in self._layers(torch.zeros(1, shape.in_channels, 16, 16, device=device))]
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Linear(width, PROJECTION), nn.ReLU(), nn.Linear(PROJECTION, PROJECTION))
            for width in widths
        ).to(device)
        self.optimisers = [
            adam([([*generator.parameters(), *self.projections.parameters()], settings.learning_rate)], beta1=0.5),
            adam([(self.discriminator.parameters(), settings.critic_rate)], beta1=0.5),
        ]

    def _layers(self, x: Tensor) -> list[Tensor]:
        """The pixels, both downsampling convolutions, and the first and the middle residual block."""
        generator = self.generators[0]
        middle = generator.shape.depth // 2
        maps = list(itertools.islice(generator.encoding(TrainingOps(), x), 3 + middle))
        return [x, *maps[:3], maps[-1]]

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        generator, (x, y) = self.generators[0], (mirrored_at_random(batch[name]) for name in ("x0", "x1"))
        fake = generator.run(TrainingOps(), x).float()
        losses = {"adversarial": (self.discriminator(fake) - 1).square().mean(), "contrastive": self.patch_nce(x, fake)}
        if self.settings.identity:
            losses["identity"] = self.patch_nce(own := like(y, x), generator.run(TrainingOps(), own).float())
        if self.labeler is not None:
            losses["semantic"] = semantic_loss(self.labeler, x, fake)
        self.descend(losses, update)

        on_real, on_fake = self.discriminator(torch.cat([like(y, fake), fake.detach()])).chunk(2)
        losses["discriminator"] = ((on_real - 1).square().mean() + on_fake.square().mean()) / 2
        update(losses["discriminator"], self.optimisers[1])
        return losses

    def patch_nce(self, given: Tensor, made: Tensor) -> Tensor:
        """Eq. 3. The negatives are other places of the same image, and no gradient flows through the input's."""
        with torch.no_grad():
            keys = self._layers(given)
        losses = []
        for projection, key, query in zip(self.projections, keys, self._layers(like(made, given)), strict=True):
            places = torch.rand(key[0, 0].numel(), device=key.device).argsort()[:PATCHES]
            key, query = (F.normalize(projection(one.flatten(2).mT[:, places]).float(), dim=2) for one in (key, query))
            losses.append(-(query @ key.detach().mT / TEMPERATURE).log_softmax(2).diagonal(0, 1, 2).mean())
        return torch.stack(losses).mean()
