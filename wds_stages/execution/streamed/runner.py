"""Runs a stage over any iterable of samples."""

from __future__ import annotations

import contextlib
import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...core.failures import Failures
from ...core.problem import NOT_THE_SAMPLE, Problem, explain
from ...core.seeds import generator
from ...core.shape import describe
from ...media.fields import key_and_url
from ...media.measure import Measure
from ...rules.rule import BucketRule, ScheduleRule
from ..finish import Finisher, HandlerStop, Item, step_labels
from ..run import Counts, Run, worker_place
from .buffers import Ready, make_buffer

_log = logging.getLogger("wds_stages")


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
        return dict(vars(self._counts))


def _items(samples: Iterable[Any], run: Run) -> Iterator[Item]:
    for sample in samples:
        key, url = key_and_url(sample)
        run.arrived += 1
        yield Item(sample, key, url, (run.epoch, str(url), str(key), run.arrived - 1))


def stream_buckets(
    samples: Iterable[Any], rule: BucketRule, measure: Measure, most_bytes: int, finisher: Finisher, run: Run
) -> Iterator[Any]:
    rng = generator("stream", finisher.seed, run.epoch, run.passes, worker_place()[0])
    buffer, made = make_buffer(rule, most_bytes, rng), False
    # Measuring keeps its own record of failures, so that its successes do not hide a transform that always fails.
    measurer = replace(finisher, failures=Failures(finisher.failures.handler))

    def emit(ready: Ready) -> Iterator[Any]:
        items = [
            finisher.prepare(item, ready.shape) if finisher.fits(item, ready.shape) else None for item in ready.items
        ]
        # A short batch that must leave early is filled under "drop" too: all batches stay full, and none is lost.
        items += [None] * (0 if rule.remainder == "partial" else ready.capacity - len(items))
        if any(items):
            yield finisher.batch(items, [True] * len(items), ready.shape, {})

    with contextlib.suppress(HandlerStop):
        for item in _items(samples, run):
            try:
                buffer.add(item, _measured(item, measure))
            except Problem as problem:
                measurer.fail(item, problem.text, problem.__cause__ or problem)
                continue
            measurer.failures.succeeded()
            for ready in buffer.due():
                made = True
                yield from emit(ready)
    dropped = []
    with contextlib.suppress(HandlerStop):
        for ready in buffer.flush():
            if rule.remainder == "drop" and len(ready.items) < ready.capacity:
                dropped.append(ready)
            else:
                made = True
                yield from emit(ready)
    measurer.failures.finish()
    finisher.counts.dropped += sum(len(ready.items) for ready in dropped)
    if dropped and not made:
        raise _nothing_left(sum(len(ready.items) for ready in dropped))
    if unseen := [describe(ready.shape) for ready in dropped if ready.unseen]:
        warnings.warn(
            f'with remainder="drop", these buckets fill no batch and are never seen: {", ".join(unseen)}; '
            'use fewer buckets, or remainder="partial"',
            stacklevel=2,
        )
    _end(finisher)


def _measured(item: Item, measure: Measure) -> Any:
    try:
        return measure(item.sample)
    except (*NOT_THE_SAMPLE, Problem):
        raise
    except Exception as error:
        raise Problem(explain(error, "cannot be measured")) from error


@dataclass
class _Scheduled:
    """A worker's next step, and the samples gathered for it."""

    step: int
    items: list[Item] = field(default_factory=list)


def stream_schedule(samples: Iterable[Any], rule: ScheduleRule, finisher: Finisher, run: Run) -> Iterator[Any]:
    # Workers answer in turn, so this one's k-th batch is the step first + worker + k × workers.
    worker, workers = worker_place()
    state: _Scheduled = run.carried.setdefault(id(rule), _Scheduled(run.first_step + worker))
    source, arrived, made = _items(samples, run), run.arrived, False
    with contextlib.suppress(HandlerStop):
        while True:
            asked = rule.step(state.step)
            state.items += itertools.islice(source, asked.batch_size - len(state.items))
            short = asked.batch_size - len(state.items)
            if short and run.endless:
                if run.arrived == arrived:
                    raise ValueError(
                        f"worker {worker} of {workers} has no samples, so its steps of the schedule would be "
                        "missed; use more shards, fewer workers, resampled=True or ws.IndexedShards"
                    )
                break  # the next pass fills this batch
            if short and (not state.items or rule.remainder == "drop"):
                finisher.counts.dropped += len(state.items)
                if state.items and not made:
                    raise _nothing_left(len(state.items))
                break
            items = [finisher.prepare(item, asked.shape) for item in state.items]
            items += [None] * (short if rule.remainder == "pad" else 0)
            state.items = []
            if any(items):
                step, state.step, made = state.step, state.step + workers, True
                yield finisher.batch(items, [True] * len(items), asked.shape, step_labels(step, asked.lr_scale))
    if not run.endless:
        del run.carried[id(rule)]
    _end(finisher)


def _nothing_left(count: int) -> ValueError:
    return ValueError(
        f'remainder="drop" leaves nothing: {count} samples fill no batch; '
        'lower the batch size, or pass remainder="partial"'
    )


def _end(finisher: Finisher) -> None:
    finisher.failures.finish()
    _log.info("a pass ended in worker %d: %s", worker_place()[0], finisher.counts)
