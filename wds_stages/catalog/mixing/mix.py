"""The source that blends sources."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...core.seeds import generator
from ...core.shape import Array, describe
from ...plans.course import Tally
from ...sizing.measure import Measure
from ...storage.files import digest
from ..columns import Column
from ..counts import Tallies
from ..source import Block, Cut, Leaf, Pipe, Request, Source
from ..tar.reader import Reader
from .amounts import Amounts, Asked
from .chain import Chain
from .line import Line, LineBlock, read_block
from .places import Place, parsed
from .supply import Feeder, Supply

# An epoch's length is counted before it begins. So it may pass this many samples only with this few passes.
_MANY_ROWS, _FEW_PASSES = 10**9, 100


class Part(NamedTuple):
    name: Hashable
    source: Source
    pipes: tuple[Pipe, ...] = ()
    seed: int = 0


class Mix(Source):
    """A mix inside a mix is flattened: each of its leaves is passed over as often as both together ask.

    `phases` has the amounts of each epoch, and the last of them go on.
    """

    def __init__(self, parts: Sequence[Part], phases: Sequence[Amounts], seed: int) -> None:
        self._parts, self._phases, self._seed = parts, phases, seed
        self._leaves = [
            Leaf(part.name, leaf.source, leaf.pipes + part.pipes, (*leaf.seeds, *[part.seed] * bool(part.seed)))
            for part in parts
            for leaf in part.source.leaves()
        ]
        self._shards = Chain([leaf.source.shards for leaf in self._leaves])
        # What has been worked out for the last stage that asked: its feeders by their blocks, and its last supply.
        self._stage: Request | None = None
        self._feeders: dict[tuple[int, ...] | None, list[Feeder]] = {}
        self._supply: tuple[Request, Supply] | None = None

    @property
    def shards(self) -> Chain:
        return self._shards

    @property
    def seeds(self) -> Sequence[int]:
        return [seed for leaf in self._leaves for seed in leaf.seeds]

    @property
    def steady_from(self) -> int:
        return max(len(self._phases) - 1, *(part.source.steady_from for part in self._parts))

    def supply(self, request: Request) -> Supply | None:
        return self._supplied(request)

    def turn(self, request: Request) -> Any:
        return self._supplied(request).turn(request.epoch)

    def stand_ins(self) -> Array:
        firsts = self.shards.firsts
        return np.concatenate([leaf.source.stand_ins() + first for leaf, first in zip(self._leaves, firsts)])

    def leaves(self) -> Sequence[Leaf]:
        return self._leaves

    def leaf_passes(self, sizes: Array, epoch: int) -> list[float]:
        ends = np.cumsum([len(part.source.leaves()) for part in self._parts])
        by_part = np.split(sizes, ends[:-1])
        inner = [part.source.leaf_passes(own, epoch) for part, own in zip(self._parts, by_part)]
        totals = [float(own[:, self._unit] @ passes) for own, passes in zip(by_part, inner)]
        for part, own in zip(self._parts, by_part):
            if not own[:, 0].all():
                raise ValueError(
                    f"the part {part.name!r} of the mix has no samples left after its filters and the handler; "
                    "loosen where(), or remove the part"
                )
        outer = self._phases[min(epoch, len(self._phases) - 1)].passes(totals)
        return [float(f"{times * each:.9g}") for times, passes in zip(outer, inner) for each in passes]

    def weighs_length(self) -> bool:
        return bool(self._unit) or any(part.source.weighs_length() for part in self._parts)

    def extent(self, request: Request) -> int:
        """Its rows, or if that is more, the stored samples that are looked at to find them."""
        supply = self._supplied(request)
        passes, looked_at = supply.asked(request.epoch).passes, dict[int, float]()
        for leaf, own in zip(self._leaves, passes):
            shards = leaf.source.shards
            looked_at[id(shards)] = max(looked_at.get(id(shards), 0), int(shards.starts[-1]) * min(1, own))
        rows = float(passes @ [each.line.whole.samples for each in supply.feeders])
        return math.ceil(round(max(rows, sum(looked_at.values())), 3))

    def block(self, cut: Cut, request: Request) -> Block:
        return self._supplied(request).block(cut, request.epoch)

    def columns(self, cut: Cut, columns: Sequence[Column]) -> list[Any]:
        raise TypeError("a mix's parts each have columns of their own")

    def key(self) -> Any:
        keys = [part.source.key() for part in self._parts]
        return None if None in keys else ["lines", keys, self._seed]

    def sizes_key(self, measure: Measure | None) -> Any:
        keys = [leaf.source.sizes_key(measure) for leaf in self._leaves]
        return None if None in keys else keys

    def epoch_facts(self, request: Request) -> dict[str, Any]:
        return {"the mix's amounts (a digest)": self.turn(request)}

    def wrapped(self, wrap: Callable[[Source], Source]) -> Source:
        return Mix([part._replace(source=part.source.wrapped(wrap)) for part in self._parts], self._phases, self._seed)

    def only(self, keeps: Callable[[Source], bool]) -> Source | None:
        left = {at: source for at, part in enumerate(self._parts) if (source := part.source.only(keeps))}
        parts = [self._parts[at]._replace(source=left[at]) for at in left]
        phases = [own for each in self._phases if any((own := each.of(list(left))).repeats or own.weights or [1])]
        return Mix(parts, phases, self._seed) if parts and phases else None

    def evaluation(self) -> Source:
        parts = [part._replace(source=part.source.evaluation()) for part in self._parts]
        return Mix(parts, [Amounts.once(self._phases)], self._seed)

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

    @functools.cached_property
    def _completing(self) -> set[int]:
        return {at for at, leaf in enumerate(self._leaves) if leaf.source.joined}

    @property
    def _unit(self) -> int:
        """The column of the leaves' sizes that shares count."""
        return int(self._phases[0].by == "length")

    def _leaf_of(self, numbers: Any) -> Any:
        return self.shards.firsts.searchsorted(numbers, "right") - 1

    def _supplied(self, request: Request) -> Supply:
        request = replace(request, epoch=0)
        if (held := self._supply) is None or held[0] != request:
            if (stage := replace(request, outset=None)) != self._stage:
                self._stage, self._feeders = stage, {}
            feeders = self._fed(stage, None)
            # A part keeps the blocks that its place was counted in.
            earlier = parsed(request.outset.places) if request.outset else {}
            blocks = tuple(earlier.get(each.key, each.place).blocks for each in feeders)
            if blocks != tuple(each.place.blocks for each in feeders):
                feeders = self._fed(stage, blocks)
            asked = functools.partial(self._asked, np.array([each.line.whole for each in feeders]))
            supply = Supply(feeders, request, asked, self.steady_from, bool(self._unit))
            for epoch in range(self.steady_from + 1):
                supply.asked(epoch)  # so that a late phase is refused now
            held = self._supply = request, supply
        return held[1]

    def _asked(self, sizes: Array, epoch: int) -> Asked:
        passes = np.array(self.leaf_passes(sizes, epoch))
        rows, most = sizes[:, 0] @ passes, max(_MANY_ROWS, _FEW_PASSES * sizes[:, 0].sum())
        who = f"phase {epoch} of the mix" if self.steady_from else "the mix"
        if rows > most:
            raise ValueError(
                f"{who} asks for {rows:.4g} samples an epoch, of {sizes[:, 0].sum():,.0f}, and the limit is "
                f'{most:,.0f}; lower repeats or total, or pass by="length" if the total is in tokens or seconds'
            )
        if rows < 1 - 1e-6:
            raise ValueError(f"{who} asks for {rows:.2g} samples an epoch; raise repeats or total")
        return Asked(passes, self._phases[0].repeats is not None)

    def _fed(self, stage: Request, blocks: tuple[int, ...] | None) -> list[Feeder]:
        """The leaves in so many blocks each. By default, one block of each of them together fills a block."""
        if blocks not in self._feeders:
            request = self._counted(stage)
            extents = [leaf.source.extent(request) for leaf in self._leaves]
            # Parts that are cut from the same shards share their rows, and so are counted together.
            stored = sum({id(leaf.source.shards): extent for leaf, extent in zip(self._leaves, extents)}.values())
            kin: dict[tuple[int, int], list[int]] = {}
            for at, (leaf, extent) in enumerate(zip(self._leaves, extents)):
                own = blocks[at] if blocks else -(-stored // request.block_size)
                kin.setdefault((id(leaf.source.shards), max(1, min(own, extent))), []).append(at)
            lines = {
                at: line for (_, n), group in kin.items() for at, line in zip(group, self._lines(group, n, request))
            }
            self._feeders[blocks] = self._named([lines[at] for at in range(len(lines))])
        return self._feeders[blocks]

    def _lines(self, leaves: Sequence[int], blocks: int, request: Request) -> list[tuple[Line, LineBlock | None]]:
        """Each with its block, if it has but one. The counts of several are kept, like a plan's."""
        sources = [self._leaves[at].source for at in leaves]

        def read(number: int) -> list[LineBlock]:
            return [read_block(source, Cut(number, blocks, request.shuffled), request) for source in sources]

        def count(found: Sequence[LineBlock]) -> Tally:
            return {"lines": np.array([block.tally() for block in found], float)}

        lone: Sequence[LineBlock | None] = [None] * len(sources)
        if blocks == 1:
            tallies = [count(lone := read(0))]
        else:
            keys = [key for each in sources for key in (each.key(), each.sizes_key(request.measure))] + [request.key]
            key = None if None in keys else [keys, "lines", blocks, float(request.used_length), request.shuffled]
            tallies = Tallies(key, blocks, sources[0].shards.counts_home).gather(lambda number: count(read(number)))
        turns = generator("turns", self._seed).permutation(blocks) if request.shuffled else np.arange(blocks)
        by_leaf = np.stack([tally["lines"] for tally in tallies], 1)  # leaves × blocks × counts
        return [(Line(source, request, own, turns), block) for source, own, block in zip(sources, by_leaf, lone)]

    def _named(self, lines: Sequence[tuple[Line, LineBlock | None]]) -> list[Feeder]:
        feeders, twins = [], Counter[str]()
        for leaf, (line, lone), first in zip(self._leaves, lines, self.shards.firsts.tolist()):
            stored = leaf.source.shards.identity
            data = digest(stored["shard contents"], line.count, line.chosen, leaf.seeds)
            twins[data] += 1
            key = digest(data, twins[data])[:12]
            line.seed = self._seed, key
            if lone:
                line.hold(0, lone)
            if not line.whole.samples:
                self._refuse_failed(leaf, line)
            fingerprint = stored["shard bytes"] and stored["shard bytes"][:8]
            place = Place(str(leaf.name), fingerprint, line.measured, line.blocks)
            feeders.append(Feeder(key, leaf.name, first, line, place))
        return feeders

    def _counted(self, request: Request) -> Request:
        """Shares by length need lengths, even where the stage does not."""
        lacks = request.measure is None and self.weighs_length()
        return replace(request, measure=Measure(measures="length")) if lacks else request

    def _refuse_failed(self, leaf: Leaf, line: Line) -> None:
        """Raises if a leaf has nothing to give because its samples have problems."""
        block = line.block(0)
        problems = block.problems
        if len(block.population) and (sizes := block.population.sizes):
            why = f"is {describe(sizes[0])}, which fits no batch; raise the budget or the capacity, or pass overlong="
            problems = {int(block.population.stored(0)): why}
        if problems:
            with contextlib.closing(Reader(leaf.source.shards)) as reader:
                first = reader.name(min(problems))
            raise ValueError(
                f"no sample of the part {leaf.name!r} of the mix can be used; sample {first} {problems[min(problems)]}"
            )
