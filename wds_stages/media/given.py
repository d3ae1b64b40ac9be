"""Reads what a function passed as `size=` returns."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.problem import Problem
from ..core.shape import Measures, Shape


def given_size(given: Any, measures: Measures) -> Shape:
    """Raises unless it holds what the buckets measure."""
    if measures == "picture" and isinstance(given, numbers.Real):
        raise Problem(f"was given the size {given!r}; make size= return a Shape with height and width")
    size = _as_size(given)
    if measures == "length" and _lacks_length(given, size):
        raise Problem(
            f"was given the size {given!r}, which has no length; make size= return a number, or Shape(length=...)"
        )
    return size


def _lacks_length(given: Any, size: Shape) -> bool:
    """A pair, or `Shape(n)`, whose n is a height. A picture of one frame has a width too."""
    if size.length != 1:
        return False
    if isinstance(given, Mapping):
        return "length" not in given
    if isinstance(given, Shape):
        return size.height > 1 and (size.width, size.length) == (1, 1) and not isinstance(size.length, float)
    return bool(np.shape(given) == (2,))


def _as_size(value: Any) -> Shape:
    """A Shape of Python numbers, from a Shape, a mapping, a (height, width) pair or a length."""
    if type(value) is int:
        return Shape(1, 1, value)
    if isinstance(value, Mapping):
        value = Shape(**value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, numbers.Real):
        value = (1, 1, value)
    if not isinstance(value, (tuple, list)) or len(value) not in (2, 3):
        raise Problem(f"was given the size {value!r}; make size= return a Shape, or a number for a length")
    height, width, length = (v.item() if hasattr(v, "item") else v for v in Shape(*value))
    return Shape(round(height), round(width), length)
