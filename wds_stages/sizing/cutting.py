"""Cuts a span out of a long sample, and refuses where the model would get a part with what belongs to the whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..core.errors import Problem
from ..core.shape import Span
from ..media.arrays import as_array
from ..media.collate.beside import bare
from ..media.fields import fields_of, sample_fields
from ..media.needs import IGNORED, LOSS_MASKS
from .axis import Axis
from .fields import Field, Path, arrays_of, cut, length_at, locate, segment_of, shape_at, stored_mask, value_at

# By transformers' convention these are a sample's images and sound, for which its tokens hold placeholders.
_MEDIA = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw", "input_features", "input_values")
_TARGETS = ("labels", "decoder_input_ids")


class Cutter:
    """One worker's. `keeps_start` says that every span begins where its sample does."""

    def __init__(self, axis: Axis, *, keeps_start: bool) -> None:
        self._axis, self._keeps_start = axis, keeps_start
        self._follow_span: set[Path] = set()  # what the transform has been seen to make from the span; () for anything

    def __call__(self, sample: Any, whole: float, span: Span, transform: Callable[[Any], Any]) -> Any:
        """The span of the sample, transformed. Each call of `transform` must make the same draws."""
        if span.stop - span.start >= whole:
            return transform(sample if segment_of(sample) else _with_span(sample, span))
        made, done = self._made(sample, whole, span, transform)
        taker = "sound" if isinstance(whole, float) else "frames"
        asked = [] if done or (self._axis.decodes and self._axis.decodes.kind == taker) else [()]
        asked = [path for path in (*asked, *self._beside(made, whole, done)) if path not in self._follow_span]
        middle = span.start + type(whole)((span.stop - span.start) / 2)
        if asked and middle > span.start:  # then try it: what is the same for both halves does not come from the span
            halves = Span(span.start, middle), Span(middle, span.stop)
            others = [self._made(sample, whole, half, transform)[0] for half in halves]
            for path in asked:
                if all(_same(_at(made, path), _at(other, path)) for other in others):
                    raise self._beside_problem(path) if path else _uncut(whole)
                self._follow_span.add(path)
        if isinstance(whole, int) and not self._axis.splits and not self._has_label(made, done):
            raise Problem(
                f"has no label left once it is cut from {whole} tokens to {span.stop - span.start}, so nothing would "
                'be learnt from it; raise the limit, or pass overlong="split"'
            )
        return made

    def placed(self, sample: Any, whole: float, span: Span) -> Span:
        """The span as the transform and the batch get it: for a segment, in seconds of its recording."""
        if (segment := segment_of(sample)) is None:
            return span
        if span.stop - span.start >= whole or not (isinstance(whole, float) or self._axis.frames):
            return segment
        each = 1 if isinstance(whole, float) else (segment.stop - segment.start) / whole
        return Span(segment.start + span.start * each, min(segment.stop, segment.start + span.stop * each))

    def check_batch(self, batch: Any, *, seconds: bool) -> None:
        """For a batch with a cut sample, whose collate is the user's and may have made the model's inputs itself."""
        if isinstance(batch, Mapping) and not self._axis.meant:
            for name in ("labels",) if seconds else _MEDIA[:4]:
                if (
                    len(shape_at(batch, name)) > 1
                    and not isinstance(batch[name], list)
                    and (name,) not in self._follow_span
                ):
                    raise ValueError(f"a sample that the collate was given {self._beside_problem((name,)).text}")

    def _made(self, sample: Any, whole: float, span: Span, transform: Callable[[Any], Any]) -> tuple[Any, set[Path]]:
        """With the paths that were cut, before the transform or, for what it makes, after."""
        sample, before = self._cut(sample, whole, span, set())
        made, after = self._cut(transform(_with_span(sample, self.placed(sample, whole, span))), whole, span, before)
        return made, before | after

    def _cut(self, sample: Any, whole: float, span: Span, done: set[Path]) -> tuple[Any, set[Path]]:
        fields = fields_of(sample)
        found = {path: (axis, length_at(fields, Field(path, axis))) for path, axis in self._along(fields)}
        found = {path: each for path, each in found.items() if each[1] and path not in done}
        if isinstance(whole, int):
            whole, span = self._in_padded_row(fields, whole, span) if not done else (whole, span)
            fitting = {path: each for path, each in found.items() if each[1] == whole}
            # A list of another length inside JSON may be anything, and the collate tells if it needs it.
            listed = dict(_located(fields, self._axis.fields))
            own = (path for path in found if path in listed or len(path) == 1)
            if fitting and not done and (odd := next((path for path in own if path not in fitting), None)):
                raise Problem(
                    f"has {found[odd][1]} entries in {Field(odd)}, which should be as long as the {whole} in "
                    f"{Field(next(iter(fitting)))}; correct it, or list the fields to cut with Count(..., fields=[...])"
                )
            found = fitting
        elif done:
            return sample, set()
        for path, (axis, length) in found.items():
            sample = cut(sample, path, slice(*(round(edge * length / whole) for edge in span)), axis)
        return sample, set(found)

    def _along(self, fields: Mapping[Any, Any]) -> list[tuple[Path, int]]:
        """The paths and axes to cut. What the collate takes as one entry a token goes with the tokens."""
        axis = self._axis
        return _located(fields, (*axis.fields, *map(Field, axis.collate.per_token if axis.fields else ())))

    def _in_padded_row(self, fields: Mapping[Any, Any], whole: int, span: Span) -> tuple[int, Span]:
        """For a row that is stored with padding: its length, and where in it that span of its real tokens lies."""
        mask = stored_mask(fields, str(self._axis.collate.tokens or next(iter(self._axis.collate.padded), "")))
        real = np.flatnonzero(mask).tolist() if mask is not None else []
        if mask is None or not real or whole not in (len(real), 0 if self._axis.splits else len(mask)):
            return whole, span
        count = min(len(real), int(span.stop - span.start))
        start = min(int(span.start), len(real) - count)
        return len(mask), Span(real[start], real[start + count - 1] + 1)

    def _has_label(self, made: Any, done: set[Path]) -> bool:
        """False if labels or masks leave nothing to learn. Nothing predicts the first token."""
        fields, collate, learnt = fields_of(made), self._axis.collate, None
        if collate.tokens is not None and bare(collate.labels) == bare(collate.tokens):
            return True
        lengths = {shape[0] for path in done if len(shape := shape_at(fields, path)) == 1}
        for path, shape in arrays_of(made).items():
            if (name := _name(path)) in (bare(collate.labels), *LOSS_MASKS) and len(shape) == 1 and {*shape} == lengths:
                values = as_array(value_at(fields, path))
                own = values != (0 if name in LOSS_MASKS or values.dtype == bool else IGNORED)
                learnt = own if learnt is None else learnt & own
        return learnt is None or bool(learnt[1:].any())

    def _beside(self, made: Any, whole: float, done: set[Path]) -> list[Path]:
        """The model's inputs that were not cut. A truncated text may keep its whole target, as in summarising."""
        axis, fields = self._axis, fields_of(made)
        if axis.meant:
            return []
        text = isinstance(whole, int) and all(len(shape_at(fields, path)) <= 1 for path in done)
        whole_target = text and self._keeps_start
        names = (*_MEDIA, *(() if whole_target else _TARGETS))
        keys = (*axis.collate.whole, *(() if whole_target else axis.collate.padded))
        own = {path for path, _ in _located(fields, axis.fields)} | done | {(axis.decodes and axis.decodes.key,)}
        self._follow_span.update(path for path in own if path == ("labels",))
        paths = [path for path, _ in _located(fields, map(Field, keys))]
        paths += [path for path in arrays_of(made) if _name(path) in names and _is_numbers(value_at(fields, path))]
        return [path for path in paths if path not in own and all(shape := shape_at(fields, path)) and shape]

    def _beside_problem(self, path: Path) -> Problem:
        column = self._axis.column
        source = "..." if column.spec is None or callable(column.spec) else repr(column.spec)
        kind = "Seconds" if self._axis.plays or column.unit == "seconds" else "Count"
        return Problem(
            f"is too long, but its {Field(path)} belongs to the whole sample and would not fit a part of it; raise "
            f"the limit, leave such samples out with where(), or if that is meant, list the fields to cut with "
            f"size={kind}({source}, fields=[...])"
        )


def _uncut(whole: float) -> Problem:
    return Problem(
        f"is over the limit at {whole:.10g}, but has no array of that length for overlong to cut; correct size=, name "
        "the fields with Count(..., fields=[...]), or pass a transform that reads its __span__, as load_audio does"
    )


def _located(fields: Mapping[Any, Any], wanted: Iterable[Field]) -> list[tuple[Path, int]]:
    found: dict[Path, int] = {}
    for name, axis in wanted:
        if path := locate(fields, name):
            found.setdefault(path, axis)
    return list(found.items())


def _name(path: Path) -> str:
    """As a model knows it, whatever file it is stored in."""
    return str(path[-1]).partition(".")[0]


def _is_numbers(value: Any) -> bool:
    return not (isinstance(value, list) and isinstance(value[0], (str, Mapping)))


def _with_span(sample: Any, span: Span) -> Any:
    return {**sample, "__span__": span} if isinstance(sample, Mapping) else sample


def _at(sample: Any, path: Path) -> Any:
    fields = fields_of(sample)
    return value_at(fields, path) if path else {name: fields[name] for name in sample_fields(fields)}


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_same(value, other[name]) for name, value in one.items())
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, (np.ndarray, torch.Tensor)):
        return as_array(one).tobytes() == as_array(other).tobytes()
    return bool(one == other)
