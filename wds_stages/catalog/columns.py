"""Values that an index keeps for each sample: its key, its size, or a field of its JSON."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ..core.errors import Problem
from ..core.nesting import deeper_than
from ..core.shape import Array, Shape, Sizes
from ..media.kinds import BY_ENDING, NOT_MEDIA, REVISION, extension
from ..media.paths import json_value
from ..sizing.measure import NO_COUNT, Measure, Unit
from .tar.index import ShardIndex
from .tar.measuring import StoredSamples
from .values import JsonValues, Problems, Text

# Python's parser takes one of 1,000 stack frames a level, and must be able to read the column back from anywhere.
_DEEPEST = 700


@dataclass(frozen=True)
class JsonField:
    """A path such as "meta.score", looked for in the field "json" and then among the fields, as "cls" is.

    A field that is not JSON gives its text, and media gives True.
    """

    path: str
    in_json: bool = True  # False where a join has replaced the field "json"

    @property
    def column(self) -> str:
        return f"json {self.path}" if self.in_json else f"field {self.path}"

    def __call__(self, sample: dict[str, Any]) -> Any:
        parsed: dict[str, Any] = {}
        value = json_value(sample, f"json.{self.path}", parsed) if self.in_json else None
        if value is None and self.path in sample and extension(self.path) in BY_ENDING:
            return True
        if value is None:
            value = json_value(sample, self.path, parsed)
        if value is None:
            unread = [name for name, document in parsed.items() if document is None and sample[name][:5] != b"null"]
            if self.path in unread and extension(self.path) != "json":
                return sample[self.path][:].decode("utf-8", "replace")
            if damaged := [name for name in unread if extension(name) == "json"]:
                raise Problem(f"has a field {damaged[0]!r} that is not JSON, or is nested too deep; mend or remove it")
        if deeper_than(value, _DEEPEST):
            raise Problem(f"has JSON nested over {_DEEPEST} deep at {self.path!r}; mend or remove it")
        return value

    def add(self, index: ShardIndex, samples: Iterable[dict[str, Any]]) -> None:
        values, problems = [], {}
        for row, sample in enumerate(samples):
            try:
                values.append(self(sample))
            except Problem as problem:
                values.append(None)
                problems[str(row)] = problem.text
        index.meta["columns"][self.column] = {"problems": problems}
        index.arrays[self.column] = np.frombuffer(json.dumps(values).encode(), np.uint8)
        if (numbers := _as_numbers(values)) is not None:
            index.arrays[self._numbers] = numbers

    def read(self, index: ShardIndex) -> JsonValues:
        found = index.meta["columns"][self.column].get("problems", {})
        problems = Problems(np.array([*map(int, found)], np.int64), np.arange(len(found)), [*found.values()])
        numbers = index.arrays.get(self._numbers)
        numbers = numbers.copy() if numbers is not None and numbers.shape == (len(index),) else None
        return JsonValues(index.arrays[self.column].tobytes(), len(index), numbers, problems=problems)

    @property
    def _numbers(self) -> str:
        return f"numbers of {self.column}"


def _as_numbers(values: list[Any]) -> Array | None:
    """Whole numbers, or floats with NaN for None. Parsing them from the text would be most of a filter's time."""
    kinds = set(map(type, values))
    with contextlib.suppress(OverflowError):
        if kinds == {int}:
            return np.array(values, np.int64)
        if float in kinds and kinds <= {float, int, type(None)}:
            return np.array(values, np.float64)
    return None


_UNKEPT = "size function"


@dataclass(frozen=True)
class Keys:
    """The samples' keys, which every index has."""

    column = "keys"

    def read(self, index: ShardIndex) -> Text:
        return Text(index.arrays["keys"].copy(), index.arrays["key_bounds"].astype(np.int64))


KEYS = Keys()
Column: TypeAlias = Measure | JsonField | Keys
# What `wds-stages write` and `index` leave ready: the sizes that the built-in buckets ask for by default.
DEFAULT_COLUMNS = (Measure(measures="picture"), Measure(measures="length"))


def column_name(column: Column) -> str:
    return column.column or _UNKEPT


def standing_for(columns: Sequence[Column], fields: Sequence[str]) -> list[Column]:
    """The simplest columns that have the same values, in shards with these fields."""
    return [column.stands_for(fields) if isinstance(column, Measure) else column for column in columns]


def plainest(measure: Measure, fields: Collection[str], always: Collection[str] = ()) -> Measure:
    """As `stands_for`, where a field that `size=` names and one that a transform takes are also one and the same.

    `always` are the fields that no sample lacks.

    >>> plainest(Measure("jpg;png", "picture"), ["jpg", "json"]) == Measure(None, "picture")
    True
    >>> plainest(Measure(None, "picture", prefer="jpg"), ["jpg", "mask.png"], always=["jpg"]).spec
    'jpg'
    """
    measure = measure.stands_for(fields)
    spec = measure.prefer if measure.spec is None else measure.spec
    named = [name for name in spec.split(";") if name in fields] if isinstance(spec, str) else []
    if len(named) != 1 or measure.axes is not None:
        return measure
    alone = all(name in named or extension(name) in (*NOT_MEDIA, "json") for name in fields)
    if not (alone or named[0] in always):
        return measure
    kind, taken = BY_ENDING.get(extension(named[0])), replace(measure, spec=None, prefer=named[0], skip=())
    if kind and measure.measures in kind.measures and (default := taken.stands_for(fields)).prefer is None:
        return default
    if alone and named[0] in always and extension(named[0]) == "npy" and measure.measures == "length":
        return replace(taken, prefer=None)
    return replace(taken, spec=named[0], prefer=None)


def has_column(index: ShardIndex, column: Column) -> bool:
    """Whether the index keeps the column, and not from a probe that has since been corrected."""
    kept = index.meta["columns"].get(column.column)
    if kept is None or not isinstance(column, Measure):
        return column == KEYS or kept is not None
    if "revision" not in kept and callable(column.spec) and column.measures == "length":
        # A function's pair, or Shape(n), was once taken for a length of 1.
        sides, lengths = (index.arrays[f"{column.column} {part}"] for part in ("sides", "length"))
        return not ((lengths == 1) & (sides[:, 0] > 1)).any()
    return bool(kept.get("revision", 0) >= column.revision(index.meta["fields"], failed=bool(kept["problems"])))


def add_column(index: ShardIndex, column: Column, handle: int, url: str) -> None:
    """Computes a column from the unpacked tar that is open as `handle`."""
    samples = StoredSamples(index, handle, url)
    if isinstance(column, JsonField):
        return column.add(index, samples)
    assert isinstance(column, Measure)
    name, found, no_size = column_name(column), list(samples.measured(column)), Shape()
    problems: dict[str, int] = {}
    codes = [problems.setdefault(each, len(problems)) if isinstance(each, str) else -1 for each in found]
    sizes = [no_size if isinstance(each, str) else each for each in found]
    heights, widths, lengths = zip(*sizes) if sizes else ((), (), ())
    seconds = any(issubclass(kind, float) for kind in set(map(type, lengths)))
    index.meta["columns"][name] = {"problems": list(problems), "revision": REVISION}
    index.arrays[f"{name} sides"] = np.array([heights, widths], np.int32).T.copy()
    index.arrays[f"{name} length"] = np.array(lengths, np.float64 if seconds else np.int64)
    index.arrays[f"{name} problem"] = np.array(codes, np.int32)


@dataclass
class SizeColumn:
    """One shard's sizes, or many joined. `problems` says why a sample has none."""

    sides: Array
    lengths: Array
    problems: Problems

    @classmethod
    def read(cls, index: ShardIndex, column: Measure) -> SizeColumn:
        name = column_name(column)
        problems = Problems.coded(index.arrays[f"{name} problem"], index.meta["columns"][name]["problems"])
        return cls(index.arrays[f"{name} sides"].copy(), index.arrays[f"{name} length"].copy(), problems)

    @classmethod
    def join(cls, parts: Sequence[SizeColumn]) -> SizeColumn:
        problems = Problems.join((len(part.lengths), part.problems) for part in parts)
        return cls(np.concatenate([p.sides for p in parts]), np.concatenate([p.lengths for p in parts]), problems)

    def take(self, rows: Array) -> SizeColumn:
        return SizeColumn(self.sides[rows], self.lengths[rows], self.problems.take(rows))

    def in_unit(self, unit: Unit | None) -> SizeColumn:
        """With the stored numbers as counts or as seconds."""
        if unit is None or (self.lengths.dtype.kind == "f") == (unit == "seconds"):
            return self
        lengths = self.lengths.astype(np.float64 if unit == "seconds" else np.int64)
        odd = dict.fromkeys(np.flatnonzero(lengths != self.lengths).tolist(), NO_COUNT)
        return SizeColumn(self.sides, lengths, Problems.of({**odd, **self.problems}) if odd else self.problems)

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.sides[:, 0], self.sides[:, 1], self.lengths)


def read_column(index: ShardIndex, column: Column) -> Any:
    """A SizeColumn for a Measure, and Values for the others."""
    return SizeColumn.read(index, column) if isinstance(column, Measure) else column.read(index)


def join_column(parts: Sequence[Any]) -> Any:
    """One column from what `read_column` gave for each shard."""
    return parts[0].join(parts)
