"""How many batches to ask of a stream."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ..core.checks import whole
from ..core.errors import Problem
from ..core.seeds import generator
from ..core.shape import Shape, Sizes
from .grouping import StreamPlace
from .pooled import PooledRule
from .rule import Rule, sizes_for

_MOST_TRIED = 30_000


class EpochLength(NamedTuple):
    """`per_worker` is for the dataset's `with_epoch`; `per_rank` is the batches that then arrive."""

    per_worker: int
    per_rank: int


def streamed_length(
    num_samples: int,
    batch_size: int | Rule,
    num_workers: int,
    world_size: int,
    sizes: Sizes | Iterable[Shape] | None,
) -> EpochLength:
    """A worker ends its pass by emptying its buckets, so not all its batches are full."""
    table = None if sizes is None or not isinstance(batch_size, Rule) else sizes_for(batch_size, sizes)
    mean = batch_size.mean_batch(table) if isinstance(batch_size, Rule) else whole("batch_size", batch_size)
    workers = max(1, whole("num_workers", num_workers, 0))
    samples = Fraction(whole("num_samples", num_samples), whole("world_size", world_size) * workers)
    batches: float | Fraction = samples / mean
    if isinstance(batch_size, PooledRule):
        count = math.ceil(samples)
        batches = _typical(batch_size, count, int(mean)) if table is None else _simulated(batch_size, count, table)
    per_worker = max(1, math.ceil(batches))
    return EpochLength(per_worker, per_worker * workers)


def _simulated(rule: Rule, count: int, sizes: Sizes) -> float:
    """The batches that a stream of `count` samples makes. A long one goes on at the pace of the part that is tried."""
    rng, tried = generator("epoch length"), min(count, _MOST_TRIED)
    grouping, made, placed = rule.grouping(StreamPlace(rng, 1)), 0, 0
    for row in np.resize(rng.permutation(np.flatnonzero(sizes.valid())), tried).tolist():
        with contextlib.suppress(Problem):
            for _, shape in rule.uses(sizes[row]):
                grouping.add(None, shape, 0)
                made += sum(1 for _ in grouping.due())
            placed += 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real stream will warn
        last = list(grouping.flush())
    filled = made + sum(len(ready.items) / ready.capacity for ready in last)
    return made + len(last) + filled * (count / max(1, placed) - 1)


def _typical(rule: PooledRule, count: int, batch_size: int) -> float:
    """Without sizes: for data in which the k-th most common bucket has a share like 1 / k^2.5, as photos have."""
    shares = 1 / np.arange(1, max(1, len(getattr(rule.buckets, "shapes", ()))) + 1) ** 2.5
    counts = generator("epoch length").multinomial(count, shares / shares.sum(), 64)  # trials × buckets
    return round(float(np.ceil(counts / batch_size).sum(1).mean()))
