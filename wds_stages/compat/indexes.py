"""What the indexes of earlier releases hold, where that differs from today's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.shape import Array
from ..sizing.measure import Measure


def has_misread_lengths(arrays: Mapping[str, Array], kept: Mapping[str, Any], column: object) -> bool:
    """Release 0.1, which noted no revision, took a function's pair, or Shape(n), for a length of 1."""
    if "revision" in kept or not (isinstance(column, Measure) and column.is_function and column.measures == "length"):
        return False
    sides, lengths = (arrays[f"{column.id} {part}"] for part in ("sides", "length"))
    return bool(((lengths == 1) & (sides[:, 0] > 1)).any())
