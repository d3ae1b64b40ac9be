"""Values that an index keeps for each sample: its size, or a field of its JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..core.problem import NOT_THE_SAMPLE, explain
from ..core.shape import Array, Shape, Sizes
from ..core.span import Span
from ..media.measure import Measure, json_value
from .index import ShardIndex

_UNKEPT = "size function"


@dataclass(frozen=True)
class JsonField:
    """A path such as "json.score". A bare "score" is looked for in the field "json"."""

    path: str

    @property
    def column(self) -> str:
        return f"json {self.path}"

    def __call__(self, sample: dict[str, Any]) -> Any:
        parsed: dict[str, Any] = {}
        value = json_value(sample, f"json.{self.path}", parsed)
        return json_value(sample, self.path, parsed) if value is None else value


Column: TypeAlias = Measure | JsonField
# What `wds-stages write` and `index` leave ready: the sizes that the built-in buckets ask for by default.
DEFAULT_COLUMNS = (Measure(measures="picture"), Measure(measures="length"))


def column_name(column: Column) -> str:
    return column.column or _UNKEPT


def add_column(index: ShardIndex, column: Column, handle: int, url: str) -> None:
    """Computes a column from the unpacked tar that is open as `handle`."""
    name = column_name(column)
    if isinstance(column, JsonField):
        values = [column(sample) for sample in _stored(index, handle, url, whole=False)]
        index.meta["columns"][name] = {}
        index.arrays[name] = np.frombuffer(json.dumps(values).encode(), np.uint8)
        return
    sizes, codes = [], []
    problems: dict[str, int] = {}
    for sample in _stored(index, handle, url, whole=callable(column.spec)):
        try:
            size, code = column(sample), -1
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            size, code = Shape(), problems.setdefault(explain(error, "cannot be measured"), len(problems))
        sizes.append(size)
        codes.append(code)
    seconds = any(isinstance(size.length, float) for size in sizes)
    index.meta["columns"][name] = {"problems": list(problems)}
    index.arrays[f"{name} sides"] = np.array([size[:2] for size in sizes], np.int32).reshape(-1, 2)
    index.arrays[f"{name} length"] = np.array([size.length for size in sizes], np.float64 if seconds else np.int64)
    index.arrays[f"{name} problem"] = np.array(codes, np.int32)


def _stored(index: ShardIndex, handle: int, url: str, *, whole: bool) -> Iterator[dict[str, Any]]:
    for position in range(len(index)):
        spans = {field: Span(handle, offset, size) for field, offset, size, _ in index.members(position)}
        fields = {field: span[:] for field, span in spans.items()} if whole else spans
        yield {"__key__": index.key(position), "__url__": url, **fields}


@dataclass
class SizeColumn:
    """One shard's sizes, or many joined. `problems` says why a sample has none."""

    sides: Array
    lengths: Array
    problems: dict[int, str]

    @classmethod
    def read(cls, index: ShardIndex, column: Measure) -> SizeColumn:
        name = column_name(column)
        codes, texts = index.arrays[f"{name} problem"], index.meta["columns"][name]["problems"]
        problems = {int(row): texts[codes[row]] for row in np.flatnonzero(codes >= 0)}
        return cls(index.arrays[f"{name} sides"].copy(), index.arrays[f"{name} length"].copy(), problems)

    @classmethod
    def join(cls, parts: Sequence[SizeColumn]) -> SizeColumn:
        starts = np.cumsum([0, *(len(part.lengths) for part in parts)]).tolist()
        problems = {start + row: text for start, part in zip(starts, parts) for row, text in part.problems.items()}
        return cls(np.concatenate([p.sides for p in parts]), np.concatenate([p.lengths for p in parts]), problems)

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.sides[:, 0], self.sides[:, 1], self.lengths)


def read_column(index: ShardIndex, column: Column) -> Any:
    if isinstance(column, JsonField):
        return json.loads(index.arrays[column.column].tobytes())
    return SizeColumn.read(index, column)
