"""Finds, measures and cuts an array by its path in a sample, also inside a file that is not decoded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from ..core.errors import ShardError
from ..core.shape import Array, Span
from ..media.arrays import as_array, shape_of
from ..media.arrays.lazy import LazyArray
from ..media.arrays.rewrite import rewritten
from ..media.collate.sequences import stored_vectors
from ..media.fields import FieldSpec, fields_of, named_field, sample_fields
from ..media.kinds import contents, opened, seconds_played
from ..media.paths import split_path

# A field's name, and the names and positions inside it that lead to a value.
Path: TypeAlias = tuple[Any, ...]
_DEEPEST = 3


class Field(NamedTuple):
    """An array, by its path or as a user names it ("ids", "ids.npy", "npz.ids"), and its axis of length."""

    name: FieldSpec | Path
    axis: int = 0

    def __str__(self) -> str:
        name = self.name
        return repr(name[0] if len(name) == 1 else ".".join(map(str, name))) if isinstance(name, tuple) else repr(name)


def locate(fields: Mapping[Any, Any], name: FieldSpec | Path) -> Path | None:
    """The path that a name stands for. It may lead to nothing."""
    if isinstance(name, tuple):
        return name if fields.get(name[0]) is not None else None
    if (found := named_field(fields, name)) is not None:
        return (found,)
    if isinstance(name, int):
        return None
    if fields.get(stored := f"{name}.npy") is not None:
        return (stored,)
    split = split_path(fields, name)
    return split and (split[0], *split[1])


def shape_at(fields: Mapping[Any, Any], name: FieldSpec | Path) -> tuple[int, ...]:
    """Of the array or list there; () if there is none."""
    return _shape(_outline_at(fields, name))


def value_at(fields: Mapping[Any, Any], name: FieldSpec | Path) -> Any:
    """What is there, with an array read from its file; None if there is nothing."""
    value = _outline_at(fields, name)
    return value.load() if isinstance(value, LazyArray) else value


def stored_mask(fields: Mapping[Any, Any], tokens: str) -> Array | None:
    """The `attention_mask` beside a sample's tokens, which is 0 where they were stored with padding."""
    name = f"{tokens.removesuffix('.npy').rpartition('.')[0]}.attention_mask".lstrip(".")
    mask = value_at(fields, name if locate(fields, name) else "attention_mask")
    return as_array(mask) if len(_shape(mask)) == 1 else None


def _outline_at(fields: Mapping[Any, Any], name: FieldSpec | Path) -> Any:
    value: Any = fields
    for step in locate(fields, name) or (None,):
        value = _opened(step, value[key]) if (key := _key(value, step)) is not None else None
    return value


def length_at(fields: Mapping[Any, Any], field: Field) -> int:
    """0 if there is no such array, or it has no such axis."""
    shape = shape_at(fields, field.name)
    return shape[field.axis] if -len(shape) <= field.axis < len(shape) else 0


def lengths_at(samples: Sequence[Any], field: Field) -> list[int]:
    name = field.name[0] if isinstance(field.name, tuple) and len(field.name) == 1 else field.name
    if field.axis in (0, -1) and not isinstance(name, tuple) and (stored := stored_vectors(samples, name)):
        return stored.lengths
    return [length_at(fields_of(sample), field) for sample in samples]


def arrays_of(sample: Any) -> dict[Path, tuple[int, ...]]:
    """The shape of each array and list in a sample."""
    fields = fields_of(sample)
    return {path: shape for name in sample_fields(fields) for path, shape in _arrays((name,), fields[name])}


def seconds_of(sample: Any, name: FieldSpec | None = None) -> float | None:
    """How long its sound or video plays, or its segment of that. None if it has none, or it cannot be read."""
    seconds, span = whole_seconds(sample, name), segment_of(sample)
    return span.stop - span.start if span and seconds else seconds


def segment_of(sample: Any) -> Span | None:
    """For a sample that is a segment of its recording."""
    span = sample.get("__span__") if isinstance(sample, Mapping) else None
    return span if isinstance(span, Span) and isinstance(span.stop, float) else None


def whole_seconds(sample: Any, name: FieldSpec | None = None) -> float | None:
    """By the header."""
    fields = fields_of(sample)
    names = (
        sample_fields(fields) if name is None else [each for each in [named_field(fields, name)] if each is not None]
    )
    try:
        return seconds_played(fields, names)
    except ShardError:
        raise
    except (ValueError, ImportError):
        return None


def cut(sample: Any, path: Path, part: slice, axis: int) -> Any:
    """A copy of the sample with one array cut. It keeps its form, so `.npz` bytes stay `.npz` bytes.

    >>> cut({"ids": [5, 6, 7], "json": b'{"ids": [1, 2, 3]}'}, ("json", "ids"), slice(1, 3), 0)
    {'ids': [5, 6, 7], 'json': b'{"ids": [2, 3]}'}
    """

    def within(value: Any, name: Any, steps: Path) -> Any:
        if isinstance(value, bytes):
            return rewritten(name, value, lambda content: within(content, name, steps))
        if opened(name, value) is not value:  # the list of a `.ten` file that holds one array
            return [within(value[0], None, steps)]
        if not steps:
            return _sliced(value, part, axis)
        key = _key(value, steps[0])
        if isinstance(value, Mapping):
            return {**value, key: within(value[key], key, steps[1:])}
        values = [within(each, key, steps[1:]) if at == key else each for at, each in enumerate(value)]
        return type(value)(*values) if hasattr(value, "_fields") else type(value)(values)

    return within(sample, 0, path[1:] if fields_of(sample).get(0) is sample else path)


def _sliced(value: Any, part: slice, axis: int) -> Any:
    if isinstance(value, list):
        return [_sliced(each, part, axis - 1) for each in value] if (axis := axis % len(_shape(value))) else value[part]
    piece = value[(*[slice(None)] * (axis % value.ndim), part)]
    return piece.clone() if isinstance(piece, torch.Tensor) else piece  # a view is saved with all its storage


def _key(holder: Any, step: Any) -> Any:
    if isinstance(holder, (dict, Mapping)):
        return step if step in holder else None
    return (
        int(step) if isinstance(holder, (list, tuple)) and str(step).isdecimal() and int(step) < len(holder) else None
    )


def _opened(name: Any, value: Any) -> Any:
    """A file's outline; None for one that cannot be read, of which whatever decodes it will tell."""
    try:
        return contents(name, value)
    except ValueError:
        return None


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list):
        return (len(value), *_shape(value[0])) if value else ()
    return shape_of(value) or () if hasattr(value, "shape") else ()


def _arrays(path: Path, value: Any) -> Iterator[tuple[Path, tuple[int, ...]]]:
    value = _opened(path[-1], value)
    if shape := _shape(value):
        yield path, shape
    several = isinstance(value, tuple) or (isinstance(value, list) and any(hasattr(v, "ndim") for v in value[:1]))
    inside = value.items() if isinstance(value, Mapping) else enumerate(value[:8]) if several else ()
    for step, each in inside if len(path) <= _DEEPEST else ():
        yield from _arrays((*path, step), each)
