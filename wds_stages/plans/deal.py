"""Deals each pool's samples to the ranks that need them."""

from __future__ import annotations

import numpy as np

from ..core.shape import Array
from .lanes import lane_order
from .order import plain_order, shuffle_parts
from .population import Population


def deal(population: Population, labels: Array | None, need: Array, rng: np.random.Generator | None) -> Array:
    """The rows by pool, then rank, then time. What no rank needs is dropped at random.

    `labels` gives each member's pool (-1: none), or is None for a single pool. `need` is pools × ranks.

    >>> deal(Population(5), np.array([0, 1, 0, 1, 0]), np.array([[2, 1], [1, 1]]), None).tolist()
    [0, 2, 4, 1, 3]
    """
    order, edges = homes(population, need.shape[1], rng)
    places = _by_pool(order, labels, need.sum(1), rng)
    if edges is not None:
        places = kept_at_home(places, edges, need)
    elif rng and not _plain(population):
        places = shuffle_parts(places, need.ravel(), rng)
    return population.rows(order[places])


def homes(population: Population, world_size: int, rng: np.random.Generator | None) -> tuple[Array, Array | None]:
    """Places among the members, in reading order; and where each rank's begin, if they were given to ranks."""
    if rng is None or (_plain(population) and population.parts is None):
        return plain_order(len(population), rng), None
    if population.reading_order:
        return population.reading_order(population, world_size, rng), None
    return lane_order(population, world_size, rng)


def _plain(population: Population) -> bool:
    return (population.shards is None or population.shuffle == "full") and not population.marks


def _by_pool(order: Array, labels: Array | None, need: Array, rng: np.random.Generator | None) -> Array:
    """Places in `order`, by pool and rising within each, less those beyond the pool's `need`."""
    if labels is None:
        places, have = np.arange(len(order), dtype=order.dtype), np.array([len(order)])
    else:
        shifted = (labels + 1).astype(np.min_scalar_type(int(labels.max()) + 1))[order]
        have = np.bincount(shifted)
        places, have = np.argsort(shifted, kind="stable")[have[0] :].astype(order.dtype), have[1:]
    if (need[: len(have)] < have).any():
        drops = [
            start + (rng.choice(got, got - want, replace=False) if rng else np.arange(want, got))
            for start, got, want in zip(np.cumsum(have) - have, have, need)
        ]
        places = np.delete(places, np.concatenate(drops))
    return places


def kept_at_home(places: Array, edges: Array, need: Array) -> Array:
    """A rank keeps what it needs of a pool from its own lanes. Its last ones go to ranks that have too few.

    Two ranks hold a b c and d of a pool, and need two each: they take a b and d c.
    """
    pools = np.split(places, np.cumsum(need.sum(1))[:-1])
    have = np.diff([pool.searchsorted(edges.astype(places.dtype)) for pool in pools])  # pools × ranks
    kept = np.minimum(have, need)

    def stays(counts: Array) -> Array:
        return np.tile([True, False], kept.size).repeat(np.stack([kept, counts - kept], axis=-1).ravel())

    before, after, result = stays(have), stays(need), np.empty_like(places)
    result[after], result[~after] = places[before], places[~before]
    return result
