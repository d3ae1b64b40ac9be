"""Runs a stage over any iterable of samples."""

from __future__ import annotations

import contextlib
import logging
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ...core.failures import Failures
from ...core.naming import shown
from ...core.problem import NOT_THE_SAMPLE, Problem, explain
from ...core.seeds import generator
from ...core.shape import Shape, describe
from ...core.workers import worker_place
from ...media.fields import key_and_url
from ...media.measure import Measure
from ...rules.grouping import Ready, StreamPlace
from ...rules.rule import Rule
from ..finish import NO_BATCH, Finisher, Frame, HandlerStop, Item
from ..run import Counts, Run
from .apart import HINT, Apart
from .weigh import weigh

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

    def __init__(self, rule: Rule, most_bytes: int, finisher: Finisher, run: Run, told: bool) -> None:
        self._rule, self._finisher, self._run, self._made = rule, replace(finisher, missing_hint=HINT), run, False
        self._cutting, (worker, workers) = rule.cutting, worker_place()
        rng = generator("stream", finisher.seed, run.epoch, run.passes, worker)
        place = StreamPlace(rng, most_bytes, run.first_step + worker, workers, told)
        self._stale_windows = not told and self._cutting is not None and self._cutting.choice == "window"
        self._grouping = run.carried.pop(id(rule), None) or rule.grouping(place)

    def batches(self, samples: Iterable[Any]) -> Iterator[Any]:
        finisher, grouping, run, arrived = self._finisher, self._grouping, self._run, self._run.arrived
        # Measuring keeps its own record of failures, so that its successes do not hide a transform that always fails.
        measurer, measure = replace(finisher, failures=Failures(finisher.failures.handler)), finisher.measure
        add = self._add_pieces if self._cutting else grouping.add
        with contextlib.suppress(HandlerStop):
            for item in _items(samples, run):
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
        items = finisher.prepared(finisher.verified(ready.items, frame), frame)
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
