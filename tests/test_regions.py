"""The parts of a segmenter's teachers: cleaning masks, finding the scale, and the overlap to expect."""

import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from cyca.models.base import Preprocessing
from cyca.models.checkpoints.format import load_own_model
from cyca.selection.overlap import estimate_miou, expected_miou
from cyca.stages.estimate_masks import is_clear_gain
from cyca.teachers import frames as labelling
from cyca.teachers import regions
from cyca.teachers.regions import Frame, Regions
from cyca.teachers.witnesses import Witness, renormalised


def one_hot(mask, classes=3):
    return F.one_hot(mask.long(), classes).movedim(-1, 1).float()


def frames_of(truth, said):
    """Features and colours that follow the `truth`, under a model that has `said` something else."""
    torch.manual_seed(0)
    cells = F.avg_pool2d(one_hot(truth), 8)
    return [
        Frame(
            0.85 * one_hot(said) + 0.05,
            cells + 0.1 * torch.randn_like(cells),
            one_hot(truth) / 2 + torch.rand(1, 3, 64, 64) / 4,
        )
        for _ in range(4)
    ]


def test_cleaning_mends_a_wrong_patch_and_leaves_thin_things_and_borders_to_the_model():
    truth = (torch.arange(64) >= 32).expand(1, 64, 64).long()
    said = truth.clone()
    said[:, 4:20, 8:20], said[:, 48:, 32], said[:, 34] = 1, 0, 2
    frames = frames_of(truth, said)
    cleaned, trusted = (one.argmax(1) for one in Regions(frames)(frames[0]))
    assert (trusted != truth)[:, :30].sum() < 0.2 * 16 * 12 and trusted[:, 30:].equal(said[:, 30:])
    assert cleaned[:, 34].eq(2).all()


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(("doubt", "is_cleaned"), [(0.02, False), (0.2, True)])
def test_a_model_whose_doubts_lie_at_borders_alone_is_not_overruled(doubt, is_cleaned, smoothing):
    """It sees a patch that the features do not."""
    truth = (torch.arange(64) >= 36).expand(1, 64, 64).long()
    said = truth.clone()
    said[:, 8:24, 8:16] = 1
    doubts = torch.full([64, 64], doubt)
    doubts[:, 32:40], doubts[56:, :32] = 0.4, 0
    shares = (1 - smoothing) * torch.lerp(one_hot(said, 2), 1 - one_hot(said, 2), doubts) + smoothing / 2
    frames = [frame._replace(shares=shares) for frame in frames_of(truth, said)]
    assert Regions(frames)(frames[0])[1].argmax(1).equal(said) != is_cleaned


def test_a_witness_whose_steady_errors_hold_up_does_not_displace_the_model():
    """The ground is of two kinds. The rival takes one of them for the box, and the model only slips here and there."""
    torch.manual_seed(0)
    kinds = (torch.arange(64) // 24).expand(1, 64, 64)
    cells = F.avg_pool2d(torch.tensor([[0.0, 1.5], [0, 0], [4, 0]])[kinds].movedim(-1, 1), 8)
    slips = F.interpolate((torch.rand(1, 1, 8, 8) < 0.04).float(), 64)[:, 0].bool()
    said = {"model": (kinds == 2) ^ slips, "rival": kinds != 1}
    preprocessing = Preprocessing(size=(64, 64), mean=(0,), std=(1,))
    witnesses = [Witness(name, lambda x, mask=mask: 3 * one_hot(mask, 2), preprocessing) for name, mask in said.items()]
    best = labelling._best_of(witnesses, lambda x: cells + 0.5 * torch.randn_like(cells), torch.rand(6, 1, 64, 64))
    assert best.name == "model"


def test_new_batch_statistics_are_not_tried_on_a_decoder_alone():
    model = load_own_model(ROOT / "tests/formats/segmenter-v1.safetensors").network
    x = torch.rand(4, 3, *model.preprocessing.size)
    assert len(renormalised(model, x)) == 1
    model.freeze(0)
    assert renormalised(model, x) == []


def test_the_colours_gaussians_are_the_classes_own():
    torch.manual_seed(0)
    image, labels = torch.randn(1, 3, 20, 10), torch.arange(200) % 2
    colours = image[0].flatten(1).T
    colours[labels == 1] = colours[labels == 1] @ torch.randn(3, 3) + 1
    found, ridge = (
        regions._gaussians(colours, labels, 2) @ regions._products(image),
        regions.COLOUR_RIDGE * torch.eye(3),
    )
    for row, own in zip(found, (colours[labels == 0], colours[labels == 1]), strict=True):
        wanted = torch.distributions.MultivariateNormal(own.mean(0), own.T.cov() + ridge).log_prob(colours)
        torch.testing.assert_close(row - row[0], wanted - wanted[0], atol=1e-2, rtol=1e-3)


@settings(max_examples=10)
@given(st.integers(2, 6), st.sampled_from([1, 3]), st.integers(1, 20), st.sampled_from([0, 1, 50]))
def test_cleaning_gives_probabilities_and_the_estimate_lies_in_its_interval(classes, channels, side, spread):
    torch.manual_seed(side)
    shares, features = (spread * torch.randn(1, classes, side, 9)).softmax(1), spread * torch.randn(1, 5, 8, 8)
    frame = Frame(shares, features, torch.rand(1, channels, 30, 20) * bool(spread))
    for one in Regions([frame, frame])(frame):
        assert one.min() > -1e-5 and one.sum(1).allclose(torch.ones(1, side, 9), atol=1e-4)
        score, low, high = estimate_miou(one, shares.argmax(1), torch.rand(classes))
        assert 0 <= low <= score <= high <= 1 + 1e-6


def test_a_class_that_no_teacher_checks_is_estimated_lower():
    truth = torch.tensor([[[0, 0, 1, 1]]])
    checked, thin = (estimate_miou(0.8 * one_hot(truth, 2) + 0.1, truth, torch.tensor([1.0, say])) for say in (1, 0))
    iou = 1.8 / 2.2
    assert checked.score == pytest.approx(iou / (iou + 0.75 * (1 - iou)))
    assert 2 * thin.score - checked.score == pytest.approx(iou / (iou + 0.75 * 2.4 * (1 - iou)))


def test_slips_along_the_borders_of_a_given_mask_correct_nothing_and_a_mix_up_does():
    said = (torch.arange(60) // 20).expand(1, 60, 60)
    slipped, mixed_up = said.clone(), said.clamp(max=1)
    slipped[..., 20:22] = 0
    torch.testing.assert_close(regions._corrections(one_hot(said), slipped), torch.eye(3))
    assert regions._corrections(one_hot(said), mixed_up)[2, 1] > 0.49


def test_a_poor_model_must_gain_more_points_than_a_good_one():
    assert [is_clear_gain(old, old + 0.02) for old in (0.5, 0.85)] == [False, True] and not is_clear_gain(0.98, 0.984)


def test_the_expected_overlap_is_the_true_one_where_the_teachers_are_sure():
    truth, masks = torch.tensor([[[0, 0, 1, 1]]]), torch.tensor([[[0, 1, 1, 1]]])
    assert expected_miou(one_hot(truth), masks) == pytest.approx((1 / 2 + 2 / 3) / 2)


@pytest.mark.parametrize(("period", "scale"), [(16, 1), (23, 0.7), (32, 0.5), (9, 1.75)])
def test_a_witness_finds_the_scale_that_it_knows(period, scale):
    def network(x):  # as sure of each stripe as the stripes' period is near 16
        spectrum = torch.fft.rfft(x[..., 0, :].diff(), 512).abs()
        found = 512 / spectrum.argmax(-1).clamp(min=1)
        return torch.cat([x - 0.5, 0.5 - x], 1) * 4 / (1 + 4 * (found / 16).log().abs())[..., None, None]

    stripes = ((torch.arange(128) * (2 * torch.pi / period)).sin() > 0).float().expand(1, 1, 128, 128)
    witness = Witness("", network, Preprocessing(size=(128, 128), mean=(0,), std=(1,))).scaled_to(stripes)
    assert witness.scale == scale and (witness.shares(stripes)[0].argmin(1) == stripes[0]).float().mean() > 0.9
