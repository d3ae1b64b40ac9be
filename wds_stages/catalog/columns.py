"""Values that an index keeps for each sample: its key, its size, or a field of its JSON."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ..core.shape import Array, Shape, Sizes
from ..media.kinds import BY_ENDING, NOT_MEDIA, REVISION, extension
from ..media.measure import Measure
from .index import ShardIndex
from .json_field import JsonField as JsonField
from .measuring import StoredSamples
from .problems import Problems
from .values import Text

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

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.sides[:, 0], self.sides[:, 1], self.lengths)


def read_column(index: ShardIndex, column: Column) -> Any:
    """A SizeColumn for a Measure, and Values for the others."""
    return SizeColumn.read(index, column) if isinstance(column, Measure) else column.read(index)


def join_column(parts: Sequence[Any]) -> Any:
    """One column from what `read_column` gave for each shard."""
    return parts[0].join(parts)
