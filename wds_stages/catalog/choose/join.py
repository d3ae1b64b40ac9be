"""Samples with the columns of a table's row, found by key."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.checks import one_of
from ...core.shape import Array, Shape
from ...media.kinds import ARRAY, BY_ENDING, extension
from ...sizing.measure import Measure
from ..columns import KEYS, Column, SizeColumn
from ..source import Block, Cut, Request, Source, Wrapper
from ..values import ArrowValues, Problems, Values, pyarrow
from .table.lookup import Table

MISSING = ("error", "drop", "none")


def joined(
    source: Source, table: Any, *, on: str | Sequence[str], to: str | Sequence[str] = "key", missing: str
) -> Source:
    one_of("missing", missing, MISSING)
    one_of("to", to, ("key",))
    if not isinstance(on, str):
        raise TypeError(f"on must be the name of the table's column of keys, not {on!r}")
    found = Table(table, on, source.leaves()[0].source.shards.options)
    return source.wrapped(lambda inner: Joined(inner, found, missing))


class Joined(Wrapper):
    def __init__(self, inner: Source, table: Table, missing: str) -> None:
        super().__init__(inner)
        self._table, self._missing = table, missing
        self._documents = [name for name in table.columns if extension(name) == "json"]
        self._last: tuple[Cut, Array] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def key(self) -> Any:
        inner = self.inner.key()
        return None if inner is None else [inner, "join", self._table.digest, self._missing]

    def sizes_key(self, measure: Measure | None) -> Any:
        return measure.column if measure and self._changes(measure) else self.inner.sizes_key(measure)

    @property
    def joined(self) -> Sequence[str]:
        return [*self._table.columns, *self.inner.joined]

    def extent(self, request: Request) -> int:
        return self.inner.extent(self._inner_request(request))

    def block(self, cut: Cut, request: Request) -> Block:
        block = self.inner.block(cut, inner := self._inner_request(request))
        if request.measure and inner.measure is None:
            column = self._sizes(cut, request.measure).in_unit(request.measure.unit)
            block = Block(replace(block.population, sizes=column.sizes), {**column.problems, **block.problems})
        if self._missing == "none" and self._table.tried:
            return block
        members = block.population.rows(np.arange(len(block.population)))
        found = self._places(cut)[members] >= 0
        if len(members) and not self._table.tried:
            self._table.tried = True
            # A short table, such as one of bad samples, may well have no row for a block.
            if not found.any() and self._missing != "error" and self._table.rows > 1 + 10 * (cut.of - 1):
                self._warn_of_strangers(cut, int(members[0]), len(members))
        if found.all() or self._missing == "none":
            return block
        if self._missing == "drop":
            return block.keeping(members[found], {})
        return block.keeping(members, dict.fromkeys(members[~found].tolist(), self._absence()))

    def columns(self, cut: Cut, columns: Sequence[Column]) -> list[Any]:
        own = {at: self._sizes(cut, c) for at, c in enumerate(columns) if isinstance(c, Measure) and self._changes(c)}
        rest = [column for at, column in enumerate(columns) if at not in own]
        stored = iter(self.inner.columns(cut, rest) if rest else ())
        return [own[at] if at in own else next(stored) for at in range(len(columns))]

    def joined_column(self, cut: Cut, name: str) -> Values:
        if name not in self._table.columns:
            return self.inner.joined_column(cut, name)
        places = self._places(cut)
        # A filter must not take a row that is missing for one that fails it.
        codes = np.where(places < 0, 0, -1) if self._missing == "error" else places[:0]
        return ArrowValues(self._table.column(name, places), problems=Problems.coded(codes, [self._absence()]))

    def complete(self, numbers: Array, samples: list[Any]) -> None:
        self.inner.complete(numbers, samples)
        read = [sample for sample in samples if isinstance(sample, dict)]
        for sample, row in zip(read, self._table.records([sample["__key__"] for sample in read])):
            sample.update(row or dict.fromkeys(self._table.columns))
            for name in self._documents:  # as a shard would hold it, for `.decode()` to parse
                if isinstance(sample[name], str):
                    sample[name] = sample[name].encode()

    def _places(self, cut: Cut) -> Array:
        if (last := self._last) is None or last[0] != cut:
            last = self._last = cut, self._table.find(self.inner.columns(cut, [KEYS])[0].text())
        return last[1]

    def _warn_of_strangers(self, cut: Cut, row: int, count: int) -> None:
        """Keys that lost their zeros, or gained an ending, would otherwise match nothing without a word."""
        (key,) = self.inner.columns(cut, [KEYS])[0].take(np.array([row]))
        warnings.warn(
            f"table {self._table.name} has a row for none of the first {count:,} samples looked up: its first key is "
            f"{self._table.first_key()!r}, and theirs is {key!r}. Keys must match as text; check on=",
            stacklevel=1,
        )

    def _absence(self) -> str:
        return (
            f"has no row in table {self._table.name}, whose first key is {self._table.first_key()!r}; add one, "
            "or give join() missing='drop' or 'none'"
        )

    def _changes(self, measure: Measure) -> bool:
        return depends_on(measure, self._table.columns)

    def _inner_request(self, request: Request) -> Request:
        return replace(request, measure=None) if request.measure and self._changes(request.measure) else request

    def _sizes(self, cut: Cut, measure: Measure) -> SizeColumn:
        paths = plain_paths(measure, self.joined)
        arrays = {axis: self.joined_column(cut, name).arrow() for axis, name in paths.items()}
        if (column := sizes_from(arrays, paths)) is not None:
            return column

        stored = replace(measure, unit=None)

        def completed(sample: dict[str, Any]) -> Any:
            self.complete(np.zeros(1, np.int64), [sample])
            return stored(sample)

        # The index may keep these sizes for as long as the table stays the same.
        name = None if measure.column is None else f"{measure.column} with {self._table.digest}"
        found: SizeColumn = self.inner.columns(cut, [Measure(completed, measure.measures, size_id=name)])[0]
        return found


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
        seconds = axis == "length" and types.is_floating(array.type)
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
