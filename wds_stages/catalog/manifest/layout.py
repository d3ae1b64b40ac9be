"""How an index's columns are laid out as a manifest's Parquet columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.shape import Array
from ...sizing.measure import Measure
from ..columns import DEFAULT_COLUMNS, KEYS, Column, JsonField, SizeColumn
from ..values import ArrowValues, Problems, pyarrow, whole_array

SHARD = "shard"
_AXES = ("height", "width", "length")
# The default sizes go by the names that `where` knows.
_DEFAULT_SIZES = (
    {"height": "height", "width": "width", "length": "frames", "problem": "picture_problem"},
    {"height": "length_height", "width": "length_width", "length": "length", "problem": "length_problem"},
)
_DTYPES = {"int32": np.int32, "int64": np.int64, "double": np.float64}
_TAKEN = {SHARD, "key", *(name for names in _DEFAULT_SIZES for name in names.values())}


def describe(columns: Sequence[Column]) -> dict[str, Any]:
    """For each column, by its name in an index: what it was made from, and the Parquet column of each part."""
    described: dict[str, Any] = {}
    taken = set(_TAKEN)
    for number, column in enumerate(columns):
        if isinstance(column, Measure):
            parts = {part: f"size_{number}.{part}" for part in (*_AXES, "problem")}
            parts = dict(zip((each.column for each in DEFAULT_COLUMNS), _DEFAULT_SIZES)).get(column.column, parts)
            entry = {"size": column.spec, "measures": column.measures, "parts": parts}
        elif isinstance(column, JsonField):
            name = column.path
            while name.lower() in taken:  # SQL would not tell "Width" from "width"
                name = f"json.{name}"
            entry = {"field": column.path, "parts": {"value": name, "problem": f"{name} problem"}}
        else:
            entry = {"parts": {"value": "key"}}
        taken.update(name.lower() for name in entry["parts"].values())  # type: ignore[union-attr]
        described[str(column.column)] = entry
    return described


def column_of(entry: Mapping[str, Any]) -> Column:
    if "measures" in entry:
        return Measure(entry["size"], entry["measures"])
    return JsonField(entry["field"]) if "field" in entry else KEYS


def to_arrays(described: Mapping[str, Any], columns: Iterable[Any], rows: int) -> dict[str, Any]:
    """A part that says nothing, such as the frames of still pictures, is left out."""
    pa, arrays = pyarrow(), {}
    for entry, column in zip(described.values(), columns):
        parts, codes = entry["parts"], column.problems.all_codes(rows)
        bad = codes >= 0
        if "value" in parts:
            arrays[parts["value"]] = column.arrow()
        else:
            for axis, values in zip(_AXES, (*column.sides.T, column.lengths)):
                if values.dtype.kind == "f" or (values != 1).any():
                    arrays[parts[axis]] = pa.array(np.ascontiguousarray(values), mask=bad)
        if bad.any():
            arrays[parts["problem"]] = pa.array(column.problems.texts, pa.string()).take(pa.array(codes, mask=~bad))
    return arrays


def from_table(entry: Mapping[str, Any], table: Any) -> Any:
    """A SizeColumn or Values, as an index gives them. Text columns of problems must be read as dictionaries."""
    rows = table.num_rows
    parts = {part: table[name] for part, name in entry["parts"].items() if name in table.column_names}
    problems = Problems()
    if "problem" in parts and parts["problem"].null_count < rows:
        coded = whole_array(parts["problem"].unify_dictionaries())
        problems = Problems.coded(_numbers(coded.indices, -1), coded.dictionary.to_pylist())
    if "value" in entry["parts"]:
        return ArrowValues(parts["value"], problems=problems)
    sides = np.broadcast_to(np.int32(1), (rows, 2))
    if "height" in parts or "width" in parts:
        sides = np.stack([_numbers(parts[axis], 1) if axis in parts else sides[:, 0] for axis in _AXES[:2]], axis=1)
    lengths = _numbers(parts["length"], 1) if "length" in parts else np.broadcast_to(np.int64(1), rows)
    return SizeColumn(sides, lengths, problems)


def _numbers(array: Any, absent: int) -> Array:
    """Arrow's own `to_numpy` and `fill_null` import pandas, which takes longer than reading a block."""
    pieces = [np.empty(0, _DTYPES[str(array.type)])]
    for chunk in pyarrow().chunked_array(array).chunks:
        (valid, data), rows = chunk.buffers(), slice(chunk.offset, chunk.offset + len(chunk))
        numbers = np.frombuffer(data, pieces[0].dtype, rows.stop)[rows]
        if chunk.null_count:
            numbers = np.where(np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[rows], numbers, absent)
        pieces.append(numbers)
    return np.concatenate(pieces)
