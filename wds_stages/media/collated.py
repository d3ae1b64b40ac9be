"""How long a sample is when it is collated, which may not be what its size said."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.problem import Problem
from ..core.shape import Array
from .arrays import as_array, shape_of
from .arrays.kind import arrays_in
from .audio.recording import SLACK_SECONDS
from .fields import FieldSpec, fields_of, sample_fields
from .kinds import ARRAY, AUDIO, VIDEO, kind_of
from .measure import Measure
from .sequences import path_to, value_at
from .vectors import Vectors, stored_vectors


class Reads(NamedTuple):
    """What a collate says of itself, as its attribute `reads`. With no `keys`, it might read any array."""

    keys: tuple[FieldSpec, ...] = ()
    axis: int = 0
    exactly: int | None = None  # the length that it pads or cuts to
    multiple: int = 1
    usual: str | None = None  # with no keys, the one that it reads where a sample has it

    def padded(self, longest: int) -> int:
        return self.exactly or longest + -longest % self.multiple


def is_ours(collate: Any) -> bool:
    return isinstance(getattr(collate, "reads", None), Reads)


def reads_of(collate: Any) -> Reads:
    reads: Reads = collate.reads if is_ours(collate) else Reads()
    return reads


# An array's name in a sample, and one of its axes.
Place = tuple[Any, int]


class _Seen(NamedTuple):
    """A sample beside its size."""

    arrays: dict[Any, Any]  # those that may be collated
    counted: list[Place] | None  # what the size is of; None where no array has that length, or had it


class Collated:
    """Measures transformed samples. Sizes in whole numbers are compared with arrays, and seconds with audio.

    A stated size may be in any unit, so it is compared only with what it is known to count.
    """

    def __init__(self, measure: Measure, transform: Any, collate: Any) -> None:
        self._measure, self._reads, self._audio = measure, reads_of(collate), getattr(transform, "key", "audio")
        # Whether the collate is known to make no sample longer than the longest.
        self.plain = is_ours(collate) and self._reads.multiple == 1 and not self._reads.exactly

    def at_most(self, samples: Sequence[Any], seconds: bool) -> list[float]:
        """A quick bound on `exactly`: each sample's longest array."""
        if seconds:
            return [self._seconds(sample) for sample in samples]
        keys, axis, exactly, multiple, _ = self._reads
        if exactly:
            return [exactly] * len(samples)
        columns = [_lengths(samples, key, axis) for key in keys]
        if not keys and (stored := _only_vectors(samples)):
            columns = [stored.lengths]
        elif not keys:
            columns = [[max(map(_longest, self._arrays(sample).values()), default=0) for sample in samples]]
        lengths: list[Any] = columns[0] if len(columns) == 1 else list(map(max, *columns))
        return lengths if multiple == 1 else [self._reads.padded(length) for length in lengths]

    def exactly(self, pairs: Sequence[tuple[Any, Any]], seconds: bool) -> list[float]:
        """For a batch's samples, each with its stored form: the padded length of what its size counts, or else 0."""
        if seconds:
            return [self._seconds(sample) for sample, _ in pairs]
        seen = [self._seen(*pair) for pair in pairs]
        votes = Counter(place for each in seen for place in each.counted or ())
        agreed = [place for place, count in votes.items() if 2 * count >= len(seen)]
        lengths = []
        for each in seen:
            places = (agreed or self._tokens(each.arrays)) if each.counted is None else each.counted + agreed
            lengths.append(max((_length(each.arrays.get(name), axis) for name, axis in places), default=0))
        return [length and self._reads.padded(length) for length in lengths]

    def stacks(self, batch: Any, count: int) -> list[Any]:
        """The tensors with a row for each sample that a collate of the user's own has made."""
        return [] if self._reads.keys else [each for each in _tensors(batch) if each.ndim > 1 and len(each) == count]

    def in_batch(self, batch: Any, stacks: Sequence[Any], sample: Any, stored: Any) -> int:
        """The length to which that collate is known to have padded this sample, or else 0."""
        seen = self._seen(sample, stored)
        holding = [
            stack.shape[axis + 1]
            for name, axis in seen.counted or ()
            for stack in stacks
            if _holds(stack, as_array(seen.arrays[name]), axis)
        ]
        if holding or not isinstance(batch, Mapping) or "input_ids" not in batch:
            return min(holding, default=0)
        # It has tokenised, and the size is a count of those tokens unless there is anything else to count.
        if self._measure.other_unit or _plays(fields_of(stored)) or not all(map(_is_tokens, seen.arrays.values())):
            return 0
        return min((stack.shape[1] * (stack.ndim == 2) for stack in stacks), default=0)

    def _seen(self, sample: Any, stored: Any) -> _Seen:
        arrays, before = self._arrays(sample), fields_of(stored)
        try:
            stated, (field, inside) = self._measure(stored).length, self._measure.locate(stored) or (None, None)
        except Exception:  # a step has changed the stored sample in place
            stated, field, inside = None, None, None
        kind = kind_of(field, before[field]) if inside == [] else None
        if kind is ARRAY:
            if same := [name for name in arrays if (field,) in (path_to(before, name), (name,))]:
                places = [(name, self._reads.axis) for name in same if self._keeps_axes(arrays[name], before[field], 0)]
                return _Seen(arrays, places)
            arrays = {name: array for name, array in arrays.items() if path_to(before, name) is None}
        elif kind is not None or _plays(before) or self._measure.other_unit:
            return _Seen(arrays, [])
        places = [
            (name, axis)
            for name, array in arrays.items()
            if (axis := self._axis_of(stated, array, _find(before, name))) is not None
        ]
        # A count of features that are not padded says nothing of the tokens beside them.
        others = [] if places or kind else [_find(before, name) for name in sample_fields(before) if name not in arrays]
        explained = any(stated in _shape(other) and not _is_tokens(other) for other in others)
        return _Seen(arrays, places if places or explained else None)

    def _axis_of(self, stated: float | None, array: Any, was: Any) -> int | None:
        """The axis that has the stated length, or had it before the transform."""
        if self._reads.keys:
            # An axis that the user has named is the length, whichever was counted. The first is only a default.
            sides = (*_shape(array), *_shape(was)) if self._reads.axis else (_length(array), _length(was))
            return self._reads.axis if stated in sides else None
        if stated in (shape := _shape(array)):
            return shape.index(stated)
        axes = (axis for axis, length in enumerate(_shape(was)) if length == stated)
        return next((axis for axis in axes if self._keeps_axes(array, was, axis)), None)

    def _keeps_axes(self, array: Any, was: Any, axis: int) -> bool:
        """Unless the collate says which axis is the length, that is known only while the others stay as they were."""
        return bool(self._reads.keys) or _without(_shape(array), axis) == _without(_shape(was), axis)

    def _tokens(self, arrays: Mapping[Any, Any]) -> list[Place]:
        """Where a count fits no array, it is taken for a stale count of tokens if there is nothing else to count."""
        tokens = [name for name, array in arrays.items() if _is_tokens(array)]
        shapes = {_shape(arrays[name]) for name in tokens}  # which their masks and weights share
        alone = all(_shape(array) in shapes for array in arrays.values())
        return [(name, 0) for name in tokens] if alone or "token" in self._measure.stated_name else []

    def _arrays(self, sample: Any) -> dict[Any, Any]:
        fields, usual = fields_of(sample), self._reads.usual
        names = self._reads.keys or ([usual] if usual and path_to(fields, usual) else sample_fields(fields, ()))
        return {name: value for name in names if _shape(value := _find(fields, name))}

    def _seconds(self, sample: Any) -> float:
        fields, (keys, axis, *_) = fields_of(sample), self._reads
        rate = fields.get("sample_rate")
        if not isinstance(rate, int) or rate <= 0 or (keys and self._audio not in keys):
            return 0
        shape = _shape(fields.get(self._audio))
        count = (_length(fields[self._audio], axis) if keys else max(shape)) if shape else 0
        return count and max(0, self._reads.padded(count) / rate - SLACK_SECONDS)


def sides_of(sample: Any) -> set[int]:
    """The sizes along each axis of those of a sample's arrays that have several."""
    arrays = (array for name, value in fields_of(sample).items() for _, array in arrays_in(name, value))
    shapes = [*map(_shape, fields_of(sample).values()), *map(_shape, arrays)]
    return {side for shape in shapes if len(shape) > 1 for side in shape}


def check_unturned(sample: Any, reads: Reads, length: float, sides: set[int]) -> None:
    """Raises if the `length` that was measured on the padded axis is now on another, and one of the `sides` on that."""
    for key in reads.keys:
        array = _find(sample, key)
        if length in _shape(array) and (padded := _length(array, reads.axis)) != length and padded in sides:
            raise Problem(
                f"was measured along the collate's axis={reads.axis}, but its {key!r} has since been turned, to "
                f"{_shape(array)}; give its length with size=, as a path into JSON or as a function"
            )


def _lengths(samples: Sequence[Any], key: FieldSpec, axis: int) -> list[int]:
    if axis in (0, -1) and (stored := stored_vectors(samples, key)):
        return stored.lengths
    return [_length(_find(sample, key), axis) for sample in samples]


def _only_vectors(samples: Sequence[Any]) -> Vectors | None:
    """Where the samples hold nothing else."""
    names = sample_fields(set().union(*samples)) if set(map(type, samples)) == {dict} else []
    return stored_vectors(samples, names[0]) if len(names) == 1 else None


def _find(sample: Any, key: FieldSpec) -> Any:
    fields = sample if type(sample) is dict else fields_of(sample)
    if (value := fields.get(key)) is None and (path := path_to(fields, key)):
        return value_at(fields, path)
    return value


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list):
        return (len(value), *_shape(value[0])) if value and (ARRAY.holds(value) or _shape(value[0])) else ()
    try:
        return shape_of(value) or ()
    except ValueError:  # damaged, which the collate will say
        return ()


def _length(value: Any, axis: int = 0) -> int:
    shape = _shape(value)
    return shape[axis] if -len(shape) <= axis < len(shape) else 0


def _longest(value: Any) -> int:
    return max(_shape(value), default=0)


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _is_tokens(value: Any) -> bool:
    """Whole numbers along one axis. Labels have one value below zero, and a waveform has many."""
    if len(_shape(value)) != 1:
        return False
    try:
        array = as_array(value)
    except ValueError:  # damaged, which the collate will say
        return False
    if array.dtype.kind not in "iu":
        return False
    negative = array[array < 0]
    return bool((negative == negative[:1]).all())


def _tensors(batch: Any) -> Iterator[Any]:
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        yield batch
    elif isinstance(batch, (Mapping, tuple, list)):
        for value in batch.values() if isinstance(batch, Mapping) else batch:
            if not isinstance(value, list) and value is not batch:  # a list inside has one entry a sample
                yield from _tensors(value)


def _holds(stack: Any, array: Array, axis: int) -> bool:
    """Whether a row of the stack is the array, with more before or after it along `axis`.

    >>> _holds(np.array([[7, 0, 0, 0], [1, 5, 6, 0]]), np.array([5, 6]), 0)
    True
    """
    if stack.ndim != array.ndim + 1 or _without(tuple(stack.shape[1:]), axis) != _without(array.shape, axis):
        return False
    rows = np.moveaxis(as_array(stack), axis + 1, 1)
    wanted = np.moveaxis(array, axis, 0)
    return np.can_cast(wanted.dtype, rows.dtype, "same_kind") and wanted.astype(rows.dtype).tobytes() in rows.tobytes()


def _plays(fields: Mapping[Any, Any]) -> bool:
    """Beside audio or video, a count may be of frames, and an array may be anything."""
    return any(kind_of(name, value) in (AUDIO, VIDEO) for name, value in fields.items())
