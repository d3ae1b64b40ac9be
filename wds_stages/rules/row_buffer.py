"""Where streamed samples wait to be packed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.shape import Shape
from ..plans.packing import FULL
from ..plans.packing_epoch import RowSettings
from .grouping import Grouping, Ready, StreamPlace

# It packs once it holds this many rows' worth, or this many samples; and never less than a few batches' worth.
# More would fill next to nothing further, and would delay the first batch.
_ROWS, _SAMPLES, _BATCHES = 512, 16_384, 4
# The emptiest rows, up to this share, are taken apart to wait for better row-mates. No sample waits more often.
_KEPT, _ROUNDS = 0.25, 4


class _Waiting(NamedTuple):
    length: float
    item: Any
    shape: Shape
    weight: int
    round: int  # in which it arrived


class RowBuffer(Grouping):
    """Packs all that waits at once, and lets the rows out at the pace at which samples come in.

    `own_shape` gives a sample's shape in a row, or raises a Problem.
    """

    def __init__(self, settings: RowSettings, own_shape: Callable[[Shape], Shape], place: StreamPlace) -> None:
        self._settings, self._own_shape, self._rng, self._most_bytes = settings, own_shape, place.rng, place.most_bytes
        self._loose: list[_Waiting] = []
        self._rows: deque[list[_Waiting]] = deque()
        self._round = self._bytes = 0
        self._load = 0.0  # of all that is held; it is time to let a batch out above 1
        least = _BATCHES * settings.rows
        self._row_load, self._capacity = 1 / max(_ROWS, least), settings.capacity
        self._sample_load = self._row_load / settings.max_samples if settings.max_samples else 0
        self._samples, self._least_load = 0, least * self._row_load

    def add(self, item: Any, size: Shape, weight: int) -> None:
        shape = self._own_shape(size)
        self._loose.append(_Waiting(shape.length, item, shape, weight, self._round))
        self._bytes += weight
        self._samples += 1
        self._load += self._load_of(shape.length)

    def due(self) -> Iterator[Ready]:
        while self._samples and (
            self._load > 1
            or self._bytes > self._most_bytes
            or (self._samples > _SAMPLES and self._load > self._least_load)
        ):
            if len(self._rows) < self._settings.rows:
                self._pack(_KEPT)
            yield self._batch()

    def flush(self) -> Iterator[Ready]:
        self._pack(0)
        while self._rows:
            yield self._batch()

    def owed(self) -> int:
        """Only packing would tell the number. Rows leave in a random order, so the full batches' worth will do."""
        return int(self._load / self._row_load / self._settings.rows)

    def _load_of(self, length: float) -> float:
        return max(length / self._capacity * self._row_load, self._sample_load)

    def _packed(self, loose: list[_Waiting]) -> list[list[_Waiting]]:
        classes, histogram, patterns = self._settings.pack(np.array([each.length for each in loose]), self._rng)
        by_class: list[list[_Waiting]] = [[] for _ in histogram.tops]
        # Each class is a stack with the oldest on top, so that those who waited get into the first and fullest rows.
        for waiting, number in zip(reversed(loose), reversed(classes.tolist())):
            by_class[number].append(waiting)
        return [[by_class[slot].pop() for slot in slots] for slots, copies in patterns for _ in range(copies)]

    def _pack(self, kept: float) -> None:
        if not self._loose:
            return
        rows = self._packed(self._loose)
        used = [sum(waiting.length for waiting in row) for row in rows]
        spare = min(int(len(rows) * kept), len(rows) + len(self._rows) - self._settings.rows)
        self._loose = []
        for at in np.argsort(used, kind="stable").tolist():
            if spare <= 0 or used[at] >= self._capacity * (1 - FULL):
                break
            if len(rows[at]) != self._settings.max_samples and all(w.round > self._round - _ROUNDS for w in rows[at]):
                self._loose += rows[at]
                rows[at], spare = [], spare - 1
        self._rows.extend(rows[at] for at in self._rng.permutation(len(rows)).tolist() if rows[at])
        self._round += 1

    def _batch(self) -> Ready:
        rows = [self._rows.popleft() for _ in range(min(self._settings.rows, len(self._rows)))]
        leaving = [waiting for row in rows for waiting in row]
        lengths, items, shapes, weights, _ = zip(*leaving)
        self._bytes -= sum(weights)
        self._samples -= len(leaving)
        self._load -= sum(map(self._load_of, lengths))
        # Where a short batch is filled, each row that it lacks holds one repeat.
        lacking = range(len(rows), self._settings.rows)
        numbers = [*(number for number, row in enumerate(rows) for _ in row), *lacking]
        return Ready(list(items), Shape(length=self._capacity), len(numbers), rows=numbers, shapes=list(shapes))
