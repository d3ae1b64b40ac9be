"""The plan of a continuous schedule, which reads one shuffle after another."""

from __future__ import annotations

import zlib

import numpy as np

from ..core.seeds import generator
from ..core.shape import Array
from ..core.step import Step
from ..rules.rule import ScheduleRule
from .epoch import SPARES, check_place, step_columns
from .order import shuffle_parts
from .population import Population
from .share import PlannedBatch, Share


class RunPlan:
    """The global steps `first` to `stop` of a run. Every batch is full, and no sample is a repeat.

    The shuffles stand end to end, and place q in that stream belongs to rank q mod `world_size`. The
    stream begins at step `origin` with `opening`, the unseen rest of shuffle number `shuffle`.
    """

    dropped = 0

    def __init__(
        self,
        population: Population,
        rule: ScheduleRule,
        world_size: int,
        *,
        first: int,
        stop: int,
        origin: int = 0,
        shuffle: int = 0,
        opening: Population | None = None,
    ) -> None:
        self.world_size = world_size
        self._population, self._shuffle = population, shuffle
        self._opening = population if opening is None else opening
        self._skip = first - origin
        found: dict[Step, int] = {}
        steps = (rule.step(step) for step in range(origin, stop))
        self._kind = np.array([found.setdefault(step, len(found)) for step in steps], np.int32)
        self._kinds = list(found)
        self._bounds = np.cumsum([0, *np.array([kind.batch_size for kind in self._kinds])[self._kind]])
        self._held: dict[int, tuple[Array, Array]] = {}

    def __len__(self) -> int:
        return len(self._kind) - self._skip

    def batch(self, step: int, rank: int = 0) -> PlannedBatch:
        """The samples and the shape of one batch."""
        check_place(step, rank, len(self), self.world_size)
        step += self._skip
        indices = self._stream(rank, *self._bounds[step : step + 2])[0].astype(np.int64)
        return PlannedBatch(indices, np.ones(len(indices), bool), self._kinds[self._kind[step]].shape)

    def share(self, rank: int, start: int = 0) -> Share:
        """The batches of one rank, from step `start` on."""
        bounds, kind = self._bounds[self._skip + start :], self._kind[self._skip + start :]
        indices, shuffles = self._stream(rank, bounds[0], bounds[-1])
        return Share(
            indices=indices,
            real=np.ones(len(indices), bool),
            shuffles=shuffles,
            bounds=bounds - bounds[0],
            pools=np.zeros(len(kind), np.int32),
            spares=self._population.ids(np.linspace(0, len(self._population) - 1, SPARES, dtype=int))[None],
            **step_columns(self._kinds, kind),
        )

    def rest(self) -> tuple[int, Population]:
        """The shuffle under way when this plan ends, and its samples not yet seen."""
        taken = int(self._bounds[-1])
        turn = self._turn(taken * self.world_size)
        samples, starts = self._dealt(turn)
        seen = [samples[starts[rank] :][: taken - self._before(turn, rank)] for rank in range(self.world_size)]
        return self._shuffle + turn, self._of(turn).without(np.concatenate(seen))

    def checksum(self) -> int:
        """Tells whether another process, or a later run, made this same stream."""
        return zlib.crc32(self._dealt(0)[0].tobytes())

    def _of(self, turn: int) -> Population:
        return self._population if turn else self._opening

    def _turn(self, place: int) -> int:
        """Which shuffle, counted from the opening, holds this place of the stream."""
        return 0 if place < len(self._opening) else 1 + (place - len(self._opening)) // len(self._population)

    def _before(self, turn: int, rank: int) -> int:
        """How many samples this rank takes before this shuffle."""
        place = len(self._opening) + (turn - 1) * len(self._population) if turn else 0
        return -((rank - place) // self.world_size)

    def _dealt(self, turn: int) -> tuple[Array, Array]:
        """One shuffle's samples by rank, and where each rank's begin."""
        if turn not in self._held:
            population = self._of(turn)
            rng = generator("run", population.seed, self._shuffle + turn) if population.shuffle else None
            order = population.order(self.world_size, rng)
            parts = np.array([self._before(turn + 1, r) - self._before(turn, r) for r in range(self.world_size)])
            if rng and population.shards is not None:
                order = order[shuffle_parts(np.arange(len(order)), parts, rng)]
            self._held = {t: held for t, held in self._held.items() if abs(t - turn) == 1}
            self._held[turn] = population.ids(order), np.concatenate([[0], np.cumsum(parts)])
        return self._held[turn]

    def _stream(self, rank: int, start: int, stop: int) -> tuple[Array, Array]:
        """Places `start` to `stop` of one rank's stream, and the shuffle that each comes from."""
        pieces, numbers = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
        while start < stop:
            turn = self._turn(int(start) * self.world_size + rank)
            samples, starts = self._dealt(turn)
            mine = samples[starts[rank] : starts[rank + 1]]
            pieces.append(mine[start - self._before(turn, rank) :][: stop - start].copy())
            numbers.append(np.full(len(pieces[-1]), self._shuffle + turn, np.int32))
            start += len(pieces[-1])
        return np.concatenate(pieces), np.concatenate(numbers)
