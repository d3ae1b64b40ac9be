"""An epoch's plan: which samples each rank takes at each step."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.shape import Array, Shape
from ..core.step import Step
from ..rules.buckets.length import LengthBuckets
from .layout import Layout
from .order import ranges, shuffle_parts
from .share import PlannedBatch, Share

SPARES = 8


def check_place(step: int, rank: int, steps: int, world_size: int) -> None:
    if not (0 <= step < steps and 0 <= rank < world_size):
        raise IndexError(f"a plan of {steps} steps on {world_size} ranks has no step {step} on rank {rank}")


def step_columns(kinds: Sequence[Step], which: Array) -> dict[str, Array]:
    """The columns of a Share that say what each batch looks like."""
    return {
        "sides": np.array([kind.shape[:2] for kind in kinds], np.int64)[which],
        "lengths": np.array([Shape(*kind.shape).length for kind in kinds])[which],
        "lr_scales": np.array([kind.lr_scale for kind in kinds], float)[which],
    }


def deal(
    order: Array, labels: Array | None, layout: Layout, rng: np.random.Generator | None, windowed: bool
) -> tuple[Array, Array]:
    """Cuts each pool, in `order`, into one part a rank and each part into batches.

    Returns the samples by pool, rank and step, and where each batch starts among them.
    """
    pool, count = layout.pool, layout.count
    ranks = pool.shape[1]
    if labels is None:
        places, have = np.arange(len(order), dtype=order.dtype), np.array([len(order)])
    else:
        shifted = (labels + 1).astype(np.min_scalar_type(int(labels.max()) + 1))[order]
        have = np.bincount(shifted)
        places, have = np.argsort(shifted, kind="stable")[have[0] :].astype(order.dtype), have[1:]
    parts = (pool.astype(np.int64) * ranks + np.arange(ranks)).ravel()
    sizes = np.bincount(parts, count.ravel(), len(have) * ranks).astype(np.int64)
    need = sizes.reshape(-1, ranks).sum(1)
    if (need < have).any():
        drops = [
            start + (rng.choice(got, got - want, replace=False) if rng else np.arange(want, got))
            for start, got, want in zip(np.cumsum(have) - have, have, need)
        ]
        places = np.delete(places, np.concatenate(drops))
    if rng and windowed:
        places = shuffle_parts(places, sizes, rng)
    by_part = np.argsort(parts, kind="stable")
    starts: Array = np.empty(len(parts), order.dtype)
    starts[by_part] = np.cumsum(count.ravel()[by_part]) - count.ravel()[by_part]
    starts = starts.reshape(pool.shape)
    # A rank with nothing real left repeats some sample of its pool.
    empty = pool[count == 0]
    starts[count == 0] = (np.cumsum(need) - need)[empty] + (rng.integers(need[empty]) if rng else 0)
    return order[places], starts


@dataclass
class EpochPlan:
    """`len(plan)` steps, the same on every rank; `plan.batch(step, rank)` gives each batch."""

    samples: Array  # by pool, rank and step
    starts: Array  # steps × ranks, like the layout and `kind`
    layout: Layout
    kind: Array  # into `kinds`
    kinds: Sequence[Step]
    pad: bool
    epoch: int
    dropped: int
    # For lengths, whose batches take the shape of their longest sample: the buckets and every length.
    by_length: tuple[LengthBuckets, Array] | None = None

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def world_size(self) -> int:
        return int(self.starts.shape[1])

    def batch(self, step: int, rank: int = 0) -> PlannedBatch:
        """The samples, their marks and the shape of one batch."""
        check_place(step, rank, len(self), self.world_size)
        kind, start = self.kinds[self.kind[step, rank]], self.starts[step, rank]
        count = int(self.layout.count[step, rank])
        indices = self.samples[start : start + max(1, count)].astype(np.int64)
        if self.pad:
            indices = np.resize(indices, kind.batch_size)
        shape = kind.shape
        if self.by_length:
            shape = self.by_length[0].padded(self.by_length[1][indices].max().item())
        return PlannedBatch(indices, np.arange(len(indices)) < count, shape)

    def totals(self) -> Array:
        """The size of every batch, repeats included: steps × ranks."""
        if self.pad:
            return np.array([kind.batch_size for kind in self.kinds])[self.kind]
        return np.maximum(1, self.layout.count)

    def share(self, rank: int, start: int = 0) -> Share:
        """The batches of one rank, from step `start` on."""
        count, kind = self.layout.count[start:, rank], self.kind[start:, rank]
        sources = np.maximum(1, count)
        totals = np.array([k.batch_size for k in self.kinds])[kind] if self.pad else sources
        within = ranges(np.zeros_like(totals), totals)
        indices = self.samples[self.starts[start:, rank].repeat(totals) + within % sources.repeat(totals)]
        bounds = np.concatenate([[0], np.cumsum(totals)])
        columns = step_columns(self.kinds, kind)
        if self.by_length and len(count):
            longest = np.maximum.reduceat(self.by_length[1][indices], bounds[:-1])
            columns["lengths"] = np.array([self.by_length[0].padded(n).length for n in longest.tolist()])
        return Share(
            indices=indices,
            real=within < count.repeat(totals),
            shuffles=np.full(len(indices), self.epoch, np.int32),
            bounds=bounds,
            pools=self.layout.pool[start:, rank],
            spares=self._spares(),
            **columns,
        )

    def seen(self, steps: int) -> Array:
        """The samples that the first `steps` steps take, over all ranks."""
        return self.samples[ranges(self.starts[:steps].ravel(), self.layout.count[:steps].ravel())]

    def checksum(self) -> int:
        """Tells whether another process, or a later run, made this same plan."""
        total = 0
        for table in (self.samples, self.starts, self.layout.count):
            total = zlib.crc32(np.ascontiguousarray(table).data.cast("B"), total)
        return total

    def _spares(self) -> Array:
        have = np.bincount(self.layout.pool.ravel(), self.layout.count.ravel()).astype(np.int64)[:, None]
        spread = np.arange(SPARES) * np.maximum(have, SPARES) // SPARES
        places = np.minimum(np.cumsum(have)[:, None] - have + spread, len(self.samples) - 1)
        return np.where(spread < have, self.samples[places], -1)
