"""Finds the field of a sample that holds its media."""

from __future__ import annotations

import numbers
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image

from ..core.problem import Problem
from ..core.span import Span

# A name, with alternatives as in "jpg;png", or a position in a tuple.
FieldSpec: TypeAlias = str | int

_ENDINGS = {
    "image": "jpg jpeg jpe jfif png webp gif bmp tif tiff avif heic heif ppm pgm pbm jp2",
    "video": "mp4 m4v mov webm mkv avi mpg mpeg ogv flv wmv 3gp",
    "audio": "wav flac mp3 ogg oga opus aiff aif sph",
}
EXTENSIONS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
_MAGIC = {
    "image": re.compile(
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftyp(avi[fs]|heic|mif1)",
        re.DOTALL,
    ),
    "audio": re.compile(rb"RIFF....WAVE|fLaC|OggS\0|ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|FORM....AIF", re.DOTALL),
    "video": re.compile(rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL),
    "array": re.compile(rb"\x93NUMPY|\[\s*\d"),
}
_NOT_MEDIA = frozenset({"txt", "text", "cls", "caption"})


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


def extension(name: Any) -> str:
    return name.rpartition(".")[2].lower() if isinstance(name, str) else ""


def kind_of(name: Any, value: Any) -> str | None:
    """ "image", "video", "audio", "array" (token lists too) or None: by the field's name, else by its value."""
    suffix = extension(name)
    if suffix in EXTENSIONS:
        return None if value is None else EXTENSIONS[suffix]
    if isinstance(value, (bytes, Span)):
        if suffix in _NOT_MEDIA:
            return None
        head = value[:16]
        return next((kind for kind, magic in _MAGIC.items() if magic.match(head)), None)
    if isinstance(value, Image.Image):
        return "image"
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return "array" if value.ndim else None
    if isinstance(value, list) and value:
        if isinstance(value[0], numbers.Number) and isinstance(value[-1], numbers.Number):
            return "array"
        if all(kind_of(0, frame) == "image" or getattr(frame, "ndim", 0) == 3 for frame in (value[0], value[-1])):
            return "video"
    return None


def named_field(fields: Mapping[Any, Any], spec: FieldSpec) -> Any:
    """The first of the alternatives that the sample has, or None."""
    names: list[Any] = [*spec.split(";")] if isinstance(spec, str) else [spec]
    return next((name for name in names if fields.get(name) is not None), None)


def find_field(
    fields: Mapping[Any, Any], spec: FieldSpec | None, kinds: Collection[str], argument: str, skip: Collection[Any] = ()
) -> Any:
    """The field that `spec` names; without one, the one field of these kinds, or else the one array."""
    if spec is not None:
        if (name := named_field(fields, spec)) is None:
            raise Problem(f"has no field {spec!r}, only {_listing(fields)}; correct {argument}=")
        return name
    names = [n for n in fields if n not in skip and not (isinstance(n, str) and n[:2] == "__")]
    # Names decide wherever they can, so that no other field's bytes are read.
    found = [n for n in names if EXTENSIONS.get(extension(n)) in kinds and fields[n] is not None]
    if not found:
        kind = {n: kind_of(n, fields[n]) for n in names}
        found = [n for n in names if kind[n] in kinds] or [n for n in names if kind[n] == "array"]
        if len(found) > 1 and "image" in kinds:
            found = [n for n in found if kind[n] != "array" or getattr(fields[n], "ndim", 0) > 1] or found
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
