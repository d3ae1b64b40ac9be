"""Finds a sample's size among its arrays, where `size=` names none."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ...core.axes import size_along
from ...core.problem import Problem
from ...core.shape import Shape
from ...core.span import Span
from ..fields import sample_fields
from ..kinds import ARRAY, BY_ENDING, NOT_MEDIA, extension, opened
from .formats import PICKLE_ENDINGS
from .kind import arrays_in, by_axes
from .npy import is_npy, npy_shape


def size_of_arrays(fields: Mapping[Any, Any], axes: str, skip: tuple[Any, ...]) -> Shape:
    """The size of the arrays that have these axes, in any field but those to `skip`."""
    names = _candidates(tuple(fields), skip)
    if len(names) == 1 and is_npy(lone := fields[names[0]]) and (size := size_along(axes, npy_shape(lone))):
        return size
    worth = [name for name in names if _may_hold_arrays(name, fields[name])]
    if found := {path: array for name in worth for path, array in arrays_in(name, opened(name, fields[name]))}:
        return by_axes(found, axes)
    if pickled := [name for name in names if extension(name) in PICKLE_ENDINGS]:
        raise Problem(
            f"has no array but in {pickled[0]!r}, a pickle, which is not opened, as that could run code; "
            "pass size= as a function, or store it as .npy"
        )
    raise Problem(f"has no array, only {sample_fields(fields, skip)}; name one with size=")


@functools.lru_cache(maxsize=256)
def _candidates(names: tuple[Any, ...], skip: tuple[Any, ...]) -> list[Any]:
    endings = {name: extension(name) for name in sample_fields(names, skip)}
    return [name for name, ending in endings.items() if ending not in BY_ENDING and ending not in NOT_MEDIA]


def _may_hold_arrays(name: Any, value: Any) -> bool:
    return extension(name) in (*ARRAY.endings, "gz") or not isinstance(value, (bytes, Span)) or is_npy(value)
