"""Both sides of each of the guard's rules, on evidence that is built by hand."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from cyca.selection import referees
from cyca.selection.evidence import Evidence
from cyca.selection.guard import decide
from cyca.tasks import classification, segmentation

TRUTH = torch.arange(300) % 3


def clusters(seed, offset=0.0):
    return 4 * F.one_hot(TRUTH, 12) + offset + torch.randn(300, 12, generator=torch.Generator().manual_seed(seed))


def side(labels, source_score=0.95):
    return Evidence(source_score, TRUTH, clusters(0), clusters(1, offset=3), F.one_hot(labels, 3).float())


def spoilt(count, first=0):
    labels = TRUTH.clone()
    labels[first : first + count] = (labels[first : first + count] + 1) % 3
    return labels


def decision(old, new, pixel_labels=(), tied=True):
    task = segmentation.TASK if pixel_labels else classification.TASK
    return decide(task.referee, old, new, list(pixel_labels), tied)[:2]


@given(st.integers(0, 90), st.integers(0, 90), st.booleans())
def test_the_model_with_fewer_mistakes_is_chosen(before, after, segments):
    improved = decision(side(spoilt(before)), side(spoilt(after, 200)), [TRUTH] * segments)[0]
    if after > before + 10:
        assert not improved
    if after < before - 10 - segments * (before + after) / 8:  # a segmenter needs more of a lead, the more it changed
        assert improved


def test_changes_that_gain_nothing_are_no_evidence():
    improved, reason = decision(side(spoilt(30)), side(spoilt(32, 200)))
    assert not improved and "no evidence" in reason and "look-alike" in reason


def test_a_class_that_swallows_its_neighbour_is_turned_down_though_look_alikes_agree_more():
    swallowed = torch.where(TRUTH == 2, 1, TRUTH)
    wavering = torch.where(torch.arange(300) % 2 == 0, swallowed, TRUTH)
    improved, reason, figures = decide(classification.TASK.referee, side(wavering), side(swallowed), [], True)
    assert not improved and "source's labels" in reason and figures["lead_by_neighbours"] > 0
    assert decision(side(wavering), side(TRUTH))[0]


@pytest.mark.parametrize(("tied", "passes", "fails"), [(True, 0.6, 0.55), (False, 0.42, 0.37)])
def test_a_collapse_on_the_source_rules_a_model_out_and_an_untied_encoder_may_lose_more(tied, passes, fails):
    assert decision(side(spoilt(60)), side(TRUTH, passes), tied=tied)[0]
    assert "collapsed" in decision(side(spoilt(60)), side(TRUTH, fails), tied=tied)[1]


def test_a_target_that_goes_to_one_class_is_a_collapse_unless_it_began_so():
    one = torch.zeros_like(TRUTH)
    assert "went to one class" in decision(side(TRUTH), side(one), [one])[1]
    assert decision(side(torch.where(torch.arange(300) < 30, TRUTH, 0)), side(one), [one])[0]


def test_a_model_that_changes_no_prediction_is_not_handed_back():
    assert decision(side(TRUTH), side(TRUTH)) == (False, "Adapting changed no prediction on the target.")
    assert decision(side(spoilt(3)), side(TRUTH))[0]


def test_a_segmenter_may_lose_a_little_on_the_source():
    old, new = side(spoilt(60)), side(TRUTH)
    assert decision(old, replace(new, source_score=0.92), [TRUTH])[0]
    assert "looks harmful" in decision(old, replace(new, source_score=0.90), [TRUTH])[1]


def test_a_segmenter_that_changes_much_needs_more_than_a_slight_lead():
    improved, reason = decision(side(spoilt(60)), side(spoilt(57, 200)), [TRUTH])
    assert not improved and "only" in reason and "ahead" in reason
    assert decision(side(spoilt(60)), side(spoilt(57)), [TRUTH])[0]


@pytest.mark.parametrize(
    ("by_neighbours", "by_source", "passes"), [(-0.004, 0.01, True), (-0.006, 0.01, False), (0.01, -0.001, False)]
)
def test_a_tie_among_look_alikes_leaves_it_to_the_source_labels(by_neighbours, by_source, passes, monkeypatch):
    leads = {"lead_by_neighbours": by_neighbours, "lead_by_source": by_source}
    monkeypatch.setattr("cyca.tasks.classification.referee._image_leads", lambda *_: leads)
    assert decision(side(spoilt(30)), side(TRUTH))[0] == passes


def test_colour_settles_pixels_that_the_backbone_confuses_on_the_target():
    noise = torch.randn(3, 300, 12, generator=torch.Generator().manual_seed(0))
    shape, hue = F.one_hot(TRUTH, 12).float(), TRUTH[:, None] + 0.1 * noise[2, :, :1]
    source, target = [6 * shape + noise[0], noise[2, :, 1:2]], [1.5 * shape + noise[1], hue]
    first, refitted = ((one == TRUTH).float().mean() for one in referees.pixel_labels(source, TRUTH, target, 3))
    assert first < 0.85 and refitted > 0.95
