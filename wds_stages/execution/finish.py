"""The last step of both ways of running: transform, collate, label."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.errors import NOT_THE_SAMPLE, MissingField, SampleError, explain, sample_error
from ..core.failures import Failures
from ..core.naming import sample_name
from ..core.nesting import are_flat, check_nesting
from ..core.seeds import generator
from ..core.shape import Shape, Span, describe, describe_length
from ..media.collate.packed import PackedRows
from ..media.collate.sequences import BadSampleError
from ..media.fields import key_and_url
from ..media.needs import FRAME_COUNT, Collate, FrameCount, Transform, needs_of, transformed
from ..rules.rule import Rule
from ..sizing.axis import Axis
from ..sizing.cutting import Cutter
from .run import Counts

NO_BATCH: Any = object()


class Item(NamedTuple):
    """A sample on its way to a batch. `origin` seeds its generator, and ends with its number."""

    sample: Any
    key: Any
    url: Any
    origin: tuple[int | str, ...]
    cut: tuple[float, int] | None = None  # where the rule cuts long samples: its whole length, and which piece this is
    span: Span | None = None  # where that piece lies, once it has been cut

    def again(self, piece: int) -> Item:
        """One of several uses of this sample, each with its own generator, and its own dict to change."""
        return self._replace(sample=copy.copy(self.sample), origin=("piece", piece, *self.origin))

    def became(self, sample: Any) -> Item:
        return Item(sample, *self[1:])


class Frame(NamedTuple):
    """What a rule says of one batch."""

    shape: Shape
    total: int  # its samples, with the repeats that fill it
    labels: Mapping[str, Any]
    # Where a batch is rows of samples: each one's row, and the shapes of those that are no repeats.
    rows: Sequence[int] | None = None
    shapes: Sequence[Shape] | None = None
    notes: Mapping[str, Sequence[Any]] | None = None  # what their source says of those samples, by name

    def shape_at(self, place: int) -> Shape:
        return self.shape if self.shapes is None else self.shapes[place]


class HandlerStop(Exception):
    """The handler answered False."""


@dataclass
class Finisher:
    """Transforms and collates one batch at a time, and sends samples that fail to the handler.

    Repeats are made with `report=False`, since their originals' failures have been reported.
    """

    rule: Rule
    transform: Transform | None
    collate: Collate
    seed: int
    axis: Axis | None
    frame_count: FrameCount | None
    failures: Failures
    counts: Counts
    missing_hint: str = ""  # what else may be why a sample from a shard lacks a field

    def __post_init__(self) -> None:
        self._cutting, self._collate_works = self.rule.cutting, False
        self._draws, self._own_collate = needs_of(self.transform).rng, needs_of(self.collate).opaque
        if self.axis and self._cutting:
            self._cutter = Cutter(self.axis, keeps_start=self._cutting.choice == "truncate")

    def fail(self, item: Item, problem: str, cause: BaseException | None = None) -> None:
        """Tells the handler. Returns only if it says to go on."""
        if isinstance(cause, MissingField) and item.url:
            problem += self.missing_hint
        error = sample_error(item.key, item.url, problem, unnamed=f"number {item.origin[-1]}")
        error.__cause__ = cause
        self.skip(error)

    def skip(self, error: Exception) -> None:
        self.counts.skipped += 1
        if not self.failures.report(error):
            raise HandlerStop from error

    def prepared(self, items: list[Item | None], frame: Frame, *, report: bool = True) -> list[Item | None]:
        """The samples, cut and transformed, with None for each that failed or is larger than was planned."""
        plays = self.axis is not None and self.axis.plays
        if (
            self.transform
            or plays
            or (self._cutting and self._own_collate)
            or not are_flat(i.sample for i in items if i)
        ):
            told = FRAME_COUNT.set(self.frame_count)
            try:
                items = [item and self._prepare(item, frame.shape_at(at), report) for at, item in enumerate(items)]
            finally:
                FRAME_COUNT.reset(told)
        elif self._cutting:  # our collates read no `__span__`, so only long samples need a look
            for at, item in enumerate(items):
                if item and item.cut and item.cut[0] > self._cutting.most:
                    items[at] = self._prepare(item, frame.shape_at(at), report)
        for at, size in self._too_large(items, frame).items():
            item, items[at] = items[at], None
            if item and report:
                self.fail(item, _larger_than_planned(size, frame.shape_at(at)))
        return items

    def batch(self, items: Sequence[Item | None], real: int, frame: Frame) -> Any:
        """Collates items, of which the first `real` are real; or gives NO_BATCH if none is left.

        Repeats fill the batch, and take the place of each None; in rows, only of those that leave a row empty.
        """
        while any(items):
            try:
                return self._batch(items, real, frame)
            except BadSampleError as error:
                items = self._without(items, real, error)
        return NO_BATCH

    def _without(self, items: Sequence[Item | None], real: int, error: BadSampleError) -> list[Item | None]:
        """With None for the sample that the collate cannot take, of which the handler is told."""
        present = [(at, item) for at, item in enumerate(items) if item]
        found = [(at, item) for at, item in present if item.sample is error.sample]
        named = key_and_url(error.sample)
        found = found or [(at, item) for at, item in present if named[0] and key_and_url(item.sample) == named]
        if not found:
            raise error
        at, item = found[0]
        if len(present) == 1 and not self._collate_works:  # then its settings are the likely fault
            raise sample_error(item.key, item.url, error.problem, hint=False) from error.__cause__
        if at < real:
            self.fail(item, error.problem, error.__cause__)
        return [None if place == at else each for place, each in enumerate(items)]

    def _batch(self, items: Sequence[Item | None], real: int, frame: Frame) -> Any:
        places, marks, rows = _filled(items, real, frame)
        filled: list[Any] = [items[at] for at in places]
        samples, keys, urls, _, cuts, spans = zip(*filled)
        notes = {name: [values[at] for at in places] for name, values in (frame.notes or {}).items()}
        if cuts[0]:
            notes["__span__"] = [span or Span.of(cut[0]) for span, cut in zip(spans, cuts)]
        notes.update(__key__=list(keys), __url__=list(urls))
        frame = frame._replace(rows=rows, notes=notes)
        batch = self._collated(list(samples), marks, frame)
        if self._own_collate:
            self._check_own(batch, filled, frame)
        return self._labelled(batch, marks, frame)

    def as_stored(self, samples: list[Any], wholes: Sequence[float] | None, frame: Frame) -> Any:
        """A shortcut for planned samples that no step has touched: their batch, or NO_BATCH if any needs more work.

        `wholes` are their lengths, where the rule cuts. Sizes are checked on the batch, and not sample by sample.
        """
        axis = self.axis
        if self.transform or len(samples) != frame.total or not are_flat(samples):
            return NO_BATCH
        if axis and (
            self._own_collate or (axis.stated and (axis.strict or axis.plays)) or (axis.strict and len(axis.fields) > 1)
        ):
            return NO_BATCH
        notes = dict(frame.notes or {})
        if self._cutting and wholes:
            if max(wholes) > self._cutting.most:
                return NO_BATCH
            notes["__span__"] = list(map(Span.of, wholes))
        notes |= {name: list(map(itemgetter(name), samples)) for name in ("__key__", "__url__")}
        frame, marks = frame._replace(notes=notes), [True] * frame.total
        try:
            batch = self._collated(samples, marks, frame)
        except SampleError:  # such as a row that is overfull; the long way finds the sample
            return NO_BATCH
        return NO_BATCH if self._over_budget(batch, frame.total, frame) else self._labelled(batch, marks, frame)

    def _collated(self, samples: list[Any], marks: list[bool], frame: Frame) -> Any:
        """The frame's rows and notes are those of just these samples. `marks` says which are real."""
        return self.collate(samples if frame.rows is None else _in_rows(samples, marks, frame.rows, frame.shape.length))

    def _labelled(self, batch: Any, marks: list[bool], frame: Frame) -> Any:
        notes, rows, real = frame.notes or {}, frame.rows, sum(marks)
        self._collate_works = True
        self.failures.succeeded()
        self.counts.batches += 1
        self.counts.emitted += real
        self.counts.repeated += len(marks) - real
        if "__source__" in notes:
            self.counts.add_parts(itertools.compress(notes["__source__"], marks))
        if not isinstance(batch, (dict, Mapping)):
            return batch
        batch = batch if isinstance(batch, (dict, MutableMapping)) else dict(batch)
        batch.update(notes, **frame.labels)
        batch.update(__real__=torch.from_numpy(np.frombuffer(bytearray(marks), bool)), __shape__=frame.shape)
        if rows is not None:
            batch["__row__"] = torch.from_numpy(np.array(rows))
        return batch

    def _prepare(self, item: Item, shape: Shape, report: bool) -> Item | None:
        transform = functools.partial(self._transformed, shape, item.origin)
        try:
            if self.axis and self.axis.plays:
                cut = bool(self._cutting and item.cut and item.cut[0] > self._cutting.most)
                self.axis.check_stored(item.sample, max(item.cut[0] if item.cut else 0, shape.length), cut=cut)
            if self._cutting and item.cut:
                whole, piece = item.cut
                span = self._cutting.span(whole, piece, functools.partial(generator, "span", self.seed, *item.origin))
                item, sample = item._replace(span=span), self._cutter(item.sample, whole, span, transform)
            else:
                sample = transform(item.sample)
            check_nesting(sample)
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            if report:
                self.fail(item, explain(error, "failed in the transform"), error)
            return None
        if self.transform:
            self.failures.succeeded()
        return item.became(sample)

    def _transformed(self, shape: Shape, origin: tuple[int | str, ...], sample: Any) -> Any:
        if self.transform is None:
            return sample
        rng: Any = generator(self.seed, *origin) if self._draws else None
        return transformed(self.transform, sample, shape, rng)

    def _too_large(self, items: Sequence[Item | None], frame: Frame) -> dict[int, Shape]:
        """The one check of sizes: by their places, the samples that the plan left no room for."""
        axis, places = self.axis, [at for at, item in enumerate(items) if item]
        if (
            axis is None
            or not places
            or not (axis.strict or axis.budgeted or isinstance(frame.shape_at(0).length, float))
        ):
            return {}
        samples = [item.sample for item in items if item]
        sizes = dict(zip(places, axis.collated_sizes(samples, frame.shape_at(places[0]))))
        if frame.rows is None:
            full = {size for size in set(sizes.values()) if size != frame.shape and size.length}
            full = {size for size in full if not self.rule.holds(frame.total, size)}
            over = {at: size for at, size in sizes.items() if size in full}
        else:
            used = np.bincount([frame.rows[at] for at in places], [size.length for size in sizes.values()])
            over = {at: size for at, size in sizes.items() if used[frame.rows[at]] > frame.shape.length}
            over = {at: size for at, size in over.items() if size.length > frame.shape_at(at).length}
        for at, length in zip(places, axis.own_lengths(samples) if axis.strict else ()):
            if length > frame.shape_at(at).length:
                over[at] = Shape(length=length)
        return over

    def _over_budget(self, batch: Any, count: int, frame: Frame) -> int:
        """The length at which a batch was collated, if that is over its budget; else 0."""
        if self.axis is None or frame.rows is not None or not isinstance(frame.shape.length, int):
            return 0
        length = self.axis.in_batch(batch, count)
        return length * (
            length > frame.shape.length and not self.rule.holds(count, frame.shape._replace(length=length))
        )

    def _check_own(self, batch: Any, items: Sequence[Item], frame: Frame) -> None:
        """A collate of the user's own may tokenise or pad, and then no one sample is at fault."""
        if any(item.span and item.cut and item.span != Span.of(item.cut[0]) for item in items):
            self._cutter.check_batch(batch, seconds=any(item.cut and isinstance(item.cut[0], float) for item in items))
        if length := self._over_budget(batch, len(items), frame):
            raise ValueError(
                f"the collate made {len(items)} × {length} of samples whose sizes were at most "
                f"{frame.shape.length}, such as {sample_name(items[0].key, items[0].url)}, which is over the "
                "budget; make size= count what is collated, or give LengthBuckets a pad_multiple: the collate's own, "
                "or the length that it pads to. For a size in another unit, write size=Count(..., fields=[])"
            )


def _larger_than_planned(size: Shape, planned: Shape) -> str:
    if size.hw != planned.hw and size.hw != (1, 1):
        return (
            f"grew from {describe(planned)} to {describe(size)} in the transform, so its batch would pass the "
            "budget; pass a size= function that gives the size after the transform, or use batch_size alone"
        )
    return (
        f"is collated at the length {describe_length(size.length)}, but its size left room for "
        f"{describe_length(planned.length)}, so it would pass the budget or the capacity; correct its stored count, or "
        "make size= count all that the transform and the collate add, along the axis that it pads. For a size in "
        "another unit, such as words, write size=Count(..., fields=[])"
    )


def _filled(items: Sequence[Item | None], real: int, frame: Frame) -> tuple[list[int], list[bool], list[int] | None]:
    """For each sample of the batch: its place among the items, whether it is real, and its row."""
    rows = None if frame.rows is None else list(frame.rows[: frame.total])
    if len(items) == frame.total and all(items):
        return list(range(frame.total)), [True] * real + [False] * (frame.total - real), rows
    good, slots = [at for at, item in enumerate(items) if item], list(range(frame.total))
    own = [slot % len(items) if items[slot % len(items)] else None for slot in slots]
    if rows is not None:
        taken = {row for row, place in zip(rows, own) if place is not None}
        firsts = {rows.index(row) for row in set(rows) - taken}
        slots = [slot for slot in slots if own[slot] is not None or slot in firsts]
        rows = [rows[slot] for slot in slots]
    places = [good[slot % len(good)] if (place := own[slot]) is None else place for slot in slots]
    return places, [slot < real and own[slot] is not None for slot in slots], rows


def _in_rows(samples: list[Any], marks: Sequence[bool], rows: Sequence[int], capacity: float) -> PackedRows:
    if not all(marks):
        marked = zip(samples, marks)
        samples = [
            each if real or not isinstance(each, Mapping) else {**each, "__real__": False} for each, real in marked
        ]
    edges = [bisect.bisect_left(rows, row) for row in range(rows[-1] + 2)]
    return PackedRows((samples[start:stop] for start, stop in itertools.pairwise(edges)), capacity)
