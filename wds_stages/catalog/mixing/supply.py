"""What each part of a mix gives to each epoch and each block, and where a run that stops has got to in it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...core.seeds import value_code
from ...core.shape import Array
from ...plans.population import Population, joined
from ...plans.position import Outset
from ...storage.files import digest
from ..source import Block, Cut, Request
from .amounts import Asked
from .line import GOLDEN, Amount, Line
from .places import Place, Unseen, parsed, written

# A block of the mix ends where one of the part's does, if that changes what it takes by no more than this.
_SLACK = 0.02
_EPOCHS_HELD = 8


class Feeder(NamedTuple):
    """A leaf of the mix."""

    key: str  # names its data, whatever the part is called
    part: Any
    first: int  # of its storage numbers in the mix
    line: Line
    place: Place  # before its first sample


class Supply:
    """The parts as one stage measures them, from one outset on.

    `asked` gives an epoch's passes, and from the epoch `steady` on it is always the same. `unit` indexes Amount.
    """

    def __init__(
        self, feeders: Sequence[Feeder], request: Request, asked: Callable[[int], Asked], steady: int, by_length: bool
    ) -> None:
        self.feeders, self._request, self._steady, self.by_length = feeders, request, steady, by_length
        self._asked = functools.cache(asked)
        # Where steps take a number of samples, an epoch does too, so that its length never changes.
        self._unit = int(by_length and request.measure is not None)
        self.first_epoch = request.outset.epoch if request.outset else 0
        self._earlier = parsed(request.outset.places) if request.outset else {}
        self._unseen = [Unseen(each.line, self._earlier.get(each.key, each.place)) for each in feeders]
        self._any_pieces = any(each.pieces for each in self._unseen)
        self._edges: dict[int, tuple[Array, list[int]]] = {}
        self._arguments = feeders, request, asked, steady, by_length

    def __reduce__(self) -> Any:
        return Supply, self._arguments

    def asked(self, epoch: int) -> Asked:
        return self._asked(min(epoch, self._steady))

    def window(self, epoch: int, cut: Cut | None = None) -> list[tuple[int, int]]:
        """For each feeder, the stretch of its line that an epoch takes, or one block of it."""
        (before, starts), (after, stops) = self._edge(epoch), self._edge(epoch + 1)
        if cut is None or cut.of == 1:
            return list(zip(starts, stops))

        def edge(at: int, number: int) -> int:
            if number in (0, cut.of):
                return stops[at] if number else starts[at]
            more, unseen = (after[at] - before[at]) * number / cut.of, self._unseen[at]
            # Each part rounds its own way, or all small ones would come in the same blocks.
            position = unseen.reach(
                before[at] + (more if self._unit else math.floor(more + at * GOLDEN % 1)), self._unit
            )
            each = (stops[at] - starts[at]) / cut.of
            position = (
                unseen.line.edge_near(position, max(_SLACK * each, each >= 4)) if position >= unseen.stop else position
            )
            return min(stops[at], max(starts[at], position))

        return [(edge(at, cut.number), edge(at, cut.number + 1)) for at in range(len(starts))]

    def turn(self, epoch: int) -> str:
        """The same for epochs that take the same samples."""
        window = self.window(epoch)
        taken = [
            (each.key, each.line.measured, each.line.blocks, start % each.line.count, stop - start)
            for each, (start, stop) in zip(self.feeders, window)
        ]
        return digest(taken, self.by_length, (window, self._request.outset) if self.has_gaps(epoch) else None)

    def has_gaps(self, epoch: int) -> bool:
        """Whether the epoch passes over samples that were seen before the outset."""
        return any(start < min(stop, unseen.stop) for unseen, (start, stop) in zip(self._unseen, self.window(epoch)))

    def counts(self, epoch: int, blocks: int) -> Array:
        """The rows of each block, for a stage that takes every sample."""
        windows = (zip(self._unseen, self.window(epoch, Cut(number, blocks))) for number in range(blocks))
        return np.array([sum(_left_in(unseen, *stretch) for unseen, stretch in window) for window in windows])

    def block(self, cut: Cut, epoch: int) -> Block:
        problems: dict[int, str] = {}
        parts: list[list[Population]] = []
        spent: list[str] = []
        for at, (start, stop) in enumerate(self.window(epoch, cut)):
            feeder, taken_at_all = self.feeders[at], self.asked(epoch).passes[at] > 0
            line, lone = feeder.line, feeder.line.blocks == cut.of == 1 and taken_at_all
            parts.append([rows for rows, _ in self._rows(at, epoch, start, stop, spent, unfit=lone)])
            # The handler hears of a block's bad samples when the block is begun, and of a lone one's in every epoch.
            for lap in range(1) if lone else line.laps(start, stop)[: line.blocks]:
                found = line.block(lap % line.blocks).problems
                problems |= {number + feeder.first: problem for number, problem in found.items()}
        population = joined(parts) if any(parts) else self._nothing()
        bits = np.frombuffer("".join(spent).encode(), np.uint8) == ord("1")
        return Block(replace(population, by_length=self.by_length, spent=bits if spent else None), unplanned=problems)

    def places(self, epoch: int, cut: Cut | None = None, rest: Population | None = None) -> str:
        """At the start of an epoch, or where only the `rest` of one of its blocks is unseen."""
        places = dict(self._earlier)  # a part that has been removed keeps its place, in case it comes back
        for at, (start, stop) in enumerate(self.window(epoch, cut)):
            seen, pieces = (None, None) if rest is None else self._seen(at, epoch, start, stop, rest)
            moved = self._unseen[at].moved(start, seen, pieces)
            places[self.feeders[at].key] = replace(moved, name=self.feeders[at].place.name)
        return written(places)

    def used(self, places: str) -> dict[Any, Amount]:
        """How much of each part lies before these places."""
        found, totals = parsed(places), dict[Any, Array]()
        for each in self.feeders:
            unseen = Unseen(each.line, found.get(each.key, each.place))
            totals[each.part] = totals.get(each.part, 0) + np.array([unseen.used(0), unseen.used(1)])
        return {part: Amount(*total.tolist()) for part, total in totals.items()}

    def shares(self, epoch: int) -> dict[Any, dict[str, float]]:
        """For each part: the share that was asked, the share that the epoch plans, and its passes."""
        unit, totals = int(self.by_length), dict[Any, Array]()
        windows = zip(self.feeders, self._unseen, self.asked(epoch).passes, self.window(epoch))
        for each, unseen, passes, (start, stop) in windows:
            after, before = (Unseen(each.line, unseen.moved(edge)).used(unit) for edge in (stop, start))
            whole = each.line.whole[unit]
            totals[each.part] = totals.get(each.part, 0) + np.array([whole * passes, after - before, whole])
        asked, real, _ = sum(totals.values(), np.zeros(3)).tolist()
        return {
            part: {"asked_share": round(a / asked, 8), "real_share": r / (real or 1), "passes": round(a / whole, 8)}
            for part, (a, r, whole) in ((part, total.tolist()) for part, total in totals.items())
        }

    def check(self, places: str) -> bool:
        """Refuses the places of other data. Returns whether the lines are in the order that they had."""
        saved, ours = parsed(places), {each.key: each.place for each in self.feeders}
        gone = {place.name for key, place in saved.items() if key not in ours}
        fix = "or start an epoch afresh with set_epoch"
        for key, own in ours.items():
            theirs = saved.get(key)
            if (theirs is None and own.name in gone) or (theirs and len({own.stored, theirs.stored} - {None}) > 1):
                raise ValueError(
                    f"the loader state is from other data: the part {own.name!r} has other shards, filters or seeds. "
                    f"Restore those, or give the part a new name to start it from its beginning, {fix}"
                )
            if theirs and theirs.span and theirs.measured != own.measured:
                raise ValueError(
                    f"the loader state is from the middle of a pass over the part {own.name!r}, whose sizes were "
                    f"measured otherwise, so it cannot tell which samples are left. Restore size=, {fix}"
                )
        if not saved.keys() & ours.keys():
            raise ValueError(f"the loader state is from other data: it has none of this mix's parts. Add one, {fix}")
        return all(saved[key].measured == own.measured for key, own in ours.items() if key in saved)

    def cut_as(self, places: str, outset: Outset | None) -> Outset | None:
        """An outset under which the parts have the blocks that they had at these places, whatever is chosen today."""
        saved, earlier = parsed(places), parsed(outset.places) if outset else {}
        other = {
            each.key: replace(each.place, blocks=saved[each.key].blocks)
            for each in self.feeders
            if each.key in saved and each.key not in earlier and saved[each.key].blocks != each.place.blocks
        }
        return Outset(outset.epoch if outset else 0, written({**earlier, **other})) if other else outset

    def _edge(self, epoch: int) -> tuple[Array, list[int]]:
        """The amounts that the epochs from the outset to this one take, and the positions that they reach."""
        if epoch not in self._edges:
            first, amounts = self.first_epoch, np.zeros(len(self.feeders))
            wholes = np.array([each.line.whole[self._unit] for each in self.feeders])
            while first < epoch:
                stop = first + 1 if first < self._steady else epoch
                asked = self.asked(first)
                amounts += wholes * asked.passes * (stop - first) if self._unit else asked.samples(wholes, first, stop)
                first = stop
            reached = [unseen.reach(amount, self._unit) for unseen, amount in zip(self._unseen, amounts.tolist())]
            self._edges = dict([*self._edges.items(), (epoch, (amounts, reached))][-_EPOCHS_HELD:])
        return self._edges[epoch]

    def _rows(
        self, at: int, epoch: int, start: int, stop: int, spent: list[str], *, unfit: bool = False, placed: bool = False
    ) -> Iterator[tuple[Population, Array | None]]:
        """A feeder's rows for each of its blocks in a stretch. With `placed`, their positions too.

        A sample that fits no batch has one row, so that the handler hears of it; with `unfit`, even out of its turn.
        The bits of samples that have been seen in part are added to `spent`.
        """
        feeder, unseen = self.feeders[at], self._unseen[at]
        line, first_pass = feeder.line, self._edge(epoch)[1][at] // feeder.line.count
        gaps = start < unseen.stop
        seen = unseen.seen(start, stop) if gaps else None
        for number, passes, taken, _ in line.rows(start, stop):
            block = line.block(number)
            positions = line.positions(number, passes) if gaps or placed else None
            if seen is not None and positions is not None:
                taken &= ~seen.take(positions - start, mode="clip")
            if not block.fits.all():
                told = ~block.fits & (unfit | taken.any(1))
                taken[~block.fits], taken[told, 0] = False, True
            rows, copies = taken.nonzero()
            population = block.population.repeated(taken.sum(1), "copy")
            laps = passes * line.blocks + number - line.lap_at(start)
            marks = {"copy": (passes - first_pass)[copies], "lap": laps.astype(np.int32)[copies]}
            if (measure := line.request.measure) and measure.measures != "picture":
                marks["used"] = block.lengths[rows]
            if self._request.by_part:
                marks["value"] = np.full(len(rows), value_code(feeder.part))
            if self._any_pieces:
                marks["spent"] = _spent(positions[taken] if positions is not None else rows * 0 - 1, unseen, spent)
            yield (
                replace(
                    population,
                    sizes=population.sizes if self._request.measure else None,
                    numbers=population.stored(np.arange(len(rows))) + feeder.first,
                    marks={**population.marks, **marks},
                ),
                None if positions is None else positions[taken],
            )

    def _seen(self, at: int, epoch: int, start: int, stop: int, rest: Population) -> tuple[Array, dict[int, str]]:
        """Which positions of a feeder's stretch have no row left in `rest`, and the pieces of those that have some."""
        seen, pieces = np.ones(stop - start, bool), dict[int, str]()
        feeder = self.feeders[at]
        if rest.parts is None or not len(rows := np.arange(*rest.part_edges[at : at + 2])):
            return seen, pieces
        left, least = rest.is_member[rows], rest.marks["copy"][rows].min()
        span = int(rest.marks["copy"][rows].max() - least) + 1

        def names(population: Population, own: Array) -> Array:
            named: Array = (population.stored(own) - feeder.first) * span + population.marks["copy"][own] - least
            return named

        items = names(rest, rows)
        firsts = np.flatnonzero(np.diff(items, prepend=-1))  # a row's pieces are adjacent
        counts, unseen = np.diff(firsts, append=len(rows)), np.add.reduceat(left, firsts, dtype=int)
        order = np.argsort(items[firsts])
        for population, positions in self._rows(at, epoch, start, stop, [], placed=True):
            assert positions is not None
            wanted = names(population, np.arange(len(population)))
            found = order[items[firsts].searchsorted(wanted, sorter=order).clip(max=len(order) - 1)]
            open_ = (unseen[found] > 0) & (items[firsts][found] == wanted) & (positions >= start) & (positions < stop)
            seen[positions[open_] - start] = False
            begun = open_ & (unseen[found] < counts[found])
            for position, row in zip(positions[begun].tolist(), found[begun].tolist()):
                pieces[position] = "".join("10"[bit] for bit in left[firsts[row] :][: counts[row]].tolist())
        return seen | (feeder.line.amounts(start, stop, 0) == 0), pieces

    def _nothing(self) -> Population:
        population = self.feeders[0].line.block(0).population
        empty = population.repeated(np.zeros(len(population), int), "copy")
        marks = {**empty.marks, "value": np.empty(0, np.int64)}
        return replace(empty, sizes=empty.sizes if self._request.measure else None, marks=marks)


def _left_in(unseen: Unseen, start: int, stop: int) -> int:
    return stop - start - (int(unseen.seen(start, stop).sum()) if start < unseen.stop else 0)


def _spent(positions: Array, unseen: Unseen, spent: list[str]) -> Array:
    """For each position, where the bits of its pieces begin in `spent`; -1 where none of them has been seen."""
    offsets, length = np.full(len(positions), -1), sum(map(len, spent))
    for row in np.flatnonzero(np.isin(positions, list(unseen.pieces))).tolist():
        spent.append(unseen.pieces[int(positions[row])])
        offsets[row], length = length, length + len(spent[-1])
    return offsets


def same_places(ours: str, theirs: str) -> bool:
    def plain(places: Mapping[str, Place]) -> dict[str, Place]:
        return {key: replace(place, name="", stored=None) for key, place in places.items()}

    return plain(parsed(ours)) == plain(parsed(theirs))
