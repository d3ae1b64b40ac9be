"""Lays pools out as steps: how many samples of which pool each rank takes at each step."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

import numpy as np

from ..core.shape import Array


@dataclass
class Layout:
    """Two tables of steps × ranks. A count of 0 means that the rank has nothing real left."""

    pool: Array
    count: Array


def evenly(total: int, parts: int) -> Array:
    """`total` in `parts` counts that differ by one at most, the larger first."""
    return (total // parts + (np.arange(parts) < total % parts)).astype(np.int32)


def bucket_layout(
    counts: Array,
    batch_sizes: list[int],
    costs: list[float],
    *,
    world_size: int,
    sync: str,
    remainder: str,
    rng: np.random.Generator | None,
) -> Layout:
    """The steps of an epoch, from each pool's count. Their number never depends on `rng`; None keeps them in order.

    Pools of 5 and 1, in batches of 2 on 2 ranks: the first fills a step, and what is left of both shares one.

    >>> options = {"world_size": 2, "sync": "cost", "remainder": "partial", "rng": None}
    >>> layout = bucket_layout(np.array([5, 1]), [2, 2], [1.0, 1.0], **options)
    >>> layout.pool.tolist(), layout.count.tolist()
    ([[0, 0], [0, 1]], [[2, 2], [1, 1]])
    """
    sizes = np.array(batch_sizes, np.int64)
    full, left = np.divmod(counts, sizes * world_size)
    shared = None
    if sync == "cost":
        shared = _share_leftovers(full, left, sizes, np.array(costs), world_size, remainder, rng)
    parts, times = [], []
    for pool in np.flatnonzero(counts):
        count = np.full((full[pool], world_size), sizes[pool], np.int32)
        if sync == "shape" and left[pool] and remainder != "drop":
            count = _with_short_step(count, int(left[pool]))
        parts.append(Layout(np.full(count.shape, pool, np.int32), count))
        # Every pool advances through the epoch at one pace, so that reading moves through the shards once.
        times.append((np.arange(len(count)) + (rng.random(len(count)) if rng else 0.5)) / max(1, len(count)))
    if shared is not None:
        parts.append(shared)
        times.append(rng.random(len(shared.pool)) if rng else np.ones(len(shared.pool)))
    order = np.argsort(np.concatenate(times), kind="stable")
    return Layout(np.concatenate([p.pool for p in parts])[order], np.concatenate([p.count for p in parts])[order])


def layout_steps(counts: Array, batch_sizes: list[int], *, world_size: int, sync: str, remainder: str) -> int:
    """How many steps `bucket_layout` gives, without making them."""
    sizes, drops = np.array(batch_sizes, np.int64), remainder == "drop"
    batches = counts // sizes if drops else -(-counts // sizes)  # pools
    sharing = batches if sync == "shape" else batches.sum()
    return int(np.sum(sharing // world_size if drops else -(-sharing // world_size)))


def _with_short_step(count: Array, left: int) -> Array:
    """Adds a step for `left` samples. If they are fewer than the ranks, the step before shares its own."""
    ranks = count.shape[1]
    if left < ranks and len(count) and count[-1, 0] > 1:
        return np.concatenate([count[:-1], evenly(int(count[-1].sum()) + left, 2 * ranks).reshape(2, ranks)])
    return np.concatenate([count, evenly(left, ranks)[None]])


def _share_leftovers(
    full: Array,
    left: Array,
    sizes: Array,
    costs: Array,
    world_size: int,
    remainder: str,
    rng: np.random.Generator | None,
) -> Layout:
    """Steps of mixed pools, from what fills no step of its own. May take steps out of `full`."""
    pool: Array
    if remainder == "drop":
        pool = np.repeat(np.arange(len(left)), left // sizes)
        pool = np.sort((rng.permutation(pool) if rng else pool)[: len(pool) - len(pool) % world_size])
        count = sizes[pool]
    else:
        batches = -(-left // sizes)
        spare = int(-batches.sum() % world_size)
        if left.sum() < batches.sum() + spare and (lenders := np.flatnonzero((full > 0) & (sizes > 1))).size:
            # Too few samples for the ranks: break up one whole step rather than repeat any.
            lender = lenders[0]
            full[lender] -= 1
            left[lender] += sizes[lender] * world_size
            batches[lender] += world_size
        _split_dearest(batches, left, costs, spare)
        pool = np.repeat(np.arange(len(left)), batches)
        count = np.concatenate([[], *(evenly(left[p], batches[p]) for p in np.flatnonzero(batches))])
    # A pool's batches take its samples in reading order, so each lies best with the rank that reads that stretch.
    batches = np.bincount(pool, minlength=len(left))
    nth = np.arange(len(pool)) - (np.cumsum(batches) - batches)[pool]
    stretch = (nth + (rng.random(len(pool)) if rng else 0.5)) / batches[pool]
    order = np.argsort(-(sizes[pool] if remainder == "pad" else count) * costs[pool], kind="stable")
    places = np.concatenate([order, order[-1:].repeat(-len(order) % world_size)]).reshape(-1, world_size)
    real = np.arange(places.size).reshape(places.shape) < len(order)
    ranks = stretch[places].argsort(axis=1, kind="stable")
    places, real = np.take_along_axis(places, ranks, 1), np.take_along_axis(real, ranks, 1)
    return Layout(pool[places].astype(np.int32), (count[places] * real).astype(np.int32))


def _split_dearest(batches: Array, left: Array, costs: Array, spare: int) -> None:
    """Gives each of `spare` idle ranks a share of the pool whose batches cost most."""
    heap = [(-left[p] / batches[p] * costs[p], p) for p in np.flatnonzero(left > batches)]
    heapq.heapify(heap)
    while spare and heap:
        _, pool = heapq.heappop(heap)
        batches[pool] += 1
        spare -= 1
        if left[pool] > batches[pool]:
            heapq.heappush(heap, (-left[pool] / batches[pool] * costs[pool], pool))
