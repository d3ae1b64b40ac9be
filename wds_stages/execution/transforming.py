"""Cuts and transforms the samples of a batch, and checks that each is within the size that was planned."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from ..core.errors import NOT_THE_SAMPLE, explain
from ..core.lengths import lengths_of
from ..core.nesting import are_flat, check_nesting
from ..core.seeds import generator
from ..core.shape import Shape, Span, describe, describe_length
from ..media.needs import FRAME_COUNT, SPAN_IN_FRAMES, FrameCount, Transform, needs_of, transformed
from ..rules.rule import Rule
from ..rules.uses import Origin
from ..sizing.axis import Axis
from ..sizing.cutting import Cutter
from .items import Frame, Item, Skips


class Transforming:
    """`spans` says that every sample needs its `__span__`, and not only one that is cut."""

    def __init__(
        self,
        rule: Rule,
        axis: Axis | None,
        transform: Transform | None,
        seed: int,
        frame_count: FrameCount | None,
        skips: Skips,
        *,
        spans: bool,
    ) -> None:
        self.rule, self.axis, self.transform, self._seed, self._skips = rule, axis, transform, seed, skips
        self._cutting, self._frame_count, self._draws = rule.cutting, frame_count, needs_of(transform).rng
        self._for_all = bool(
            transform or (axis and any(each.plays for each in (axis, *axis.others))) or (self._cutting and spans)
        )
        if axis and self._cutting:
            self._cutter = Cutter(axis, keeps_start=self._cutting.choice == "truncate")

    def __call__(
        self, items: list[Item | None], frame: Frame, *, report: Container[int] | None = None
    ) -> list[Item | None]:
        """The samples as they go to the collate, with None for each that failed.

        `report` has the places of those that are no repeats, whose failures the handler is told of; by default, all.
        """
        report = range(len(items)) if report is None else report
        if self._for_all or not are_flat(item.sample for item in items if item):
            told = FRAME_COUNT.set(self._frame_count)
            in_frames = SPAN_IN_FRAMES.set(self.axis is None or self.axis.frames)
            try:
                items = [
                    item and self._prepared(item, frame.shape_at(at), at in report) for at, item in enumerate(items)
                ]
            finally:
                FRAME_COUNT.reset(told)
                SPAN_IN_FRAMES.reset(in_frames)
        elif self._cutting:
            for at, item in enumerate(items):
                if item and (item.use.whole or 0) > self._cutting.most:
                    items[at] = self._prepared(item, frame.shape_at(at), at in report)
        for at, problem in self._problems(items, frame).items():
            item, items[at] = items[at], None
            if item and at in report:
                self._skips.fail(item, problem)
        return items

    def _problems(self, items: Sequence[Item | None], frame: Frame) -> dict[int, str]:
        if (axis := self.axis) is None:
            return {}
        large = self._too_large(items, frame)
        problems = {at: axis.named(_larger_than_planned(size, frame.shape_at(at))) for at, size in large.items()}
        for other in axis.others if any(items) else ():
            places, samples = zip(*((at, item.sample) for at, item in enumerate(items) if item))
            planned = [lengths_of(frame.shape_at(at))[str(other.name)] for at in places]
            if frame.rows is None and not other.strict:  # seconds are checked as the collate pads them
                planned = [lengths_of(self._padded(frame.shape))[str(other.name)]] * len(places)
            for at, length in other.longer(samples, planned).items():
                problems[places[at]] = other.named(
                    _larger_than_planned(Shape(length=length), Shape(length=planned[at]))
                )
        return problems

    def _prepared(self, item: Item, shape: Shape, report: bool) -> Item | None:
        origin, whole, cutting = item.use.seed(item.origin), item.use.whole, self._cutting
        transform = functools.partial(self._transformed, shape, origin)
        try:
            if self.axis and self.axis.plays:
                cut = bool(cutting and whole and whole > cutting.most)
                self.axis.check_stored(item.sample, max(whole or 0, shape.length), cut=cut)
            for other in self.axis.others if self.axis else ():
                other.check_stored(item.sample, lengths_of(shape)[str(other.name)], cut=False)
            if cutting and whole is not None:
                span = self._span(item)
                segment = item.segment and self._cutter.placed({"__span__": item.segment}, whole, span)
                item, sample = (
                    item._replace(span=span, segment=segment),
                    self._cutter(item.sample, whole, span, transform),
                )
            else:
                sample = transform(item.sample)
            check_nesting(sample)
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            if report:
                self._skips.fail(item, explain(error, "failed in the transform"), error)
            return None
        if self.transform:
            self._skips.failures.succeeded()
        return item.became(sample)

    def _span(self, item: Item) -> Span:
        assert self._cutting is not None and item.use.whole is not None
        origin = item.use.seed(item.origin)
        return self._cutting.span(item.use.whole, item.use.piece or 0, lambda: generator("span", self._seed, *origin))

    def seconds_of(self, item: Item) -> Span | None:
        """The span of its recording that the transform will decode, where that is known in seconds."""
        if not (self._cutting and isinstance(item.use.whole, float)):
            return item.segment
        return self._cutter.placed({"__span__": item.segment}, item.use.whole, self._span(item))

    def _transformed(self, shape: Shape, origin: Origin, sample: Any) -> Any:
        if self.transform is None:
            return sample
        rng: Any = generator(self._seed, *origin) if self._draws else None
        return transformed(self.transform, sample, shape, rng)

    def _padded(self, shape: Shape) -> Shape:
        return self.rule.axes.padded(lengths_of(shape).values()) if self.rule.axes else shape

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
            if axis.others:  # no one axis knows how much room the batch has
                full = {size for size in full if size.length > self._padded(frame.shape).length}
            else:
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
