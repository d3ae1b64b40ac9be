"""Sorts a dataset into pools: sets of samples that may share a batch, each with one batch size."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..core.cost import Capacity
from ..core.shape import Array, Shape, Sizes
from .buckets.assign import assign_all, measures
from .buckets.length import LengthBuckets
from .rule import BucketRule

# A band of lengths holds at least this many steps and batches, so that batch-mates change between epochs.
_BAND_STEPS, _BAND_BATCHES = 2, 16
# A band takes in all lengths this close to its longest. That costs next to no padding, and keeps the
# bands of a large dataset few, so that a batch's samples lie near each other in the shards.
_BAND_WIDTH = 0.01
# Outliers are too few, within this share of the longest, to give each batch of a band one. They would make
# some ranks wait, so they get batches of their own, which share steps with others of like cost.
_OUTLIER_GAP = 0.25


@dataclass
class Pools:
    labels: Array  # each sample's pool; -1 for one left out
    shapes: list[Shape]  # for lengths, the longest that a batch of the pool can be
    batch_sizes: list[int]
    refused: dict[int, str]  # why each sample was left out

    def counts(self) -> Array:
        return np.bincount(self.labels + 1, minlength=len(self.shapes) + 1)[1:]


def make_pools(sizes: Sizes, rule: BucketRule, world_size: int, rng: np.random.Generator) -> Pools:
    """The pools of an epoch. Their counts never depend on `rng`."""
    sizes.require(measures(rule.buckets), type(rule.buckets).__name__)
    valid = sizes.valid()
    if not valid.any():
        pools = Pools(np.empty(0, np.int32), [], [], {})
    elif isinstance(rule.buckets, LengthBuckets):
        pools = _by_length(sizes.columns()[2][valid], rule, rule.buckets, world_size)
    else:
        pools = _by_shape(sizes if valid.all() else sizes.take(valid), rule, rng)
    if not valid.all():
        rows, labels = np.flatnonzero(valid), np.full(len(sizes), -1, np.int32)
        labels[rows] = pools.labels
        refused = {int(rows[row]): reason for row, reason in pools.refused.items()}
        for row in np.flatnonzero(~valid).tolist():
            refused[row] = "has a size that is not a number above zero; remove it"
        pools.labels, pools.refused = labels, refused
    return pools


def _by_shape(sizes: Sizes, rule: BucketRule, rng: np.random.Generator) -> Pools:
    labels, shapes, refused = assign_all(rule.buckets, sizes, rng)
    pools = Pools(labels, shapes, [rule.capacity.count(shape) for shape in shapes], refused)
    for label, shape in enumerate(shapes):
        if not pools.batch_sizes[label]:
            rows = np.flatnonzero(labels == label)
            refused.update(dict.fromkeys(rows.tolist(), rule.capacity.over_budget(shape)))
            labels[rows], pools.batch_sizes[label] = -1, 1
    return pools


def _by_length(lengths: Array, rule: BucketRule, buckets: LengthBuckets, world_size: int) -> Pools:
    pools = Pools(np.full(len(lengths), -1, np.int32), [], [], {})
    order = np.argsort(lengths, kind="stable")
    rising = lengths[order]

    def count_at(place: int) -> int:
        return buckets.count(rising[place].item(), rule.capacity)

    stop = len(rising)
    while stop and not count_at(stop - 1):
        stop -= 1
        pools.refused[int(order[stop])] = rule.capacity.over_budget(buckets.padded(rising[stop].item()))
    least = _least_band_steps(rising[:stop], rule.capacity, buckets, world_size)
    while stop:
        longest, size = rising[stop - 1].item(), count_at(stop - 1)
        if buckets.boundaries is not None:
            label = buckets.label(longest)
            start = int(rising.searchsorted(buckets.boundaries[label - 1], "right")) if label else 0
        else:
            start = stop - _band(rising[:stop], size, least, rule, world_size)
        pools.labels[order[start:stop]] = len(pools.shapes)
        pools.shapes.append(buckets.padded(longest))
        pools.batch_sizes.append(size)
        stop = start
    return pools


def _band(rising: Array, size: int, least: int, rule: BucketRule, world_size: int) -> int:
    """How many of the longest samples form the next band, whose batches hold `size`."""

    def within(share: float) -> int:
        return len(rising) - int(rising.searchsorted(rising.dtype.type(rising[-1] * (1 - share)), "right"))

    step, peers = size * world_size, within(_OUTLIER_GAP)
    if rule.sync == "cost" and rule.remainder != "drop" and peers < min(least * world_size, len(rising) // size):
        return max(1, peers // size) * size
    count = max(least, within(_BAND_WIDTH) // step) * step
    # A last band that would be dropped whole, or leave a rank empty, joins this one.
    return len(rising) if len(rising) - count < (step if rule.remainder == "drop" else world_size) else count


def _least_band_steps(rising: Array, capacity: Capacity, buckets: LengthBuckets, world_size: int) -> int:
    """The usual least band, or a smaller one when that would leave a small dataset under eight bands."""
    if buckets.boundaries is not None or not len(rising):
        return 0
    spread = rising[:: math.ceil(len(rising) / 256)].tolist()
    per_sample = np.mean([1 / max(1, buckets.count(length, capacity)) for length in spread])
    steps = int(len(rising) * per_sample / world_size)
    usual = max(_BAND_STEPS, math.ceil(_BAND_BATCHES / world_size))
    return max(min(usual, steps // 8), math.ceil(2 / world_size))
