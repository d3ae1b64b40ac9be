"""How long a sample is when it is collated, which may not be what its size said."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .arrays import shape_of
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

    def padded(self, longest: int) -> int:
        return self.exactly or longest + -longest % self.multiple


def is_ours(collate: Any) -> bool:
    return isinstance(getattr(collate, "reads", None), Reads)


def reads_of(collate: Any) -> Reads:
    reads: Reads = collate.reads if is_ours(collate) else Reads()
    return reads


class Collated:
    """Measures transformed samples. Sizes in whole numbers are compared with arrays, and seconds with audio."""

    def __init__(self, measure: Measure, transform: Any, collate: Any) -> None:
        self._measure, self._reads, self._audio = measure, reads_of(collate), getattr(transform, "key", "audio")
        # Whether the collate is known to make no sample longer than the longest.
        self.plain = is_ours(collate) and self._reads.multiple == 1 and not self._reads.exactly

    def at_most(self, samples: Sequence[Any], seconds: bool) -> list[float]:
        """A quick bound on `exactly`: each sample's longest array."""
        if seconds:
            return [self._seconds(sample) for sample in samples]
        keys, axis, exactly, multiple = self._reads
        if exactly:
            return [exactly] * len(samples)
        columns = [_lengths(samples, key, axis) for key in keys]
        if not keys and (stored := _only_vectors(samples)):
            columns = [stored.lengths]
        elif not keys:
            columns = [[max(map(_length, self._arrays(sample).values()), default=0) for sample in samples]]
        lengths: list[Any] = columns[0] if len(columns) == 1 else list(map(max, *columns))
        return lengths if multiple == 1 else [self._reads.padded(length) for length in lengths]

    def exactly(self, sample: Any, stored: Any, seconds: bool) -> float:
        """The padded length of what the size of `stored` stands for; 0 where nothing collated can be told to."""
        if seconds:
            return self._seconds(sample)
        arrays, before = self._arrays(sample), fields_of(stored)
        if not self._reads.keys:  # which axis is the length is known only while the others stay as they were
            arrays = {n: a for n, a in arrays.items() if _shape(a)[1:] in ((), _shape(_find(before, n))[1:])}
        lengths = [_length(arrays[name], self._reads.axis) for name in self._measured(arrays, stored)]
        return self._reads.padded(max(lengths)) if lengths else 0

    def shortest(self, batch: Any, stored: Any, count: int) -> int:
        """For a collate of the user's own: the least length of a batch whose tensors are all samples × tokens."""
        if self._reads.keys or not isinstance(batch, Mapping) or "input_ids" not in batch or _plays(fields_of(stored)):
            return 0
        shapes = [value.shape for value in batch.values() if isinstance(value, (torch.Tensor, np.ndarray))]
        return min((shape[1] * (len(shape) == 2) for shape in shapes if shape[:1] == (count,) and shape[1:]), default=0)

    def _measured(self, arrays: Mapping[Any, Any], stored: Any) -> list[Any]:
        """The names of those arrays that the size is of."""
        before = fields_of(stored)
        try:
            stated, (field, inside) = self._measure(stored).length, self._measure.locate(stored) or (None, None)
        except Exception:  # a step has changed the stored sample in place
            stated, field, inside = None, None, None
        kind = kind_of(field, before[field]) if inside == [] else None
        if kind is ARRAY:
            if same := [name for name in arrays if (field,) in (path_to(before, name), (name,))]:
                return same
            arrays = {name: array for name, array in arrays.items() if path_to(before, name) is None}
        elif kind is not None or _plays(before):
            return []
        equal = [name for name, array in arrays.items() if stated in (_length(array), _length(_find(before, name)))]
        # A collate of the user's own may stack a vector of floats, such as an embedding, and never pad it.
        return equal or [n for n, array in arrays.items() if self._reads.keys or len(arrays) == 1 or _whole(array)]

    def _arrays(self, sample: Any) -> dict[Any, Any]:
        fields = fields_of(sample)
        names = self._reads.keys or sample_fields(fields, ())
        return {name: value for name in names if _shape(value := _find(fields, name))}

    def _seconds(self, sample: Any) -> float:
        fields, (keys, axis, *_) = fields_of(sample), self._reads
        rate = fields.get("sample_rate")
        if not isinstance(rate, int) or rate <= 0 or (keys and self._audio not in keys):
            return 0
        shape = _shape(fields.get(self._audio))
        count = (_length(fields[self._audio], axis) if keys else max(shape)) if shape else 0
        return count and max(0, self._reads.padded(count) / rate - SLACK_SECONDS)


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


def _whole(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.is_floating_point()
    return isinstance(value[0], int) if isinstance(value, list) else getattr(value, "dtype", np.dtype(int)).kind in "iu"


def _plays(fields: Mapping[Any, Any]) -> bool:
    """Beside audio or video, a count may be of frames, and an array may be anything."""
    return any(kind_of(name, value) in (AUDIO, VIDEO) for name, value in fields.items())
