"""Each method's step against one written out by hand, and the parts that they stand on."""

import copy

import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from cyca.data.sets import turn_in_class
from cyca.methods.adda import Adda
from cyca.methods.head_fitting import fit_head
from cyca.methods.self_training import SelfTraining
from cyca.methods.supervised import Supervised
from cyca.nets.classifier import Classifier
from cyca.nets.folding import fold_batch_norms
from cyca.nets.models import Preprocessing
from cyca.tasks.classification import Classification
from cyca.training import config
from cyca.training.augmentation import FAMILIES, augment
from cyca.training.feeds import Feed
from cyca.training.ranks import Ranks
from cyca.training.stepper import Stepper

CPU = Ranks(torch.device("cpu"))


class Fixed:
    def __init__(self, seed):
        random = torch.Generator().manual_seed(seed)
        self.x, self.labels = torch.rand(12, 1, 8, 8, generator=random) * (1 + seed) / 2, torch.arange(12) % 3

    def __len__(self):
        return 12

    def take(self, indices):
        return self.x[indices], self.labels[indices]

    def classes_of(self, indices):
        return self.labels[indices]


@pytest.fixture
def parts():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3))
    model = Classifier(network, Preprocessing(size=(8, 8), mean=(0,), std=(1,)))
    return model, *(Feed(Fixed(seed), model, Classification(), (), mixed=False) for seed in (0, 1))


def run_steps(method, count=2, progress=0.25):
    stepper = Stepper(method.train(), CPU, mixed=False)
    method.prepare(0, progress)
    return [stepper.step(method.fetch(lambda weights, size: torch.arange(12)), progress) for _ in range(count)][-1]


def descend(loss, optimiser):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=1e-4)


def test_supervised_step(parts):
    model, source, _ = parts
    twin = copy.deepcopy(model.network)
    method = Supervised(model, source, config.Optimisation(learning_rate=0.01, smoothing=0.1, weight_decay=0.5))
    losses, optimiser = run_steps(method), torch.optim.AdamW(twin.parameters(), 0.01, weight_decay=0.5)
    heads = []
    for _ in range(2):
        descend(loss := F.cross_entropy(twin(source.images.x), source.images.labels, label_smoothing=0.1), optimiser)
        heads.append(twin[5].weight.detach().clone())
    assert_same(model.network, twin)
    assert losses["task"] == pytest.approx(loss.item())
    torch.testing.assert_close(method.average.network.network[5].weight, 0.1 * heads[0] + 0.9 * heads[1])


def discriminator_loss(d_source, d_target):
    return -(d_source.log().mean() + (1 - d_target).log().mean()) / 2


@pytest.mark.parametrize(
    ("sharing", "loss", "reads"),
    [
        ("untied", "inverted", "features"),
        ("untied", "inverted", "logits"),
        ("partly", "inverted", "features"),
        ("tied", "minimax", "features"),
        ("tied", "confusion", "logits"),
    ],
)
def test_adda_step(parts, sharing, loss, reads):
    model, source, target = parts
    ours = copy.deepcopy(model.network)
    theirs = ours if sharing == "tied" else copy.deepcopy(ours)
    if sharing == "partly":
        theirs[1] = ours[1]
    settings = config.Adversarial(
        sharing=sharing,
        loss=loss,
        reads=reads,
        learning_rate=0.01,
        discriminator_rate=0.02,
        weight_decay=0,
        discriminator_widths=(6,),
    )
    method = Adda(model, source, target, settings)
    critic = copy.deepcopy(method.adversary.network)
    losses = run_steps(method)

    encoder_optimiser = torch.optim.Adam((ours if sharing == "tied" else ours[:5]).parameters(), 0.01, (0.5, 0.999))
    critic_optimiser = torch.optim.Adam(critic.parameters(), 0.02, (0.5, 0.999))
    depth = 5 if reads == "features" else 6
    for _ in range(2):
        on_source, on_target = theirs[:depth](source.images.x), ours[:depth](target.images.x)
        descend(
            discriminator_loss(critic(on_source.detach()).sigmoid(), critic(on_target.detach()).sigmoid()),
            critic_optimiser,
        )
        d_source, d_target = critic(on_source).sigmoid(), critic(on_target).sigmoid()
        alignment = {
            "inverted": -d_target.log().mean(),
            "minimax": -discriminator_loss(d_source, d_target),
            "confusion": -sum((d.log() / 2 + (1 - d).log() / 2).mean() for d in (d_source, d_target)) / 2,
        }[loss]
        task = 0 if sharing == "untied" else F.cross_entropy(theirs(source.images.x), source.images.labels)
        descend(task + alignment * (np.tanh(1.25) if sharing == "tied" else 1), encoder_optimiser)
    assert losses["alignment"] == pytest.approx(alignment.item(), abs=1e-5)
    assert_same(model.network, ours)
    assert_same(method.source_model.network, theirs)
    assert_same(method.adversary.network, critic)


def test_self_training_step(parts):
    model, source, target = parts
    twin = copy.deepcopy(model.network)
    twin[5].weight.data *= 4
    model.network.load_state_dict(twin.state_dict())
    xs, ys, xt = source.images.x, source.images.labels, target.images.x
    threshold = twin(xt).softmax(1).amax(1).median().item() - 1e-3
    settings = config.SelfTraining(learning_rate=0.01, weight_decay=0, smoothing=0, confidence=threshold)
    method = SelfTraining(model, source, target, settings)
    critic = copy.deepcopy(method.adversary.network)
    losses = run_steps(method)

    confidence, guesses = twin(xt).detach().softmax(1).max(1)
    shares = guesses.bincount(minlength=3) / 12 + 1e-4
    typical = torch.stack([confidence[guesses == c].mean().nan_to_num() for c in range(3)])
    thresholds = threshold * (1 - method.present * (1 - typical / typical.max()))
    optimiser, critic_optimiser = (
        torch.optim.Adam(twin.parameters(), 0.01),
        torch.optim.Adam(critic.parameters(), 1e-3, (0.5, 0.999)),
    )
    for _ in range(2):
        on_source, on_target, p = twin[:5](xs), twin[:5](xt), twin(xt).softmax(1)
        d_source, d_target = (critic(features.detach()).sigmoid()[:, 0] for features in (on_source, on_target))
        descend(-((3 * shares[ys] * d_source.log()).mean() + (1 - d_target).log().mean()) / 2, critic_optimiser)
        expected = {
            "task": F.cross_entropy(twin(xs), ys),
            "consistency": -(p.amax(1).log() * (p.amax(1) >= thresholds[p.argmax(1)])).mean(),
            "information": -(p * p.log()).sum(1).mean() + (p.mean(0) * (p.mean(0) / shares).log()).sum(),
            "alignment": -critic(on_target).sigmoid().log().mean(),
        }
        early = 0.3 * expected["information"] + 0.1 * expected["alignment"]
        descend(expected["task"] + expected["consistency"] + 0.5 * early, optimiser)
    assert {name: losses[name].item() for name in expected} == pytest.approx(
        {n: v.item() for n, v in expected.items()}, abs=1e-4
    )
    assert_same(model.network, twin)


@pytest.mark.parametrize(
    "counts",
    [[40] * 8, [80, 52, 34, 22, 14, 9, 6, 4], [60, 60, 0, 0, 0, 0, 0, 0]],
    ids=["even", "skewed", "two classes"],
)
def test_fitted_head_follows_shifted_clusters(counts):
    torch.manual_seed(0)
    centres, ys, yt = torch.randn(8, 24), torch.arange(320) % 8, torch.arange(8).repeat_interleave(torch.tensor(counts))
    source = centres[ys] + 0.5 * torch.randn(320, 24)
    target = (0.6 * centres + 0.5 * torch.randn(8, 24))[yt] + 0.6 * torch.randn(len(yt), 24)
    before, after = (
        (F.linear(target, *fit_head(source, ys, seen, 8)).argmax(1) == yt).float().mean()
        for seen in (target[:0], target)
    )
    assert before < 0.95 and after > before + 0.03


@pytest.mark.parametrize(("gate", "moves"), [(0.1, True), (0.99, False)])
def test_gate_stops_the_encoder_but_not_the_discriminator(parts, gate, moves):
    method = Adda(*parts, config.Adversarial(gate=gate))
    encoder, critic = (copy.deepcopy(layer.weight) for layer in (parts[0].network[1], method.adversary.network[0]))
    run_steps(method)
    assert torch.equal(parts[0].network[1].weight, encoder) != moves
    assert not torch.equal(method.adversary.network[0].weight, critic)


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("resnet18", num_classes=3),
        lambda: timm.create_model("vit_tiny_patch16_224", num_classes=3, img_size=64),
        lambda: timm.create_model("convnext_atto", num_classes=3),
        lambda: torchvision.models.mobilenet_v3_small(num_classes=3),
        lambda: torchvision.models.densenet121(num_classes=3),
    ],
)
def test_any_network_splits_and_folds_without_changing_its_answer(build):
    torch.manual_seed(0)
    model = Classifier(build(), Preprocessing(size=(64, 64), mean=(0.4,) * 3, std=(0.3,) * 3))
    x = torch.rand(3, 3, 64, 64)
    model.train()(x)
    expected, total = model.eval()(x), model.macs()
    model.freeze(total / 3)
    assert 2 / 3 * total <= model.frozen_macs < total
    torch.testing.assert_close(model.late(model.early(x))[1], expected, atol=1e-4, rtol=1e-3)

    untrained = copy.deepcopy(model)
    model.train().late(model.early(x))[1].sum().backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(model.early(x), untrained.early(x))
    fold_batch_norms(untrained, x[:1])
    torch.testing.assert_close(untrained(x), expected, atol=1e-4, rtol=1e-3)


@given(
    st.sets(st.sampled_from(FAMILIES)),
    st.sampled_from([1, 3]),
    st.integers(1, 5),
    st.integers(8, 20),
    st.integers(8, 20),
)
def test_augmented_images_keep_their_shape_and_range(families, channels, count, height, width):
    torch.manual_seed(0)
    x = torch.rand(count, channels, height, width)
    changed = augment(x, families)[0]
    assert changed.shape == x.shape and -1e-5 <= changed.min() <= changed.max() <= 1 + 1e-5
    assert families or torch.equal(changed, x)


@given(st.lists(st.integers(0, 4), min_size=1))
def test_turn_in_class(labels):
    assert turn_in_class(torch.tensor(labels)).tolist() == [
        labels[:index].count(label) for index, label in enumerate(labels)
    ]
