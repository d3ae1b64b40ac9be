"""Keeps a mix's passes apart: in each bucket, a part's samples all come once before any comes again.

The reading order does that roughly. This makes it exact, since a run may be stopped and changed at any step.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..core.shape import Array
from .plan import Plan
from .population import Population


def in_turn(plan: Plan) -> Plan:
    if not has_laps(plan.population):
        return plan
    slots, batches = plan.real_slots(len(plan))
    samples, rows = plan.samples.copy(), plan.samples[slots]
    steps, ranks = np.divmod(batches, plan.world_size)
    samples[slots] = lap_by_lap(plan.population, rows, steps, ranks, plan.alike(rows, batches))
    return replace(plan, samples=samples)


def has_laps(population: Population) -> bool:
    return "lap" in population.marks and bool(population.marks["lap"].any())


def lap_by_lap(population: Population, rows: Array, steps: Array, ranks: Array, alike: Array) -> Array:
    """The rows, of which those that come before one of an earlier lap have changed places with it.

    Rows change places only within a part, and if they are `alike`. Most keep their rank.

    >>> mix = Population(4, shards=np.array([4]), parts=np.array([1]), marks={"lap": np.array([0, 1, 0, 1])})
    >>> lap_by_lap(mix, np.arange(4), np.arange(4), np.zeros(4, int), np.zeros(4, int)).tolist()
    [0, 2, 1, 3]
    """
    kinds = _combined(population.part_edges.searchsorted(rows, "right"), alike)
    if "value" in population.marks:
        kinds = _combined(kinds, np.unique(population.marks["value"][rows], return_inverse=True)[1])
    kinds = np.unique(kinds, return_inverse=True)[1] if kinds.max() > len(rows) else kinds
    laps = population.marks["lap"][rows]
    order, due = np.argsort(_combined(_combined(kinds, steps), laps, dense=False), kind="stable"), np.empty_like(laps)
    due[order] = np.sort(_combined(kinds, laps, dense=False)) % (int(laps.max()) + 1)
    result = _moved(rows, np.flatnonzero(laps != due), kinds, laps, due, ranks)
    if population.has_copies and len(crowded := _crowded(population, rows, result, steps, kinds)):
        # There the samples come in the same order in every lap, which keeps their copies farthest apart.
        _, sample = np.unique(population.originals(rows[crowded]), return_inverse=True)
        own, first, last = laps[crowded], np.full(sample.max() + 1, laps.max()), np.zeros(sample.max() + 1, int)
        np.minimum.at(first, sample, own)
        np.maximum.at(last, sample, own)
        # One that is in the opening lap, which may be short, comes late in the others; one in the closing lap, early.
        drawn = np.empty(len(first), int)
        drawn[sample] = steps[crowded]
        line = np.lexsort((sample, drawn[sample], -(first + last)[sample], own, kinds[crowded]))
        given = np.empty(len(rows), steps.dtype)
        given[crowded[line]] = steps[crowded][np.lexsort((steps[crowded], kinds[crowded]))]
        result[crowded] = _moved(rows, crowded, kinds, given, steps, ranks)[crowded]
    return result


def _moved(rows: Array, slots: Array, kinds: Array, has: Array, wants: Array, ranks: Array) -> Array:
    """Among these slots, each gets a row of its kind that `has` what the slot `wants`, from its own rank if it can."""
    result = rows.copy()
    to, origin = (slots[np.lexsort((ranks[slots], each[slots], kinds[slots]))] for each in (wants, has))
    result[to] = rows[origin]
    return result


def _crowded(population: Population, before: Array, after: Array, steps: Array, kinds: Array) -> Array:
    """The slots of the kinds in which more copies share a step than did before."""
    touched = np.flatnonzero(np.isin(steps, steps[before != after]))

    def shared(rows: Array) -> Array:
        originals = np.unique(population.originals(rows[touched]), return_inverse=True)[1]
        lone = np.unique(_combined(originals, steps[touched], dense=False), return_index=True)[1]
        return np.bincount(np.delete(kinds[touched], lone), minlength=kinds.max() + 1)

    return np.flatnonzero((shared(after) > shared(before))[kinds]) if len(touched) else touched


def _combined(major: Array, minor: Array, *, dense: bool = True) -> Array:
    """One number that sorts as the two do. With `dense`, it is small enough to be combined again."""
    both: Array = major.astype(np.int64) * (int(minor.max()) + 1) + minor
    return np.unique(both, return_inverse=True)[1] if dense and both.max() >= 1 << 31 else both
