"""Columns: one value for each stored sample, which an index keeps under the column's id."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import torch

from ..compat.indexes import has_misread_lengths
from ..core.errors import NOT_THE_SAMPLE, Problem, SetupError, ShardError
from ..core.file_slice import Encoded
from ..core.nesting import deeper_than
from ..core.shape import Array, Shape, Sizes
from ..media.kinds import BY_ENDING, REVISION, extension
from ..media.paths import json_value
from ..sizing.measure import NO_COUNT, Measure, Unit
from .tar.index import ShardIndex
from .values import Blank, JsonValues, Problems, Text, Values

# Python's parser takes one of 1,000 stack frames a level, and must be able to read the column back from anywhere.
_DEEPEST = 700
Gives: TypeAlias = Literal["values", "sizes", "keys", "records"]


class Column(Protocol):
    """A subclass needs an `id` and a `__call__`. `Measure`, which lies in a layer below, has the same members."""

    @property
    def id(self) -> str | None:
        """The name under which indexes and manifests keep it; None if they must not."""

    def __call__(self, sample: dict[str, Any]) -> Any:
        """The value of a stored sample, whose fields are read where they are sliced. An error is for the handler."""

    @property
    def gives(self) -> Gives:
        """Values that JSON can hold, unless it says otherwise. It is read back as Values, or sizes as a SizeColumn."""
        return "values"

    @property
    def part(self) -> str | None:
        """Of records, the entry that is read. They are all made together."""
        return None

    @property
    def is_function(self) -> bool:
        """Whether it runs the user's code, which gets fields as bytes and may be slow enough to need all cores."""
        return False

    @property
    def description(self) -> dict[str, Any]:
        """What a manifest says that it was made from."""
        return {"id": self.id}

    def accepts(self, kept: Mapping[str, Any], fields: Collection[str]) -> bool:
        """Whether what an index noted when it made the column still serves, in a shard with these fields."""
        return True

    def by_names(self, names: Collection[str]) -> tuple[str, Callable[[Encoded], Any]] | str | None:
        """A short cut for samples with these fields: the one that is read and what reads it, or why none can be."""
        return None

    def stands_for(self, fields: Collection[str]) -> Column:
        """The simplest column that has the same values, in shards with these fields."""
        return self

    def plainest(self, fields: Collection[str], always: Collection[str] = ()) -> Column:
        """One column for all that are known to have the same values. No sample lacks the fields in `always`."""
        return self


@dataclass(frozen=True)
class JsonField(Column):
    """A path such as "meta.score", looked for in the field "json" and then among the fields, as "cls" is.

    A field that is not JSON gives its text, and media gives True.
    """

    path: str
    in_json: bool = True  # False where a join has replaced the field "json"

    @property
    def id(self) -> str:
        return f"json {self.path}" if self.in_json else f"field {self.path}"

    @property
    def description(self) -> dict[str, Any]:
        return {"field": self.path}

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
                raise Problem(f"has a field {damaged[0]!r} that is not JSON, or is nested too deep; fix or remove it")
        if deeper_than(value, _DEEPEST):
            raise Problem(f"has JSON nested over {_DEEPEST} deep at {self.path!r}; fix or remove it")
        return value


@dataclass(frozen=True)
class Keys(Column):
    """The samples' keys, which every index has."""

    id, gives = "keys", "keys"

    def __call__(self, sample: dict[str, Any]) -> Any:
        return sample["__key__"]


@dataclass(frozen=True)
class Computed(Column):
    """The dicts that a user's function returns. With no `part`, it is read for its problems alone.

    `function` is None where the values must have been kept already, as in a worker.
    """

    function: Callable[[Any], Any] | None = field(compare=False)
    name: str  # the user's id
    added: str | None = None  # settles the fields that joins and earlier functions have added to the samples
    part: str | None = None
    retries: bool = field(default=False, compare=False)  # in a shard where the function failed on every sample

    gives, is_function = "records", True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": None}

    @property
    def id(self) -> str:
        return f"computed {json.dumps(self.name)}" + (f" with {self.added}" if self.added else "")

    @property
    def description(self) -> dict[str, Any]:
        return {"computed": self.name, "part": self.part}

    def accepts(self, kept: Mapping[str, Any], fields: Collection[str]) -> bool:
        return bool(kept["names"] or not (self.retries and kept["problems"]))

    def __call__(self, sample: dict[str, Any]) -> dict[str, str]:
        """Each value as JSON."""
        if self.function is None:
            raise SetupError(
                f"the columns computed under the id {self.name!r} are not kept for shard {sample['__url__']} as it is "
                "now; start the run again, or pass --compute and --id to `wds-stages index`"
            )
        try:
            record = self.function(sample)
        except (*NOT_THE_SAMPLE, ShardError):
            raise
        except Exception as error:
            raise Problem(
                f"failed in the function computed as {self.name!r} ({type(error).__name__}: {error}); fix the "
                "sample, or fix the function and give it a new id"
            ) from error
        try:
            if not (isinstance(record, Mapping) and all(isinstance(n, str) and n and n[:2] != "__" for n in record)):
                raise TypeError(f"it returned {str(record)[:100]}")
            return {name: json.dumps(value, default=listed) for name, value in record.items()}
        except (TypeError, ValueError, RecursionError) as error:
            raise SetupError(
                "compute's function must return a dict from column names to numbers, text, lists or arrays, as in "
                f"{{'tokens': 12}}, but for sample {sample['__key__']} in {sample['__url__']} {error}"
            ) from None


def listed(value: Any) -> Any:
    """An array or a tensor as JSON can hold it."""
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


KEYS = Keys()
# What `wds-stages write` and `index` leave ready: the sizes that the built-in buckets ask for by default.
DEFAULT_COLUMNS = (Measure(measures="picture"), Measure(measures="length"))


def label(column: Column) -> str:
    """The name of a column's arrays in an index, and of its entry in a manifest."""
    return _of_part(column.id or "size function", column.part)


def _of_part(id: str, part: str | None) -> str:
    return id if part is None else f"{id} / {part}"


@dataclass
class SizeColumn:
    """One shard's sizes, or many joined. `problems` says why a sample has none."""

    sides: Array
    lengths: Array
    problems: Problems

    @classmethod
    def read(cls, index: ShardIndex, column: Column) -> SizeColumn:
        name = label(column)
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


def has_column(index: ShardIndex, column: Column) -> bool:
    """Whether the index keeps the column, and not from a probe that has since been corrected."""
    if (kept := index.meta["columns"].get(column.id)) is None:
        return column.gives == "keys"
    return column.accepts(kept, index.meta["fields"]) and not has_misread_lengths(index.arrays, kept, column)


def keep_column(index: ShardIndex, column: Column, values: list[Any], problems: Mapping[int, str]) -> dict[str, Any]:
    """Puts a value for each sample (None where it has a problem) in the index. Gives what is noted of them."""
    name = column.id or label(column)
    kept: dict[str, Any] = _KEEPERS[column.gives](index.arrays, name, values, problems)
    index.meta["columns"][name] = kept
    return kept


def read_column(index: ShardIndex, column: Column) -> Any:
    """A copy, since a view would hold the index's file open."""
    return _READERS[column.gives](index, column)


def join_column(parts: Sequence[Any]) -> Any:
    """One column from what `read_column` gave for each shard."""
    return parts[0].join(parts)


def _coded(count: int, problems: Mapping[int, str]) -> tuple[Array, list[str]]:
    texts: dict[str, int] = {}
    codes = np.full(count, -1, np.int32)
    codes[list(problems)] = [texts.setdefault(text, len(texts)) for text in problems.values()]
    return codes, list(texts)


def _keep_sizes(arrays: dict[str, Array], name: str, sizes: list[Any], problems: Mapping[int, str]) -> Any:
    no_size = Shape()
    heights, widths, lengths = zip(*[size or no_size for size in sizes]) if sizes else ((), (), ())
    seconds = any(issubclass(kind, float) for kind in set(map(type, lengths)))
    arrays[f"{name} sides"] = np.array([heights, widths], np.int32).T.copy()
    arrays[f"{name} length"] = np.array(lengths, np.float64 if seconds else np.int64)
    arrays[f"{name} problem"], texts = _coded(len(sizes), problems)
    return {"problems": texts, "revision": REVISION}


def _keep_values(arrays: dict[str, Array], name: str, values: list[Any], problems: Mapping[int, str]) -> Any:
    arrays[name] = np.frombuffer(json.dumps(values).encode(), np.uint8)
    _keep_numbers(arrays, name, values)
    return {"problems": {str(row): text for row, text in problems.items()}}


def _keep_numbers(arrays: dict[str, Array], name: str, values: list[Any]) -> None:
    """Whole numbers, or floats with NaN for None. Parsing them from the text would be most of a filter's time."""
    kinds = set(map(type, values))
    with contextlib.suppress(OverflowError):
        if kinds == {int}:
            arrays[f"numbers of {name}"] = np.array(values, np.int64)
        elif float in kinds and kinds <= {float, int, type(None)}:
            arrays[f"numbers of {name}"] = np.array(values, np.float64)


def _keep_records(arrays: dict[str, Array], id: str, records: list[Any], problems: Mapping[int, str]) -> Any:
    """Each entry as values are kept, with the place at which each sample's begins."""
    names = list(dict.fromkeys(name for record in records for name in record or ()))
    for name in names:
        texts = [record.get(name, "null") if record else "null" for record in records]
        document, own = f"[{', '.join(texts)}]".encode(), _of_part(id, name)
        arrays[own] = np.frombuffer(document, np.uint8)
        arrays[f"bounds of {own}"] = np.cumsum([1, *(len(text) + 2 for text in texts)], dtype=np.int64)
        if not any(text[0] in '[{"' for text in texts):
            _keep_numbers(arrays, own, json.loads(document))
    arrays[id], texts = _coded(len(records), problems)
    return {"problems": texts, "names": names}


def _json_values(index: ShardIndex, name: str, problems: Problems) -> JsonValues:
    numbers = index.arrays.get(f"numbers of {name}")
    numbers = numbers.copy() if numbers is not None and numbers.shape == (len(index),) else None
    return JsonValues(index.arrays[name].tobytes(), len(index), numbers, problems=problems)


def _read_values(index: ShardIndex, column: Column) -> JsonValues:
    found = index.meta["columns"][label(column)].get("problems", {})
    problems = Problems(np.array([*map(int, found)], np.int64), np.arange(len(found)), [*found.values()])
    return _json_values(index, label(column), problems)


def _read_records(index: ShardIndex, column: Column) -> Values:
    kept = index.meta["columns"][column.id]
    problems = Problems.coded(index.arrays[str(column.id)], kept["problems"])
    if column.part in kept["names"]:
        return _json_values(index, label(column), problems)
    return Blank(len(index), problems=problems)


def records_at(index: ShardIndex, column: Column, positions: Sequence[int]) -> list[dict[str, Any]]:
    """A few samples' records, with no more read than that."""
    records: list[dict[str, Any]] = [{} for _ in positions]
    for name in index.meta["columns"][column.id]["names"]:
        own = _of_part(str(column.id), name)
        document, bounds = index.arrays[own].data, index.arrays[f"bounds of {own}"].data
        for record, at in zip(records, positions):
            record[name] = json.loads(str(document[bounds[at] : bounds[at + 1] - 2], "ascii"))
    return records


def _read_keys(index: ShardIndex, column: Column) -> Text:
    return Text(index.arrays["keys"].copy(), index.arrays["key_bounds"].astype(np.int64))


_KEEPERS = {"values": _keep_values, "sizes": _keep_sizes, "records": _keep_records}
_READERS = {"values": _read_values, "sizes": SizeColumn.read, "records": _read_records, "keys": _read_keys}
