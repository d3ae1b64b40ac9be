"""Orders a mix's steps so that every part of the epoch has each part's share.

Samples are dealt evenly, but a step takes them from one pool, and pools can differ in what they hold: one part's
short clips may fill a few large steps. In an epoch of few steps, those must not lie together.
"""

from __future__ import annotations

import numpy as np

from ..core.shape import Array
from .layout import Layout
from .order import ranges
from .plan import Plan

# Steps stay where they are while no part is further than this from its share in any tenth of the epoch.
_TOLERANCE = 0.015
_SLICES = 100
# A step moves at most this far, since the samples that it reads lie where it was.
_FARTHEST = 128
_LIKE_COST = 0.97
_GOLDEN = 0.6180339887


def evened(plan: Plan, pool_costs: Array | None = None) -> Plan:
    """The plan with the same batches, in an order that evens out the parts. The last step stays last.

    With `pool_costs`, the cost of a sample in each pool, ranks may take batches of like cost in different orders.
    """
    population = plan.population
    if population.parts is None or not population.shuffle or len(plan) < 3:
        return plan
    errors = _worst_errors(_held(plan, min(len(plan), _SLICES), np.arange(len(population.parts))))
    if errors.max() <= _TOLERANCE:
        return plan
    if pool_costs is not None and plan.world_size > 1:
        plan = plan.reordered(_staggered(plan.layout, pool_costs))
    # Only the parts that stray much are looked after; all the others count as one.
    watched = errors > _TOLERANCE / 2
    order = even_order(_held(plan, len(plan), np.cumsum(watched) * watched))
    return plan.reordered(np.broadcast_to(order[:, None], plan.starts.shape))


def _held(plan: Plan, slices: int, column_of_part: Array) -> Array:
    """Slices of the epoch × columns: the samples, or their length if that is what the mix weighs."""
    population, columns = plan.population, int(column_of_part.max()) + 1
    rows = plan.seen(len(plan))  # by step
    slice_of_row = (np.arange(len(plan)) * slices // len(plan)).repeat(plan.real_counts().sum(1))
    column_of_row = column_of_part.repeat(np.diff(population.part_edges))[rows]
    sizes = population.true_sizes if population.by_length else None
    amounts = None if sizes is None else sizes.columns()[2][rows]
    return np.bincount(slice_of_row * columns + column_of_row, amounts, slices * columns).reshape(slices, columns)


def _staggered(layout: Layout, pool_costs: Array) -> Array:
    """Steps × ranks: the step whose batch each rank takes instead, so that ranks come to a pool one after another.

    >>> layout = Layout(pool=np.array([[0, 0], [1, 1], [1, 1], [2, 2]]), count=np.ones((4, 2), int))
    >>> _staggered(layout, np.ones(3)).T.tolist()
    [[0, 1, 2, 3], [1, 2, 0, 3]]
    """
    steps, ranks = layout.pool.shape
    costs, order = layout.count * pool_costs[layout.pool], np.tile(np.arange(steps)[:, None], ranks)
    alike = (costs.min(1) >= _LIKE_COST * costs.max()) & (layout.pool == layout.pool[:, :1]).all(1)
    places = np.flatnonzero(alike[:-1])
    by_pool = places[np.argsort(layout.pool[places, 0], kind="stable")]
    pools, runs = np.unique(layout.pool[by_pool, 0], return_counts=True)
    nth, lag = ranges(np.zeros_like(runs), runs), (np.arange(ranks) + 0.5) / ranks
    # Each pool starts with another rank, or the pools of a single step would all meet.
    times = (nth[:, None] + (lag + pools.repeat(runs)[:, None] * _GOLDEN) % 1) / runs.repeat(runs)[:, None]
    order[places] = by_pool[np.argsort(times, axis=0, kind="stable")]
    return order


def _worst_errors(slices: Array) -> Array:
    """For each part, how far its share of any tenth is from its share of the whole. `slices` is slices × parts."""
    before = np.cumsum(np.pad(slices, ((1, 0), (0, 0))), 0)
    width = max(1, len(slices) // 10)
    tenths = before[width:] - before[:-width]
    tenths = tenths[tenths.any(1)]
    result: Array = np.abs(tenths / tenths.sum(1, keepdims=True) - before[-1] / before[-1].sum()).max(0)
    return result


def even_order(held: Array) -> Array:
    """An order for steps that hold these amounts (steps × parts). The last is not moved.

    Neighbours change places, round after round, wherever that leaves the parts nearer their shares so far.

    >>> even_order(np.array([[1, 0], [1, 0], [0, 1], [0, 1], [1, 1]])).tolist()
    [0, 2, 1, 3, 4]
    """
    excess = held - held.sum(1, keepdims=True) * (held.sum(0) / held.sum())  # steps × parts
    order = np.arange(len(held))
    for start in (0, 1) * (_FARTHEST // 2):
        firsts = np.arange(start, len(held) - 2, 2)
        ahead = np.cumsum(excess, 0)[firsts]  # after the first of each pair
        instead = ahead - excess[firsts] + excess[firsts + 1]
        swapped = firsts[np.square(instead).sum(1) < np.square(ahead).sum(1) * (1 - 1e-9)]
        for table in (excess, order):
            table[swapped], table[swapped + 1] = table[swapped + 1], table[swapped]
    return order
