"""Blocks laid end to end, one pass after another, for steps that run over their ends."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.shape import Array, Step
from .course import Blocks, block_order
from .deal import deal
from .laps import has_laps, lap_by_lap
from .order import ranges
from .population import Population
from .share import SPARES, Share, form_columns

_CANARY = np.full(40, 250)


class Piece(NamedTuple):
    """One block in one pass over the data, and its places in the whole stream."""

    turn: int
    block: int
    start: int
    stop: int


class Stream:
    """One leg of the stream. From the place `begin` on, place `begin + q` belongs to rank q mod `world_size`.

    If an `earlier` leg ended within a piece, this one opens with the rest of that piece. With blocks of 5 and 4
    samples on 2 ranks, rank 0 takes 3 of the first and 2 of the second, and rank 1 takes 2 and 2.
    """

    def __init__(self, blocks: Blocks, world_size: int, begin: int, total: int, earlier: Stream | None = None) -> None:
        """Each pass that it reaches has `total` samples."""
        self.blocks, self.world_size, self.begin, self.total, self._earlier = blocks, world_size, begin, total, earlier
        self._held: dict[Piece, tuple[Population, Array, Array]] = {}

    def piece(self, place: int) -> Piece:
        """The piece that holds this place."""
        turn = place // self.total
        if self.blocks.recipe.blocks == 1:
            return Piece(turn, 0, turn * self.total, (turn + 1) * self.total)
        order = block_order(self.blocks, turn)
        edges = turn * self.total + np.cumsum([0, *self.blocks.counts(turn)[order]])
        at = int(edges.searchsorted(place, "right")) - 1
        return Piece(turn, int(order[at]), int(edges[at]), int(edges[at + 1]))

    def share(self, rank: int, start: int, forms: Sequence[Step], form: Array, end: int | None, pad: bool) -> Share:
        """A rank's batches of these forms, from its sample number `start` on. The place `end` may cut the last."""
        sizes = np.array([each.batch_size for each in forms])[form]  # steps
        stop = start + int(sizes.sum())
        count, last = sizes.copy(), min(stop, stop if end is None else self._before(end, rank))
        count[-1] -= stop - last
        taken = self._taken(rank, start, last)
        if not count[-1]:  # a rank with nothing real left repeats the last sample of rank 0
            assert end is not None
            taken += self._taken(0, self._before(end, 0) - 1, self._before(end, 0))
        sources = np.maximum(1, count)
        totals = sizes if pad else sources
        within = ranges(np.zeros_like(totals), totals)  # each sample's place in its batch
        places = (np.cumsum(sources) - sources).repeat(totals) + within % sources.repeat(totals)
        columns = {name: np.concatenate([part[name] for part in taken])[places] for name in taken[0]}
        population = next(reversed(self._held.values()))[0]
        return Share(
            indices=columns.pop("indices"),
            real=within < count.repeat(totals),
            shuffles=columns.pop("shuffles"),
            bounds=np.concatenate([[0], np.cumsum(totals)]),
            pools=np.zeros(len(form), np.int32),
            spares=population.stored(population.rows(np.linspace(0, len(population) - 1, SPARES, dtype=int)))[None],
            marks=columns,
            **form_columns(forms, form),
        )

    def checksum(self) -> int:
        """Tells whether another process, or a later run, makes this same stream."""
        if self.blocks.recipe.blocks == 1:
            return zlib.crc32(self._dealt(self.piece(self.begin))[1].tobytes())
        # The leg may have begun many blocks ago. Any population shows whether the generators are the same.
        blocks = self.blocks
        canary = Population(int(_CANARY.sum()), None, _CANARY, None, blocks.seed, blocks.shuffle, blocks.recipe)
        rows = deal(canary, None, np.full((1, 2), len(canary) // 2), canary.generator("run", 0))
        return zlib.crc32(rows.tobytes() + blocks.counts(self.begin // self.total).tobytes())

    def _before(self, place: int, rank: Any) -> Any:
        """How many samples a rank takes in this leg before a place."""
        return -((rank - max(0, place - self.begin)) // self.world_size)

    def _dealt(self, piece: Piece) -> tuple[Population, Array, Array]:
        """What this leg has of a piece; its rows by rank; and where each rank's begin."""
        if piece not in self._held:
            self._held = dict(list(self._held.items())[-1:])
            if self._earlier is not None and piece.start <= self.begin:
                population = self._earlier.rest(piece, self.begin)
            else:
                population = self.blocks.population(piece.block, piece.turn)
            ranks = np.arange(self.world_size)
            need = self._before(piece.stop, ranks) - self._before(piece.start, ranks)
            if need.sum() != len(population):
                raise self.blocks.miscounted(piece.turn)
            rows = deal(population, None, need[None], population.generator("run", piece.turn))
            if has_laps(population):
                owners = ranks.repeat(need)
                steps = ranges(self._before(piece.start, ranks), need)
                rows = lap_by_lap(population, rows, steps - steps.min(), owners, np.zeros_like(steps))
            self._held[piece] = population, rows, np.concatenate([[0], np.cumsum(need)])
        return self._held[piece]

    def rest(self, piece: Piece, end: int) -> Population:
        """What is unseen of a piece if this leg ends at the place `end`."""
        population, rows, starts = self._dealt(piece)
        ranks = np.arange(self.world_size)
        return population.without(
            rows[ranges(starts[:-1], self._before(end, ranks) - self._before(piece.start, ranks))]
        )

    def _taken(self, rank: int, start: int, stop: int) -> list[dict[str, Array]]:
        """A rank's samples number `start` to `stop`, as columns for each piece that they lie in."""
        parts = []
        while start < stop:
            piece = self.piece(self.begin + start * self.world_size + rank)
            population, rows, starts = self._dealt(piece)
            mine = rows[starts[rank] : starts[rank + 1]][start - self._before(piece.start, rank) :][: stop - start]
            columns = {"indices": population.stored(mine.copy()), "shuffles": np.full(len(mine), piece.turn, np.int32)}
            parts.append(columns | {name: values[mine] for name, values in population.marks.items()})
            start += len(mine)
        return parts
