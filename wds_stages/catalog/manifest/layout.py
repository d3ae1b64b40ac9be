"""How an index's columns are laid out as a manifest's Parquet columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.shape import Array
from ...sizing.measure import Measure
from ..columns import DEFAULT_COLUMNS, Column, Computed, JsonField, SizeColumn, label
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
    taken, defaults = set(_TAKEN), dict(zip((each.id for each in DEFAULT_COLUMNS), _DEFAULT_SIZES))
    for number, column in enumerate(columns):
        entry = column.description
        if column.gives == "sizes":
            parts = defaults.get(column.id) or {part: f"size_{number}.{part}" for part in (*_AXES, "problem")}
        elif column.gives == "keys":
            parts = {"value": "key"}
        else:
            name = entry.get("field") or column.part or label(column)
            while name.lower() in taken:  # SQL would not tell "Width" from "width"
                name = f"json.{name}" if "field" in entry else f"computed.{name}"
            parts = {"value": name, "problem": f"{name} problem"}
        taken.update(name.lower() for name in parts.values())
        described[label(column)] = entry | {"parts": parts}
    return described


def columns_of(described: Mapping[str, Any]) -> Iterator[Column]:
    """Those that can be told from their descriptions."""
    for entry in described.values():
        if "measures" in entry:
            yield Measure(entry["size"], entry["measures"])
        elif "field" in entry:
            yield JsonField(entry["field"])
        elif "computed" in entry:
            yield Computed(None, entry["computed"], part=entry["part"])


def to_arrays(described: Mapping[str, Any], columns: Iterable[Any], rows: int) -> dict[str, Any]:
    """A part that says nothing, such as the frames of still images, is left out."""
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
