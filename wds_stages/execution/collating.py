"""Makes a batch of samples that are ready: fills it with marked repeats, collates it and labels it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Container, Mapping, MutableMapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from ..core.errors import SampleError, sample_error
from ..core.lengths import lengths_of
from ..core.naming import sample_name
from ..core.nesting import are_flat
from ..core.shape import Shape, Span
from ..media.collate.packed import PackedRows
from ..media.collate.sequences import BadSampleError
from ..media.fields import key_and_url
from ..media.needs import Collate, needs_of
from ..rules.rule import Rule
from ..sizing.axis import Axis
from ..sizing.cutting import Cutter
from .items import Frame, Item, Skips

NO_BATCH: Any = object()


class Collating:
    def __init__(self, rule: Rule, axis: Axis | None, collate: Collate, skips: Skips) -> None:
        self.rule, self.axis, self.collate, self._skips = rule, axis, collate, skips
        self._cutting, self._own_collate, self._collate_works = rule.cutting, needs_of(collate).opaque, False
        if axis and self._cutting:
            self._cutter = Cutter(axis, keeps_start=self._cutting.choice == "truncate")

    def batch(self, items: Sequence[Item | None], real: Container[int], frame: Frame) -> Any:
        """Collates items, of which those at the places in `real` are real; or gives NO_BATCH if none is left.

        Repeats fill the batch, and take the place of each None; in rows, only of those that leave a row empty.
        """
        while any(items):
            try:
                return self._batch(items, real, frame)
            except BadSampleError as error:
                items = self._without(items, real, error)
        return NO_BATCH

    def _without(self, items: Sequence[Item | None], real: Container[int], error: BadSampleError) -> list[Item | None]:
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
        if at in real:
            self._skips.fail(item, error.problem, error.__cause__)
        return [None if place == at else each for place, each in enumerate(items)]

    def _batch(self, items: Sequence[Item | None], real: Container[int], frame: Frame) -> Any:
        places, marks, rows = _filled(items, real, frame)
        filled: list[Any] = [items[at] for at in places]
        samples, keys, urls, _, uses, spans, segments = zip(*filled)
        notes = {name: [values[at] for at in places] for name, values in (frame.notes or {}).items()}
        if uses[0].whole is not None:
            notes["__span__"] = [span or Span.of(use.whole) for span, use in zip(spans, uses)]
        if any(segments):
            notes["__span__"] = [own or span for own, span in zip(segments, notes.get("__span__", segments))]
        notes.update(__key__=list(keys), __url__=list(urls))
        frame = frame._replace(rows=rows, notes=notes, used=frame.used and [frame.used[at] for at in places])
        batch = self._collated(list(samples), marks, frame)
        if self._own_collate:
            self._check_own(batch, filled, frame)
        return self._labelled(batch, marks, frame)

    def as_stored(self, stored: list[Any], samples: list[Any], wholes: Sequence[float] | None, frame: Frame) -> Any:
        """A shortcut for planned samples that no user's code has touched: their batch, or NO_BATCH if any needs more.

        `wholes` are their lengths, where the rule cuts. Sizes are checked on the batch, and not sample by sample.
        """
        axis = self.axis
        if len(samples) != frame.total or not are_flat(samples) or any("__span__" in each for each in stored):
            return NO_BATCH
        if axis and (
            axis.others
            or self._own_collate
            or (axis.stated and (axis.strict or axis.plays))
            or (axis.strict and len(axis.fields) > 1)
        ):
            return NO_BATCH
        notes = dict(frame.notes or {})
        if self._cutting and wholes:
            if max(wholes) > self._cutting.most:
                return NO_BATCH
            notes["__span__"] = list(map(Span.of, wholes))
        notes |= {name: list(map(itemgetter(name), stored)) for name in ("__key__", "__url__")}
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
        self._collate_works, counts = True, self._skips.counts
        self._skips.failures.succeeded()
        counts.batches += 1
        counts.emitted += real
        counts.repeated += len(marks) - real
        if "__source__" in notes:
            for part, length in itertools.compress(zip(notes["__source__"], frame.used or itertools.repeat(0)), marks):
                counts.add_part(part, 1, length)
        if not isinstance(batch, (dict, Mapping)):
            return batch
        batch = batch if isinstance(batch, (dict, MutableMapping)) else dict(batch)
        batch.update(notes, **frame.labels)
        batch.update(__real__=torch.from_numpy(np.frombuffer(bytearray(marks), bool)), __shape__=frame.shape)
        if (axes := self.rule.axes) is not None:
            padded = axes.padded(lengths_of(frame.shape).values()) if rows is None else None
            batch.update(
                __shape__=Shape(*(padded or frame.shape)), **({"__lengths__": padded.lengths} if padded else {})
            )
        if rows is not None:
            batch["__row__"] = torch.from_numpy(np.array(rows))
        return batch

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
        spans = [(item.span, item.use.whole) for item in items if item.span and item.use.whole is not None]
        if any(span != Span.of(whole) for span, whole in spans):
            self._cutter.check_batch(batch, seconds=any(isinstance(whole, float) for _, whole in spans))
        if length := self._over_budget(batch, len(items), frame):
            raise ValueError(
                f"the collate made {len(items)} × {length} of samples whose sizes were at most "
                f"{frame.shape.length}, such as {sample_name(items[0].key, items[0].url)}, which is over the "
                "budget; make size= count what is collated, or give LengthBuckets a pad_multiple: the collate's own, "
                "or the length that it pads to. For a size in another unit, write size=Count(..., fields=[])"
            )


def _filled(
    items: Sequence[Item | None], real: Container[int], frame: Frame
) -> tuple[list[int], list[bool], list[int] | None]:
    """For each sample of the batch: its place among the items, whether it is real, and its row."""
    rows = None if frame.rows is None else list(frame.rows[: frame.total])
    if len(items) == frame.total and all(items):
        return list(range(frame.total)), [slot in real for slot in range(frame.total)], rows
    good, slots = [at for at, item in enumerate(items) if item], list(range(frame.total))
    own = [slot % len(items) if items[slot % len(items)] else None for slot in slots]
    if rows is not None:
        taken = {row for row, place in zip(rows, own) if place is not None}
        firsts = {rows.index(row) for row in set(rows) - taken}
        slots = [slot for slot in slots if own[slot] is not None or slot in firsts]
        rows = [rows[slot] for slot in slots]

    def stand_in(slot: int) -> int:
        mates = [at for at in good if frame.runs[at] == frame.runs[slot]] if frame.runs else ()
        return (mates or good)[slot % len(mates or good)]

    places = [stand_in(slot) if (place := own[slot]) is None else place for slot in slots]
    return places, [slot in real and own[slot] is not None for slot in slots], rows


def _in_rows(samples: list[Any], marks: Sequence[bool], rows: Sequence[int], capacity: float) -> PackedRows:
    if not all(marks):
        marked = zip(samples, marks)
        samples = [
            each if real or not isinstance(each, Mapping) else {**each, "__real__": False} for each, real in marked
        ]
    edges = [bisect.bisect_left(rows, row) for row in range(rows[-1] + 2)]
    return PackedRows((samples[start:stop] for start, stop in itertools.pairwise(edges)), capacity)
