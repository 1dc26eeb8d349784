"""The default way to adapt a segmenter: a moving average of the model labels the target for the model itself."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.config.schema import Fraction, Optimisation, Weight, setting
from cyca.engine.loaders import Loader
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, model_optimiser
from cyca.io.pixels import IGNORED, class_frequencies
from cyca.methods.adda import Alignment, DomainDiscriminator
from cyca.methods.distillation import MaskLearning
from cyca.methods.mixing import class_mix
from cyca.models.base import TaskModel

# A class under this frequency is held near where it began, give or take this much on a log scale.
RARE, LEEWAY = 0.04, 0.15
COUNTING_RATE, BIAS_RATE, MOST_BIAS = 0.04, 0.03, 3  # slow, since one batch shows few of the rare classes
NEGLIGIBLE = 5e-4  # of the pixels


class MeanTeacherSettings(Alignment, MaskLearning, frozen=True):
    alignment: Weight = 0.01
    gate: Fraction = setting(0.6, "Alignment counts only while the discriminator's accuracy is this high.")
    consistency: Weight = setting(1.0, "The weight of the loss on pseudo-labels.")
    confidence: Fraction = setting(0.0, "The probability that a pseudo-label needs.")
    target_balance: Fraction = setting(0.3, "`balance` for pseudo-labels. Too much makes small things swell.")
    matching: Weight = setting(1.5, "How far source images move towards the target's channel statistics, at most.")
    source_first: Fraction = setting(0.2, "The fraction of the run for which only the matched source is learnt.")
    holds_shares: bool = setting(True, "Whether a bias on the teacher keeps rare classes near their first frequency.")

    def unused(self) -> set[str]:
        return (
            set() if self.alignment else {"gate", *Alignment.model_fields} - {"alignment", *Optimisation.model_fields}
        )


class MeanTeacher(Method):
    Settings = MeanTeacherSettings
    frequencies: Tensor
    first_frequencies: Tensor
    bias: Tensor

    def __init__(self, model: TaskModel, source: Loader, target: Loader, settings: MeanTeacherSettings) -> None:
        super().__init__()
        self.model, self.source, self.target, self.settings = model, source, target, settings
        self.fetches_ahead = source.keeps_gpu_waiting or target.keeps_gpu_waiting
        classes = source.read(model, torch.arange(1))[1].shape[1]
        self.discriminator = DomainDiscriminator(classes, settings, source.device)
        for name in "frequencies", "first_frequencies", "bias":
            self.register_buffer(name, torch.zeros(classes, device=source.device))
        self.ema = Ema(model, settings.average_decay)
        self.ema.network.snaps = False  # snapping its pseudo-labels again and again would wear thin things away
        self.optimisers = [model_optimiser(model, settings, settings.muon), self.discriminator.optimiser]

    def prepare(self, step: int, progress: float) -> None:
        self.source.turn_to(step)
        self.target.turn_to(step)

    def fetch(self, draw: Draw) -> Batch:
        size = self.settings.batch_size
        xs, ys = self.source.take(draw(self.source.weights(self.settings.balance), size), "strong")
        xt, yt = self.target.take(draw(self.target.weights(0), size), "weak")
        return {"xs": xs, "ys": ys, "xt": xt, "yt": yt}

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        assert self.ema is not None
        settings, objective = self.settings, self.source.objective
        xs, ys = self.source.prepare(batch["xs"], batch["ys"], "strong")
        xt, pseudo_labels = self.target.prepare(batch["xt"], batch["yt"], "weak")
        with torch.no_grad():
            if not (taught := pseudo_labels.ndim == 3):  # the target came with another teacher's labels
                logits = self.ema.network.trained_forward(xt)[1] + self.bias[:, None, None]
                confidence, pseudo_labels = logits.softmax(1).max(1)
                self._hold_rare_classes(
                    update.mean(class_frequencies(pseudo_labels).mean(0)), progress < settings.source_first
                )
                pseudo_labels = torch.where(confidence >= settings.confidence, pseudo_labels, IGNORED).byte()
            xs = _towards(xs, xt, settings.matching) if settings.matching else xs
            mixed, pseudo_labels = (
                class_mix(xs, ys, xt, pseudo_labels, settings.mixing) if settings.mixing else (xt, pseudo_labels)
            )
        source, target = self.model.trained_forward(torch.cat([xs, self.target.disturb(mixed)]))[1].chunk(2)
        losses = {
            "task": objective.loss(source, ys, settings.smoothing, settings.balance, settings.dice),
            "consistency": objective.loss(
                target, pseudo_labels, 0.0, settings.balance if taught else settings.target_balance
            ),
        }
        # Until the matched source has mended the teacher's grossest mistakes, its labels would only set them fast.
        total = (
            losses["task"]
            + settings.consistency * (taught or progress >= settings.source_first) * losses["consistency"]
        )
        if settings.alignment:
            source, target = self.discriminator.some_of(source), self.discriminator.some_of(target)
            losses["discriminator"], accuracy = self.discriminator.learn(source, target, update)
            losses |= {"alignment": self.discriminator.fool(source, target), "discriminator accuracy": accuracy}
            total = total + settings.alignment * (accuracy >= settings.gate) * losses["alignment"]
        update(total, self.optimisers[0])
        return losses

    def _hold_rare_classes(self, counted: Tensor, waiting: Tensor) -> None:
        """Left to itself, a model wears thin things away and swells small ones. A bias holds their frequencies."""
        self.frequencies.lerp_(counted[: len(self.frequencies)], COUNTING_RATE)
        self.first_frequencies.copy_(torch.where(waiting, self.frequencies, self.first_frequencies))
        drift = ((self.frequencies + NEGLIGIBLE) / (self.first_frequencies + NEGLIGIBLE)).log()
        rare = (self.first_frequencies < RARE * self.first_frequencies.sum()) & self.settings.holds_shares
        self.bias.sub_(BIAS_RATE * F.softshrink(drift, LEEWAY) * rare).clamp_(-MOST_BIAS, MOST_BIAS)


def _towards(xs: Tensor, xt: Tensor, reach: float) -> Tensor:
    """Each source image moves a random part of the way to the target's mean and deviation, channel by channel."""
    (spread, mean), (wanted_spread, wanted_mean) = (
        torch.std_mean(x[:, :, ::2, ::2].float(), (0, 2, 3), keepdim=True) for x in (xs, xt)
    )
    part = (reach * torch.rand(len(xs), 1, 1, 1, device=xs.device)).clamp(max=1)
    gain = ((wanted_spread + 1e-3) / (spread + 1e-3)) ** part
    return torch.addcmul((torch.lerp(mean, wanted_mean, part) - gain * mean).to(xs.dtype), xs, gain.to(xs.dtype))
