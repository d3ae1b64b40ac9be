"""Finds the field of a sample that holds its media."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from ..core.problem import Problem
from .arrays import shape_of
from .arrays.formats import PICKLE_ENDINGS, worth_opening
from .kinds import ARRAY, BY_ENDING, IMAGE, extension, kind_of, opened

# A name, with alternatives as in "jpg;png", or a position in a tuple.
FieldSpec: TypeAlias = str | int


def fields_of(sample: Any) -> Mapping[Any, Any]:
    """A dict as it is, a tuple by position, and a bare value as a tuple of one."""
    if isinstance(sample, (dict, Mapping)):  # naming dict spares most samples the slow check of an ABC
        return sample
    if isinstance(sample, tuple) or (isinstance(sample, list) and sample and kind_of(0, sample) is None):
        return dict(enumerate(sample))
    return {0: sample}


def with_fields(sample: Any, replaced: Any, new: Mapping[Any, Any]) -> Any:
    """A copy in which `new` takes the place of one field. A tuple keeps its length: it takes the first of
    `new` there, and others by position."""
    if isinstance(sample, Mapping):
        return {**{name: value for name, value in sample.items() if name != replaced}, **new}
    values = {**fields_of(sample), **{k: v for k, v in new.items() if isinstance(k, int)}}
    bare = values[replaced] is sample
    values[replaced] = next(iter(new.values()))
    return values[replaced] if bare else tuple(values.values())


def key_and_url(sample: Any) -> tuple[Any, Any]:
    """Each is None where the sample does not say."""
    return (sample.get("__key__"), sample.get("__url__")) if isinstance(sample, Mapping) else (None, None)


def named_field(fields: Mapping[Any, Any], spec: FieldSpec) -> Any:
    """The first of the alternatives that the sample has, or None."""
    names: list[Any] = [*spec.split(";")] if isinstance(spec, str) else [spec]
    return next((name for name in names if fields.get(name) is not None), None)


def find_field(
    fields: Mapping[Any, Any], spec: FieldSpec | None, kinds: Collection[str], argument: str, skip: Collection[Any] = ()
) -> Any:
    """The field that `spec` names; without one, the one field of the kinds with these names, or else the one array."""
    if spec is not None:
        if (name := named_field(fields, spec)) is None:
            raise Problem(f"has no field {spec!r}, only {_listing(fields)}; correct {argument}=")
        return name
    names = sample_fields(fields, skip)
    found = _by_name(names, kinds) or _by_value({name: fields[name] for name in names}, kinds)
    if len(found) > 1:
        raise Problem(f"has several media fields, {found}; say which with {argument}={found[0]!r}")
    if not found and (pickled := [name for name in names if extension(name) in PICKLE_ENDINGS]):
        raise Problem(
            f"has no {' or '.join(kinds)} field, only {_listing(fields)}, and {pickled[0]!r} is a pickle, which is "
            f"not opened, as that could run code; say where to look with {argument}="
        )
    if not found:
        raise Problem(f"has no {' or '.join(kinds)} field, only {_listing(fields)}; name one with {argument}=")
    return found[0]


def sample_fields(fields: Mapping[Any, Any], skip: Collection[Any] = ()) -> list[Any]:
    """The names of the fields that hold something, less `__key__` and the like."""
    return [n for n, v in fields.items() if v is not None and n not in skip and not (type(n) is str and n[:2] == "__")]


def _by_name(names: list[Any], kinds: Collection[str]) -> list[Any]:
    """Names decide wherever they can, so that no other field's bytes are read."""
    found = [name for name in names if (kind := BY_ENDING.get(extension(name))) and kind.name in kinds]
    if len(found) > 1:
        return [name for name in found if extension(name) not in BY_ENDING[extension(name)].rare] or found
    return found


def _by_value(fields: Mapping[Any, Any], kinds: Collection[str]) -> list[Any]:
    """The fields of these kinds, or else the arrays. What is plain comes before what is packed in another file."""
    plain = {name: kind for name, value in fields.items() if (kind := kind_of(name, value))}
    if found := [name for name, kind in plain.items() if kind.name in kinds]:
        return found
    arrays = {name: fields[name] for name, kind in plain.items() if kind is ARRAY}
    if IMAGE.name not in kinds and arrays:
        return list(arrays)
    if found := _pictures(arrays):
        return found
    packed = {n: opened(n, v) for n, v in fields.items() if n not in plain and worth_opening(n, v)}
    held = {name: kind for name, value in packed.items() if (kind := kind_of(name, value))}
    if found := [name for name, kind in held.items() if kind.name in kinds]:
        return found
    inside = {name: packed[name] for name, kind in held.items() if kind is ARRAY}
    return (_pictures(inside) if IMAGE.name in kinds else []) or [*arrays, *inside]


def _pictures(arrays: Mapping[Any, Any]) -> list[Any]:
    return [name for name, value in arrays.items() if len(shape_of(value) or ()) > 1]


def check_spec(argument: str, spec: Any) -> None:
    if spec is not None and (isinstance(spec, bool) or not isinstance(spec, (str, int)) or spec == ""):
        raise TypeError(f'{argument} must be a field such as "jpg;png" or a position in a tuple, not {spec!r}')


def _listing(fields: Mapping[Any, Any]) -> list[Any]:
    return [name for name in fields if not str(name).startswith("__")]
