"""The pixel level of CyCADA (Hoffman et al., 2018). CycleGAN (Zhu et al., 2017) is the same step with other weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.config.schema import Fraction, Positive, Settings, Steps, Weight, setting
from cyca.engine.crop_loader import CropLoader, as_signed
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, adam
from cyca.io.pixels import like, resize_labels
from cyca.methods.appearance_losses import Moments, Texture, blemishes
from cyca.methods.like_with_like import count_shared, mean_by_kind
from cyca.models.discriminators import PatchDiscriminator
from cyca.models.generators import Generator
from cyca.models.ops import TrainingOps

ANCHORED_FRACTION = 1 / 8  # of the run, over which the anchor loss fades out


class Translation(Settings, frozen=True):
    """The defaults are CycleGAN's."""

    steps: Steps = 2000
    batch_size: int = setting(1, "The crops of each domain in one step.", ge=1, le=65_536)
    crop: int = setting(256, "The side of a crop, in pixels.", ge=32, le=4096)
    learning_rate: Positive = setting(2e-4, "The generators' rate. It falls to zero over the second half of the run.")
    critic_rate: Positive = setting(2e-4, "The discriminators' rate.")
    beta1: float = setting(0.5, "Adam's first decay.", ge=0, lt=1)
    weight_decay: Weight = setting(0.0, "The weight decay of AdamW.")
    average_decay: Fraction = setting(0.0, "The decay of the generators' moving average (EMA), which is the result.")
    warm_up: Fraction = setting(0.0, "The fraction of the run over which the rates rise.")
    adversarial: Weight = setting(1.0, "The weight of L_GAN.")
    cycle: Weight = setting(10.0, "The weight of L_cyc.")
    cycle_slack: Weight = setting(0.0, "Smaller cycle errors count as squares, since L1 favours the identity.")
    identity: Weight = setting(5.0, "The weight of CycleGAN's identity loss.")
    semantic: Weight = setting(0.0, "The weight of L_sem, by which the labeler's predictions must not change.")
    anchor: Weight = setting(0.0, "The weight of L1 to the input at first, so that training does not start inverted.")
    moments: Weight = setting(0.0, "The weight of matching each kind of region's colour and texture to the target's.")
    halo: Weight = setting(0.0, "The weight of the penalty on new edges and crushed shadows.")
    semantic_images: int = setting(0, "How many images of a batch get L_sem. 0 is all.", ge=0)
    critic_width: int = setting(64, "The channels of the discriminators' first layer.", ge=1, le=512)
    critic_norm: bool = setting(True, "Whether the discriminators have instance norm, which hides colour from them.")
    regions: int = setting(0, "The clusters that regions are judged by, where no labeler gives classes.", ge=0, le=255)
    pool: int = setting(50, "How many earlier fakes the discriminators may be shown.", ge=0, le=1000)

    def unused(self) -> set[str]:
        return set() if self.semantic else {"semantic_images"}


def semantic_loss(labeler: Callable[[Tensor], Tensor], x: Tensor, fake: Tensor) -> Tensor:
    """L_sem, eq. 4."""
    with torch.no_grad():
        labels = labeler(x).argmax(1)
    return F.cross_entropy(labeler(fake), labels)


def halvings_for(crop: Sequence[int]) -> int:
    """In a PatchGAN."""
    return min(max(min(crop).bit_length() - 4, 1), 3)


class ImagePool(nn.Module):
    """Earlier fakes for the discriminator (Shrivastava et al., 2017), with their maps."""

    count: Tensor
    images: Tensor
    maps: Tensor

    def __init__(self, size: int, image: Tensor, regions: Tensor) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("images", torch.zeros(size, *image.shape))
        self.register_buffer("maps", regions.new_zeros(size, *regions.shape))

    def forward(self, images: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Until it is full it stores each image. Then half of them change places with a stored one."""
        size, count = len(self.images), min(len(self.images), len(images))
        turns = self.count + torch.arange(count, device=images.device)
        filling = self.count < size
        slots = torch.where(filling, turns % max(size, 1), torch.rand(size, device=images.device).argsort()[:count])
        swaps = ~filling & (torch.rand(count, device=images.device) < 0.5)
        results = []
        for store, new in (self.images, images.detach()), (self.maps, maps):
            old, swap = store[slots], swaps.view(-1, *[1] * (new.ndim - 1))
            store[slots] = torch.where(filling | swap, new[:count], old)
            results.append(torch.cat([torch.where(swap, old, new[:count]), new[count:]]))
        self.count += count
        return results[0], results[1]


class CycleGan(Method):
    """Index 0 is the direction from source to target throughout, and 1 is the way back.

    Each generator works at the size of its own domain's files, which is where it will be used.
    """

    Settings = Translation
    shared: Tensor

    def __init__(
        self,
        generators: Sequence[Generator],
        loaders: Sequence[CropLoader],
        settings: Translation,
        labeler: Callable[[Tensor], Tensor] | None,
        kinds: int,
        device: torch.device,
        texture: Texture | None = None,
    ) -> None:
        """`labeler` gives logits for images in -1..1. The loaders' maps have `kinds` of region."""
        super().__init__()
        self.loaders, self.settings, self.labeler = loaders, settings, labeler
        self.generators: Any = nn.ModuleList(generators)
        self.discriminators, self.pools = nn.ModuleList(), nn.ModuleList()
        for generator, loader in zip(generators, loaders, strict=True):
            loader.turn_to(0)
            channels, halvings = generator.shape.out_channels, halvings_for(loader.crop)
            self.discriminators.append(
                PatchDiscriminator(channels, kinds, settings.critic_width, halvings, settings.critic_norm)
            )
            regions = loader.take(torch.arange(1))[1][0]
            self.pools.append(ImagePool(settings.pool, torch.empty(channels, *loader.crop), regions))
        self.moments = nn.ModuleList(
            Moments(one.shape.out_channels, kinds, texture) for one in generators if settings.moments
        )
        self.register_buffer("shared", torch.ones(kinds))
        self.to(device)
        self.generators.to(memory_format=torch.channels_last)
        self.ema = Ema(self.generators, settings.average_decay)
        self.optimisers = [
            adam([(networks.parameters(), rate)], settings.weight_decay, settings.beta1)
            for networks, rate in (
                (self.generators, settings.learning_rate),
                (self.discriminators, settings.critic_rate),
            )
        ]

    def rate_at(self, progress: float) -> float:
        return min(2 * (1 - progress), 1, 0.1 + 0.9 * progress / self.settings.warm_up if self.settings.warm_up else 1)

    def prepare(self, step: int, progress: float) -> None:
        for loader in self.loaders:
            loader.turn_to(step)
        count_shared(self.shared, self.loaders, step)

    def fetch(self, draw: Draw) -> Batch:
        batch = {}
        for side, loader in enumerate(self.loaders):
            batch[f"x{side}"], batch[f"map{side}"] = loader.take(
                draw(torch.ones(loader.count), self.settings.batch_size)
            )
        return batch

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        real, maps = [as_signed(batch[f"x{side}"]) for side in (0, 1)], [batch["map0"], batch["map1"]]
        fakes, (forth, back) = zip(*(self._generator_losses(side, real, maps) for side in (0, 1)), strict=True)
        losses = {name: forth[name] + back[name] for name in forth}
        weights = {name: getattr(self.settings, name) for name in losses}
        weights["anchor"] = self.settings.anchor * (1 - progress / ANCHORED_FRACTION).clamp(min=0)
        update(torch.stack([weights[name] * loss for name, loss in losses.items()]).sum(), self.optimisers[0])

        first, second = (self._discriminator_loss(side, fakes[side], real, maps) for side in (0, 1))
        losses["discriminator"] = first + second
        update(losses["discriminator"], self.optimisers[1])
        return losses

    def _generator_losses(self, side: int, real: list[Tensor], maps: list[Tensor]) -> tuple[Tensor, Losses]:
        """One direction's translated images and losses. The equations are CyCADA's (Hoffman et al., 2018)."""
        settings, ops, other = self.settings, TrainingOps(), 1 - side
        forth, back, x = self.generators[side], self.generators[other], real[side]
        given = [x, like(real[other], x)] if settings.identity else [x]
        # One pass keeps a GPU busier. On a CPU a single image saves the norms from transposing their maps.
        passes = [torch.cat(given)] if x.is_cuda else given
        fake, *same = torch.cat([forth.run(ops, one).float() for one in passes]).chunk(len(given))
        losses = {"identity": F.l1_loss(same[0], like(real[other], same[0]))} if same else {}
        returned = back.run(ops, like(fake, real[other])).float()
        losses["cycle"] = F.smooth_l1_loss(like(returned, x), x, beta=settings.cycle_slack)  # L_cyc, eq. 3
        losses["adversarial"] = self._squares(self.discriminators[side](fake), maps[side], 1)  # L_GAN, eq. 2
        if settings.anchor:
            losses["anchor"] = F.l1_loss(fake, like(x, fake))
        if settings.moments:
            regions = resize_labels(maps[other], maps[side].shape[1:])
            losses["moments"] = self.moments[side](fake, maps[side], like(real[other], fake), regions, self.shared)
        if settings.halo:
            losses["halo"] = blemishes(like(x, fake), fake)
        if self.labeler is not None:
            count = settings.semantic_images or len(x)
            losses["semantic"] = semantic_loss(self.labeler, x[:count], fake[:count])
        return fake, losses

    def _discriminator_loss(self, side: int, fake: Tensor, real: list[Tensor], maps: list[Tensor]) -> Tensor:
        fake, regions = self.pools[side](fake, maps[side])
        on_real, on_fake = self.discriminators[side](torch.cat([like(real[1 - side], fake), fake])).chunk(2)
        return (self._squares(on_real, maps[1 - side], 1) + self._squares(on_fake, regions, 0)) / 2

    def _squares(self, scores: Tensor, regions: Tensor, wanted: int) -> Tensor:
        """The least-squares GAN loss."""
        return mean_by_kind((scores - wanted).square(), regions, self.shared)
