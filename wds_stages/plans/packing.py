"""Packs a histogram of lengths into patterns: rows of slots, each row with a number of copies.

There are two packers. `fill_rows` fills one row at a time to the brim, at random, and usually needs the fewest rows.
Where lengths cluster, it uses up the short samples that later rows need, and `best_fit` does better.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.shape import Array

# Lengths that agree in this many leading bits are one class. Up to 512 each length is its own, and above
# that a slot wastes about 0.1%. So a histogram has a few thousand classes at most, whatever the capacity.
_BITS = 9
# Fine classes, for where that waste costs rows: up to 65,536 each length is its own.
FINE_BITS = 16
# Seconds are raised to a multiple of this, so that their sums are exact.
_TICK = 2.0**-20
# A row counts as full when no more than this share of it is empty.
FULL = 1 / 2000
_TRIES = 48
# One class takes at most this part of a row's room at a time. Long rows are then quick to fill, yet varied.
_HELPINGS = 8
_DRAWS = 256


class Histogram(NamedTuple):
    tops: Array  # the longest length in each class, rising
    counts: Array


class Pattern(NamedTuple):
    classes: list[int]  # of each slot
    copies: int


def count_rows(patterns: list[Pattern]) -> int:
    return sum(pattern.copies for pattern in patterns)


def classify(lengths: Array, bits: int | None = None, times: Array | None = None) -> tuple[Array, Histogram]:
    """Each length's class, and the histogram. `times` says how many samples have each length, if not one.

    >>> classes, histogram = classify(np.array([7, 1001, 7, 1002]))
    >>> classes.tolist(), histogram.tops.tolist(), histogram.counts.tolist()
    ([0, 1, 0, 1], [7.0, 1002.0], [2, 2])
    """
    exact = np.ceil(lengths.astype(np.float64) / _TICK) * _TICK if lengths.dtype.kind == "f" else lengths.astype(float)
    codes = exact.view(np.int64) - 1  # a float's bits rise with its value; less one, a round length tops its class
    codes >>= 53 - (bits or _BITS)
    codes -= codes.min()
    counts = np.bincount(codes, times).astype(np.int64)
    tops = np.zeros(len(counts))
    np.maximum.at(tops, codes, exact)
    used = counts > 0
    numbers: Array = (np.cumsum(used) - used).astype(np.min_scalar_type(used.sum()))
    return numbers[codes], Histogram(tops[used], counts[used])


class _Open(NamedTuple):
    """Equal rows, of which only the first four fields are ever compared."""

    room: float
    slots: float
    number: int
    copies: int
    held: Any  # None, or a class, how often each row has it, and what else they hold


def best_fit(histogram: Histogram, capacity: float, max_samples: int | None) -> list[Pattern]:
    """Best-fit decreasing: from the longest down, each sample goes to the fullest row that has room for it.

    Equal rows are filled together, so the work grows with the classes and not with the samples.

    >>> best_fit(Histogram(np.array([2, 3, 7]), np.array([3, 1, 4])), 10, None)
    [Pattern(classes=[1, 2], copies=1), Pattern(classes=[0, 2], copies=3)]
    """
    lengths, numbers = np.minimum(histogram.tops, capacity).tolist(), itertools.count()
    # Rising by room. The last are the empty ones, of which there are always enough.
    rows, full = [_Open(capacity, max_samples or math.inf, -1, int(histogram.counts.sum()), None)], []
    for kind, length, left in reversed(list(zip(itertools.count(), lengths, histogram.counts.tolist()))):
        while left:
            room, slots, _, copies, held = row = rows[place := bisect.bisect_left(rows, (length,))]
            each = int(min(room // length, slots, left))
            if (taking := min(copies, left // each)) == copies:
                del rows[place]
            else:
                rows[place] = row._replace(copies=copies - taking)
            row = _Open(room - each * length, slots - each, next(numbers), taking, (kind, each, held))
            if row.slots and row.room >= lengths[0]:
                bisect.insort(rows, row)
            else:
                full.append(row)
            left -= each * taking
    return [Pattern(list(_classes(row.held)), row.copies) for row in full + rows if row.held]


def _classes(held: Any) -> Iterator[int]:
    while held:
        kind, times, held = held
        yield from itertools.repeat(kind, times)


def fill_rows(
    histogram: Histogram, capacity: float, max_samples: int | None, rng: np.random.Generator
) -> list[Pattern]:
    """Patterns that hold exactly the histogram's samples, none of which may be over the capacity.

    Each begins with the longest sample left, and is repeated until one of its classes runs out. So the work
    grows with the classes and not with the samples.

    >>> fill_rows(Histogram(np.array([2, 3, 8]), np.array([500, 2, 498])), 10, None, np.random.default_rng(0))[0]
    Pattern(classes=[2, 0], copies=498)
    """
    stock = _Stock(histogram, capacity, max_samples or math.inf, rng)
    patterns = []
    while stock.lengths:
        patterns.append(stock.next_pattern())
    return patterns


class _Row:
    """A pattern in the making."""

    __slots__ = ("copies", "room", "slots", "uses")

    def __init__(self, uses: dict[float, int], room: float, slots: float, copies: int) -> None:
        self.uses, self.room, self.slots, self.copies = uses, room, slots, copies

    def fork(self) -> _Row:
        return _Row(dict(self.uses), self.room, self.slots, self.copies)


class _Stock:
    """The samples that are in no pattern yet."""

    def __init__(self, histogram: Histogram, capacity: float, slots: float, rng: np.random.Generator) -> None:
        self._capacity, self._slots, self._rng = capacity, slots, rng
        self.lengths: list[float] = np.minimum(histogram.tops, capacity).tolist()
        self._classes = {length: number for number, length in enumerate(self.lengths)}
        self._left: dict[float, int] = dict(zip(self.lengths, histogram.counts.tolist()))
        self._samples, self._total = int(histogram.counts.sum()), float(histogram.counts @ histogram.tops)
        self._draws = self._drawn()

    def next_pattern(self) -> Pattern:
        longest = self.lengths[-1]
        row = _Row({}, self._capacity, self._slots, self._left[longest])
        self._put(row, longest)
        if self._total <= self._capacity and self._samples <= self._slots:
            self._take_all(row)
        elif self._samples / self._slots > self._total / self._capacity:
            self._fill_slots(row)
        else:
            row = self._filled_room(row, longest)
        classes = []
        for length, uses in row.uses.items():
            classes += [self._classes[length]] * uses
            self._left[length] -= uses * row.copies
            if not self._left[length]:
                del self._left[length], self.lengths[bisect.bisect_left(self.lengths, length)]
        self._samples -= len(classes) * row.copies
        self._total -= (self._capacity - row.room) * row.copies
        return Pattern(classes, row.copies)

    def _take_all(self, row: _Row) -> None:
        for length in reversed(self.lengths):
            if times := self._left[length] - row.uses.get(length, 0):
                self._put(row, length, times)

    def _fill_slots(self, row: _Row) -> None:
        """For when `max_samples` is what limits the rows: each sample leaves room for the slots after it."""
        while row.slots:
            length = self._longest(row, row.room / row.slots) or self._longest(row, min(row.room, self.lengths[0]))
            if not length:
                break
            self._put(row, length)

    def _filled_room(self, row: _Row, longest: float) -> _Row:
        """Fills most of the row at random, then tries endings until one leaves no room."""
        while row.room > 3 * longest and row.slots > 3:
            if not (length := self._any(row, row.room) or self._longest(row, row.room)):
                return row
            spare = (self._left[length] - row.uses.get(length, 0)) // row.copies
            self._put(row, length, max(1, int(min(row.room / length / _HELPINGS, row.slots / _HELPINGS, spare))))
        best = row
        for attempt in range(_TRIES):
            ending = row.fork()
            for _ in range(attempt and 1 + attempt % 4):
                if ending.slots > 1 and (length := self._any(ending, ending.room - self.lengths[0])):
                    self._put(ending, length)
            while ending.slots and (length := self._longest(ending, ending.room)):
                self._put(ending, length)
            if ending.room < best.room:
                best = ending
            if best.room <= self._capacity * FULL or row.room < 2 * self.lengths[0] or row.slots < 2:
                break
        return best

    def _put(self, row: _Row, length: float, times: int = 1) -> None:
        uses = row.uses[length] = row.uses.get(length, 0) + times
        row.room -= length * times
        row.slots -= times
        row.copies = min(row.copies, self._left[length] // uses)

    def _longest(self, row: _Row, most: float) -> float:
        """The longest length of at most `most` that the row has not used up; 0 if there is none."""
        for place in range(bisect.bisect_right(self.lengths, most) - 1, -1, -1):
            length = self.lengths[place]
            if self._left[length] > row.uses.get(length, 0):
                return length
        return 0

    def _any(self, row: _Row, most: float) -> float:
        """Like `_longest`, but at random, and by preference a length of which many are left."""
        length = next(self._draws)
        if length <= most and self._left.get(length, 0) > row.uses.get(length, 0):
            return length
        fitting = bisect.bisect_right(self.lengths, most)
        return fitting and self._longest(row, self.lengths[int(self._rng.random() * fitting)])

    def _drawn(self) -> Iterator[float]:
        while True:
            lengths, ends = list(self._left), np.cumsum(np.fromiter(self._left.values(), np.int64))
            for place in ends.searchsorted(self._rng.random(_DRAWS) * ends[-1], "right").tolist():
                yield lengths[place]
