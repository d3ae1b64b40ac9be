"""Arrays, tensors and lists of numbers, as a kind of media. It also measures text and plain numbers."""

from __future__ import annotations

import json
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...core.errors import Problem
from ...core.file_slice import FileSlice
from ...core.shape import Shape, size_along
from ..kind import Kind, Wanted, no_size, starts
from . import picture_size, shape_of
from .formats import ARRAY_ENDINGS
from .lazy import LazyArray
from .npy import is_npy, npy_tensor

_ARRAYS = (LazyArray, np.ndarray, torch.Tensor)
_DEEPEST_SEARCHED = 3


class Arrays(Kind):
    name = "array"
    endings = ARRAY_ENDINGS
    magic = starts(rb"\x93NUMPY", rb"\[\s*\d")
    units = ("count",)
    holds_arrays = True

    def holds(self, value: Any) -> bool:
        if isinstance(value, list) and value:
            return isinstance(value[0], numbers.Number) and isinstance(value[-1], numbers.Number)
        return isinstance(value, _ARRAYS) and value.ndim > 0

    def size(self, name: Any, value: Any, wanted: Wanted) -> Shape:
        if wanted.axes and isinstance(value, _ARRAYS) and (size := size_along(wanted.axes, value.shape)):
            return size
        if wanted.measures != "picture" and wanted.axes is None and isinstance(value, _ARRAYS) and value.ndim:
            return Shape(1, 1, length_along(value.shape, wanted.axis))
        if isinstance(value, (bytes, FileSlice)) and self.magic.match(value[:16]) and shape_of(value) is None:
            value = json.loads(value[:])
        if wanted.axes is not None:
            return by_axes(dict(arrays_in(name, value)) or {name: value}, wanted.axes)
        if isinstance(value, Mapping) and (inside := dict(arrays_in(name, value))):
            if len(inside) > 1:
                raise _several(inside)
            (value,) = inside.values()
        if (shape := shape_of(value)) is not None:
            if wanted.measures == "picture":
                return picture_size(value)
            if shape:
                return Shape(length=length_along(shape, wanted.axis))
        elif wanted.measures != "picture":
            if isinstance(value, (list, tuple, str)):
                return Shape(length=len(value))
            if isinstance(value, (int, float)):
                return Shape(length=value)
        raise no_size(name)

    def decode(self, data: bytes) -> Any:
        return npy_tensor(data) if is_npy(data) else json.loads(data)


def length_along(shape: tuple[int, ...], axis: int | None) -> int:
    return shape[axis if axis and -len(shape) <= axis < len(shape) else 0]


def arrays_in(name: Any, value: Any, depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """The path and value of each array in an outline."""
    if isinstance(value, _ARRAYS):
        if value.ndim:
            yield name, value
    elif depth < _DEEPEST_SEARCHED:
        if isinstance(value, Mapping):
            for key, each in value.items():
                yield from arrays_in(f"{name}.{key}", each, depth + 1)
        elif isinstance(value, (list, tuple)) and value and isinstance(value[0], _ARRAYS):
            for at, each in enumerate(value):
                yield from arrays_in(f"{name}.{at}", each, depth + 1)


def by_axes(arrays: Mapping[Any, Any], axes: str) -> Shape:
    """The size of those of the arrays that have so many axes, which must agree.

    >>> by_axes({"latent": np.zeros((4, 48, 80)), "pooled": np.zeros(768)}, "CHW")
    Shape(height=48, width=80, length=1)
    """
    shapes = {name: _shape(name, value) for name, value in arrays.items()}
    fitting = {name: size for name, shape in shapes.items() if (size := size_along(axes, shape))}
    sizes = set(fitting.values())
    if len(sizes) > 1:
        raise _several({name: arrays[name] for name in fitting})
    if not sizes:
        found = ", ".join(f"{name!r} of shape {shape}" for name, shape in shapes.items())
        raise Problem(f"has no array with the {len(axes)} axes {axes!r}, only {found}; correct axes= or size=")
    return sizes.pop()


def _shape(name: Any, value: Any) -> tuple[int, ...]:
    shape = np.shape(value) if isinstance(value, list) else shape_of(value)
    if shape is None:
        raise no_size(name)
    return shape


def _several(arrays: Mapping[Any, Any]) -> Problem:
    found = ", ".join(f"{name!r} of shape {_shape(name, value)}" for name, value in arrays.items())
    return Problem(f"has several arrays, {found}; say which with size={next(iter(arrays))!r}")
