"""Makes the batches of a rank's share."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np

from ...catalog.source import Pipe, Source
from ...catalog.tar.member import fetch_ahead
from ...core.errors import NOT_THE_SAMPLE, Problem, ShardError, explain
from ...core.lengths import NamedShape, lengths_of
from ...core.nesting import are_flat
from ...core.seeds import generator
from ...core.shape import Array, Shape
from ...media.needs import needs_of
from ...plans.order import ranges
from ...rules.grouping import StreamPlace
from ...rules.uses import ONCE, Origin, Use
from ...sizing.axis import Axis
from ..collating import NO_BATCH
from ..items import Frame, Item, Skips
from ..stages import Stage
from .pipes import is_decode, maps_values
from .samples import piped
from .share_reader import ShareReader
from .stock_steps import StockSteps

_STAND_INS = 256


class PlannedBatches:
    """Reads, runs the steps before the stage, and finishes each batch. A batch is never left out."""

    def __init__(self, source: Source, before: Sequence[Pipe], stage: Stage, axis: Axis | None, skips: Skips) -> None:
        self._stock = functools.cache(lambda *steps: StockSteps.of(steps, stage, skips.failures.handler))
        self._source, self._before, self._rule, self._axis, self._skips = source, before, stage.rule, axis, skips
        self._transforming, self._collating = stage.finishing(axis, skips)
        self._contents, self._twins = source.shards.contents, source.shards.twins
        self._own_pipes = any(leaf.pipes for leaf in source.leaves())
        self._all_at_once = not (self._own_pipes or self._transforming.transform)
        needs, steps = needs_of(stage.transform), [*before, *(pipe for leaf in source.leaves() for pipe in leaf.pipes)]
        self._played = [each for each in needs.decodes if each.kind != "image"]
        # The user's own code must get bytes. And a recording of one or two pieces is faster to read whole.
        ours = self._played and not needs.opaque and not any(map(maps_values, steps)) and not any(map(is_decode, steps))
        self.parts_above = 2 * stage.rule.cutting.most if ours and stage.rule.cutting else math.inf

    def __call__(self, reader: ShareReader, rows: Sequence[int], first_step: int) -> Iterator[Any]:
        return (self._batch(reader, row, first_step + row) for row in rows)

    def _batch(self, reader: ShareReader, row: int, step: int) -> Any:
        share, began = reader.share, time.perf_counter()
        _, real, shape = share.batch(row)
        # Repeats copy the samples at the front, which are transformed once.
        count, start = int(np.count_nonzero(real)), int(share.bounds[row])
        # Where a batch cannot do without them, they lie anywhere and may be other samples.
        anywhere = "run" in share.marks or (self._rule.axes is not None and "row" in share.marks)
        front = slice(start, start + (len(real) if anywhere else max(1, count)))
        samples, shards, positions = reader.read(row, np.arange(front.start, front.stop))
        self._skips.counts.reading += time.perf_counter() - began
        numbers, labels = share.indices[front], self._rule.labels(step, share.lr_scales[row])
        self._source.complete(numbers, samples)
        rows = share.marks["row"][share.rows(row)].tolist() if "row" in share.marks else None
        frame = Frame(shape, len(real), labels, rows, notes=self._source.notes(numbers))
        if "used" in share.marks:
            frame = frame._replace(used=share.marks["used"][front].tolist())
        if count == len(real) and self._all_at_once:
            given = (stock := self._stock(*self._before)) and stock(samples) if self._before else samples
            wholes = share.marks["whole"][front].tolist() if "whole" in share.marks else None
            if given and (batch := self._collating.as_stored(samples, given, wholes, frame)) is not NO_BATCH:
                return batch
            self._all_at_once = not (given and self._before) or are_flat(given)  # or they would be decoded twice
        marks = {name: values[front].tolist() for name, values in share.marks.items()}
        origins = self._origins(share.shuffles[front].tolist(), shards, positions)
        if axes := self._rule.axes:
            lengths = list(zip(*(marks[f"length of {name}"] for name in axes.names)))
            if rows is None:
                frame = frame._replace(shape=axes.shape(map(max, zip(*lengths))))
            else:
                frame = frame._replace(shapes=list(map(axes.shape, lengths)))
        elif rows is not None:
            columns = (marks.get(axis) or itertools.repeat(1, len(samples)) for axis in Shape._fields)
            frame = frame._replace(shapes=list(map(Shape, *columns)))
        uses, places = Use.of_marks(marks, len(samples)), set(np.flatnonzero(real).tolist())
        items = self._items(numbers, samples, origins, uses, frame, report=places)
        if axes and rows is not None and not all(items):
            frame = self._keeping_axes(reader, items, places, frame)
        batch = self._collating.batch(items, places, frame._replace(runs=marks.get("run")))
        return self._stand_in(reader, row, frame._replace(used=None)) if batch is NO_BATCH else batch

    def _keeping_axes(self, source: ShareReader, items: list[Item | None], real: set[int], frame: Frame) -> Frame:
        """Where a pack has lost its last image, or all its samples, puts a repeat in a failed sample's place.

        The other ranks would else run layers of the model that this one does not.
        """
        assert frame.shapes is not None
        shapes, notes = list(frame.shapes), {name: list(values) for name, values in (frame.notes or {}).items()}
        table = np.array([[*lengths_of(shape).values()] for shape in shapes])  # samples × axes
        others = np.column_stack([source.share.marks[f"length of {name}"] for name in lengths_of(shapes[0])])
        for at in np.argsort(-table[:, 0], kind="stable").tolist():
            held = (table[[bool(item) for item in items]] > 0).any(0)
            if items[at] or (held >= (table[at] > 0)).all():
                continue
            fitting = np.flatnonzero(((others <= table[at]) & ((others > 0) == (table[at] > 0))).all(1))
            for place in fitting[:_STAND_INS].tolist():
                shapes[at] = NamedShape.of(zip(lengths_of(shapes[at]), self._lengths(source, place)))
                number, shuffle = int(source.share.indices[place]), int(source.share.shuffles[place])
                own = Frame(frame.shape, 1, frame.labels, [0], [shapes[at]])
                if item := self._repeat(source, number, shuffle, lambda _, own=own: (own, ONCE))[0]:  # type: ignore[misc]
                    items[at] = item
                    real.discard(at)
                    for name, values in self._source.notes(np.array([number])).items():
                        notes[name][at] = values[0]
                    break
        if any(items) and not ((table[[bool(item) for item in items]] > 0).any(0) == (table > 0).any(0)).all():
            raise ValueError(
                "a pack has lost all its samples on one axis, and no other that is as short can take their place, "
                "so the ranks would fall out of step; remove the samples that the handler was told of, with where()"
            )
        return frame._replace(shapes=shapes, notes=notes)

    def _lengths(self, source: ShareReader, place: int) -> list[float]:
        return [source.share.marks[f"length of {name}"][place].item() for name in self._rule.axes.names]  # type: ignore[union-attr]

    def _origins(self, shuffles: list[int], shards: list[int], positions: list[int]) -> list[Origin]:
        """They do not depend on where a shard lies or is listed, but a shard listed twice is two."""
        origins, twins = zip(shuffles, map(self._contents.__getitem__, shards), positions), self._twins
        if not twins:
            return list(origins)
        return [("twin", twins[shard], *origin) if shard in twins else origin for shard, origin in zip(shards, origins)]

    def _items(
        self,
        numbers: Array,
        samples: list[Any],
        origins: Sequence[Origin],
        uses: Sequence[Use],
        frame: Frame,
        *,
        report: Container[int],
    ) -> list[Item | None]:
        """The samples as they go to the collate, with None for each that failed. `report` has the real ones' places."""
        items = [
            self._lost(sample, at in report)
            if isinstance(sample, Exception)
            else Item(sample, sample["__key__"], sample["__url__"], origin, use, None, sample.get("__span__"))
            for at, (sample, origin, use) in enumerate(zip(samples, origins, uses))
        ]
        for decodes in self._played if self._source.shards.in_parts or self.parts_above < math.inf else ():
            fetch_ahead(
                ((item.sample, span) for item in items if item and (span := self._transforming.seconds_of(item))),
                decodes,
            )
        if self._own_pipes or self._before:
            numbered = enumerate(zip(numbers.tolist(), items))
            items = [item and self._piped(number, item, at in report) for at, (number, item) in numbered]
        return self._transforming(items, frame, report=report)

    def _lost(self, error: Exception, report: bool) -> Item | None:
        if report:
            self._skips.skip(error)
        return None

    def _piped(self, number: int, item: Item, report: bool) -> Item | None:
        steps = [*self._source.pipes(number), *self._before] if self._own_pipes else self._before
        try:
            kept = ((stock := self._stock(*steps)) and stock([item.sample])) or piped(item.sample, steps)
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            if report:  # webdataset's DecodingError says nothing itself
                cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
                self._skips.fail(item, explain(cause, "failed in a step before the stage"), error)
            return None
        if not kept:
            self._skips.counts.skipped += report
        return item.became(kept[0]) if kept else None

    def _stand_in(self, source: ShareReader, row: int, frame: Frame) -> Any:
        """The batch that takes the place of one that failed whole: repeats of one sample.

        That is one of the batch's bucket, else of the nearest that works.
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
                self._others,
            ]
        )
        shuffle = int(share.shuffles[share.bounds[row]])
        for sample in dict.fromkeys(candidates[candidates >= 0].tolist()):
            item, own = self._repeat(source, sample, shuffle, lambda stored: self._frame_for(stored, frame))
            if item and own:
                batch = self._collating.batch([item], (), own._replace(notes=self._source.notes(np.array([sample]))))
                if batch is not NO_BATCH:
                    return batch
        self._skips.failures.finish()
        raise ValueError(
            f"sample {reader.name(int(share.indices[share.bounds[row]]))} and all its batch failed, and so did "
            "every sample tried in their place; check the data and the transform"
        )

    def _repeat(
        self, source: ShareReader, number: int, shuffle: int, framed: Callable[[Any], tuple[Frame, Use]]
    ) -> tuple[Item | None, Frame | None]:
        """One sample, ready for the collate, with the frame that it was made for; or None if it fails."""
        shard, position = map(int, source.reader.locate(np.array(number)))
        stored, numbers = [source.reader.read_one(shard, position)], np.array([number])
        self._source.complete(numbers, stored)
        try:
            frame, use = (None, ONCE) if isinstance(stored[0], ShardError) else framed(stored[0])
        except Problem:
            return None, None
        origins = self._origins([shuffle], [shard], [position])
        return frame and self._items(numbers, stored, origins, [use], frame, report=())[0], frame

    @functools.cached_property
    def _others(self) -> Array:
        return self._source.stand_ins()

    def _frame_for(self, sample: Any, frame: Frame) -> tuple[Frame, Use]:
        """For a batch of repeats of this sample, or of its first piece. An image takes the failed batch's shape."""
        if (axis := self._axis) is None or (axis.column.measures != "length" and frame.rows is None):
            return frame._replace(notes=None), ONCE
        use, size = self._rule.uses(axis.measure(sample))[0]
        grouping = self._rule.grouping(StreamPlace(generator("stand-in"), 1))
        grouping.add(None, size, 0)
        alone = next(grouping.flush())  # the batch that it would make by itself
        if frame.rows is None:
            return Frame(alone.shape, min(frame.total, alone.capacity), frame.labels), use
        rows = range(max(frame.rows) + 1)
        return Frame(alone.shape, len(rows), frame.labels, rows, alone.shapes), use
