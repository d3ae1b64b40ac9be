"""Paths into a sample, such as "json.image.width" and "npz.latents"."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..core.errors import Problem
from ..core.file_slice import FileSlice
from .arrays.formats import ARRAY_ENDINGS, PICKLE_ENDINGS, outline
from .kind import extension


def split_path(fields: Mapping[Any, Any], path: str) -> tuple[str, list[str]] | None:
    """The field in which a path begins, and the steps inside it."""
    for cut in _cuts(path):
        if cut[0] in fields:
            return cut
    return None


@functools.lru_cache(maxsize=256)
def _cuts(path: str) -> list[tuple[str, list[str]]]:
    parts = path.split(".")
    return [(".".join(parts[:cut]), parts[cut:]) for cut in range(len(parts), 0, -1)]


def json_value(fields: Mapping[Any, Any], path: str, parsed: dict[str, Any]) -> Any:
    """The value at a path into JSON, or None. `parsed` keeps documents between calls."""
    return _value(fields, path, parsed, lambda _, value: _json(value))


def value_at(fields: Mapping[Any, Any], path: str, parsed: dict[str, Any]) -> Any:
    """The same for a path into any file that has an outline."""
    return _value(fields, path, parsed, _outline)


def _value(fields: Mapping[Any, Any], path: str, parsed: dict[str, Any], read: Callable[[str, Any], Any]) -> Any:
    if (split := split_path(fields, path)) is None:
        return None
    name, steps = split
    if name not in parsed:
        parsed[name] = read(name, fields[name])
    value = parsed[name]
    for step in steps:
        if isinstance(value, (dict, Mapping)):
            value = value[step] if step in value else _at_one_resolution(value, step, path)
        elif isinstance(value, (list, tuple)) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def _at_one_resolution(arrays: Mapping[Any, Any], name: str, path: str) -> Any:
    """kohya's sd-scripts saves "latents" as "latents_64x48", and adds to the file for each resolution."""
    keys = [key for key, value in arrays.items() if hasattr(value, "shape")]
    found = [key for key in keys if re.fullmatch(re.escape(name) + r"_\d+x\d+", str(key))]
    if len(found) > 1:
        raise Problem(f"has {path!r} at several resolutions, {found}; cache one resolution, or name one in size=")
    return arrays[found[0]] if found else None


def _json(value: Any) -> Any:
    if not isinstance(value, (bytes, FileSlice)):
        return value
    try:
        return json.loads(value[:])
    except (ValueError, RecursionError):
        return None


def _outline(name: str, value: Any) -> Any:
    """Metadata that cannot be read is none, so that the media's own header can stand in."""
    if extension(name) in ("json", "txt", "text"):
        return _json(value)
    try:
        return _json(outline(name, value))
    except Problem:
        if extension(name.removesuffix(".gz")) in (*PICKLE_ENDINGS, *ARRAY_ENDINGS):
            raise
        return None
