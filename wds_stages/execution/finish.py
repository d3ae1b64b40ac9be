"""The last step of both ways of running: transform, collate, label."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ..core.errors import sample_error
from ..core.failures import Failures
from ..core.naming import sample_name
from ..core.nesting import are_flat, check_nesting
from ..core.problem import NOT_THE_SAMPLE, MissingField, Problem, explain
from ..core.seeds import generator
from ..core.shape import Shape, describe_length
from ..media.collated import Collated, check_unturned, is_ours, reads_of, sides_of
from ..media.fields import key_and_url
from ..media.measure import Measure
from ..media.packed import Rows
from ..media.sequences import BadSampleError
from ..rules.overlong import Piece
from ..rules.rule import Rule
from .cutting import transform_span
from .run import Counts

Transform: TypeAlias = Callable[[Any, Shape, np.random.Generator], Any]
Collate: TypeAlias = Callable[[list[Any]], Any]
NO_BATCH: Any = object()


class Item(NamedTuple):
    """A sample on its way to a batch. `origin` seeds its generator, and ends with its number."""

    sample: Any
    key: Any
    url: Any
    origin: tuple[int | str, ...]
    cut: tuple[float, int] | None = None  # where the rule cuts long samples: its whole length, and which piece this is
    span: Piece | None = None  # where that piece lies, once it has been cut
    stored: Any = None  # the sample as it was measured, once `sample` is something else

    def again(self, piece: int) -> Item:
        """One of several uses of this sample, each with its own generator, and its own dict to change."""
        return self._replace(sample=copy.copy(self.sample), origin=("piece", piece, *self.origin))

    def became(self, sample: Any) -> Item:
        _, key, url, origin, cut, span, stored = self
        return Item(sample, key, url, origin, cut, span, self.sample if stored is None else stored)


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
    """Where `report` is False the samples are repeats, whose failures are told with their originals."""

    rule: Rule
    transform: Transform | None
    collate: Collate
    seed: int
    measure: Measure | None
    failures: Failures
    counts: Counts
    missing_hint: str = ""  # what else may be why a sample from a shard lacks a field

    def __post_init__(self) -> None:
        measure = self.measure if self.rule.bounds_lengths else None
        self._collated = measure and Collated(measure, self.transform, self.collate)
        self._cutting, self._collate_works = self.rule.cutting, False
        self._axis = (self.measure and self.measure.axis) or 0
        self._spans_unread = is_ours(self.collate)  # so a sample that is not cut need not be given its span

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

    def verified(self, items: list[Item | None], frame: Frame, *, report: bool = True) -> list[Item | None]:
        """With None for each sample whose media is longer than its metadata said."""
        if self.measure is None or not self.measure.verifies:
            return items
        for at, item in enumerate(items):
            if item is not None:
                shape = frame.shape_at(at)
                try:
                    self.measure.verify(
                        item.sample, Shape(length=max(item.cut[0], shape.length)) if item.cut else shape
                    )
                except ValueError as error:
                    items[at] = None
                    if report:
                        self.fail(item, explain(error, "cannot be measured"), error)
        return items

    def prepared(self, items: list[Item | None], frame: Frame, *, report: bool = True) -> list[Item | None]:
        """The samples, cut and transformed, with None for each that failed or would overfill the batch."""
        flat = not self.transform and are_flat([item.sample for item in items if item])
        if not flat or (self._cutting and (self._axis or not self._spans_unread)):
            items = [item and self._prepare(item, frame.shape_at(at), report) for at, item in enumerate(items)]
        elif self._cutting:
            for at, item in enumerate(items):
                if item and item.cut and item.cut[0] > self._cutting.most:
                    items[at] = self._prepare(item, frame.shape_at(at), report)
        for at, length in self._overfilling(items, frame):
            item, items[at] = items[at], None
            if item and report:
                self.fail(item, _overfills(length, frame.shape_at(at).length))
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
        samples, keys, urls, _, cuts, spans, _ = zip(*filled)
        notes = {name: [values[at] for at in places] for name, values in (frame.notes or {}).items()}
        if cuts[0]:
            notes["__span__"] = [span or Piece.of(cut[0]) for span, cut in zip(spans, cuts)]
        notes.update(__key__=list(keys), __url__=list(urls))
        batch = self._labelled(list(samples), marks, frame._replace(rows=rows, notes=notes))
        if rows is None:
            self._check_whole(batch, filled, frame)
        return batch

    def as_stored(self, samples: list[Any], wholes: Sequence[float] | None, frame: Frame) -> Any:
        """A shortcut for planned samples that no step has touched: their batch, or NO_BATCH if any needs more work.

        `wholes` are their lengths, where the rule cuts. A length that was read from the very bytes that are collated
        needs no second look.
        """
        if self.transform or len(samples) != frame.total or not are_flat(samples):
            return NO_BATCH
        if self.measure and not (self.measure.reads_bytes(samples) and (not self._collated or self._collated.plain)):
            return NO_BATCH
        notes = dict(frame.notes or {})
        if self._cutting and wholes:
            if self._axis or not self._spans_unread or max(wholes) > self._cutting.most:
                return NO_BATCH
            notes["__span__"] = list(map(Piece.of, wholes))
        notes |= {name: list(map(itemgetter(name), samples)) for name in ("__key__", "__url__")}
        try:
            return self._labelled(samples, [True] * frame.total, frame._replace(notes=notes))
        except BadSampleError:
            return NO_BATCH

    def _labelled(self, samples: list[Any], marks: list[bool], frame: Frame) -> Any:
        """The frame's rows and notes are those of just these samples. `marks` says which are real."""
        notes, rows, real = frame.notes or {}, frame.rows, sum(marks)
        batch = self.collate(samples if rows is None else _in_rows(samples, marks, rows, frame.shape.length))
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
        transform = self.transform and functools.partial(_transformed, self.transform, shape, self.seed, item.origin)
        try:
            sides, length = sides_of(item.sample) if self._axis else set(), 0.0
            if self._cutting and item.cut:
                whole, piece = item.cut
                rng = functools.partial(generator, "span", self.seed, *item.origin)
                span = self._cutting.span(whole, piece, rng)
                item, length = item._replace(span=span), span.stop - span.start
                sample = transform_span(item.sample, whole, span, self._axis, transform)
            else:
                length = self.measure(item.sample).length if sides and transform and self.measure else 0
                sample = transform(item.sample) if transform else item.sample
            if sides:
                check_unturned(sample, reads_of(self.collate), length, sides)
            check_nesting(sample)
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            if report:
                self.fail(item, explain(error, "failed in the transform"), error)
            return None
        if transform:
            self.failures.succeeded()
        return item.became(sample)

    def _overfilling(self, items: Sequence[Item | None], frame: Frame) -> list[tuple[int, float]]:
        """The places and lengths of the samples that have grown too long for the budget, or for their row."""
        if not self._collated or not any(items):
            return []
        seconds = isinstance(frame.shape_at(0).length, float)
        lengths = self._collated.at_most([item.sample if item else {} for item in items], seconds)
        lengths += [0] * (frame.total - len(lengths))
        if not self.rule.overfilling(lengths, frame.shape, frame.rows):
            return []
        present = [(at, item) for at, item in enumerate(items) if item]
        exact = self._collated.exactly([(item.sample, _stored(item)) for _, item in present], seconds)
        lengths = [0] * len(lengths)
        for (at, _), length in zip(present, exact):
            lengths[at] = length
        over = self.rule.overfilling(lengths, frame.shape, frame.rows)
        return [(at, lengths[at]) for at in over if at < len(items) and lengths[at] > frame.shape_at(at).length]

    def _check_whole(self, batch: Any, items: Sequence[Item], frame: Frame) -> None:
        """A collate of the user's own may tokenise or pad, and then no one sample is at fault."""
        if not self._collated or not isinstance(frame.shape.length, int):
            return

        def over(length: int) -> bool:
            return bool(self.rule.overfilling([length] * len(items), frame.shape, None))

        stacks = self._collated.stacks(batch, len(items))
        if stacks and over(max(max(stack.shape[1:]) for stack in stacks)):
            length = self._collated.in_batch(batch, stacks, items[0].sample, _stored(items[0]))
            if over(length):
                raise ValueError(
                    f"the collate made {len(items)} × {length} of samples whose sizes were at most "
                    f"{frame.shape.length}, such as {sample_name(items[0].key, items[0].url)}, which is over the "
                    "budget; make size= count what is collated, or give LengthBuckets a pad_multiple: the "
                    "collate's own, or the length that it pads to"
                )


def _stored(item: Item) -> Any:
    return item.sample if item.stored is None else item.stored


def _transformed(transform: Transform, shape: Shape, seed: int, origin: tuple[int | str, ...], sample: Any) -> Any:
    rng: Any = generator(seed, *origin) if getattr(transform, "uses_rng", True) else None
    if (result := transform(sample, shape, rng)) is None:
        raise Problem("became None in the transform; make the transform return the sample")
    return result


def _overfills(length: float, planned: float) -> str:
    return (
        f"is collated at the length {describe_length(length)}, but its size left room for {describe_length(planned)}, "
        "so it would pass the budget or the capacity; mend its stored count, or make size= count all that the "
        "transform and the collate add. A size in another unit, such as words, must be a float"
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


def _in_rows(samples: list[Any], marks: Sequence[bool], rows: Sequence[int], capacity: float) -> Rows:
    if not all(marks):
        marked = zip(samples, marks)
        samples = [
            each if real or not isinstance(each, Mapping) else {**each, "__real__": False} for each, real in marked
        ]
    edges = [bisect.bisect_left(rows, row) for row in range(rows[-1] + 2)]
    return Rows((samples[start:stop] for start, stop in itertools.pairwise(edges)), capacity)
