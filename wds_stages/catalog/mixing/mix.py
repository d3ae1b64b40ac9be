"""The source that blends sources."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...core.seeds import generator
from ...core.shape import Array
from ...plans.course import Tally
from ...plans.population import BLOCK_SIZE, Population
from ...sizing.measure import Measure
from ...storage.files import digest
from ..columns import Column
from ..counts import Tallies
from ..source import Block, Cut, Leaf, Pipe, Request, Source
from ..tar.reader import Reader
from .amounts import Amounts
from .chain import Chain
from .quotas import Draw
from .rows import joined, part_rows

_MOST_ROWS = 1 << 40
# Quotas of at least one may take more than was asked. Above this share of a block, that gets a warning.
_EXCESS = 0.01
_APART = 0.6180339887  # so that many parts do not all round the same way


class Part(NamedTuple):
    name: Hashable
    source: Source
    pipes: tuple[Pipe, ...] = ()


class _Known(NamedTuple):
    """What a mix has worked out under one measure, for each leaf."""

    measure: Measure | None
    used_length: float
    sizes: Array  # leaves × (samples, length)
    passes: list[float]


class Mix(Source):
    """A mix inside a mix is flattened: each of its leaves is passed over as often as both together ask."""

    def __init__(self, parts: Sequence[Part], amounts: Amounts, seed: int) -> None:
        self._parts, self._amounts, self._seed = parts, amounts, seed
        self._leaves = [
            Leaf(part.name, leaf.source, leaf.pipes + part.pipes) for part in parts for leaf in part.source.leaves()
        ]
        self._shards = Chain([leaf.source.shards for leaf in self._leaves])
        self._known: _Known | None = None
        self._whole: dict[int, Block] = {}  # the leaves' blocks under that measure, while they are small together

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_whole": {}}

    @property
    def shards(self) -> Chain:
        return self._shards

    def rotates(self, request: Request) -> bool:
        return any(passes % 1 for passes in self._worked_out(request).passes)

    def stand_ins(self) -> Array:
        firsts = self.shards.firsts
        return np.concatenate([leaf.source.stand_ins() + first for leaf, first in zip(self._leaves, firsts)])

    def leaves(self) -> Sequence[Leaf]:
        return self._leaves

    def leaf_passes(self, sizes: Array) -> list[float]:
        """From the leaves' sizes, as rows of (samples, length)."""
        ends = np.cumsum([len(part.source.leaves()) for part in self._parts])
        by_part = np.split(sizes, ends[:-1])
        inner = [part.source.leaf_passes(own) for part, own in zip(self._parts, by_part)]
        totals = [float(own[:, self._unit] @ passes) for own, passes in zip(by_part, inner)]
        for part, own in zip(self._parts, by_part):
            if not own[:, 0].all():
                raise ValueError(
                    f"the part {part.name!r} of the mix has no samples left after its filters and the handler; "
                    "loosen where(), or remove the part"
                )
        outer = self._amounts.passes(totals)
        return [float(f"{times * each:.9g}") for times, passes in zip(outer, inner) for each in passes]

    def weighs_length(self) -> bool:
        return self._amounts.by == "length" or any(part.source.weighs_length() for part in self._parts)

    def extent(self, request: Request) -> int:
        known = self._worked_out(request)
        rows = math.ceil(known.sizes[:, 0] @ known.passes)
        if rows > _MOST_ROWS:
            raise ValueError(f"the mix asks for {rows:,} samples an epoch, over {_MOST_ROWS:,}; lower repeats or total")
        return max(rows, self._stored(request))

    def block(self, cut: Cut, request: Request) -> Block:
        known, populations, chosen, excess = self._worked_out(request), [], [], {}
        problems: dict[int, str] = {}
        for at, (leaf, passes, first) in enumerate(zip(self._leaves, known.passes, self.shards.firsts.tolist())):
            read = functools.partial(self._sound, at, request)
            own, found = self._leaf_block(at, request, cut).sound()
            # The rounding is carried from block to block, which is exact where no filter makes them uneven.
            before = int(known.sizes[at, 0]) * cut.number // cut.of
            draw = Draw(generator("turns", self._seed, at, cut.number), (0.5 + before * passes + at * _APART) % 1)
            rows = list(part_rows(read, own, cut, passes, request, draw, promptly=self._amounts.repeats is not None))
            populations += [replace(each, numbers=each.stored(np.arange(each.count)) + first) for each in rows]
            chosen.append(own.stored(own.rows(np.arange(len(own)))) + first)
            problems |= {number + first: problem for number, problem in found.items() if passes}
            if 0 < passes < 1:
                excess[leaf.name] = sum(map(len, rows)) - math.ceil(passes * len(own))
        population = replace(joined(populations) if populations else Population(0), by_length=bool(self._unit))
        if sum(excess.values()) > max(1, _EXCESS * len(population)):
            warnings.warn(
                f"the mix takes more than was asked of the part {max(excess, key=excess.__getitem__)!r}: every bucket "
                "must give at least one sample in each block, so that none is left out for good; use fewer buckets, "
                "a larger block_size, or a larger total",
                stacklevel=2,
            )
        return Block(population, chosen=np.concatenate(chosen), unplanned=problems)

    def columns(self, cut: Cut, columns: Sequence[Column]) -> list[Any]:
        raise TypeError("a mix's parts each have columns of their own")

    def key(self) -> Any:
        keys = [part.source.key() for part in self._parts]
        return None if None in keys else ["mix", keys, self._amounts, self._seed]

    def sizes_key(self, measure: Measure | None) -> Any:
        keys = [leaf.source.sizes_key(measure) for leaf in self._leaves]
        return None if None in keys else keys

    def epoch_facts(self) -> dict[str, Any]:
        inner = [part.source.epoch_facts() for part in self._parts]
        return {"the mix's amounts (a digest)": digest(self._amounts, inner)}

    def wrapped(self, wrap: Callable[[Source], Source]) -> Source:
        return Mix([part._replace(source=part.source.wrapped(wrap)) for part in self._parts], self._amounts, self._seed)

    def only(self, keeps: Callable[[Source], bool]) -> Source | None:
        left = {at: source for at, part in enumerate(self._parts) if (source := part.source.only(keeps))}
        parts, amounts = [self._parts[at]._replace(source=left[at]) for at in left], self._amounts.of(list(left))
        return Mix(parts, amounts, self._seed) if parts and any(amounts.repeats or amounts.weights or [1]) else None

    def evaluation(self) -> Source:
        parts = [part._replace(source=part.source.evaluation()) for part in self._parts]
        return Mix(parts, self._amounts.once(), self._seed)

    def complete(self, numbers: Array, samples: list[Any]) -> None:
        if not self._completing:
            return
        leaves = self._leaf_of(numbers)
        for at in self._completing.intersection(leaves.tolist()):
            places = np.flatnonzero(leaves == at)
            own = [samples[place] for place in places]
            self._leaves[at].source.complete(numbers[places] - self.shards.firsts[at], own)
            for place, sample in zip(places, own):
                samples[place] = sample

    def pipes(self, number: int) -> Sequence[Pipe]:
        return self._leaves[int(self._leaf_of(number))].pipes

    def notes(self, numbers: Array) -> dict[str, list[Any]]:
        return {"__source__": [self._leaves[at].name for at in self._leaf_of(numbers).tolist()]}

    def shares(self, request: Request, read: Callable[[], Population]) -> dict[Any, dict[str, float]]:
        known, population = self._worked_out(request), read()
        rows = population.rows(np.arange(len(population)))
        leaves, sizes = self._leaf_of(population.stored(rows)), population.true_sizes
        real: Array
        if not self._unit:
            real = np.bincount(leaves, minlength=len(self._leaves))
        elif sizes is not None:
            real = np.bincount(leaves, np.minimum(sizes.columns()[2][rows], request.used_length), len(self._leaves))
        else:  # a plan that needs no lengths has none, and goes by each leaf's mean
            real = np.bincount(leaves, minlength=len(self._leaves)) * known.sizes[:, 1] / known.sizes[:, 0]
        stored = known.sizes[:, self._unit]
        starts = np.cumsum([0, *(len(part.source.leaves()) for part in self._parts[:-1])])
        asked, real, stored = (np.add.reduceat(each, starts) for each in (stored * known.passes, real, stored))
        return {
            part.name: {
                "asked_share": round(float(a / asked.sum()), 8),
                "real_share": float(r / real.sum()),
                "passes": round(float(a / s), 8),
            }
            for part, a, r, s in zip(self._parts, asked, real, stored)
        }

    @functools.cached_property
    def _completing(self) -> set[int]:
        return {at for at, leaf in enumerate(self._leaves) if leaf.source.joined}

    @property
    def _unit(self) -> int:
        """The column of the leaves' sizes that shares count."""
        return int(self._amounts.by == "length")

    def _leaf_of(self, numbers: Any) -> Any:
        return self.shards.firsts.searchsorted(numbers, "right") - 1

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
            for at in np.flatnonzero(sizes[:, 0] == 0).tolist():
                self._refuse_failed(self._leaves[at], request)
            self._known = known = _Known(request.measure, request.used_length, sizes, self.leaf_passes(sizes))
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

    def _counted(self, request: Request) -> Request:
        """Shares by length need lengths, even where the stage does not."""
        lacks = request.measure is None and self.weighs_length()
        return replace(request, measure=Measure(measures="length")) if lacks else request

    def _refuse_failed(self, leaf: Leaf, request: Request) -> None:
        """Raises if an empty leaf is so because its samples have problems."""
        blocks = -(-leaf.source.extent(counted := self._counted(request)) // BLOCK_SIZE)
        if problems := leaf.source.block(Cut(0, blocks), counted).sound()[1]:
            with contextlib.closing(Reader(leaf.source.shards)) as reader:
                first = reader.name(min(problems))
            raise ValueError(
                f"no sample of the part {leaf.name!r} of the mix can be used; sample {first} {problems[min(problems)]}"
            )

    def _leaf_block(self, at: int, request: Request, cut: Cut) -> Block:
        return (cut.of == 1 and self._whole.get(at)) or self._leaves[at].source.block(cut, request)

    def _sound(self, at: int, request: Request, cut: Cut) -> Population:
        return self._leaf_block(at, request, cut).sound()[0]
