"""`remainder="drop"` leaves out no kind of sample more than another."""

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import size_table


def dropped_share(sizes, stage, world_size, epochs):
    """For each sample, the share of the epochs that lack it."""
    plans = [ws.plan_epoch(sizes, stage, world_size=world_size, epoch=epoch) for epoch in range(epochs)]
    assert len({len(plan) for plan in plans}) == 1
    assert all(plan.dropped == len(sizes) - len(plan.samples) for plan in plans)
    return 1 - sum(np.bincount(plan.samples, minlength=len(sizes)) for plan in plans) / epochs


def assert_even(dropped, lengths, epochs):
    fifths = np.array([part.mean() for part in np.array_split(dropped[np.argsort(lengths, kind="stable")], 5)])
    error = np.sqrt(dropped.mean() / (epochs * len(dropped) / 5))
    assert dropped.any() and np.abs(fifths - dropped.mean()).max() < 5 * error


@pytest.mark.parametrize("options", [{"budget": 2000}, {"budget": 2000, "sync": "shape"}, {"batch_size": 24}])
def test_length_buckets_drop_from_all_lengths(options):
    lengths = np.random.default_rng(0).lognormal(4, 0.8, 1500).clip(3, 900).astype(int)
    stage = ws.bucket_batched(ws.LengthBuckets(), remainder="drop", **options)
    dropped = dropped_share(ws.Sizes(length=lengths), stage, 4, 30)
    assert_even(dropped, lengths, 30)
    assert dropped.mean() < 1 / len(ws.plan_epoch(ws.Sizes(length=lengths), stage, world_size=4)) + 0.01


def test_on_gsm8k_the_shortest_are_seen_as_often_as_the_rest():
    sizes = size_table("text_gsm8k")
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=8192, remainder="drop")
    assert_even(dropped_share(sizes, stage, 8, 10), sizes.length, 10)


def test_tall_samples_that_move_to_longer_bands_keep_the_budget():
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 90, 400)
    sizes = ws.Sizes(np.where(lengths < 20, 8, 1), np.ones(400, int), lengths)
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=999, cost=lambda s: s.height * s.length, remainder="drop")
    for epoch in range(5):
        plan = ws.plan_epoch(sizes, stage, world_size=3, epoch=epoch)
        batches = [plan.batch(step, rank).indices for step in range(len(plan)) for rank in range(3)]
        assert max(len(rows) * sizes.height[rows].max() * lengths[rows].max() for rows in batches) <= 999


def test_a_small_bucket_whose_batch_fills_no_step_is_not_always_the_one_to_go():
    sizes = ws.Sizes(length=[5] * 64 + [50] * 4)
    stage = ws.bucket_batched(ws.LengthBuckets([10, 100]), batch_size=4, remainder="drop")
    dropped = dropped_share(sizes, stage, 4, 200)
    assert dropped[64:].mean() == pytest.approx(1 / 17, abs=0.05)


@pytest.mark.parametrize("stage", [ws.pack_batched(300, rows=8, remainder="drop"), ws.batched(64, remainder="drop")])
def test_the_other_rules(stage):
    lengths = np.random.default_rng(0).integers(3, 300, 700)
    assert_even(dropped_share(ws.Sizes(length=lengths), stage, 4, 20), lengths, 20)
