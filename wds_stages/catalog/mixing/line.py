"""One part of a mix as an endless line of samples: pass after pass, block after block, each in a fixed order.

Every epoch takes the next samples of the line, so none comes again before all the others have come. A position on
the line counts samples. One block in one pass is a lap.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.seeds import generator
from ...core.shape import Array, Sizes
from ...plans.population import Population, summed
from ..source import Cut, Request, Source

GOLDEN = 0.6180339887498949
_HELD = 2  # blocks


class Amount(NamedTuple):
    """Of samples that fit a batch. The length is less what the stage cuts off."""

    samples: float
    length: float


@dataclass
class LineBlock:
    """The samples of one block that can be measured, in storage order."""

    population: Population
    problems: dict[int, str]  # of the others, by storage number
    request: Request
    seed: tuple[int | str, ...]

    @functools.cached_property
    def fits(self) -> Array:
        sizes, count = self.population.sizes, len(self.population)
        return np.ones(count, bool) if sizes is None or not count else self.request.strata(sizes) >= 0

    @functools.cached_property
    def lengths(self) -> Array:
        if (sizes := self.population.sizes) is None:
            return np.zeros(len(self.population))
        return np.where(self.fits, np.minimum(sizes.columns()[2], self.request.used_length), 0.0)

    @functools.cached_property
    def order(self) -> Array:
        """The rows as they come on the line. Any run of them has about its share of each range of sizes.

        In order of size, the n-th sample goes to n golden ratios round a circle, which is the most even way.
        """
        rng, sizes = generator("line", *self.seed), self.population.sizes
        order = rng.permutation(len(self.population))  # or a sorted dataset would give its classes one by one
        if sizes is None or not len(order):
            return order
        order = _by_size(order, sizes)
        return order[np.argsort((np.arange(len(order)) * GOLDEN + rng.random()) % 1)]

    @functools.cached_property
    def places(self) -> Array:
        """Where each row comes in that order."""
        places = np.empty_like(self.order)
        places[self.order] = np.arange(len(places))
        return places

    def amounts(self, unit: int) -> Array:
        """Each sample's, in the order of the line. `unit` is an index into Amount."""
        amounts: Array = (self.lengths if unit else self.fits)[self.order]
        return amounts

    def tally(self) -> list[float]:
        """The samples, the Amount, and checksums of which samples they are and of their sizes."""
        sizes = self.population.sizes
        columns = sizes.columns() if sizes else ()
        measured = summed(np.round(column * 1000).astype(np.int64) for column in columns)[1]
        chosen = summed([self.population.stored(np.arange(len(self.population)))])[1]
        return [len(self.population), self.fits.sum(), self.lengths.sum(), chosen, measured]


def _by_size(order: Array, sizes: Sizes) -> Array:
    """By aspect ratio, then by height, then by length. No rule has a say, so a place outlives a change of buckets."""
    heights, widths, lengths = sizes.columns()
    for key in (lengths, heights, heights / np.maximum(1, widths)):
        if key.min() != key.max():
            whole = key.dtype.kind == "i" and key.min() >= 0
            key = key.astype(np.min_scalar_type(key.max())) if whole else key  # which sorts by radix
            order = order[np.argsort(key[order], kind="stable")]
    return order


def read_block(source: Source, cut: Cut, request: Request, seed: tuple[int | str, ...] = ()) -> LineBlock:
    population, problems = source.block(cut, request).sound()
    return LineBlock(population.repeated(np.ones(len(population), int), "copy"), problems, request, seed)


class Rows(NamedTuple):
    """The positions of a stretch of the line that lie in one block: its rows × the passes in which it comes."""

    number: int
    passes: Array
    inside: Array
    whole: bool  # all are inside


class Line:
    """`tallies` has a row from `LineBlock.tally` for each block, and `turns` is the order in which they come."""

    def __init__(self, source: Source, request: Request, tallies: Array, turns: Array) -> None:
        self.source, self.request, self.blocks, self._turns = source, request, len(turns), turns
        self.seed: tuple[int | str, ...] = ()
        self._held: dict[int, LineBlock] = {}
        ends = np.cumsum(np.pad(tallies[turns, :3], ((1, 0), (0, 0))), 0)  # blocks + 1, × (samples, *Amount)
        self._starts, self._before = ends[:, 0].astype(np.int64), ends[:, 1:]
        self.count, self.whole = int(self._starts[-1]), Amount(*ends[-1, 1:].tolist())
        self.chosen, self.measured = (tallies[:, 3:].astype(np.int64).sum(0) % 2**32).tolist()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_held": {}}

    def block(self, number: int) -> LineBlock:
        if number not in self._held:
            cut = Cut(int(self._turns[number]), self.blocks, self.request.shuffled)
            self.hold(number, read_block(self.source, cut, self.request))
        return self._held[number]

    def hold(self, number: int, block: LineBlock) -> None:
        block.seed = (*self.seed, number)
        self._held = dict([*self._held.items(), (number, block)][-_HELD:])

    def before(self, position: int, unit: int) -> float:
        """The amount of all that lies before a position."""
        passes, within = divmod(position, self.count)
        number = int(self._starts.searchsorted(within, "right")) - 1
        if (into := within - int(self._starts[number])) and not self._counts_itself(number, unit):
            into = self.block(number).amounts(unit)[:into].sum()
        return float(passes * self.whole[unit] + self._before[number, unit] + into)

    def reach(self, amount: float, unit: int) -> int:
        """The position with most nearly this amount before it."""
        if abs(amount / self.whole[unit] - (passes := round(amount / self.whole[unit]))) < 1e-13 * (1 + passes):
            return passes * self.count
        whole_passes, left = divmod(amount, self.whole[unit])
        number = int(self._before[:, unit].searchsorted(left, "right")) - 1
        left -= self._before[number, unit]
        counted = not left or self._counts_itself(number, unit)
        into = round(left) if counted else nearest(self.block(number).amounts(unit), left)
        return int(whole_passes) * self.count + int(self._starts[number]) + into

    def edge_near(self, position: int, within: float) -> int:
        """The start of a lap, if one is so near. A block that two plans share is read twice, by halves."""
        passes, rest = divmod(position, self.count)
        edge = int(self._starts[np.abs(self._starts - rest).argmin()])
        return passes * self.count + edge if abs(edge - rest) <= within else position

    def laps(self, start: int, stop: int) -> range:
        """Those that begin between these positions, the empty ones too."""
        first, last = (divmod(position, self.count) for position in (start, stop))
        return range(*(n * self.blocks + int(self._starts.searchsorted(within)) for n, within in (first, last)))

    def lap_at(self, position: int) -> int:
        passes, within = divmod(position, self.count)
        return passes * self.blocks + int(self._starts.searchsorted(within, "right")) - 1

    def rows(self, start: int, stop: int) -> Iterator[Rows]:
        """The stretch from `start` to `stop`, block by block."""
        first, last = self.lap_at(start), self.lap_at(stop - 1)
        for lap in range(first, min(last + 1, first + self.blocks)) if stop > start else ():
            number = lap % self.blocks
            passes, size = np.arange(lap, last + 1, self.blocks) // self.blocks, self._size(number)
            begins = passes * self.count + self._starts[number]
            if not size:
                continue
            if begins[0] >= start and begins[-1] + size <= stop:
                yield Rows(number, passes, np.ones((size, len(passes)), bool), whole=True)
            else:
                positions = self.positions(number, passes)
                yield Rows(number, passes, (positions >= start) & (positions < stop), whole=False)

    def positions(self, number: int, passes: Array) -> Array:
        """A block's rows × these passes."""
        positions: Array = self.block(number).places[:, None] + (passes * self.count + self._starts[number])
        return positions

    def as_stored(self, start: int, stop: int) -> Array:
        """A stretch's positions, less `start`, lap by lap in storage order: the order in which ranks read them."""
        found = [self.positions(each.number, each.passes).T[each.inside.T] for each in self.rows(start, stop)]
        offsets: Array = np.concatenate([np.empty(0, np.int64), *found]) - start
        return offsets

    def amounts(self, start: int, stop: int, unit: int) -> Array:
        """The amount at each position of a stretch."""
        amounts = np.zeros(stop - start)
        for number, passes, inside, _ in self.rows(start, stop):
            block = self.block(number)
            own = (block.lengths if unit else block.fits)[inside.nonzero()[0]]
            amounts[self.positions(number, passes)[inside] - start] = own
        return amounts

    def _size(self, number: int) -> int:
        return int(self._starts[number + 1] - self._starts[number])

    def _counts_itself(self, number: int, unit: int) -> bool:
        """Whether each sample of a block amounts to 1, so that it need not be read."""
        return not unit and self._before[number + 1, 0] - self._before[number, 0] == self._size(number)


def nearest(amounts: Array, wanted: float) -> int:
    """How many of these, from the first on, add up most nearly to what is wanted.

    >>> nearest(np.array([4, 4, 4]), 7)
    2
    """
    return int((np.cumsum(amounts) - amounts / 2).searchsorted(wanted))
