"""Makes the batches of a rank's share."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...catalog.source import Pipe, Source
from ...core.errors import ShardError
from ...core.problem import NOT_THE_SAMPLE, explain
from ...core.shape import Shape
from ...plans.order import ranges
from ...rules.rule import Rule
from ..finish import Finisher, Item
from .samples import piped
from .share_reader import ShareReader

_STAND_INS = 256
# The marks that tell one use of a sample from another, each of which has a generator of its own.
_USES = ("copy", "piece")


class PlannedBatches:
    """Reads, runs the steps before the stage, and finishes each batch. A batch is never left out."""

    def __init__(self, source: Source, before: Sequence[Pipe], rule: Rule, finisher: Finisher) -> None:
        self._source, self._before, self._rule, self._finisher = source, before, rule, finisher
        self._contents, self._twins = source.shards.contents, source.shards.twins

    def __call__(self, reader: ShareReader, rows: range, first_step: int) -> Iterator[Any]:
        return (self._batch(reader, row, first_step + row) for row in rows)

    def _batch(self, reader: ShareReader, row: int, step: int) -> Any:
        share, began = reader.share, time.perf_counter()
        _, real, shape = share.batch(row)
        # Repeats copy the samples at the front, which are transformed once.
        places = np.arange(share.bounds[row], share.bounds[row] + max(1, int(real.sum())))
        samples, shards, positions = reader.read(row, places)
        self._finisher.counts.reading += time.perf_counter() - began
        origins = list(map(self._origin, share.shuffles[places].tolist(), shards, positions))
        for name in _USES:
            if name in share.marks:
                origins = [(name, use, *origin) for origin, use in zip(origins, share.marks[name][places].tolist())]
        items = self._items(share.indices[places], samples, origins, shape, report=bool(real[0]))
        if not any(items):
            item, shape, total = self._stand_in(reader, row, shape, len(real))
            items, real = [item], np.zeros(total, bool)
        items = list(itertools.islice(itertools.cycle(items), len(real)))
        return self._finisher.batch(items, real.tolist(), shape, self._rule.labels(step, share.lr_scales[row]))

    def _origin(self, shuffle: int, shard: int, position: int) -> tuple[int | str, ...]:
        """It does not depend on where a shard lies or is listed, but a shard listed twice is two."""
        origin = (shuffle, self._contents[shard], position)
        return ("twin", self._twins[shard], *origin) if shard in self._twins else origin

    def _items(
        self, numbers: Any, samples: list[Any], origins: Sequence[Any], shape: Shape, *, report: bool
    ) -> list[Item | None]:
        self._source.complete(numbers, samples)
        columns = self._source.notes(numbers)
        notes: list[Any] = [dict(zip(columns, values)) for values in zip(*columns.values())]
        notes = notes or [None] * len(samples)
        return [self._item(*each, shape, report) for each in zip(numbers.tolist(), samples, origins, notes)]

    def _item(
        self, number: int, sample: Any, origin: Any, notes: Mapping[str, Any] | None, shape: Shape, report: bool
    ) -> Item | None:
        if isinstance(sample, Exception):
            if report:
                self._finisher.skip(sample)
            return None
        item = Item(sample, sample["__key__"], sample["__url__"], origin, notes)
        if not self._finisher.fits(item, shape, report=report):
            return None
        if pipes := [*self._source.pipes(number), *self._before] if notes else self._before:
            try:
                kept = piped(sample, pipes)
            except NOT_THE_SAMPLE:
                raise
            except Exception as error:
                if report:  # webdataset's DecodingError says nothing itself
                    cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
                    self._finisher.fail(item, explain(cause, "failed in a step before the stage"), error)
                return None
            if not kept:
                self._finisher.counts.skipped += report
                return None
            item = Item(kept[0], *item[1:])
        return self._finisher.prepare(item, shape, report=report)

    def _stand_in(self, source: ShareReader, row: int, shape: Shape, total: int) -> tuple[Item, Shape, int]:
        """A sample to repeat when a whole batch fails, with the shape and size of the batch that it makes.

        It is one of the batch's bucket, else of the nearest that works.
        """
        share, reader = source.share, source.reader
        pool = share.pools[row]
        same = np.flatnonzero(share.pools == pool)[:_STAND_INS]
        # Pools of lengths are numbered from the longest, and a shorter stand-in keeps the batch's size.
        candidates = np.concatenate(
            [
                share.spares[pool],
                share.indices[ranges(share.bounds[same], np.diff(share.bounds)[same])][:_STAND_INS],
                share.spares[pool + 1 :].ravel(),
                share.spares[:pool][::-1].ravel(),
            ]
        )
        shuffle = int(share.shuffles[share.bounds[row]])
        for sample in dict.fromkeys(candidates[candidates >= 0].tolist()):
            shard, position = map(int, reader.locate(np.array(sample)))
            stored, numbers = [reader.read_one(shard, position)], np.array([sample])
            self._source.complete(numbers, stored)
            if isinstance(stored[0], ShardError):
                continue
            measure, origin = self._finisher.measure, self._origin(shuffle, shard, position)
            own_shape, most = (measure and self._rule.room_for(measure(stored[0]))) or (shape, total)
            if item := self._items(numbers, stored, [origin], own_shape, report=False)[0]:
                return item, own_shape, min(total, most)
        self._finisher.failures.finish()
        raise ValueError(
            f"sample {reader.name(int(share.indices[share.bounds[row]]))} and all its batch failed, and so did "
            "every sample tried in their place; check the data and the transform"
        )
