"""A stage's sizes, where `size=` names joined columns."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..core.shape import Shape
from ..media.kinds import ARRAY, BY_ENDING, extension
from ..media.measure import Measure, in_seconds
from .columns import SizeColumn
from .problems import Problems
from .values import pyarrow


def depends_on(measure: Measure, columns: Collection[str]) -> bool:
    """Whether a sample's size may differ once it has these fields."""
    if callable(measure.spec):
        return True
    named = _named(measure)
    if not named and any(extension(name) in (*BY_ENDING, *ARRAY.endings) for name in columns):
        return True
    return any(f"{path}.".startswith(f"{name}.") for path in named for name in columns)


def plain_paths(measure: Measure, columns: Collection[str]) -> Mapping[str, str]:
    """The column for each axis, if the size is nothing but columns."""
    named = _named(measure)
    paths = measure.spec if isinstance(measure.spec, Mapping) else {"length": named[0]} if len(named) == 1 else {}
    plain = set(paths.values()) <= set(columns) and (measure.measures != "picture" or "height" in paths)
    return paths if plain and not measure.stride else {}


def sizes_from(arrays: Mapping[str, Any], paths: Mapping[str, str]) -> SizeColumn | None:
    """From an Arrow array for each axis. None unless they hold numbers, or lists to take the lengths of."""
    types, numbers = pyarrow().types, {}
    for axis, array in arrays.items():
        if axis == "length" and (types.is_list(array.type) or types.is_large_list(array.type)):
            array = pyarrow("compute").list_value_length(array)
        if not (types.is_integer(array.type) or types.is_floating(array.type)):
            return None
        seconds = axis == "length" and (types.is_floating(array.type) or in_seconds(paths[axis]))
        values = np.nan_to_num(array.fill_null(0).to_numpy(), posinf=0, neginf=0)
        numbers[axis] = values.astype(np.float64) if seconds else np.rint(values).astype(np.int64)
    if not numbers:
        return None
    ones = np.ones(len(next(iter(numbers.values()))), np.int64)
    *sides, lengths = (numbers.get(axis, ones) for axis in Shape._fields)
    good = (lengths > 0) & (np.minimum(*sides) > 0) & (np.maximum(*sides) < 2**31)
    text = f"has no size above zero in the joined {' and '.join(map(repr, paths.values()))}; mend its row"
    sized = np.where(good[:, None], np.stack(sides, 1), 1).astype(np.int32), np.where(good, lengths, 1)
    return SizeColumn(*sized, Problems.coded(np.where(good, -1, 0), [text]))


def _named(measure: Measure) -> list[str]:
    """The fields and paths that it names."""
    spec = measure.prefer if measure.spec is None else measure.spec
    return [*spec.values()] if isinstance(spec, Mapping) else spec.split(";") if isinstance(spec, str) else []
