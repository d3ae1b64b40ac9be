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
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from PIL import Image
from torch.utils.data import get_worker_info

from ..core.errors import NOT_THE_SAMPLE, Problem, explain
from ..core.failures import Failures, Stop
from ..core.naming import shown
from ..core.process import worker_place
from ..core.run import CURRENT, Run
from ..core.seeds import generator
from ..core.shape import Shape, describe
from ..media.fields import key_and_url
from ..rules.grouping import Ready, StreamPlace
from ..rules.rule import Rule
from ..sizing.measure import Measure
from ..sizing.resolve import LOOKED_AT, LOOKED_AT_BYTES, Example, resolve
from .collating import NO_BATCH
from .epochs import Loop
from .generators import globals_kept, seed_globals
from .halves import HINT, Halves
from .items import Frame, Item, Skips
from .ranks import check_length, detected_size
from .stock import stream_loop

if TYPE_CHECKING:
    from .stages import Stage

Measuring: TypeAlias = Callable[[Any], Shape]
_log = logging.getLogger("wds_stages")
_MORE_SHARDS = "use more shards, fewer workers, resampled=True or ws.IndexedShards"


class Batches:
    """The iterator that a stage returns. `stats()` counts what it has done so far."""

    def __init__(self, stage: Stage, samples: Iterable[Any]) -> None:
        streamed = StreamedPass(stage, samples)
        self._batches, self._counts = streamed.batches(samples), streamed.counts

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def stats(self) -> dict[str, int]:
        """Batches, and samples emitted, repeated, dropped and skipped."""
        return self._counts.stats()


class StreamedPass:
    """One worker's round through its samples. A pass has several where the dataset starts again."""

    def __init__(self, stage: Stage, samples: Iterable[Any]) -> None:
        found = stream_loop(stage, samples, needs_step=not stage.rule.same_length)
        run, self._loop, self._key = found or (Run(), Loop(), ())
        self._stage, self._rule, self._run, self._made, self._halves = stage, stage.rule, run, False, Halves()
        # A direct call knows no epoch, so the global generators must stay free to differ from call to call.
        self._seeds = found is not None and stage.opaque
        (worker, workers), (rounds, carried) = worker_place(), run.kept.get(self._key, (0, None))
        run.kept[self._key] = rounds + 1, None
        self._rng = generator("stream", stage.seed, run.epoch, rounds, worker)
        place = StreamPlace(
            self._rng,
            stage.buffer_bytes,
            run.first_step + worker + self._loop.taken * workers,
            workers,
            detected_size(),
        )
        self._grouping = carried or stage.rule.grouping(place)
        self.counts, self._skips = run.counts, Skips(Failures(stage.handler), run.counts, HINT)
        for cut in self._loop.cuts:
            check_length(cut.left)

    def batches(self, samples: Iterable[Any]) -> Iterator[Any]:
        stage, run, arrived = self._stage, self._run, self._run.arrived
        items, first = self._items(samples), list[Item]()
        axis = resolve(stage.sizing, lambda column: self._look(column, items, first)) if stage.sizing else None
        self._transforming, self._collating = stage.finishing(axis, self._skips)
        # Measuring keeps its own record of failures, so that its successes do not hide a transform that always fails.
        measuring = replace(self._skips, failures=Failures(stage.handler))
        with contextlib.suppress(Stop):
            yield from self._read(itertools.chain(_drained(first), items), axis.measure if axis else None, measuring)
        if run.endless and run.arrived == arrived and self._grouping.keeps_step and CURRENT.get():
            raise ValueError(
                "worker {} of {} has no samples, so its steps of the schedule would be missed; ".format(*worker_place())
                + _MORE_SHARDS
            )
        # A stock pipeline starts again only after a round that gave a batch.
        goes_on = run.endless and run.arrived > arrived and (self._made or CURRENT.get() is not None)
        if goes_on and (self._grouping.keeps_step or self._rule.remainder == "drop"):
            run.kept[self._key], run.gathering = (run.kept[self._key][0], self._grouping), True
            measuring.failures.finish()
        else:
            yield from self._flush(measuring.failures)
        self._skips.failures.finish()
        self._loop.took(0, ended=not run.endless)
        _log.info("a pass ended in worker %d: %s", worker_place()[0], self.counts.stats())

    def _read(self, items: Iterator[Item], measure: Measuring | None, measuring: Skips) -> Iterator[Any]:
        """Where the loop will be cut, it stops reading in time to empty the buckets. Rare ones would else be lost."""
        grouping, loop, rule, halves = self._grouping, self._loop, self._rule, self._halves
        uses_of = rule.uses if rule.cutting or type(rule).uses is not Rule.uses else None  # most make one row of each
        spare = 0.0  # so many rows can come before the cut is near, since each makes at most one more batch
        for item in items:
            due: list[Ready] = []
            try:
                if halves.known:
                    halves.check(item)
                size, weight = _measured(item, measure)
                if uses_of is None:
                    grouping.add(item, size, weight)
                    due += grouping.due()
                    spare -= 1
                else:
                    for at, (use, shape) in enumerate(uses := uses_of(size)):
                        sample = copy.copy(item.sample) if at else item.sample  # a transform may change its dict
                        share = weight if use.whole is None else weight // len(uses)
                        grouping.add(Item(sample, item.key, item.url, item.origin, use), shape, share)
                        due += grouping.due()
                    spare -= len(uses)
                measuring.failures.succeeded()
            except Problem as problem:
                measuring.fail(item, problem.text, problem.__cause__ or problem)
            for ready in due:
                yield from self._emit(ready)
            if spare <= 0 and (spare := loop.left - grouping.owed()) <= 0:
                last = list(grouping.flush())
                for at in self._rng.permutation(len(last)).tolist():
                    yield from self._emit(last[at])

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

    def _emit(self, ready: Ready) -> Iterator[Any]:
        count, self._made = len(ready.items), True
        # A short batch that must leave early is filled under "drop" too: all batches stay full, and none is lost.
        total = count if self._rule.remainder == "partial" else max(count, ready.capacity)
        frame = Frame(ready.shape, total, ready.labels or {}, ready.rows, ready.shapes)
        with globals_kept() if self._seeds else contextlib.nullcontext():
            if self._seeds:  # ranks may have one seed for their workers, but they have other samples
                first, info = ready.items[0], get_worker_info()
                seed_globals(self._stage.seed, info.seed if info else "", *first.use.seed(first.origin))
            items = self._halves.without(ready.items, self._skips) if self._halves.known else ready.items
            batch = self._collating.batch(self._transforming(items, frame), range(count), frame)
        if batch is not NO_BATCH:
            self._grouping.emitted()
            self._loop.took()
            yield batch

    def _flush(self, measuring: Failures) -> Iterator[Any]:
        grouping = self._grouping
        kept, dropped = grouping.flush_full() if self._rule.remainder == "drop" else (grouping.flush(), [])
        with contextlib.suppress(Stop):
            for ready in kept:
                yield from self._emit(ready)
        measuring.finish()
        self.counts.dropped += (count := sum(len(ready.items) for ready in dropped))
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

    def _items(self, samples: Iterable[Any]) -> Iterator[Item]:
        run, clock, note = self._run, time.perf_counter, self._halves.note
        began, counts, arrived = clock(), run.counts, run.arrived
        shard = name = None
        try:
            for sample in samples:
                counts.reading += clock() - began
                key, url = key_and_url(sample)
                if url is not shard:
                    shard, name = url, url and shown(str(url))
                if url and type(key) is str:
                    note(sample, key, url, name)
                run.arrived += 1
                yield Item(sample, key, name, (run.epoch, str(name), str(key), run.arrived - 1))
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


def _drained(items: list[Item]) -> Iterator[Item]:
    while items:
        yield items.pop(0)


def _raised_in(error: Exception, function: str) -> bool:
    from webdataset import compat

    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_code is getattr(compat, function).__code__


def _measured(item: Item, measure: Measuring | None) -> tuple[Shape, int]:
    """The sample's size and weight, where the rule goes by them."""
    try:
        return (Shape(), 0) if measure is None else (measure(item.sample), weigh(item.sample))
    except (*NOT_THE_SAMPLE, Problem):
        raise
    except Exception as error:
        raise Problem(explain(error, "cannot be measured")) from error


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
