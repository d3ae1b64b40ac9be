"""Plans whose batches are made of runs: so many samples of one value, or of each of some parts."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.shape import Array
from .layout import Layout, evenly
from .order import ranges
from .plan import Plan
from .share import PlannedBatch, Share, check_place

# How much of the space between a value's runs each may move. With none, the same values would always meet.
_PLAY = 0.9


@dataclass(kw_only=True)
class RunPlan(Plan):
    """`samples` holds whole units, with the repeats that complete them. Its share marks each sample's "run"."""

    parts: Array | None  # for each place in a unit, its part, by which a batch is sorted. Without, a unit is a run

    def batch(self, step: int, rank: int = 0) -> PlannedBatch:
        check_place(step, rank, len(self), self.world_size)
        count = self.layout.count[step : step + 1]
        return self._cut(np.array([step]), np.zeros_like(count), count).share(rank).batch(0)

    def share(self, rank: int, start: int = 0) -> Share:
        share = super().share(rank, start)
        totals = np.diff(share.bounds)
        within = ranges(np.zeros_like(totals), totals)
        runs = within // self.unit if self.parts is None else self.parts[within % self.unit]
        order = np.argsort(np.arange(len(totals)).repeat(totals) * (runs.max() + 1) + runs, kind="stable")
        marks = {name: values[order] for name, values in {**share.marks, "run": runs}.items()}
        return replace(share, indices=share.indices[order], real=share.real[order], marks=marks)


def batches_by_pool(layout: Layout, pools: int) -> list[Array]:
    """Each pool's batches, as step × ranks + rank, by rank and then by step: the order in which samples are dealt."""
    steps, ranks = layout.count.shape
    batches = np.arange(steps * ranks).reshape(steps, ranks).T.ravel()
    batches = batches[layout.count.ravel()[batches] > 0]
    own = layout.pool.ravel()[batches]
    return np.split(batches[np.argsort(own, kind="stable")], np.cumsum(np.bincount(own, minlength=pools))[:-1])


def most_batches(runs: Array, size: int) -> int:
    """How many batches of `size` runs, each of another value, can be filled from so many runs of each value.

    >>> most_batches(np.array([9, 2, 1]), 2)
    3
    """
    batches = int(runs.sum()) // size
    while (fewer := int(np.minimum(runs, batches).sum()) // size) < batches:
        batches = fewer
    return batches


def value_runs(
    rows: Array, counts: Array, size: int, room: Array, rng: np.random.Generator, *, drops: bool
) -> tuple[Array, Array, Array]:
    """One pool's runs, batch by batch: their rows (runs × size), which are repeats, and the runs in each batch.

    `rows` are by value, and in reading order within each. `counts` has each value's, and `room` each batch's runs.
    """
    runs = counts // size if drops else -(-counts // size)  # values
    if drops:
        runs = rng.multivariate_hypergeometric(np.minimum(runs, len(room)), int(room.sum()))
        kept = np.lexsort((rng.random(len(rows)), np.arange(len(counts)).repeat(counts)))
        rows, counts = rows[np.sort(kept[ranges(np.cumsum(counts) - counts, runs * size)])], runs * size
    sizes = np.empty_like(room)
    sizes[np.argsort(-room, kind="stable")] = evenly(int(runs.sum()), len(room))
    value, nth = _in_turn(runs, sizes, rng)
    within, have = nth[:, None] * size + np.arange(size), counts[value][:, None]
    filler = within >= have
    # A short run is completed from the run before it.
    return rows[(np.cumsum(counts) - counts)[value][:, None] + (within - size * filler) % have], filler, sizes


def _in_turn(runs: Array, sizes: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """For each run in turn, its value and its number among that value's. No batch has a value twice.

    Each value's runs are due at even spaces. A batch takes the values that are due soonest, but first those that
    have a run for every batch that is left. `sizes` differ by one at most.
    """
    values, nth = np.arange(len(runs)).repeat(runs), ranges(np.zeros_like(runs), runs)
    due = (nth + rng.random(len(runs))[values] * (1 - _PLAY) + rng.random(len(nth)) * _PLAY) / runs[values]
    order, batch = np.argsort(due, kind="stable"), np.arange(len(sizes)).repeat(sizes)
    for _ in range(64):  # most clashes end when one of the two changes places with a run nearby
        named = batch * len(runs) + values[order]
        by_name = np.argsort(named, kind="stable")
        clashes = by_name[1:][np.diff(named[by_name]) == 0]
        if not len(clashes):
            return values[order], nth[order]
        if len(clashes) > len(order) // 16:
            break
        others = (clashes + rng.integers(-2 * sizes.max(), 2 * sizes.max() + 1, len(clashes))).clip(0, len(order) - 1)
        lone = (np.bincount(np.append(clashes, others))[[clashes, others]] == 1).all(0)
        order[clashes[lone]], order[others[lone]] = order[others[lone]], order[clashes[lone]]
    chosen = np.array(_one_by_one(runs, due.tolist(), sizes.tolist()), np.int64)
    return values[chosen], nth[chosen]


def _one_by_one(runs: Array, due: Sequence[float], sizes: Sequence[int]) -> list[int]:
    ends = np.cumsum(runs).tolist()
    upcoming, chosen = (np.cumsum(runs) - runs).tolist(), list[int]()  # each value's next run
    soonest = [(due[run], value, run) for value, run in enumerate(upcoming) if run < ends[value]]
    heapq.heapify(soonest)
    having: dict[int, set[int]] = {}  # the values, by the runs that they have left
    for value, count in enumerate(runs.tolist()):
        having.setdefault(count, set()).add(value)
    for done, size in enumerate(sizes):
        taken = set(having.get(len(sizes) - done, ()))
        while len(taken) < size:
            _, value, run = heapq.heappop(soonest)
            if run == upcoming[value]:
                taken.add(value)
        for value in sorted(taken, key=lambda each: due[upcoming[each]]):
            chosen.append(run := upcoming[value])
            having[ends[value] - run].remove(value)
            having.setdefault(ends[value] - run - 1, set()).add(value)
            upcoming[value] += 1
            if run + 1 < ends[value]:
                heapq.heappush(soonest, (due[run + 1], value, run + 1))
    return chosen


def quota_slots(rows: Array, others: Array, slots: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """So many of one part's rows, and which of those are repeats. With no `rows`, all are repeats of the `others`.

    >>> [each.tolist() for each in quota_slots(np.array([7, 8]), np.array([7, 8]), 4, np.random.default_rng(0))]
    [[7, 8, 8, 7], [False, True, False, True]]
    """
    if len(rows) >= slots:
        return rows[np.sort(rng.choice(len(rows), slots, replace=False))], np.zeros(slots, bool)
    if not len(rows):
        return np.resize(others, slots), np.ones(slots, bool)
    nth = np.arange(slots) * len(rows) // slots
    filler = np.diff(nth, prepend=-1) == 0
    # Repeats go round the part from its middle, so that few share a batch with their original.
    return rows[np.where(filler, np.cumsum(filler) - 1 + len(rows) // 2, nth) % len(rows)], filler
