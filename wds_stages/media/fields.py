"""Finds the field of a sample that holds its media."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from ..core.errors import MissingField, Problem
from .arrays import shape_of
from .arrays.formats import PICKLE_ENDINGS, worth_opening
from .kind import Numbered
from .kinds import ARRAY, BY_ENDING, IMAGE, VIDEO, extension, kind_of, opened

# A name, with alternatives as in "jpg;png" and a frame's number as in "*.jpg", or a position in a tuple.
FieldSpec: TypeAlias = str | int


def fields_of(sample: Any) -> Mapping[Any, Any]:
    """A dict as it is, a tuple by position, and a bare value as a tuple of one."""
    if isinstance(sample, (dict, Mapping)):  # naming dict spares most samples the slow check of an ABC
        return sample
    if isinstance(sample, tuple) or (isinstance(sample, list) and sample and kind_of(0, sample) is None):
        return dict(enumerate(sample))
    return {0: sample}


def with_fields(sample: Any, replaced: Any, new: Mapping[Any, Any], used: Iterable[Any] = ()) -> Any:
    """A copy in which `new` takes the place of one field, and of those that were `used` with it. A tuple keeps its
    length: it takes the first of `new` there, and others by position."""
    if isinstance(sample, (dict, Mapping)):
        kept = {**sample}
        for found in (replaced, *used):
            for name in stands_for(found):
                kept.pop(name, None)
        kept.update(new)
        return kept
    values = {**fields_of(sample), **{k: v for k, v in new.items() if isinstance(k, int)}}
    bare = values[replaced] is sample
    values[replaced] = next(iter(new.values()))
    return values[replaced] if bare else tuple(values.values())


def key_and_url(sample: Any) -> tuple[Any, Any]:
    """Each is None where the sample does not say."""
    return (sample.get("__key__"), sample.get("__url__")) if isinstance(sample, (dict, Mapping)) else (None, None)


def named_field(fields: Mapping[Any, Any], spec: FieldSpec) -> Any:
    """The first of the alternatives that the sample has, or None."""
    for name in spec.split(";") if isinstance(spec, str) and ";" in spec else (spec,):
        if fields.get(name) is not None:
            return name
        if isinstance(name, str) and "*" in name and (frames := _numbered(tuple(fields), name)):
            return frames
    return None


def stands_for(name: Any) -> tuple[Any, ...]:
    """The fields that a found name stands for."""
    return name.names if isinstance(name, Numbered) else (name,)


@functools.lru_cache(maxsize=256)
def _numbered(names: tuple[Any, ...], pattern: str) -> Numbered | None:
    """Those of the names that have a number in place of the pattern's "*", in the order of their numbers."""
    form = re.compile(r"(\d{1,18})".join(map(re.escape, pattern.split("*", 1))))
    found = sorted((int(match[1]), name) for name in names if isinstance(name, str) and (match := form.fullmatch(name)))
    if not found:
        return None
    frames = Numbered(found[0][1])
    frames.pattern, frames.names = pattern, tuple(name for _, name in found)
    return frames


def _as_clips(names: Collection[Any]) -> list[Any]:
    """The names, with one for each run of images that are named by a number alone."""
    endings = {name.rpartition(".")[2] for name in names if BY_ENDING.get(extension(name)) is IMAGE}
    clips = [clip for end in sorted(endings) if (clip := _numbered(tuple(names), f"*.{end}")) and len(clip.names) > 1]
    frames = {name for clip in clips for name in clip.names}
    return [*clips, *(name for name in names if name not in frames)]


def find_field(
    fields: Mapping[Any, Any], spec: FieldSpec | None, kinds: Collection[str], argument: str, skip: Collection[Any] = ()
) -> Any:
    """The field that `spec` names; without one, the one field of the kinds with these names, or else the one array."""
    if spec is not None:
        if (name := named_field(fields, spec)) is None:
            raise MissingField(f"has no field {spec!r}, only {sample_fields(fields)}; correct {argument}=")
        return name
    names, named = _by_name(tuple(fields), tuple(kinds), tuple(skip))
    found = [name for name in named if fields[name] is not None] if named else []
    if len(found) > 1:
        found = [name for name in found if extension(name) not in BY_ENDING[extension(name)].rare] or found
        found = _as_clips(found) if VIDEO.name in kinds else found
    found = found or _by_value({name: fields[name] for name in names}, kinds)
    if not found and VIDEO.name in kinds:
        found = [name for name in _as_clips(names) if isinstance(name, Numbered)]
    if len(found) == 1:
        return found[0]
    if found:
        pattern = re.sub(r"\d+(?=\D*$)", "*", str(found[0]))
        clip = VIDEO.name in kinds and "*" in pattern and len(stands_for(_numbered(tuple(found), pattern))) > 1
        raise Problem(
            f"has several media fields, {found[:8]}; say which with {argument}={found[0]!r}"
            + f", or take them as frames with {argument}={pattern!r}" * clip
        )
    if pickled := [name for name in names if extension(name) in PICKLE_ENDINGS]:
        raise Problem(
            f"has no {' or '.join(kinds)} field, only {sample_fields(fields)}, and {pickled[0]!r} is a pickle, "
            f"which is not opened, as that could run code; say where to look with {argument}="
        )
    raise MissingField(f"has no {' or '.join(kinds)} field, only {sample_fields(fields)}; name one with {argument}=")


def sample_fields(fields: Iterable[Any], skip: Collection[Any] = ()) -> list[Any]:
    """The names of a sample's own fields, which `__key__` and the like are not."""
    return [name for name in fields if name not in skip and not (isinstance(name, str) and name[:2] == "__")]


@functools.lru_cache(maxsize=256)
def _by_name(fields: tuple[Any, ...], kinds: tuple[str, ...], skip: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """The sample's own fields, and those named as of these kinds. Where names decide, no field's bytes are read."""
    present = dict.fromkeys(fields, True)
    names = sample_fields(fields, {*skip, *(name for spec in skip for name in stands_for(named_field(present, spec)))})
    return names, [name for name in names if (kind := BY_ENDING.get(extension(name))) and kind.name in kinds]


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
