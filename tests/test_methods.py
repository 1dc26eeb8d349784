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

from cyca.data.dataset import Dataset, turn_in_class
from cyca.data.transforms import TRANSFORMS, augment
from cyca.engine.crop_loader import CropLoader
from cyca.engine.loaders import Loader
from cyca.engine.method import adam
from cyca.engine.stepper import Stepper
from cyca.methods.adda import Adda, Adversarial
from cyca.methods.appearance_losses import blemishes
from cyca.methods.ascent import Ascent, ascend
from cyca.methods.cyclegan import CycleGan, ImagePool, Translation
from cyca.methods.distillation import Distillation, MaskDistillation
from cyca.methods.head_fitting import fit_head
from cyca.methods.mada import Mada
from cyca.methods.mean_teacher import MeanTeacher
from cyca.methods.self_training import SelfTraining
from cyca.methods.shot import Shot
from cyca.methods.supervised import Supervised
from cyca.models.autoencoders import AutoEncoder
from cyca.models.base import Preprocessing
from cyca.models.classifier import Classifier
from cyca.models.folding import fold_batch_norms
from cyca.models.generators import GeneratorShape, build_generator
from cyca.models.tiny_convolutions import TinyConv2d
from cyca.runtime.distributed import Ranks
from cyca.tasks.classification.objective import ClassificationObjective
from cyca.tasks.segmentation.objective import SegmentationObjective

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

    def frequencies_of(self, indices):
        return None


@pytest.fixture
def parts():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3))
    model = Classifier(network, Preprocessing(size=(8, 8), mean=(0,), std=(1,)))
    return model, *(Loader(Fixed(seed), model, ClassificationObjective(), (), mixed=False) for seed in (0, 1))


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
    method = Supervised(model, source, Supervised.Settings(learning_rate=0.01, smoothing=0.1, weight_decay=0.5))
    losses, optimiser = run_steps(method), torch.optim.AdamW(twin.parameters(), 0.01, weight_decay=0.5)
    heads = []
    for _ in range(2):
        descend(loss := F.cross_entropy(twin(source.images.x), source.images.labels, label_smoothing=0.1), optimiser)
        heads.append(twin[5].weight.detach().clone())
    assert_same(model.network, twin)
    assert losses["task"] == pytest.approx(loss.item())
    torch.testing.assert_close(method.ema.network.network[5].weight, 0.1 * heads[0] + 0.9 * heads[1])


def test_shot_step(parts):
    model, source, target = parts
    twin, x = copy.deepcopy(model.network), target.images.x
    target.images.labels[:] = -1
    losses = run_steps(Shot(model, source, target, Shot.Settings(learning_rate=0.01, weight_decay=0)))

    def nearest(features, centroids):
        return F.cosine_similarity(features[:, None], centroids, dim=2).argmax(1)

    unit, optimiser = F.normalize(twin[:5](x)).detach(), torch.optim.Adam(twin[:5].parameters(), 0.01)
    first = nearest(unit, twin(x).softmax(1).T @ unit)
    centroids = torch.stack([unit[first == c].sum(0) for c in range(3)])
    for _ in range(2):
        p = twin(x).softmax(1)
        information = -(p * p.log()).sum(1).mean() + (p.mean(0) * p.mean(0).log()).sum()
        descend(information + 0.3 * F.cross_entropy(twin(x), nearest(twin[:5](x), centroids)), optimiser)
    assert losses["information"] == pytest.approx(information.item(), abs=1e-4)
    assert_same(model.network, twin)


def test_distillation_step(parts):
    model, source, target = parts
    twin, target.images.labels = copy.deepcopy(model.network), torch.arange(12) // 4
    run_steps(Distillation(model, source, target, Distillation.Settings(learning_rate=0.01, weight_decay=0)))
    x, y = (torch.cat([getattr(source.images, n)[:3], getattr(target.images, n)[3:]]) for n in ("x", "labels"))
    optimiser = torch.optim.Adam(twin.parameters(), 0.01)
    for _ in range(2):
        descend(F.cross_entropy(twin(x), y, label_smoothing=0.05), optimiser)
    assert_same(model.network, twin)


@pytest.mark.parametrize("shape", [(32, 8, 3, 3), (70, 40)])
def test_muon_step(shape):
    torch.manual_seed(0)
    head, weight = nn.Parameter(torch.ones(40, 40)), nn.Parameter(torch.randn(shape))
    optimiser, expected, momentum = adam([([head], 0.1), ([weight], 0.01)], 0.5, muon=0.6), weight.detach().clone(), 0
    for sound in True, False, True:
        gradient = torch.randn(shape) if sound else torch.full(shape, torch.nan)
        weight.grad, head.grad = 4 * gradient, torch.full_like(head, 4)
        optimiser.found_inf, optimiser.grad_scale = torch.tensor(float(not sound)), torch.tensor(4.0)
        optimiser.step()
        if sound:
            momentum = 0.9 * momentum + 0.1 * gradient
            u, s, vh = torch.linalg.svd((0.9 * momentum + 0.1 * gradient).flatten(1), full_matrices=False)
            s = s / s.norm()
            for _ in range(4):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            expected -= 0.01 * (0.6 * max(*u.shape, *vh.shape) ** 0.5 * (u * s @ vh).view(shape) + 0.5 * expected)
    torch.testing.assert_close(weight.detach(), expected, atol=1e-4, rtol=0)
    assert head[0, 0].item() == pytest.approx((0.95 - 0.1) * 0.95 - 0.1)  # two steps of AdamW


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
    settings = Adversarial(
        sharing=sharing,
        loss=loss,
        reads=reads,
        learning_rate=0.01,
        discriminator_rate=0.02,
        weight_decay=0,
        discriminator_widths=(6,),
    )
    method = Adda(model, source, target, settings)
    discriminator = copy.deepcopy(method.discriminator.network)
    losses = run_steps(method)

    encoder_optimiser = torch.optim.Adam((ours if sharing == "tied" else ours[:5]).parameters(), 0.01, (0.5, 0.999))
    discriminator_optimiser = torch.optim.Adam(discriminator.parameters(), 0.02, (0.5, 0.999))
    depth = 5 if reads == "features" else 6
    for _ in range(2):
        on_source, on_target = theirs[:depth](source.images.x), ours[:depth](target.images.x)
        descend(
            discriminator_loss(
                discriminator(on_source.detach()).sigmoid(), discriminator(on_target.detach()).sigmoid()
            ),
            discriminator_optimiser,
        )
        d_source, d_target = discriminator(on_source).sigmoid(), discriminator(on_target).sigmoid()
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
    assert_same(method.discriminator.network, discriminator)


@pytest.mark.parametrize(("labelled", "task_weight"), [(0, 1), (5, 0.5)], ids=["with a source", "with few labels"])
def test_self_training_step(parts, monkeypatch, labelled, task_weight):
    model, source, target = parts
    target.images.labels[labelled:] = -1
    views = {"clean": lambda x: x, "weak": lambda x: 0.9 * x, "strong": lambda x: x.flip(3)}
    monkeypatch.setattr(Loader, "pixels", lambda _, x, labels, view: (views[view](x), labels))
    monkeypatch.setattr("cyca.methods.self_training.cohesion", lambda *_: torch.tensor([0.2, 0.575, 0.9]))
    present, known = torch.tensor([0, 0.5, 1]), target.images.labels >= 0
    twin = copy.deepcopy(model.network)
    twin[5].weight.data *= 4
    model.network.load_state_dict(twin.state_dict())
    xs, ys, xt = source.images.x, source.images.labels, target.images.x
    threshold = twin(xt).softmax(1).amax(1).median().item() - 1e-3
    settings = SelfTraining.Settings(learning_rate=0.01, weight_decay=0, smoothing=0, confidence=threshold)
    method = SelfTraining(model, source, target, settings.model_copy(update={"source_fades": task_weight < 1}))
    discriminator = copy.deepcopy(method.discriminator.network)
    losses = run_steps(method)

    confidence, pseudo_labels = twin(xt).detach().softmax(1).max(1)
    frequencies = pseudo_labels.bincount(minlength=3) / 12 + 1e-4
    typical = torch.stack([confidence[pseudo_labels == c].mean().nan_to_num() for c in range(3)])
    thresholds = threshold * (1 - present * (1 - typical / typical.max()))
    optimiser, discriminator_optimiser = (
        torch.optim.Adam(twin.parameters(), 0.01),
        torch.optim.Adam(discriminator.parameters(), 1e-3, (0.5, 0.999)),
    )
    for _ in range(2):
        strong_xs, weak, strong = xs.flip(3), 0.9 * xt, xt.flip(3)
        on_source, on_target, p = twin[:5](strong_xs), twin[:5](weak), twin(weak).softmax(1)
        agreement = twin(strong).softmax(1).gather(1, target.images.labels.where(known, p.argmax(1))[:, None])[:, 0]
        d_source, d_target = (discriminator(features.detach()).sigmoid()[:, 0] for features in (on_source, on_target))
        descend(
            -((3 * frequencies[ys] * d_source.log()).mean() + (1 - d_target).log().mean()) / 2, discriminator_optimiser
        )
        expected = {
            "task": F.cross_entropy(twin(strong_xs), ys),
            "consistency": -(agreement.log() * (known | (p.amax(1) >= thresholds[p.argmax(1)]))).mean(),
            "information": -(p * p.log()).sum(1).mean() + (p.mean(0) * (p.mean(0) / frequencies).log()).sum(),
            "alignment": -discriminator(on_target).sigmoid().log().mean(),
        }
        early = 0.3 * expected["information"] + 0.1 * expected["alignment"]
        descend(task_weight * expected["task"] + expected["consistency"] + 0.5 * early, optimiser)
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
    method = Adda(*parts, Adversarial(gate=gate))
    encoder, discriminator = (
        copy.deepcopy(layer.weight) for layer in (parts[0].network[1], method.discriminator.network[0])
    )
    run_steps(method)
    assert torch.equal(parts[0].network[1].weight, encoder) != moves
    assert not torch.equal(method.discriminator.network[0].weight, discriminator)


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
    torch.testing.assert_close(model.trained_forward(model.frozen_forward(x))[1], expected, atol=1e-4, rtol=1e-3)

    untrained = copy.deepcopy(model)
    model.train().trained_forward(model.frozen_forward(x))[1].sum().backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(model.frozen_forward(x), untrained.frozen_forward(x))
    fold_batch_norms(untrained, x[:1])
    torch.testing.assert_close(untrained(x), expected, atol=1e-4, rtol=1e-3)


@given(
    st.sets(st.sampled_from(TRANSFORMS)),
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


def test_segmentation_loss_weighs_classes_and_never_blends_ids():
    logits, labels = torch.randn(2, 3, 4, 4), torch.tensor([0, 0, 0, 2, 255])[torch.randint(5, (2, 4, 4))].byte()
    weights = torch.tensor([((labels == c).float().mean() + 1e-3) ** -0.5 for c in range(3)])
    expected = F.cross_entropy(logits, labels.long(), weights, ignore_index=255)
    larger = labels.repeat_interleave(3, 1).repeat_interleave(3, 2)
    torch.testing.assert_close(SegmentationObjective().loss(logits, larger, balance=0.5), expected)
    assert SegmentationObjective().loss(logits, torch.full_like(labels, 255)) == 0
    assert set(SegmentationObjective().follow(labels, torch.rand(2, 9, 9, 2) * 2 - 1).unique().tolist()) <= {0, 2, 255}


class PerPixel(Classifier):
    def trained_forward(self, x):
        return x, self.network(x)

    @property
    def head(self):
        return self.network


def test_mask_distillation_step():
    torch.manual_seed(0)
    model = PerPixel(nn.Conv2d(1, 3, 3, padding=1), Preprocessing(size=(8, 8), mean=(0,), std=(1,)))
    source, target = (Loader(Fixed(seed), model, SegmentationObjective(), (), mixed=False) for seed in (0, 1))
    for images in source.images, target.images:
        images.labels = torch.where(images.x[:, 0] < 0.2, 255, (images.x[:, 0] * 3).long()).byte()
        images.classes_of = lambda indices: indices % 3
    twin, quarter = copy.deepcopy(model.network), len(target.images.x) // 4
    settings = MaskDistillation.Settings(learning_rate=0.01, weight_decay=0, smoothing=0, balance=0, mixing=1)
    run_steps(MaskDistillation(model, source, target, settings))
    x = torch.cat([source.images.x[:quarter], target.images.x[quarter:]])
    y = torch.cat([source.images.labels[:quarter], target.images.labels[quarter:]]).long()
    optimiser, pasted = torch.optim.Adam(twin.parameters(), 0.01), y.roll(1, 0) != 255
    x, y = x.roll(1, 0).where(pasted[:, None], x), y.roll(1, 0).where(pasted, y)
    for _ in range(2):
        descend(F.cross_entropy(twin(x), y, ignore_index=255), optimiser)
    assert_same(model.network, twin)


def test_mean_teacher_step():
    torch.manual_seed(0)
    model = PerPixel(nn.Conv2d(1, 3, 3, padding=1), Preprocessing(size=(8, 8), mean=(0,), std=(1,)))
    source, target = (Loader(Fixed(seed), model, SegmentationObjective(), (), mixed=False) for seed in (0, 1))
    xs, xt = source.images.x, target.images.x
    ys = source.images.labels = torch.where(xs[:, 0] < 0.2, 255, (xs[:, 0] * 6).long()).byte()
    source.images.classes_of = lambda indices: indices % 3
    twin, teacher = copy.deepcopy(model.network), copy.deepcopy(model.network)
    settings = MeanTeacher.Settings(
        learning_rate=0.01,
        weight_decay=0,
        smoothing=0,
        balance=0,
        target_balance=0,
        alignment=0,
        matching=0,
        mixing=1,
        consistency=0.7,
    )
    run_steps(MeanTeacher(model, source, target, settings))
    optimiser, pasted = torch.optim.Adam(twin.parameters(), 0.01), ys != 255
    for _ in range(2):
        mixed, labels = torch.where(pasted[:, None], xs, xt), torch.where(pasted, ys, teacher(xt).argmax(1))
        descend(
            F.cross_entropy(twin(xs), ys.long(), ignore_index=255) + 0.7 * F.cross_entropy(twin(mixed), labels),
            optimiser,
        )
        teacher.load_state_dict(twin.state_dict())  # after its first step the average is the model
    assert_same(model.network, twin)


@pytest.mark.parametrize(
    "weights", [{"identity": 5}, {"identity": 0, "cycle": 1, "semantic": 1.5}], ids=["cyclegan", "cycada"]
)
def test_cycle_gan_step(weights):
    torch.manual_seed(0)
    loaders = [
        CropLoader(Dataset.holding(torch.rand(12, 3, 16, 16), torch.zeros(12).long()), (16, 16), 12, 0) for _ in "st"
    ]
    generators = [build_generator(GeneratorShape(width=2, depth=1)).initialise(seed) for seed in (0, 1)]
    labeler = nn.Sequential(nn.Flatten(), nn.Linear(768, 4)).requires_grad_(False) if "semantic" in weights else None
    settings = Translation(critic_width=2, pool=0, **weights)
    method = CycleGan(generators, loaders, settings, labeler, 1, CPU.device)
    (g_st, g_ts), (d_t, d_s) = twins = copy.deepcopy(method.generators), copy.deepcopy(method.discriminators)
    losses = run_steps(method, 1)

    xs, xt = (loader.pixels * 2 - 1 for loader in loaders)
    fake_t, fake_s = g_st(xs), g_ts(xt)
    loss = (d_t(fake_t) - 1).square().mean() + (d_s(fake_s) - 1).square().mean()
    loss += settings.cycle * ((g_ts(fake_t) - xs).abs().mean() + (g_st(fake_s) - xt).abs().mean())
    loss += settings.identity * ((g_st(xt) - xt).abs().mean() + (g_ts(xs) - xs).abs().mean())
    if labeler:
        loss += 1.5 * sum(
            F.cross_entropy(labeler(made), labeler(x).argmax(1)) for made, x in ((fake_t, xs), (fake_s, xt))
        )
    pairs = (d_t, xt, fake_t), (d_s, xs, fake_s)
    verdict = sum(((d(real) - 1).square().mean() + d(fake.detach()).square().mean()) / 2 for d, real, fake in pairs)
    assert losses["discriminator"] == pytest.approx(verdict.item(), rel=1e-4)
    for total, twin, ours in zip((loss, verdict), twins, (method.generators, method.discriminators), strict=True):
        names, before = zip(
            *((name, one) for name, one in twin.named_parameters() if name.endswith("weight")), strict=True
        )
        for name, start, slope in zip(names, before, torch.autograd.grad(total, before), strict=True):
            torch.testing.assert_close(
                ours.get_parameter(name).grad, slope, atol=2e-3 * slope.abs().max().item(), rtol=1e-2
            )
            assert (ours.get_parameter(name) - start).abs().max().item() == pytest.approx(2e-4, rel=0.05)


def test_pool_fills_and_then_swaps_half():
    torch.manual_seed(0)
    pool, returned = ImagePool(10, torch.zeros(1), torch.zeros(1).byte()), []
    for batch in torch.arange(200.0).view(-1, 2, 1):
        images, maps = pool(batch, batch.byte())
        assert images.equal(maps.float())
        returned += images.flatten().tolist()
    assert returned[:10] == list(range(10)) and 0.35 < np.mean(np.arange(10, 200) != returned[10:]) < 0.65
    assert sorted(returned[10:] + pool.images.flatten().tolist()) == list(range(200))


@pytest.mark.parametrize("relaxation", ["paper", "code"])
def test_ascent_follows_the_objective_whatever_the_batch(relaxation):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 6), nn.Tanh(), nn.Linear(6, 3))
    model = Classifier(network, Preprocessing(size=(32, 32), mean=(0,) * 3, std=(1,) * 3))
    autoencoder, start, labels = AutoEncoder(3, (32, 32)), torch.rand(32, 3, 32, 32), torch.arange(32) % 3
    x, settings = start, Ascent(ascent_steps=3, alpha=40, beta=500, gamma=7, relaxation=relaxation)
    for _ in range(3):
        x = x.detach().requires_grad_()
        relax = F.mse_loss(autoencoder(x)[0], x if relaxation == "paper" else autoencoder(start)[0])
        objective = (
            F.cross_entropy(network(x), labels) - 40 * F.mse_loss(network[:3](x), network[:3](start)) + 500 * relax
        )
        x = (x + 7 * torch.autograd.grad(objective, x)[0]).clamp(0, 1)
    assert (x - start).abs().max() > 1e-3
    for count in 32, 1:
        found = ascend(start[:count], labels[:count], model, ClassificationObjective(), settings, autoencoder)
        torch.testing.assert_close(found, x[:count], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("second_order", "meta_test"), [(True, "sum"), (False, "mean")])
def test_mada_step(parts, second_order, meta_test):
    model, source, made = parts
    settings = Mada.Settings(meta_rate=0.8, smoothing=0, second_order=second_order, meta_test=meta_test, domains=2)
    method, theta = Mada(model, source, settings), [one.detach().clone().requires_grad_() for one in model.parameters()]
    method.made.fill_(2), method.images[:12].copy_(made.images.x), method.labels[:12].copy_(made.images.labels)
    run_steps(method, 1)

    def loss(theta, x):
        hidden = F.linear(F.linear(x.flatten(1), *theta[:2]).tanh(), *theta[2:4]).tanh()
        return F.cross_entropy(F.linear(hidden, *theta[4:]), source.images.labels)

    slopes = torch.autograd.grad(loss(theta, source.images.x), theta, create_graph=second_order)
    tested = loss([one - 0.8 * slope for one, slope in zip(theta, slopes, strict=True)], made.images.x.half().float())
    total = (
        loss(theta, source.images.x) + 2 * tested if meta_test == "sum" else (loss(theta, source.images.x) + tested) / 2
    )
    torch.testing.assert_close([one.grad for one in model.parameters()], list(torch.autograd.grad(total, theta)))


def test_a_glow_is_a_blemish_and_a_change_of_tone_is_none():
    x = torch.linspace(-0.2, 0.8, 48).expand(1, 3, 48, 48)
    glow = x - 1.5 * (x - 0.4).relu()  # turns back, though nowhere steeper than the input
    assert blemishes(x, 0.5 * x + 0.1) == 0 and blemishes(x, glow) > 0.005


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 5), st.integers(1, 5))
def test_tiny_convolutions_and_their_gradients_match_plain_ones(height, width, inputs, outputs):
    torch.manual_seed(0)
    layer, x = TinyConv2d(inputs, outputs, 3, 1, 1, bias=False), torch.randn(16, inputs, height, width).requires_grad_()
    ours, plain = layer(x), F.conv2d(x, layer.weight, padding=1)
    assert type(ours.grad_fn) is not type(plain.grad_fn)
    found, wanted = ([y, *torch.autograd.grad(y.square().sum(), [x, layer.weight])] for y in (ours, plain))
    for one, other in zip(found, wanted, strict=True):
        assert (one - other).abs().max() < 1e-4 * other.abs().max()
