"""Which samples take a part's fraction of a pass in an epoch.

Samples that can stand in for each other form a group with a fixed quota, and take turns at it. A plan is made
for each group's longest, so it is as long in every epoch.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ...core.shape import Array
from ...plans.order import ranges

# Where lengths differ, a group is at most this large, unless the fraction is smaller than one in so many.
_GROUP = 10


class Turn(NamedTuple):
    """The places of the samples whose turn it is, and for each the place of its group's longest."""

    taken: Array
    longest: Array


class Draw(NamedTuple):
    """The same in every epoch. `owed`, from 0 to 1, is the part of a sample that earlier blocks left untaken."""

    rng: np.random.Generator
    owed: float


def take_turn(strata: Array, lengths: Array, fraction: float, epoch: int, draw: Draw, *, most_epochs: float) -> Turn:
    """Every sample has its turn within `most_epochs`, even if that takes more than the fraction.

    With `most_epochs` infinite, it has one at some time; with 0, only if the fraction allows.

    >>> turns = [take_turn(np.zeros(4, int), np.array([9, 1, 8, 2]), 0.5, epoch,
    ...                    Draw(np.random.default_rng(0), 0.5), most_epochs=2) for epoch in (0, 1)]
    >>> [(turn.taken.tolist(), turn.longest.tolist()) for turn in turns]
    [([1, 2], [3, 0]), ([3, 0], [3, 0])]
    """
    order = _sorted(strata, lengths, draw.rng)
    starts = _group_starts(strata[order], lengths[order], fraction)
    counts = np.diff(starts, append=len(order))  # groups
    least = np.maximum(1, np.ceil(counts / (most_epochs or math.inf))).astype(np.int64)
    quotas = _quotas(counts, least, fraction, dither=draw.owed, bound=bool(most_epochs))
    # Each group starts at a place of its own, or one epoch would take every group's shortest.
    firsts = (quotas * epoch + draw.rng.integers(counts)) % counts
    within = ranges(firsts, quotas) % counts.repeat(quotas)  # each place in a quota
    return Turn(order[starts.repeat(quotas) + within], order[starts + counts - 1].repeat(quotas))


def _sorted(strata: Array, lengths: Array, rng: np.random.Generator) -> Array:
    """By stratum and length. Ties are shuffled, or an epoch would take just a few of a sorted dataset's classes."""
    order = rng.permutation(len(strata))
    for key in (lengths, strata):
        if key.min() != key.max():
            narrow = key.astype(np.min_scalar_type(key.max())) if key.dtype.kind == "i" else key  # sorts by radix
            order = order[np.argsort(narrow[order], kind="stable")]
    return order


def _group_starts(strata: Array, lengths: Array, fraction: float) -> Array:
    """Runs of a few neighbours within a stratum, joined where all their lengths are equal."""
    if strata[0] == strata[-1] and lengths[0] == lengths[-1]:
        return np.zeros(1, np.int64)
    size = max(math.ceil(1 / fraction), Fraction(fraction).limit_denominator(_GROUP).denominator)
    size = min(len(strata), _GROUP if size == 2 and fraction != 0.5 else size)
    firsts = np.flatnonzero(np.diff(strata, prepend=strata[0] - 1))
    runs = -(-np.diff(firsts, append=len(strata)) // size)  # strata
    starts: Array = firsts.repeat(runs) + ranges(np.zeros_like(runs), runs) * size
    lasts = np.append(starts[1:], len(strata)) - 1
    joined = (strata[starts[:-1]] == strata[starts[1:]]) & (lengths[starts[:-1]] == lengths[lasts[1:]])
    result: Array = starts[np.concatenate([[True], ~joined])]
    return result


def _quotas(counts: Array, least: Array, fraction: float, *, dither: float, bound: bool) -> Array:
    """Each group's part of the fraction. Those raised to their `least` are paid for, evenly, by those above it."""
    fair = _spread(counts, fraction, dither)
    if not bound and least.sum() > fair.sum():
        return fair
    quotas = np.maximum(fair, least)
    spare = quotas - least
    result: Array = quotas - _spread(spare, min(1, (quotas.sum() - fair.sum()) / max(1, spare.sum())), 0.5)
    return result


def _spread(counts: Array, share: float, dither: float) -> Array:
    """That share of each count, rounded so that the errors do not add up."""
    result: Array = np.diff(np.floor(np.cumsum(counts) * share + dither).astype(np.int64), prepend=0)
    return result
