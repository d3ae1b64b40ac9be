"""How many batches to ask of a stream."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from ..core.checks import whole
from ..core.seeds import generator
from ..core.shape import Shape, Sizes, as_sizes
from .pools import make_pools
from .rule import BucketRule, HasRule, Rule


class EpochLength(NamedTuple):
    """`per_worker` is for the dataset's `with_epoch`; `per_rank` is the batches that then arrive."""

    per_worker: int
    per_rank: int


def streamed_length(
    num_samples: int,
    batch_size: int | HasRule,
    num_workers: int,
    world_size: int,
    sizes: Sizes | Iterable[Shape] | None,
) -> EpochLength:
    mean = _mean_batch(batch_size.rule, sizes) if hasattr(batch_size, "rule") else whole("batch_size", batch_size)
    workers = max(1, whole("num_workers", num_workers, 0))
    batches = math.ceil(Fraction(whole("num_samples", num_samples)) / (mean * whole("world_size", world_size)))
    per_worker = -(-batches // workers)
    return EpochLength(per_worker, per_worker * workers)


def _mean_batch(rule: Rule, sizes: Sizes | Iterable[Shape] | None) -> Fraction:
    if not isinstance(rule, BucketRule):
        if rule.continuous or not hasattr(rule.schedule, "choices"):
            raise ValueError(
                f"the length of a {type(rule.schedule).__name__} is in steps, not epochs; pass steps= to ws.WebLoader"
            )
        return Fraction(sum(c.batch_size for c in rule.schedule.choices), len(rule.schedule.choices))
    if rule.capacity.budget is None and isinstance(rule.capacity.batch_size, int):
        return Fraction(rule.capacity.count(Shape()))
    if sizes is None:
        raise ValueError("this stage's batch size varies, so pass sizes=: the Sizes of your data, or of a part")
    pools = make_pools(as_sizes(sizes), rule, 1, generator("epoch_length"))
    counts = pools.counts().tolist()
    if not any(counts):
        raise ValueError("none of these sizes fits a batch; raise budget")
    return sum(counts) / sum(map(Fraction, counts, pools.batch_sizes), Fraction(0))
