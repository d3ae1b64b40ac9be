"""The source of every sample in some shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.seeds import generator
from ...core.shape import Array
from ...plans.order import ranges
from ...plans.population import Population
from ..columns import Column
from ..source import Block, Cut, Request, Source
from .shard_list import ShardList


def block_draw(shards: int) -> Array:
    """The order in which shards are laid end to end and cut into equal blocks. A manifest stores its rows in it."""
    return generator("blocks").permutation(shards)


def cut_shards(shards: ShardList, cut: Cut) -> tuple[Array, range]:
    """The shards that a block touches, and its own samples among all of theirs.

    Shards of 4, 4 and 2 samples in 2 blocks: the second touches the last two, and holds 1 to 5 of their 6.
    """
    counts, total = shards.counts, int(shards.starts[-1])
    if cut.of == 1:
        return np.arange(len(counts)), range(total)
    order = block_draw(len(counts)) if cut.shuffled else np.arange(len(counts))
    edges = np.concatenate([[0], np.cumsum(counts[order])])
    start, stop = (total * number // cut.of for number in (cut.number, cut.number + cut.span))
    first = int(edges.searchsorted(start, "right")) - 1
    last = max(first + 1, int(edges.searchsorted(stop)))
    return order[first:last], range(start - edges[first], stop - edges[first])


class AllSamples(Source):
    def __init__(self, shards: ShardList) -> None:
        self._shards = shards

    @property
    def shards(self) -> ShardList:
        return self._shards

    def block(self, cut: Cut, request: Request) -> Block:
        column = self.columns(cut, [request.measure])[0].in_unit(request.measure.unit) if request.measure else None
        touched, own = cut_shards(self.shards, cut)
        counts = self.shards.counts[touched]
        narrow = np.int32 if own.stop < 2**31 else np.int64
        population = Population(
            int(counts.sum()),
            column and column.sizes,
            counts,
            members=None if len(own) == counts.sum() else np.arange(own.start, own.stop, dtype=narrow),
            numbers=None if cut.of == 1 else ranges(self.shards.starts[touched], counts),
        )
        return Block(population, column.problems if column else {})

    def columns(self, cut: Cut, columns: Sequence[Column]) -> list[Any]:
        self.shards.load(columns)
        return self.shards.columns(cut_shards(self.shards, cut)[0], columns)

    def key(self) -> Any:
        return [self.shards.identity]
