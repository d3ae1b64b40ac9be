"""How many batches to ask of a stream."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from ..core.checks import whole
from ..core.shape import Shape, Sizes, as_sizes
from .rule import Rule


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
    table = None if sizes is None else as_sizes(sizes)
    mean = batch_size.mean_batch(table) if isinstance(batch_size, Rule) else whole("batch_size", batch_size)
    workers = max(1, whole("num_workers", num_workers, 0))
    batches = math.ceil(Fraction(whole("num_samples", num_samples)) / (mean * whole("world_size", world_size)))
    per_worker = -(-batches // workers)
    return EpochLength(per_worker, per_worker * workers)
