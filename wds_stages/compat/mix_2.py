"""How release 0.2 chose a mix's samples, in which its states finish their epochs.

Samples that could stand in for each other formed a group with a fixed quota, and took turns at it. The plan was
made for each group's longest.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..catalog.counts import Tallies
from ..catalog.mixing.mix import Mix
from ..catalog.source import Block, Cut, Request, Source
from ..core.seeds import generator
from ..core.shape import Array, Sizes
from ..plans.course import Tally
from ..plans.order import ranges
from ..plans.population import BLOCK_SIZE, Population
from ..sizing.measure import Measure
from ..storage.files import digest

_APART = 0.6180339887  # so that many parts do not all round the same way
# Where lengths differ, a group is at most this large, unless the fraction is smaller than one in so many.
_GROUP = 10


def source_of(source: Source) -> Source:
    return _OldMix(source._parts, source._phases, source._seed) if isinstance(source, Mix) else source


class _Known(NamedTuple):
    """What a mix has worked out under one measure, for each leaf."""

    measure: Measure | None
    used_length: float
    sizes: Array  # leaves × (samples, length)
    passes: list[float]


class _OldMix(Mix):
    _known: _Known | None = None
    _whole: dict[int, Block]  # the leaves' blocks under that measure, while they are small together

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_whole": {}}

    @property
    def seeds(self) -> Sequence[int]:
        return ()

    def supply(self, request: Request) -> None:
        return None

    def turn(self, request: Request) -> Any:
        return request.epoch if any(passes % 1 for passes in self._worked_out(request).passes) else None

    def extent(self, request: Request) -> int:
        known = self._worked_out(request)
        return max(math.ceil(known.sizes[:, 0] @ known.passes), self._stored(request))

    def key(self) -> Any:
        keys = [source_of(part.source).key() for part in self._parts]
        return None if None in keys else ["mix", keys, self._phases[0], self._seed]

    def epoch_facts(self, request: Request) -> dict[str, Any]:
        inner = [source_of(part.source).epoch_facts(request) for part in self._parts]
        return {"the mix's amounts (a digest)": digest(*self._phases, inner)}

    def block(self, cut: Cut, request: Request) -> Block:
        known, populations, chosen = self._worked_out(request), [], []
        problems: dict[int, str] = {}
        for at, (passes, first) in enumerate(zip(known.passes, self.shards.firsts.tolist())):
            read = functools.partial(self._sound, at, request)
            own, found = self._leaf_block(at, request, cut).sound()
            # The rounding is carried from block to block, which is exact where no filter makes them uneven.
            before = int(known.sizes[at, 0]) * cut.number // cut.of
            draw = Draw(generator("turns", self._seed, at, cut.number), (0.5 + before * passes + at * _APART) % 1)
            rows = list(part_rows(read, own, cut, passes, request, draw, promptly=self._phases[0].repeats is not None))
            populations += [replace(each, numbers=each.stored(np.arange(each.count)) + first) for each in rows]
            chosen.append(own.stored(own.rows(np.arange(len(own)))) + first)
            problems |= {number + first: problem for number, problem in found.items() if passes}
        population = replace(joined(populations) if populations else Population(0), by_length=bool(self._unit))
        return Block(population, chosen=np.concatenate(chosen), unplanned=problems)

    def _stored(self, request: Request) -> int:
        """Parts that are cut from the same shards share their rows."""
        return sum({id(leaf.source.shards): leaf.source.extent(request) for leaf in self._leaves}.values())

    def _worked_out(self, request: Request) -> _Known:
        if (known := self._known) is None or known[:2] != (request.measure, request.used_length):
            self._whole, small = {}, self._stored(request) <= BLOCK_SIZE
            sizes, kin = np.zeros((len(self._leaves), 2)), dict[int, list[int]]()
            for at, leaf in enumerate(self._leaves):
                kin.setdefault(id(leaf.source.shards), []).append(at)
            for leaves in kin.values():
                sizes[leaves] = self._sizes(leaves, request, small)
            self._known = known = _Known(request.measure, request.used_length, sizes, self.leaf_passes(sizes, 0))
        return known

    def _sizes(self, leaves: Sequence[int], request: Request, small: bool) -> Array:
        """The samples and the length of leaves that are cut from the same shards, and so take each block in turn.

        Those of a large mix are kept, like a plan's counts.
        """
        sources, counted = [self._leaves[at].source for at in leaves], self._counted(request)
        blocks = -(-sources[0].extent(counted) // BLOCK_SIZE)

        def size(at: int, number: int) -> list[float]:
            block = self._leaves[at].source.block(Cut(number, blocks), counted)
            if small and counted is request:
                self._whole[at] = block
            population = block.sound()[0]
            lengths = 0 if population.sizes is None else population.member_sizes().columns()[2]
            return [len(population), np.minimum(lengths, request.used_length).sum()]

        def count(number: int) -> Tally:
            return {"sizes": np.array([size(at, number) for at in leaves], float)}

        if small:
            return count(0)["sizes"]
        keys = [key for each in sources for key in (each.key(), each.sizes_key(counted.measure))]
        key = None if None in keys else [keys, "sizes", blocks, float(request.used_length)]
        tallies = Tallies(key, blocks, sources[0].shards.counts_home)
        sizes: Array = np.sum([tally["sizes"] for tally in tallies.gather(count)], axis=0)
        return sizes

    def _leaf_block(self, at: int, request: Request, cut: Cut) -> Block:
        return (cut.of == 1 and self._whole.get(at)) or self._leaves[at].source.block(cut, request)

    def _sound(self, at: int, request: Request, cut: Cut) -> Population:
        return self._leaf_block(at, request, cut).sound()[0]


def part_rows(
    read: Callable[[Cut], Population],
    own: Population,
    cut: Cut,
    passes: float,
    request: Request,
    draw: Draw,
    *,
    promptly: bool,
) -> Iterator[Population]:
    """`own` is the part's share of the block, as `read` gives it, and takes the fraction of a pass.

    The whole passes are laid end to end and cut into the blocks, so that a sample's copies lie in different ones.
    Of 3 blocks, with 2 passes, the second has the last third of one pass and the first third of the next.
    With `promptly`, a fraction f reaches every sample within 1/f epochs, rounded up.
    """
    whole, fraction = int(passes), float(f"{passes % 1:.9g}")
    most_epochs = 0 if whole else math.ceil(1 / fraction) if promptly and fraction else math.inf
    if cut.of == 1:
        yield _with_fraction(own, whole, 0, fraction, request, draw, most_epochs)
        return
    each, pieces = divmod(whole, cut.of)
    if each:
        yield _copies(read(Cut()), each, cut.number * each)
    copy, first = divmod(cut.number * pieces, cut.of)
    for start, stop, number in ((first, min(cut.of, first + pieces), copy), (0, first + pieces - cut.of, copy + 1)):
        if stop > start:
            piece = cut._replace(number=start, span=stop - start)
            yield _copies(own if piece == cut else read(piece), 1, each * cut.of + number)
    if fraction:
        yield _with_fraction(own, 0, whole, fraction, request, draw, most_epochs)


def joined(populations: Sequence[Population]) -> Population:
    """One population whose parts are these, in each of which every row is a member."""
    shards = [each.shards[each.shards > 0] for each in populations if each.shards is not None]
    bounded = any(each.real_sizes is not None for each in populations)
    return Population(
        sum(each.count for each in populations),
        _sizes([each.sizes for each in populations]),
        np.concatenate(shards),
        numbers=np.concatenate([each.stored(np.arange(each.count)) for each in populations]),
        real_sizes=_sizes([each.true_sizes for each in populations]) if bounded else None,
        parts=np.array([len(each) for each in shards]),
        marks={"copy": np.concatenate([each.marks["copy"] for each in populations])},
    )


def _sizes(parts: Sequence[Sizes | None]) -> Sizes | None:
    columns = [sizes.columns() for sizes in parts if sizes is not None]
    return Sizes(*map(np.concatenate, zip(*columns))) if columns else None


def _copies(population: Population, times: int | Array, first: int) -> Population:
    result = population.repeated(np.broadcast_to(times, len(population)), "copy")
    return replace(result, marks={"copy": result.marks["copy"] + np.int32(first)}) if first else result


def _with_fraction(
    population: Population,
    whole: int,
    first: int,
    fraction: float,
    request: Request,
    draw: Draw,
    most_epochs: float,
) -> Population:
    """Each member `whole` times, and those whose turn it is once more, planned as their group's longest."""
    if not (fraction and len(population)):
        return _copies(population, whole, first)
    sizes = None if population.sizes is None else population.member_sizes()
    strata = np.zeros(len(population), np.int8) if sizes is None else request.strata(sizes)
    lengths = np.ones(len(population), np.int8) if sizes is None else sizes.columns()[2]
    # A sample that fits no batch takes no turns, but must come once, to reach the handler.
    times, fitting = np.where(strata < 0, max(1, whole), whole), np.flatnonzero(strata >= 0)
    if not fitting.size:
        return _copies(population, times, first)
    turn = take_turn(strata[fitting], lengths[fitting], fraction, request.epoch, draw, most_epochs=most_epochs)
    times[fitting[turn.taken]] += 1
    result = _copies(population, times, first)
    if sizes is None:
        return result
    planned = np.arange(len(population)).repeat(times)  # for each row, the member whose size it is planned with
    planned[np.cumsum(times)[fitting[turn.taken]] - 1] = fitting[turn.longest]
    return replace(result, sizes=sizes.take(planned), real_sizes=result.sizes)


class Turn(NamedTuple):
    """The places of the samples whose turn it is, and for each the place of its group's longest."""

    taken: Array
    longest: Array


class Draw(NamedTuple):
    """The same in every epoch. `owed`, from 0 to 1, is the part of a sample that earlier blocks left untaken."""

    rng: np.random.Generator
    owed: float


def take_turn(strata: Array, lengths: Array, fraction: float, epoch: int, draw: Draw, *, most_epochs: float) -> Turn:
    """Every sample has its turn within `most_epochs`, even if that takes more than the fraction.

    With `most_epochs` infinite, it has one at some time; with 0, only if the fraction allows.

    >>> turns = [take_turn(np.zeros(4, int), np.array([9, 1, 8, 2]), 0.5, epoch,
    ...                    Draw(np.random.default_rng(0), 0.5), most_epochs=2) for epoch in (0, 1)]
    >>> [(turn.taken.tolist(), turn.longest.tolist()) for turn in turns]
    [([1, 2], [3, 0]), ([3, 0], [3, 0])]
    """
    order = _sorted(strata, lengths, draw.rng)
    starts = _group_starts(strata[order], lengths[order], fraction)
    counts = np.diff(starts, append=len(order))  # groups
    least = np.maximum(1, np.ceil(counts / (most_epochs or math.inf))).astype(np.int64)
    quotas = _quotas(counts, least, fraction, dither=draw.owed, bound=bool(most_epochs))
    # Each group starts at a place of its own, or one epoch would take every group's shortest.
    firsts = (quotas * epoch + draw.rng.integers(counts)) % counts
    within = ranges(firsts, quotas) % counts.repeat(quotas)  # each place in a quota
    return Turn(order[starts.repeat(quotas) + within], order[starts + counts - 1].repeat(quotas))


def _sorted(strata: Array, lengths: Array, rng: np.random.Generator) -> Array:
    """By stratum and length. Ties are shuffled, or an epoch would take just a few of a sorted dataset's classes."""
    order = rng.permutation(len(strata))
    for key in (lengths, strata):
        if key.min() != key.max():
            narrow = key.astype(np.min_scalar_type(key.max())) if key.dtype.kind == "i" else key  # sorts by radix
            order = order[np.argsort(narrow[order], kind="stable")]
    return order


def _group_starts(strata: Array, lengths: Array, fraction: float) -> Array:
    """Runs of a few neighbours within a stratum, joined where all their lengths are equal."""
    if strata[0] == strata[-1] and lengths[0] == lengths[-1]:
        return np.zeros(1, np.int64)
    size = max(math.ceil(1 / fraction), Fraction(fraction).limit_denominator(_GROUP).denominator)
    size = min(len(strata), _GROUP if size == 2 and fraction != 0.5 else size)
    firsts = np.flatnonzero(np.diff(strata, prepend=strata[0] - 1))
    runs = -(-np.diff(firsts, append=len(strata)) // size)  # strata
    starts: Array = firsts.repeat(runs) + ranges(np.zeros_like(runs), runs) * size
    lasts = np.append(starts[1:], len(strata)) - 1
    joined = (strata[starts[:-1]] == strata[starts[1:]]) & (lengths[starts[:-1]] == lengths[lasts[1:]])
    result: Array = starts[np.concatenate([[True], ~joined])]
    return result


def _quotas(counts: Array, least: Array, fraction: float, *, dither: float, bound: bool) -> Array:
    """Each group's part of the fraction. Those raised to their `least` are paid for, evenly, by those above it."""
    fair = _spread(counts, fraction, dither)
    if not bound and least.sum() > fair.sum():
        return fair
    quotas = np.maximum(fair, least)
    spare = quotas - least
    result: Array = quotas - _spread(spare, min(1, (quotas.sum() - fair.sum()) / max(1, spare.sum())), 0.5)
    return result


def _spread(counts: Array, share: float, dither: float) -> Array:
    """That share of each count, rounded so that the errors do not add up."""
    result: Array = np.diff(np.floor(np.cumsum(counts) * share + dither).astype(np.int64), prepend=0)
    return result
