"""Argument checks, so that bad settings fail where they are written."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import Any

MOST_IN_BATCH = 1 << 30
MOST_RANKS = 1 << 20


def whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """`value` as an int from `least` to `most`."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if float(value) > most:
        raise ValueError(f"{name} must be at most {most}, not {value!r}")
    return int(math.floor(value))  # noqa: RUF046


def positive(name: str, value: Any) -> float:
    """`value` as a finite Python number above zero; ints stay ints."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number above zero, not {value!r}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")
