"""Runs a stage over any iterable of samples."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import logging
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from PIL import Image

from ..core.errors import NOT_THE_SAMPLE, Problem, explain
from ..core.failures import Failures
from ..core.naming import sample_name, shown
from ..core.process import worker_place
from ..core.seeds import generator
from ..core.shape import Shape, describe
from ..media.fields import key_and_url, sample_fields
from ..rules.grouping import Ready, StreamPlace
from ..sizing.measure import Measure
from ..sizing.resolve import LOOKED_AT, LOOKED_AT_BYTES, Example, resolve
from .finish import NO_BATCH, Frame, HandlerStop, Item
from .run import Counts, Run

if TYPE_CHECKING:
    from .stages import Stage

_log = logging.getLogger("wds_stages")
_MORE_SHARDS = "use more shards, fewer workers, resampled=True or ws.IndexedShards"


class Batches:
    """The iterator that a stage returns. `stats()` counts what it has done so far."""

    def __init__(self, batches: Iterator[Any], counts: Counts) -> None:
        self._batches, self._counts = batches, counts

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def stats(self) -> dict[str, int]:
        """Batches, and samples emitted, repeated, dropped and skipped."""
        return self._counts.stats()


class StreamedPass:
    """One worker's pass over its samples. `told` is False where no `ws.WebLoader` made the `run`."""

    def __init__(self, stage: Stage, run: Run, *, told: bool) -> None:
        self._stage, self._rule, self._run, self._made = stage, stage.rule, run, False
        self._cutting, (worker, workers) = stage.rule.cutting, worker_place()
        rng = generator("stream", stage.seed, run.epoch, run.passes, worker)
        place = StreamPlace(rng, stage.buffer_bytes, run.first_step + worker, workers, told)
        self._stale_windows = not told and self._cutting is not None and self._cutting.choice == "window"
        self._grouping = run.carried.pop(id(stage.rule), None) or stage.rule.grouping(place)

    def batches(self, samples: Iterable[Any]) -> Iterator[Any]:
        stage, grouping, run, arrived = self._stage, self._grouping, self._run, self._run.arrived
        items, first = _items(samples, run), list[Item]()
        axis = resolve(stage.sizing, lambda column: self._look(column, items, first)) if stage.sizing else None
        self._finisher = finisher = replace(stage.finisher(axis, run.counts, stage.handler), missing_hint=HINT)
        # Measuring keeps its own record of failures, so that its successes do not hide a transform that always fails.
        measurer, measure = (
            replace(finisher, failures=Failures(finisher.failures.handler)),
            axis.column if axis else None,
        )
        add = self._add_pieces if self._cutting else grouping.add
        with contextlib.suppress(HandlerStop):
            for item in itertools.chain(_drained(first), items):
                try:
                    add(item, *_measured(item, measure))
                except Problem as problem:
                    measurer.fail(item, problem.text, problem.__cause__ or problem)
                    continue
                measurer.failures.succeeded()
                for ready in grouping.due():
                    yield from self._emit(ready)
        if run.endless and grouping.keeps_step:
            if run.arrived == arrived:
                raise ValueError(
                    "worker {} of {} has no samples, so its steps of the schedule would be missed; ".format(
                        *worker_place()
                    )
                    + _MORE_SHARDS
                )
            run.carried[id(self._rule)], run.gathering = grouping, True  # the next pass fills this batch
        else:
            yield from self._flush(measurer.failures)
        finisher.failures.finish()
        _log.info("a pass ended in worker %d: %s", worker_place()[0], finisher.counts.stats())

    def _look(self, column: Measure, items: Iterator[Item], first: list[Item]) -> list[Example]:
        """Moves the first items to `first`."""
        examples, room = [], min(LOOKED_AT_BYTES, self._stage.buffer_bytes)
        for item in itertools.islice(items, LOOKED_AT):
            first.append(item)
            with contextlib.suppress(Problem):  # it goes to the handler in its turn
                size, weight = _measured(item, column)
                examples.append(self._stage.example(item.sample, size, functools.partial(copy.deepcopy, item.sample)))
                if (room := room - weight) <= 0:
                    break
        return examples

    def _add_pieces(self, item: Item, size: Shape, weight: int) -> None:
        assert self._cutting is not None
        height, width, whole = size
        if self._stale_windows and whole > self._cutting.most:
            self._stale_windows = False
            warnings.warn(
                'overlong="window" is not told the epoch here, so a stream in the same order gets the same windows '
                "in every epoch; use ws.WebLoader or ws.IndexedShards, or shuffle the samples before the stage",
                stacklevel=2,
            )
        lengths = self._cutting.lengths(whole)
        for piece, length in enumerate(lengths):
            sample, key, url, origin, *_ = item.again(piece) if piece else item
            use = Item(sample, key, url, origin, (whole, piece))
            self._grouping.add(use, size if length == whole else Shape(height, width, length), weight // len(lengths))

    def _emit(self, ready: Ready) -> Iterator[Any]:
        finisher, count, self._made = self._finisher, len(ready.items), True
        # A short batch that must leave early is filled under "drop" too: all batches stay full, and none is lost.
        total = count if self._rule.remainder == "partial" else max(count, ready.capacity)
        frame = Frame(ready.shape, total, ready.labels or {}, ready.rows, ready.shapes)
        items = finisher.prepared(ready.items, frame)
        if (batch := finisher.batch(items, count, frame)) is not NO_BATCH:
            self._grouping.emitted()
            yield batch

    def _flush(self, measuring: Failures) -> Iterator[Any]:
        dropped = []
        with contextlib.suppress(HandlerStop):
            for ready in self._grouping.flush():
                if self._rule.remainder == "drop" and len(ready.items) < ready.capacity:
                    dropped.append(ready)
                else:
                    yield from self._emit(ready)
        measuring.finish()
        self._finisher.counts.dropped += (count := sum(len(ready.items) for ready in dropped))
        if dropped and not self._made:
            raise ValueError(
                f'remainder="drop" leaves nothing: {count} samples fill no batch; '
                'lower the batch size, or pass remainder="partial"'
            )
        if unseen := [describe(ready.shape) for ready in dropped if ready.unseen]:
            warnings.warn(
                f'with remainder="drop", these buckets fill no batch and are never seen: {", ".join(unseen)}; '
                'use fewer buckets, or remainder="partial"',
                stacklevel=2,
            )


def _drained(items: list[Item]) -> Iterator[Item]:
    while items:
        yield items.pop(0)


def _items(samples: Iterable[Any], run: Run) -> Iterator[Item]:
    clock, counts, arrived = time.perf_counter, run.counts, run.arrived
    began, apart = clock(), Apart()
    try:
        for sample in samples:
            counts.reading += clock() - began
            key, url = key_and_url(sample)
            url = url and shown(str(url))
            if url and type(key) is str:
                apart.check(sample, key, url)
            run.arrived += 1
            yield Item(sample, key, url, (run.epoch, str(url), str(key), run.arrived - 1))
            began = clock()
    except ValueError as error:
        # webdataset's own advice for this is to switch its check off, which leaves a rank or a worker idle.
        if run.arrived > arrived or not _raised_in(error, "check_empty"):
            raise
        raise ValueError(
            "worker {} of {} was given no samples. A stream needs a shard for each worker of each rank, and here "
            "there are fewer shards than readers, or empty ones; ".format(*worker_place())
            + _MORE_SHARDS
        ) from error


def _raised_in(error: Exception, function: str) -> bool:
    from webdataset import compat

    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_code is getattr(compat, function).__code__


def _measured(item: Item, measure: Measure | None) -> tuple[Shape, int]:
    """The sample's size and weight, where the rule goes by them."""
    try:
        return (Shape(), 0) if measure is None else (measure(item.sample), weigh(item.sample))
    except (*NOT_THE_SAMPLE, Problem):
        raise
    except Exception as error:
        raise Problem(explain(error, "cannot be measured")) from error


_FIX = "read the shard with ws.IndexedShards, which joins them, or pack it again with `tar --sort=name`"
# For a sample that lacks a field. The rest of it may be yet to come, so a stream cannot be sure.
HINT = f". If it has that field further off in the tar, its fields are not adjacent: {_FIX}"
_REMEMBERED = 2048


class Apart:
    """Warns, once, when one of a stream's first keys comes back from the same shard with none of its fields."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[Any, list[Any]]] = {}
        self._warned = False

    def check(self, sample: Any, key: str, url: Any) -> None:
        if (earlier := self._first.get(key)) is None:
            if len(self._first) < _REMEMBERED:
                self._first[key] = url, sample_fields(sample)
        elif not self._warned and earlier[0] == url and not any(name in sample for name in earlier[1]):
            self._warned = True
            warnings.warn(
                f"sample {sample_name(key, url)} came in two parts, {earlier[1]} and {sample_fields(sample)}, as its "
                f"fields are not adjacent; {_FIX}",
                stacklevel=2,
            )


_OVERHEAD_BYTES = 100


def weigh(sample: Any) -> int:
    """About so many bytes. It keeps a stack of its own, since JSON may be nested deeper than Python's allows."""
    total, left = 0, [sample]
    while left:
        value = left.pop()
        if isinstance(value, (bytes, str)):
            total += len(value) + _OVERHEAD_BYTES
        elif isinstance(value, (dict, Mapping)):
            total += _OVERHEAD_BYTES
            left += value.values()
        elif isinstance(value, (list, tuple)):
            if value and isinstance(value[0], (int, float)):
                total += 36 * len(value)
            else:
                left += value
        elif isinstance(value, Image.Image):
            total += 4 * value.width * value.height
        else:
            total += int(getattr(value, "nbytes", 0) or sys.getsizeof(value)) + _OVERHEAD_BYTES
    return total
