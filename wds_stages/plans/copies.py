"""Keeps the copies of a sample out of one step, in pools with too few steps for the reading order to do so."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..core.shape import Array
from .deal import kept_at_home
from .order import ranges
from .plan import Plan

# A pool of more steps stays in reading order, which remote reads need.
_FEW_STEPS = 16


def copies_apart(plan: Plan) -> Plan:
    """Where copies share a step, deals their pool again: a sample's copies go round its steps, like cards.

    Batches keep their sizes, and most samples their rank.
    """
    if not plan.population.has_copies:
        return plan
    steps, world_size = plan.starts.shape
    # A group is the batches of one pool at one step.
    groups, group = np.unique(plan.layout.pool * np.int64(steps) + np.arange(steps)[:, None], return_inverse=True)
    pools, group = groups // steps, group.ravel()
    batches = np.flatnonzero((np.bincount(pools) <= _FEW_STEPS)[pools[group]])
    batches = batches[np.argsort(group[batches], kind="stable")]  # by group and rank
    counts = plan.layout.count.ravel()[batches]
    slots = ranges(plan.starts.ravel()[batches], counts)
    group, ranks = group[batches].repeat(counts), (batches % world_size).repeat(counts)
    originals = np.unique(plan.population.originals(plan.samples[slots]), return_inverse=True)[1]
    pairs, times = np.unique(originals * len(groups) + group, return_counts=True)
    crowded = np.isin(pools[group], pools[pairs[times > 1] % len(groups)])
    if not crowded.any():
        return plan
    slots, group, ranks, originals = (each[crowded] for each in (slots, group, ranks, originals))
    line = _side_by_side(slots, originals, pools[group])
    places = ranks * len(plan.samples) + slots
    places = places[line][np.lexsort((places[line], _in_turn(group, pools)))]
    need = np.zeros((len(groups), world_size), np.int64)
    np.add.at(need, (group, ranks), 1)
    places = kept_at_home(places, np.arange(world_size + 1) * len(plan.samples), need[need.any(1)])
    samples = plan.samples.copy()
    samples[slots] = plan.samples[places % len(samples)]
    return replace(plan, samples=samples)


def _side_by_side(slots: Array, originals: Array, pools: Array) -> Array:
    """The order by pool, in which each sample's copies follow the first of them."""
    firsts = np.full(originals.max() + 1, slots.max())
    np.minimum.at(firsts, originals, slots)
    return np.lexsort((firsts[originals], pools))


def _in_turn(group: Array, pools: Array) -> Array:
    """The rising `group`, reordered so that each pool's groups take turns, as often as they have room.

    >>> _in_turn(np.array([0, 0, 1, 1, 2]), np.array([0, 0, 1])).tolist()
    [0, 1, 0, 1, 2]
    """
    room = np.bincount(group)
    turns = (ranges(np.zeros_like(room), room) + 0.5) / room[group]
    result: Array = group[np.lexsort((turns, pools[group]))]
    return result
