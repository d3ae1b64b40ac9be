"""A column with one value a sample, as Python objects or, for SQL and manifests, as an Arrow array.

Each kind keeps the form in which it was stored until it is asked, so only `arrow()` needs pyarrow.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.extras import need
from ..core.shape import Array

_NONE = np.empty(0, np.int64)


class Problems(Mapping[int, str]):
    """Row `rows[i]` has the problem `texts[codes[i]]`. Kept as arrays, since no image has a length, say."""

    def __init__(self, rows: Array = _NONE, codes: Array = _NONE, texts: Sequence[str] = ()) -> None:
        self.rows, self.codes, self.texts = rows, codes, texts

    @classmethod
    def coded(cls, codes: Array, texts: Sequence[str]) -> Problems:
        """From a code for every row, which is -1 where there is no problem."""
        rows = np.flatnonzero(codes >= 0)
        return cls(rows, codes[rows], texts)

    @classmethod
    def join(cls, parts: Iterable[tuple[int, Problems]]) -> Problems:
        """From each part's number of rows and its problems."""
        rows, codes, start = [_NONE], [_NONE], 0
        texts: list[str] = []
        for count, part in parts:
            rows.append(part.rows + start)
            codes.append(part.codes + len(texts))
            texts += part.texts
            start += count
        return cls(np.concatenate(rows), np.concatenate(codes), texts)

    @classmethod
    def of(cls, problems: Mapping[int, str]) -> Problems:
        if isinstance(problems, Problems):
            return problems
        rows = sorted(problems)
        return cls(np.array(rows, np.int64), np.arange(len(rows)), [problems[row] for row in rows])

    def take(self, rows: Array) -> Problems:
        """Those of a column of just these rows."""
        if not len(self):
            return self
        at = self.rows.searchsorted(rows).clip(max=len(self) - 1)
        own = np.flatnonzero(self.rows[at] == rows)
        used, codes = np.unique(self.codes[at[own]], return_inverse=True)
        return Problems(own, codes, [self.texts[code] for code in used.tolist()])

    def all_codes(self, count: int) -> Array:
        """The form that `coded` takes."""
        codes = np.full(count, -1, np.int32)
        codes[self.rows] = self.codes
        return codes

    def __getitem__(self, row: int) -> str:
        at = self.rows.searchsorted(row)
        if at == len(self.rows) or self.rows[at] != row:
            raise KeyError(row)
        return self.texts[int(self.codes[at])]

    def __iter__(self) -> Iterator[int]:
        rows: list[int] = self.rows.tolist()
        return iter(rows)

    def __len__(self) -> int:
        return len(self.rows)


_SCALARS = {type(None), bool, int, float, str}


def pyarrow(part: str = "") -> Any:
    return need(f"pyarrow.{part}" if part else "pyarrow", "tables")


@dataclass
class Values:
    """A sample that lacks the value has None. `problems` says, by row, why a value could not be read."""

    problems: Problems = field(default_factory=Problems, kw_only=True)

    @staticmethod
    def join(parts: Sequence[Values]) -> Values:
        """One column of the rows of several."""
        return Chained(parts, problems=Problems.join((len(part), part.problems) for part in parts))

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __getitem__(self, row: int) -> Any:
        return self._list[row]

    def tolist(self) -> list[Any]:
        raise NotImplementedError

    def as_numbers(self) -> Array | None:
        """Whole numbers or floats, with 0 or NaN for None; None for a column of anything else."""
        values = self.tolist()
        kinds = set(map(type, values)) - {type(None)}
        with contextlib.suppress(OverflowError):
            if kinds <= {int, float}:
                return np.array([value or 0 for value in values], np.float64 if float in kinds else np.int64)
        return None

    def list_lengths(self) -> Array | None:
        """For a column that is known to hold lists, with 0 for None; else None."""
        return None

    def arrow(self) -> Any:
        """Values of no one Arrow type, such as numbers mixed with text, have the type JSON."""
        return typed(self.tolist())

    def is_blank(self) -> bool:
        """Whether no sample has a value."""
        return all(value is None for value in self.tolist())

    def text(self) -> Text:
        """For a column of strings."""
        return Text.of(self.tolist())

    def take(self, rows: Array) -> Values:
        """Some rows. The column is converted once, however many times this is called."""
        return _Taken(self, rows, problems=self.problems.take(rows))

    @functools.cached_property
    def _list(self) -> list[Any]:
        return self.tolist()

    @functools.cached_property
    def _array(self) -> Any:
        return whole_array(self.arrow())


@dataclass
class _Taken(Values):
    whole: Values
    rows: Array

    def __len__(self) -> int:
        return len(self.rows)

    def tolist(self) -> list[Any]:
        return list(map(self.whole._list.__getitem__, self.rows.tolist()))

    def arrow(self) -> Any:
        return self.whole._array.take(self.rows)


@dataclass
class Blank(Values):
    """No sample has a value."""

    rows: int

    def __len__(self) -> int:
        return self.rows

    def tolist(self) -> list[Any]:
        return [None] * self.rows

    def arrow(self) -> Any:
        return pyarrow().nulls(self.rows)

    def is_blank(self) -> bool:
        return True


@dataclass
class ListValues(Values):
    values: list[Any]

    def __len__(self) -> int:
        return len(self.values)

    def tolist(self) -> list[Any]:
        return list(self.values)


@dataclass
class Numbers(Values):
    numbers: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def tolist(self) -> list[Any]:
        return list(self.numbers.tolist())

    def arrow(self) -> Any:
        return pyarrow().array(np.ascontiguousarray(self.numbers), mask=self.unknown() if self.problems else None)

    def unknown(self) -> Array:
        """True for each row that has a problem."""
        return self.problems.all_codes(len(self)) >= 0

    def replaced(self, chosen: Array, other: Numbers) -> Numbers:
        """With the numbers and problems of `other` where `chosen` is true."""
        own, others = self.problems.all_codes(len(self)), other.problems.all_codes(len(self))
        codes = np.where(chosen, np.where(others < 0, -1, others + len(self.problems.texts)), own)
        problems = Problems.coded(codes, [*self.problems.texts, *other.problems.texts])
        return Numbers(np.where(chosen, other.numbers, self.numbers), problems=problems)


@dataclass
class JsonValues(Values):
    """A JSON list, as an index holds it. As text it passes between processes however deep it is nested."""

    document: bytes
    rows: int
    numbers: Array | None = None  # the same values, where the index has them as an array too

    def __len__(self) -> int:
        return self.rows

    def tolist(self) -> list[Any]:
        return list(json.loads(self.document))

    def arrow(self) -> Any:
        return super().arrow() if self.numbers is None else pyarrow().array(self.numbers, from_pandas=True)

    def as_numbers(self) -> Array | None:
        return super().as_numbers() if self.numbers is None else self.numbers

    def is_blank(self) -> bool:
        return len(self.document) == 6 * self.rows and self.document.count(b"null") == self.rows


@dataclass
class Text(Values):
    """Row i is the UTF-8 in `data[bounds[i]:bounds[i + 1]]`."""

    data: Array
    bounds: Array

    @classmethod
    def of(cls, strings: Iterable[str]) -> Text:
        encoded = [string.encode("utf-8", "surrogateescape") for string in strings]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)], dtype=np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def tolist(self, errors: str = "surrogateescape") -> list[Any]:
        data = self.data.tobytes()
        return [data[start:stop].decode("utf-8", errors) for start, stop in itertools.pairwise(self.bounds.tolist())]

    def arrow(self) -> Any:
        pa = pyarrow()
        array = pa.LargeStringArray.from_buffers(len(self), pa.py_buffer(self.bounds), pa.py_buffer(self.data))
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:  # a file's name need not be UTF-8, and Arrow's text must
            return pa.array(self.tolist("backslashreplace"), pa.large_string())
        return array

    def text(self) -> Text:
        return self


@dataclass
class Runs(Values):
    """Each of `values`, as many times in a row as `counts` says."""

    values: Sequence[Any]
    counts: Array

    def __len__(self) -> int:
        return int(self.counts.sum())

    def tolist(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(itertools.repeat, self.values, self.counts.tolist())))

    def arrow(self) -> Any:
        codes = np.arange(len(self.values), dtype=np.int32).repeat(self.counts)
        return typed(self.values).take(codes)


@dataclass
class ArrowValues(Values):
    array: Any

    def __len__(self) -> int:
        return len(self.array)

    def tolist(self) -> list[Any]:
        values: list[Any] = self.array.to_pylist()
        return [None if v is None else json.loads(v) for v in values] if is_json(self.array.type) else values

    def __getitem__(self, row: int) -> Any:
        return ArrowValues(self.array.slice(row, 1)).tolist()[0]

    def arrow(self) -> Any:
        return self.array

    def as_numbers(self) -> Array | None:
        types, kind = pyarrow().types, self.array.type
        if not (types.is_integer(kind) or types.is_floating(kind)):
            return super().as_numbers()
        numbers: Array = self.array.fill_null(0).to_numpy()
        return numbers.astype(np.int64 if types.is_integer(kind) else np.float64)

    def list_lengths(self) -> Array | None:
        types, kind = pyarrow().types, self.array.type
        listed = types.is_list(kind) or types.is_large_list(kind)
        return ArrowValues(pyarrow("compute").list_value_length(self.array)).as_numbers() if listed else None

    def is_blank(self) -> bool:
        return bool(self.array.null_count == len(self.array))

    def text(self) -> Text:
        array = whole_array(self.array.cast(pyarrow().large_string()))
        _, bounds, data = array.buffers()
        return Text(
            np.frombuffer(data or b"", np.uint8), np.frombuffer(bounds, np.int64, len(array) + 1, 8 * array.offset)
        )


@dataclass
class Chained(Values):
    parts: Sequence[Values]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def tolist(self) -> list[Any]:
        return [value for part in self.parts for value in part.tolist()]

    def arrow(self) -> Any:
        pa, arrays = pyarrow(), [part.arrow() for part in self.parts]
        kind = common_type({array.type for array in arrays})
        return pa.chunked_array([chunk for a in arrays for chunk in pa.chunked_array(as_type(a, kind)).chunks], kind)

    def as_numbers(self) -> Array | None:
        parts = [numbers for part in self.parts if (numbers := part.as_numbers()) is not None]
        return np.concatenate(parts) if len(parts) == len(self.parts) else None

    def is_blank(self) -> bool:
        return all(part.is_blank() for part in self.parts)

    def text(self) -> Text:
        parts = [part.text() for part in self.parts]
        data = [np.empty(0, np.uint8), *(part.data[part.bounds[0] : part.bounds[-1]] for part in parts)]
        lengths = np.concatenate([[0], *(np.diff(part.bounds) for part in parts)])
        return Text(np.concatenate(data), lengths.cumsum())


def whole_array(array: Any) -> Any:
    """One Arrow array, from one that may be in chunks."""
    return pyarrow().chunked_array(array).combine_chunks()


def is_json(kind: Any) -> bool:
    return isinstance(kind, pyarrow().JsonType)


def common_type(kinds: Iterable[Any]) -> Any:
    """The Arrow type that holds values of all these: float for int and float, and JSON where there is none."""
    pa = pyarrow()
    schemas = [pa.schema([("value", kind)]) for kind in (pa.null(), *kinds)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.json_()


def as_type(array: Any, kind: Any) -> Any:
    """`kind` is from `common_type`."""
    if array.type == kind:
        return array
    return _as_json(array.to_pylist()) if is_json(kind) else array.cast(kind, safe=False)


def typed(values: Sequence[Any]) -> Any:
    pa, kinds = pyarrow(), set(map(type, values)) - {type(None)}
    if kinds == {list}:
        kinds = set(map(type, itertools.chain.from_iterable(filter(None, values)))) - {type(None)}
    # Left to itself, Arrow would fill in a dict's missing keys, and make 1.0 of True.
    if kinds <= _SCALARS and (len(kinds) < 2 or kinds == {int, float}):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    return _as_json(values)


def _as_json(values: Sequence[Any]) -> Any:
    pa = pyarrow()
    return pa.array([None if value is None else json.dumps(value, default=str) for value in values], pa.json_())
