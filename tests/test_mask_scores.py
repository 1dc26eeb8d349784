"""Dice and boundary F1."""

import numpy as np
import pytest
from helpers import ROOT, cyca, report, scenes
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cyca.tasks.segmentation.scores import boundary_counts, more_scores

CKPT = ROOT / "tests/formats/segmenter-v1.safetensors"


def test_dice_by_hand():
    confusion = np.array([[6, 2, 0], [1, 3, 0], [0, 0, 0]])
    scores = more_scores(confusion, np.zeros((3, 4), int), ["a", "b", "absent"])
    assert scores["dice"] == pytest.approx({"a": 12 / 15, "b": 6 / 9}) and scores["mean_dice"] == pytest.approx(11 / 15)
    assert scores["boundary_f1"] == {} and scores["mean_boundary_f1"] is None


def test_boundary_f1_by_hand():
    """A line one pixel wide is found two columns off, and a false one far away. Only its near flank is in reach."""
    truth, found = np.zeros((2, 4, 16), np.uint8)
    truth[:, 3] = found[:, 5] = found[:, 12] = 1
    counts = boundary_counts(truth, found, 2)
    # The ground's boundary is columns 2 and 4 against 4, 6, 11 and 13.
    assert counts.tolist() == [[8, 8, 16, 8], [4, 4, 8, 4]]
    assert more_scores(np.eye(2), counts, ["ground", "line"])["boundary_f1"] == pytest.approx(
        {"ground": 2 / 3, "line": 2 / 3}
    )
    assert boundary_counts(truth, np.roll(truth, 3, 1), 2).tolist() == [[8, 4, 8, 4], [4, 0, 4, 0]]


def boundary_of(mask, value):
    padded = np.pad(mask, 1, "edge")
    around = np.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])
    return np.argwhere((mask == value) & (around != value).any(0))


@given(arrays(np.uint8, st.tuples(st.just(2), st.integers(1, 9), st.integers(1, 9)), elements=st.integers(0, 3)))
def test_counts_match_a_search_of_all_pairs(masks):
    truth, found = np.where(masks[0] == 3, 255, masks[0]), masks[1] % 3
    for value, counts in enumerate(boundary_counts(truth, found, 3).tolist()):
        true, predicted = boundary_of(truth, value), boundary_of(np.where(truth == 255, 255, found), value)
        near = ((true[:, None] - predicted) ** 2).sum(2) <= 4
        assert counts == [len(true), near.any(1).sum(), len(predicted), near.any(0).sum()]


def test_eval_gives_both_and_its_shards_add_up():
    command = "eval", "--ckpt", CKPT, "--src", scenes("src", 5)
    whole, *shards = (report(*command, *shard) for shard in ((), ("--shard", "0/2"), ("--shard", "1/2")))
    assert whole["dice"] == pytest.approx({name: 2 * iou / (1 + iou) for name, iou in whole["per_class"].items()})
    assert np.add(*(shard["boundary_counts"] for shard in shards)).tolist() == whole["boundary_counts"]
    assert 0 < whole["mean_boundary_f1"] <= 1
    row = "  ".join(f"{whole[name]['box']:.3f}" for name in ("per_class", "dice", "boundary_f1"))
    assert f"box     {row}" in cyca(*command).stdout
