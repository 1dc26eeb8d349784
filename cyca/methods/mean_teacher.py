"""The default way to adapt a segmenter: a moving average of the model labels the target for the model itself."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.config.schema import Optimisation, Share, Weight
from cyca.engine.loaders import Loader
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, adam, model_groups
from cyca.methods.adda import Alignment, DomainDiscriminator
from cyca.models.base import TaskModel
from cyca.tasks.segmentation import IGNORED, class_frequencies, resize_labels

RARE, LEEWAY = 0.04, 0.15


class MeanTeacherSettings(Alignment, frozen=True):
    alignment: Weight = 0.01
    gate: Share = 0.6
    consistency: Weight = 1.0
    confidence: Share = 0.0
    target_balance: Share = 0.3
    mixing: Share = 0.5  # of a source image's classes that are pasted on a target image
    matching: Weight = 1.5  # how far the source moves to the target's statistics, at most
    source_first: Share = 0.2
    holds_shares: bool = True
    tutor: bool = True  # whether the default backbone may label the target for another

    def unused(self) -> set[str]:
        return (
            set() if self.alignment else {"gate", *Alignment.model_fields} - {"alignment", *Optimisation.model_fields}
        )


class MeanTeacher(Method):
    Settings = MeanTeacherSettings
    shares: Tensor
    first_shares: Tensor
    bias: Tensor

    def __init__(self, model: TaskModel, source: Loader, target: Loader, settings: MeanTeacherSettings) -> None:
        super().__init__()
        self.model, self.source, self.target, self.settings = model, source, target, settings
        classes = source.read(model, torch.arange(1))[1].shape[1]
        self.adversary = DomainDiscriminator(classes, settings, source.device)
        for name in "shares", "first_shares", "bias":
            self.register_buffer(name, torch.zeros(classes, device=source.device))
        self.average = Ema(model, settings.average_decay)
        self.average.network.snaps = False  # snapping its guesses again and again would wear thin things away
        groups = model_groups(model, settings.learning_rate, settings.encoder_share)
        self.optimisers = [adam(groups, settings.weight_decay), self.adversary.optimiser]

    def prepare(self, step: int, progress: float) -> None:
        self.source.turn_to(step)
        self.target.turn_to(step)

    def fetch(self, draw: Draw) -> Batch:
        size = self.settings.batch_size
        xs, ys = self.source.take(draw(self.source.weights(self.settings.balance), size), "strong")
        xt, yt = self.target.take(draw(self.target.weights(0), size), "weak")
        return {"xs": xs, "ys": ys, "xt": xt, "yt": yt}

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        assert self.average is not None
        settings, task = self.settings, self.source.task
        xs, ys = self.source.prepare(batch["xs"], batch["ys"], "strong")
        xt, guesses = self.target.prepare(batch["xt"], batch["yt"], "weak")
        with torch.no_grad():
            if not (taught := guesses.ndim == 3):  # by a tutor
                logits = self.average.network.trained_forward(xt)[1] + self.bias[:, None, None]
                confidence, guesses = logits.softmax(1).max(1)
                self._hold_rare_classes(
                    update.mean(class_frequencies(guesses).mean(0)), progress < settings.source_first
                )
                guesses = torch.where(confidence >= settings.confidence, guesses, IGNORED).byte()
            xs = _towards(xs, xt, settings.matching) if settings.matching else xs
            mixed, guesses = _pasted(xs, ys, xt, guesses, settings.mixing) if settings.mixing else (xt, guesses)
        source, target = self.model.trained_forward(torch.cat([xs, self.target.disturb(mixed)]))[1].chunk(2)
        losses = {
            "task": task.loss(source, ys, settings.smoothing, settings.balance),
            "consistency": task.loss(target, guesses, 0.0, settings.balance if taught else settings.target_balance),
        }
        # Until the matched source has mended the teacher's grossest mistakes, its guesses would only set them fast.
        total = (
            losses["task"]
            + settings.consistency * (taught or progress >= settings.source_first) * losses["consistency"]
        )
        if settings.alignment:
            source, target = self.adversary.some_of(source), self.adversary.some_of(target)
            losses["discriminator"], accuracy = self.adversary.learn(source, target, update)
            losses |= {"alignment": self.adversary.fool(source, target), "discriminator accuracy": accuracy}
            total = total + settings.alignment * (accuracy >= settings.gate) * losses["alignment"]
        update(total, self.optimisers[0])
        return losses

    def _hold_rare_classes(self, counted: Tensor, waiting: Tensor) -> None:
        """Left to itself, a model wears thin things away and swells small ones. A bias holds their shares."""
        self.shares.lerp_(counted[: len(self.shares)], 0.04)
        self.first_shares.copy_(torch.where(waiting, self.shares, self.first_shares))
        drift = ((self.shares + 5e-4) / (self.first_shares + 5e-4)).log()
        rare = (self.first_shares < RARE * self.first_shares.sum()) & self.settings.holds_shares
        self.bias.sub_(0.03 * F.softshrink(drift, LEEWAY) * rare).clamp_(-3, 3)


def _towards(xs: Tensor, xt: Tensor, reach: float) -> Tensor:
    """Each source image moves a random part of the way to the target's mean and deviation, channel by channel."""
    (spread, mean), (wanted_spread, wanted_mean) = (
        torch.std_mean(x[:, :, ::2, ::2].float(), (0, 2, 3), keepdim=True) for x in (xs, xt)
    )
    part = (reach * torch.rand(len(xs), 1, 1, 1, device=xs.device)).clamp(max=1)
    gain = ((wanted_spread + 1e-3) / (spread + 1e-3)) ** part
    return torch.addcmul((torch.lerp(mean, wanted_mean, part) - gain * mean).to(xs.dtype), xs, gain.to(xs.dtype))


def _pasted(xs: Tensor, ys: Tensor, xt: Tensor, yt: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """ClassMix (Olsson et al., 2021): a random share of each source image's classes is pasted on a target image."""
    chosen = torch.rand(len(ys), IGNORED + 1, device=ys.device) < share
    chosen[:, IGNORED] = False
    cells = resize_labels(ys, xs.shape[2:])
    pasted = chosen.gather(1, cells.flatten(1).long()).view_as(cells)
    labels = torch.where(resize_labels(pasted, yt.shape[1:]).bool(), resize_labels(ys, yt.shape[1:]), yt)
    return torch.where(pasted[:, None], xs, xt), labels
