"""The reading order of planner 2: each rank reads many lanes through the shards at one pace.

The shards are shuffled and laid end to end, and that line is cut into equal lanes. A rank takes a run of them,
so it reads its own shards. It moves through all its lanes at once, so a batch mixes many shards, while each
lane is read front to back, give or take a window. A mix has one line for each block of each part.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.shape import Array
from .order import ranges
from .population import LANES, Population

# A lane is at least this long, so that remote reads are large, unless that leaves a rank too few lanes to mix.
_LEAST_LANE, _LEAST_LANES = 128, 8
# A sample moves within this many of its rank's samples.
_WINDOW = 4096
# With fewer shards a rank than this, lanes go to ranks at random: otherwise a sample would meet the same few
# batch-mates in every epoch.
_OWN_SHARDS = 4
# Copies of a sample are evenly spaced, each then moved within this share of the space, for other batch-mates.
_COPY_PLAY = 0.5
_SLICE = 1 << 16  # rows worked on at once, to stay in the processor's cache


class Homes(NamedTuple):
    """Places among the members, by rank and then by time. Rank r's are `order[edges[r]:edges[r + 1]]`."""

    order: Array
    edges: Array


def lane_order(population: Population, world_size: int, rng: np.random.Generator) -> Homes:
    """Gives each member a rank and a time from 0 to 1, and sorts by both.

    One shard of 12 samples in 2 lanes on each of 2 ranks has the lanes 0-2, 3-5, 6-8 and 9-11. Before the window
    moves them, rank 0 reads 0 3 1 4 2 5, and rank 1 reads 6 9 7 10 8 11.
    """
    count, shards = len(population), population.member_shards()
    shards = np.array([count]) if shards is None else shards
    lines = population.parts if population.lines is None else population.lines
    parts = np.split(shards, [] if lines is None else np.cumsum(lines)[:-1])
    ranks, times = np.empty(count, np.min_scalar_type(world_size)), np.empty(count, np.float32)
    window = min(2.0, _WINDOW * world_size / count)  # as a share of the epoch; 2, reflected, is a full shuffle
    edges = np.cumsum([0, *(part.sum() for part in parts)])
    for start, stop, part in zip(edges, edges[1:], parts):
        lanes = population.recipe.lanes * (stop - start) / count
        if population.recipe.lanes <= LANES:  # a source that asks for more gains nothing from long ones
            lanes = min(lanes, max(_LEAST_LANES, int(part.sum()) // world_size // _LEAST_LANE))
        for rows, rank, time in _lanes(part, lanes, world_size, population.shuffle == "full", rng):
            ranks[start:stop][rows], times[start:stop][rows] = rank, _moved(time, window, rng)
    if "lap" in population.marks:
        times = _laps_in_turn(population, times, window, rng)
        edges = (
            population.part_edges
            if population.members is None
            else population.members.searchsorted(population.part_edges)
        )
    elif population.marks and population.numbers is not None:
        times = _copies_apart(population.numbers[population.rows(np.arange(count))], times, window, rng)
    homes = _sorted(ranks, times, world_size)
    if len(edges) > 2:
        homes = _sorted(ranks, _parts_even(homes.order, ranks, edges, world_size, rng), world_size)
    return homes


def _lanes(
    shards: Array, lanes: float, world_size: int, full: bool, rng: np.random.Generator
) -> Iterator[tuple[slice, Array, Array]]:
    """One part's rows, a slice at a time, with each row's rank and its share of the way along its lane."""
    count = int(shards.sum())
    if not count:
        return
    each = max(1, round(lanes))
    owners = np.arange(world_size).repeat(each)  # lanes
    if np.count_nonzero(shards) < _OWN_SHARDS * world_size:
        rng.shuffle(owners)
    turn = rng.permutation(len(shards))
    starts = np.empty_like(shards)
    starts[turn] = np.cumsum(shards[turn]) - shards[turn]
    places = rng.permutation(count) if full else ranges(starts, shards, np.int32 if count < 2**31 else np.int64)
    # The line is a ring that is cut anywhere, so that lanes differ between epochs even in a single shard.
    phase = rng.random() * count
    for start in range(0, count, _SLICE):
        along = (places[start : start + _SLICE] + phase) * (len(owners) / count)
        lane = along.astype(np.intp)
        yield slice(start, start + _SLICE), owners.take(lane, mode="wrap"), (along - lane).astype(np.float32)


def _moved(times: Array, window: float, rng: np.random.Generator) -> Array:
    """Moves each time within a window. What passes 0 or 1 is reflected, which keeps them uniform."""
    moved = np.abs(times + (rng.random(len(times), np.float32) - np.float32(0.5)) * np.float32(window))
    result: Array = np.minimum(moved, np.float32(2) - moved)
    return result


def _copies_apart(numbers: Array, times: Array, window: float, rng: np.random.Generator) -> Array:
    """Puts the k-th of a sample's n rows in the k-th of n equal spans of the epoch, at about one place in each."""
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
    copies = np.diff(firsts, append=len(numbers))
    place = _moved(times[firsts].repeat(copies), min(window, _COPY_PLAY), rng)
    # Which of its rows comes first is drawn, so that a sample's pieces or tiers are in no fixed order.
    nth = ranges(rng.integers(copies), copies) % copies.repeat(copies)
    result: Array = (nth + place) / copies.repeat(copies)
    return result


def _laps_in_turn(population: Population, times: Array, window: float, rng: np.random.Generator) -> Array:
    """Puts each lap of a part after the one before, and a sample at about one place in each of its laps."""
    rows = population.rows(np.arange(len(times)))
    numbers, laps = population.stored(rows), population.marks["lap"][rows]
    if population.has_copies:
        firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
        times = _moved(times[firsts].repeat(np.diff(firsts, append=len(rows))), min(window, _COPY_PLAY), rng)
    if "piece" in population.marks:
        uses = np.cumsum((np.diff(numbers, prepend=-1) != 0) | (np.diff(laps, prepend=-1) != 0))
        times = _copies_apart(uses, times, window, rng)
    result: Array = (laps + times.astype(np.float64)) / (laps.max() + 1)
    return result


def _parts_even(order: Array, ranks: Array, edges: Array, world_size: int, rng: np.random.Generator) -> Array:
    """New times that keep each part's order on each rank, and space its rows evenly."""
    part = np.arange(len(edges) - 1, dtype=np.min_scalar_type(len(edges))).repeat(np.diff(edges))
    by_part = order[np.argsort(part[order], kind="stable")]  # by part, rank and time
    counts = np.bincount(part.astype(np.int64) * world_size + ranks)  # parts × ranks, flat
    times = np.empty(len(order))
    times[by_part] = (ranges(np.zeros_like(counts), counts) + rng.random(len(order))) / counts.repeat(counts)
    return times


def _sorted(ranks: Array, times: Array, world_size: int) -> Homes:
    """One sort of packed keys (rank, time, place) is several times faster than an argsort."""
    count = len(ranks)
    place_bits = count.bit_length()
    time_bits = min(40, 63 - place_bits - world_size.bit_length())
    keys = np.empty(count, np.int64)
    for start in range(0, count, _SLICE):
        rows = slice(start, min(count, start + _SLICE))
        time = np.minimum((times[rows] * np.float32(1 << time_bits)).astype(np.int64), (1 << time_bits) - 1)
        keys[rows] = (ranks[rows].astype(np.int64) << time_bits | time) << place_bits | np.arange(rows.start, rows.stop)
    keys.sort()
    edges = keys.searchsorted(np.arange(world_size + 1) << time_bits + place_bits)
    keys &= (1 << place_bits) - 1
    return Homes(keys.astype(np.int32 if count < 2**31 else np.int64), edges)
