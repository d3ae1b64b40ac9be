"""An epoch of packed rows: patterns become rows, rows go to steps and ranks, and samples are dealt into the slots."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.seeds import generator
from ..core.shape import Array
from .order import ranges
from .packing import FINE_BITS, Histogram, Pattern, best_fit, classify, count_rows, fill_rows
from .packing_spans import Spanned, pack_spans, spans_of
from .plan import all_dropped

# A packing that gives more new row-mates may need this share more rows than best fit does.
_SPARE_ROWS = 0.002
# With fewer samples a class than this, dealing alone would leave too many row-mates together.
_THIN, _REPACKS = 32, 6
# The share of a span's rows that is packed again with the next, in each try to keep copies apart.
_PASSED = (0, 0, 0.03, 0.1, 0.2, 0.4)
# A sample is first offered the slots of its own stretch of the reading order, which has this many for each class.
_STRETCH, _LEAST_STRETCH, _MOST_GROUPS = 32, 4096, 1 << 24


class Packed(NamedTuple):
    classes: Array  # of each length that was given
    histogram: Histogram
    patterns: list[Pattern]


@dataclass(frozen=True)
class RowSettings:
    capacity: float
    rows: int  # in a batch
    max_samples: int | None
    remainder: str

    def pack(self, lengths: Array, rng: np.random.Generator | None = None, times: Array | None = None) -> Packed:
        """In the usual classes, whose samples have more slots to change between, unless that costs rows.

        Without `rng`, it is the packing that sets the length of every epoch.
        """
        classes, histogram = classify(lengths, times=times)
        patterns = self.patterns(histogram, rng)
        if self._may_save(patterns, lengths.sum(dtype=np.float64) if times is None else lengths @ times):
            fine_classes, fine = classify(lengths, FINE_BITS, times)
            if len(fine.tops) > len(histogram.tops) and (fewer := self._fewer(patterns, fine)):
                return Packed(fine_classes, fine, fewer)
        return Packed(classes, histogram, patterns)

    def patterns(self, histogram: Histogram, rng: np.random.Generator | None = None) -> list[Pattern]:
        patterns = fill_rows(histogram, self.capacity, self.max_samples, rng or generator("patterns"))
        may_save = self._may_save(patterns, histogram.tops @ histogram.counts)
        return (may_save and self._fewer(patterns, histogram)) or patterns

    def _may_save(self, patterns: list[Pattern], total: Any) -> bool:
        """Whether the samples' total length leaves room for a packing that saves rows."""
        return count_rows(patterns) > math.ceil(float(total) / self.capacity * (1 - 1e-9)) * (1 + _SPARE_ROWS)

    def _fewer(self, patterns: list[Pattern], histogram: Histogram) -> list[Pattern] | None:
        """Best fit's patterns, if they save enough rows."""
        fitted = best_fit(histogram, self.capacity, self.max_samples)
        return fitted if count_rows(patterns) > count_rows(fitted) * (1 + _SPARE_ROWS) else None

    def kept(self, rows: Array, count: int, rng: np.random.Generator | None) -> Array:
        """`count` of the rows, at random."""
        return np.delete(rows, (rng or generator("dropped")).choice(len(rows), len(rows) - count, replace=False))

    def layers(self, patterns: list[Pattern], world_size: int) -> int:
        """The rows that each rank takes."""
        if self.remainder == "drop":
            return count_rows(patterns) // (self.rows * world_size) * self.rows
        return -(-count_rows(patterns) // world_size)

    def steps(self, histogram: Histogram, world_size: int) -> int:
        if not len(histogram.tops):
            return 0
        return -(-self.layers(self.pack(histogram.tops, times=histogram.counts).patterns, world_size) // self.rows)


@dataclass
class PackedRows:
    samples: Array  # by rank, step, row and slot
    counts: Array  # ranks × steps × rows: the samples in each row, 0 where there is no row
    costs: Array  # steps × ranks


def pack_epoch(
    lengths: Array,
    settings: RowSettings,
    cost: Callable[[float], float],
    world_size: int,
    rng: np.random.Generator | None,
    *,
    local: bool,
    originals: Array | None = None,
) -> PackedRows:
    """Packs samples, which are given and numbered in reading order. `local` keeps them near their place in it.

    Samples with equal `originals` are copies of one.

    >>> packed = pack_epoch(np.array([6, 4, 9, 1]), RowSettings(10, 1, None, "partial"), abs, 2, None, local=True)
    >>> sorted(packed.samples.reshape(2, 2).tolist())
    [[0, 1], [2, 3]]
    """
    classes, histogram, patterns = settings.pack(lengths)
    layers = settings.layers(patterns, world_size)
    if not layers:
        raise all_dropped(len(lengths), world_size)
    wanted = count_rows(patterns) if settings.remainder == "drop" else layers * world_size
    fresh = _repacked(classes, histogram, originals, settings, (-(-layers // settings.rows), world_size), rng)
    fitting = (other for other in fresh if count_rows(other.patterns) <= wanted)
    classes, patterns, spans = next(fitting, Spanned(classes, patterns, 1))
    costs = [cost(top) for top in histogram.tops.tolist()] * spans
    patterns = [*_divided(patterns, costs, wanted - count_rows(patterns)), Pattern([], 0)]
    pattern_costs = np.array([sum(costs[slot] for slot in pattern.classes) for pattern in patterns])
    pattern_spans = np.array([each.classes[0] // len(histogram.tops) if each.classes else spans for each in patterns])
    rows, count = _by_cost(patterns, pattern_costs, pattern_spans), layers * world_size
    rows = settings.kept(rows, count, rng) if len(rows) > count else rows
    rows = np.pad(rows, (0, count - len(rows)), constant_values=-1).reshape(layers, world_size)  # -1: no row
    rows = _balanced(_in_steps(rows, pattern_spans, settings.rows, rng), pattern_costs, rng).transpose(2, 0, 1)
    rows = np.take_along_axis(rows, np.argsort(rows < 0, axis=2, kind="stable"), 2)  # missing rows go last
    sizes = np.array([len(pattern.classes) for pattern in patterns])
    slots = np.fromiter(itertools.chain.from_iterable(pattern.classes for pattern in patterns), classes.dtype)
    counts = sizes[rows]
    slots = slots[ranges((np.cumsum(sizes) - sizes)[rows].ravel(), counts.ravel())]
    return PackedRows(dealt(classes, slots, counts.sum(2), len(costs), local), counts, pattern_costs[rows].sum(2).T)


def _repacked(
    classes: Array,
    histogram: Histogram,
    originals: Array | None,
    settings: RowSettings,
    epoch: tuple[int, int],
    rng: np.random.Generator | None,
) -> Iterator[Spanned]:
    """This epoch's own packings, the best first, where samples are too few for dealing to mix them.

    `epoch` is its steps and ranks.
    """
    few, (steps, world_size) = _THIN * len(histogram.tops), epoch
    if rng and originals is not None and len(np.unique(originals)) < min(few, len(originals)):
        spans, packer = spans_of(originals, world_size, steps), functools.partial(settings.patterns, rng=rng)
        yield from (pack_spans(classes, spans, histogram.tops, packer, passed) for passed in _PASSED)
    if rng and len(classes) < few:
        yield from (Spanned(classes, settings.patterns(histogram, rng), 1) for _ in range(_REPACKS))


def _divided(patterns: list[Pattern], costs: list[float], more: int) -> list[Pattern]:
    """Makes `more` rows by halving the costliest, so that no rank is left without one while samples remain."""
    if not more:
        return patterns

    def entry(classes: list[int], copies: int) -> tuple[bool, float, list[int], int]:
        return len(classes) == 1, -sum(costs[slot] for slot in classes), classes, copies

    heap = [entry(*pattern) for pattern in patterns]
    heapq.heapify(heap)
    while more and len(heap[0][2]) > 1:
        classes, copies = heapq.heappop(heap)[2:]
        halved = min(more, copies)
        more -= halved
        for part, count in ((classes, copies - halved), (classes[::2], halved), (classes[1::2], halved)):
            if count:
                heapq.heappush(heap, entry(part, count))
    return [Pattern(classes, copies) for _, _, classes, copies in heap]


def _by_cost(patterns: list[Pattern], costs: Array, spans: Array) -> Array:
    """The pattern of each row.

    Costs fall and rise by turns from span to span, so that neighbours are alike where two spans meet.
    """
    order = np.lexsort((np.where(spans % 2, costs, -costs), spans))
    return order.repeat(np.array([pattern.copies for pattern in patterns])[order])


def _in_steps(layers: Array, spans: Array, rows: int, rng: np.random.Generator | None) -> Array:
    """Steps × rows × ranks, from layers: sets of rows of like cost, one for each rank.

    Each pattern is spread evenly over its span, so that every stretch of that has slots for all lengths.
    """
    firsts = np.flatnonzero(np.diff(layers[:, 0], prepend=-2))
    runs = np.diff(firsts, append=len(layers))
    within = ranges(np.zeros_like(runs), runs) + (rng or generator("steps")).random(len(layers))
    times = spans[layers[:, 0]] + within / runs.repeat(runs)
    times[(layers < 0).any(1)] = np.inf  # only the last step may lack rows
    layers = layers[np.argsort(times)]
    return np.pad(layers, ((0, -len(layers) % rows), (0, 0)), constant_values=-1).reshape(-1, rows, layers.shape[1])


def _balanced(steps: Array, costs: Array, rng: np.random.Generator | None) -> Array:
    """Takes a step's layers from the most uneven on, and gives each one's costliest row to the least loaded rank."""
    steps = np.take_along_axis(steps, np.argsort(-costs[steps], axis=2, kind="stable"), 2)
    uneven = costs[steps[:, :, 0]] - costs[steps[:, :, -1]]
    turns = np.argsort(-uneven, axis=1, kind="stable")
    every = np.arange(len(steps))[:, None]
    loads = rng.random(steps[:, 0].shape) * costs.max() * 1e-9 if rng else np.zeros(steps[:, 0].shape)
    for turn in turns.T[:, :, None]:
        ranks = np.argsort(loads, axis=1, kind="stable")
        layer = steps[every[:, 0], turn[:, 0]]
        steps[every, turn, ranks] = layer
        loads[every, ranks] += costs[layer]
    return steps


def dealt(classes: Array, slots: Array, batches: Array, kinds: int, local: bool) -> Array:
    """The sample for each slot. `batches` (ranks × steps) counts the slots, which lie in that order.

    The reading order is cut into one run a rank, and each run into stretches. A slot takes a sample of its class
    from its own stretch; failing that from its rank's run; failing that the nearest that is left. Earlier slots
    take earlier samples, so it is the shuffle of the reading order that gives new row-mates.
    """
    ranks, steps = batches.shape
    stretches = max(1, min(steps, len(classes) // ranks // max(_LEAST_STRETCH, _STRETCH * kinds)))
    cells = min(ranks * stretches, _MOST_GROUPS // kinds) if local else 1
    sample_cells = np.arange(cells).repeat(np.diff(np.arange(cells + 1) * len(classes) // cells))
    slot_cells = (np.arange(batches.size) * cells // batches.size).repeat(batches.ravel())
    sample_groups, samples = sorted_places(classes.astype(np.int64) * cells + sample_cells)
    slot_groups, places = sorted_places(slots.astype(np.int64) * cells + slot_cells)
    result = np.empty(len(slots), np.int64)
    for width in (1, stretches, cells):
        # A group is one class in `width` neighbouring cells. Both sides stay sorted as the groups widen.
        groups = [both if width == 1 else both - both % cells % width for both in (sample_groups, slot_groups)]
        have, need = (np.bincount(side, minlength=kinds * cells) for side in groups)
        matched = np.minimum(have, need)
        taken, filled = _fronts(have, matched), _fronts(need, matched)
        result[places[filled]] = samples[taken]
        sample_groups, samples = sample_groups[~taken], samples[~taken]
        slot_groups, places = slot_groups[~filled], places[~filled]
    return result


def sorted_places(groups: Array) -> tuple[Array, Array]:
    """The groups in order, and the place that each came from. Packed keys sort faster than an argsort does."""
    place_bits = len(groups).bit_length()
    groups <<= place_bits
    groups |= np.arange(len(groups))
    groups.sort()
    return groups >> place_bits, groups & ((1 << place_bits) - 1)


def _fronts(sizes: Array, counts: Array) -> Array:
    """True for the first `counts` entries of each run, given the runs' `sizes`."""
    return np.tile([True, False], len(sizes)).repeat(np.stack([counts, sizes - counts], 1).ravel())
