"""Finds the field of a sample that holds its media."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from ..core.problem import Problem
from .kinds import ARRAY, BY_ENDING, IMAGE, extension, kind_of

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
    names = [n for n in fields if n not in skip and not (isinstance(n, str) and n[:2] == "__")]
    # Names decide wherever they can, so that no other field's bytes are read.
    found = [n for n in names if (k := BY_ENDING.get(extension(n))) and k.name in kinds and fields[n] is not None]
    if not found:
        held = {n: kind for n in names if (kind := kind_of(n, fields[n]))}
        found = [n for n in held if held[n].name in kinds]
        if not found:
            found = [n for n in held if held[n] is ARRAY]
            if len(found) > 1 and IMAGE.name in kinds:
                found = [n for n in found if getattr(fields[n], "ndim", 0) > 1] or found
    if len(found) > 1:
        raise Problem(f"has several media fields, {found}; say which with {argument}={found[0]!r}")
    if not found:
        raise Problem(f"has no {' or '.join(kinds)} field, only {_listing(fields)}; name one with {argument}=")
    return found[0]


def check_spec(argument: str, spec: Any) -> None:
    if spec is not None and (isinstance(spec, bool) or not isinstance(spec, (str, int)) or spec == ""):
        raise TypeError(f'{argument} must be a field such as "jpg;png" or a position in a tuple, not {spec!r}')


def _listing(fields: Mapping[Any, Any]) -> list[Any]:
    return [name for name in fields if not str(name).startswith("__")]
