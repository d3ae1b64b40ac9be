"""Reads one worker's turns of a rank's share."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...catalog.shards import Corpus
from ...core.errors import ShardError
from ...core.failures import Failures
from ...core.problem import NOT_THE_SAMPLE, explain
from ...core.shape import Array, Shape
from ...plans.order import ranges
from ...rules.buckets.length import LengthBuckets
from ...rules.rule import BucketRule, Rule
from ..finish import Finisher, HandlerStop, Item, step_labels
from ..run import Counts, worker_place
from .planning import Prepared
from .spool import Spool

Step = Callable[[Iterator[Any]], Iterable[Any]]

# A loader lets a worker run `prefetch_factor` turns ahead of the others. This is above the usual factors.
_LEAD_TURNS = 8
_SAMPLES_AT_ONCE, _BYTES_AT_ONCE = 256, 16 << 20
_STAND_INS = 256


class ShareReader:
    def __init__(self, prepared: Prepared, corpus: Corpus) -> None:
        assert prepared.share is not None
        self.share, self.fetches, self.reader = prepared.share, prepared.fetches, corpus.reader()
        self.worker, self.workers = worker_place()
        self._spool = self.fetches and Spool(self.fetches, prepared.folder, self.reader, self.worker, self.workers)

    def turns(self) -> range:
        return range(self.worker, len(self.share), self.workers)

    def read(self, row: int, places: Array, rows_at_once: int = 1) -> tuple[list[Any], list[int], list[int]]:
        """The samples (or errors) at these places of the share, with their shards and positions."""
        shards, positions = (part.tolist() for part in self.reader.locate(self.share.indices[places]))
        if not (self._spool and self.fetches):
            return self.reader.read(shards, positions), shards, positions
        self._spool.advance(row, row - (_LEAD_TURNS + rows_at_once) * self.workers)
        samples = [
            self.reader.read_one(shard, position) if number < 0 else self._spool.read(number, position)
            for shard, position, number in zip(shards, positions, self.fetches.range_of[places].tolist())
        ]
        return samples, shards, positions

    def close(self) -> None:
        if self._spool:
            self._spool.close()
        self.reader.close()


def planned_samples(source: ShareReader, failures: Failures, counts: Counts) -> Iterator[dict[str, Any]]:
    """With no stage: one sample a step, and no repeats."""
    rows = np.arange(source.worker, len(source.share), source.workers)
    rows, start, many = rows[source.share.real[rows]], 0, 1
    with contextlib.closing(source):
        while start < len(rows):
            samples = source.read(int(rows[start]), rows[start : start + many], _SAMPLES_AT_ONCE)[0]
            start += many
            size = sum(map(len, samples[0].values())) if type(samples[0]) is dict else _BYTES_AT_ONCE
            many = max(1, min(_SAMPLES_AT_ONCE, 2 * many, _BYTES_AT_ONCE // size))
            for sample in samples:
                counts.batches += 1
                if type(sample) is dict:
                    failures.succeeded()
                    counts.emitted += 1
                    yield sample
                else:
                    counts.skipped += 1
                    if not failures.report(sample):
                        return
    failures.finish()


class PlannedBatches:
    """Reads, runs the steps before the stage, and finishes each batch. A batch is never left out."""

    def __init__(
        self,
        source: ShareReader,
        before: Sequence[Step],
        rule: Rule,
        finisher: Finisher,
        first_step: int | None,
        alone: bool,
    ) -> None:
        self._source, self._before, self._rule, self._finisher = source, before, rule, finisher
        self._first_step, self._alone = first_step, alone

    def __iter__(self) -> Iterator[Any]:
        with contextlib.closing(self._source):
            try:
                for row in self._source.turns():
                    yield self._batch(row)
            except HandlerStop as stop:
                if not self._alone:
                    raise ValueError(
                        f"the handler asked to stop, which would leave the other ranks waiting: {stop.__cause__}"
                    ) from stop.__cause__

    def _batch(self, row: int) -> Any:
        share = self._source.share
        _, real, shape = share.batch(row)
        # Repeats copy the samples at the front, which are transformed once.
        count = max(1, int(real.sum()))
        places = np.arange(share.bounds[row], share.bounds[row] + count)
        stored = zip(*self._source.read(row, places), share.shuffles[places].tolist())
        items = [self._item(*each, shape, report=bool(real[0])) for each in stored]
        if not any(items):
            item, shape, total = self._stand_in(row, shape, len(real))
            items, real = [item], np.zeros(total, bool)
        items = list(itertools.islice(itertools.cycle(items), len(real)))
        scheduled = {} if self._first_step is None else step_labels(self._first_step + row, share.lr_scales[row])
        return self._finisher.batch(items, real.tolist(), shape, scheduled)

    def _item(self, sample: Any, shard: int, position: int, shuffle: int, shape: Shape, *, report: bool) -> Item | None:
        if isinstance(sample, ShardError):
            if report:
                self._finisher.skip(sample)
            return None
        origin = (shuffle, self._source.reader.entries[shard].content, position)
        item = Item(sample, sample["__key__"], sample["__url__"], origin)
        if not self._finisher.fits(item, shape, report=report):
            return None
        if self._before:
            try:
                passed: Iterable[Any] = [sample]
                for step in self._before:
                    passed = step(iter(passed))
                kept = list(passed)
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

    def _stand_in(self, row: int, shape: Shape, total: int) -> tuple[Item, Shape, int]:
        """A sample to repeat when a whole batch fails, with the shape and size of the batch that it makes.

        It is one of the batch's bucket, else of the nearest that works.
        """
        share, reader = self._source.share, self._source.reader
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
            if isinstance(stored := reader.read_one(shard, position), ShardError):
                continue
            own_shape, most = self._room_for(stored) or (shape, total)
            if item := self._item(stored, shard, position, shuffle, own_shape, report=False):
                return item, own_shape, min(total, most)
        self._finisher.failures.finish()
        raise ValueError(
            f"sample {reader.name(int(share.indices[share.bounds[row]]))} and all its batch failed, and so did "
            "every sample tried in their place; check the data and the transform"
        )

    def _room_for(self, sample: Any) -> tuple[Shape, int] | None:
        """For lengths, where a batch's shape follows its samples: the shape and full size of one of this sample."""
        rule, measure = self._rule, self._finisher.measure
        if not (measure and isinstance(rule, BucketRule) and isinstance(rule.buckets, LengthBuckets)):
            return None
        length = measure(sample).length
        return rule.buckets.padded(length), rule.buckets.count(length, rule.capacity)
