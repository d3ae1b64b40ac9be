"""Samples with the columns of a table's row, found by their keys or by any of their columns."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...core.checks import one_of
from ...core.errors import Problem
from ...core.naming import shown
from ...core.shape import Array, Shape
from ...media.kinds import NAMED, extension
from ...media.paths import json_value
from ...sizing.measure import Measure
from ...storage.files import digest
from ..columns import Column, JsonField, SizeColumn
from ..source import Block, Cut, Request, Source, Wrapper
from ..values import ArrowValues, Problems, Text, Values, pyarrow
from .block_columns import BlockColumns, path_into
from .table.lookup import Table
from .table.match import KEY, SHARD, Match, combined, combined_values, readable, sample_value, sample_values
from .table.owners import refuse_shared_rows
from .vocabulary import Vocabulary

MISSING = ("error", "drop", "none")


def joined(
    source: Source, table: Any, *, on: str | Sequence[str], to: str | Sequence[str] = KEY, missing: str
) -> Source:
    one_of("missing", missing, MISSING)
    found = Table(table, Match.of(on, to), source.leaves()[0].source.shards.options)
    matcher = _Matcher(found, source)
    return source.wrapped(lambda inner: Joined(inner, matcher, missing))


class _Matcher:
    """Gives samples the texts by which their rows are found. One serves all the parts of a mix."""

    def __init__(self, table: Table, source: Source) -> None:
        self.table, self._to, self._vocabulary = table, table.match.to, Vocabulary(source)
        self._unchecked = [leaf.source for leaf in source.leaves()]

    def check(self) -> None:
        if sources := self._unchecked:
            refuse_shared_rows(self.table, sources, lambda rows: self.of_block(rows)[0])
            self._unchecked = []

    def of_block(self, rows: BlockColumns) -> tuple[Text, dict[int, str]]:
        """For every row, with the reasons why some could not be read."""
        columns = [rows.built_in(name) if name in (KEY, SHARD) else rows.fields([name])[0] for name in self._to]
        for name, values in zip(self._to, columns):
            if name not in (KEY, SHARD) and values.is_blank() and not self._vocabulary.has(name):
                advice = self._vocabulary.advice(name, (KEY, SHARD))
                raise ValueError(f"join's to= names the unknown field {name!r}; {advice}")
        texts = combined([sample_values(values, name, self.table.shards) for name, values in zip(self._to, columns)])
        return ArrowValues(texts).text(), {row: text for values in columns for row, text in values.problems.items()}

    def of_sample(self, sample: dict[str, Any], joined: Sequence[str]) -> str:
        """The same for one that has been read. `joined` are the fields that it got from earlier joins."""
        if self._to == (KEY,) and sample["__key__"][:1] != ".":
            return str(sample["__key__"])
        return combined_values([sample_value(_value(sample, n, joined), n, self.table.shards) for n in self._to])


def _value(sample: dict[str, Any], name: str, joined: Sequence[str]) -> Any:
    """What `BlockColumns` has for a sample under this name."""
    if name in (KEY, SHARD):
        return sample[f"__{name}__"]
    if name in joined:
        return sample[name]
    if inside := path_into(joined, name):
        document = sample[inside[0]]
        value = json_value({inside[0]: document.encode() if isinstance(document, str) else document}, inside[1], {})
        if value is not None or inside[1] == name:
            return value
    with contextlib.suppress(Problem):  # the handler was told when it was planned
        return JsonField(name.removeprefix("json."), "json" not in joined)(sample)


class _Found(NamedTuple):
    cut: Cut
    request: Request
    texts: Text
    places: Array
    problems: Mapping[int, str]


class Joined(Wrapper):
    def __init__(self, inner: Source, matcher: _Matcher, missing: str) -> None:
        super().__init__(inner)
        self._matcher, self._table, self._missing = matcher, matcher.table, missing
        self._documents = [name for name in self._table.columns if extension(name) == "json"]
        self._request = Request.bare()  # of the block last given, whose rows the columns must match
        self._last: _Found | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def key(self) -> Any:
        inner = self.inner.key()
        return None if inner is None else [inner, "join", self._identity, self._missing]

    @property
    def _identity(self) -> str:
        """With `to=url`, which rows the samples get depends on where their shards lie."""
        to = self._table.match.to
        return digest(self._table.digest, to, shown(self.shards.url(0)) if SHARD in to else None)

    def sizes_key(self, measure: Measure | None) -> Any:
        return measure.column if measure and self._changes(measure) else self.inner.sizes_key(measure)

    @property
    def joined(self) -> Sequence[str]:
        return [*self._table.columns, *self.inner.joined]

    def extent(self, request: Request) -> int:
        return self.inner.extent(self._inner_request(request))

    def block(self, cut: Cut, request: Request) -> Block:
        rows = BlockColumns(self.inner, cut, inner := self._inner_request(request))
        block, members, self._request = rows.block, rows.members, replace(Request.bare(), measure=inner.measure)
        self._matcher.check()
        plain = self._missing == "none" and self._table.tried and self._table.match.to == (KEY,)
        found = None if plain else self._found(cut, rows)
        if request.measure and inner.measure is None:
            column = self._sizes(cut, request.measure).in_unit(request.measure.unit)
            block = Block(replace(block.population, sizes=column.sizes), {**column.problems, **block.problems})
        if found is None:
            return block
        has_row = found.places[members] >= 0
        if len(members) and not self._table.tried:
            self._table.tried = True
            # A short table, such as one of bad samples, may well have no row for a block.
            if not has_row.any() and self._missing != "error" and self._table.rows > 1 + 10 * (cut.of - 1):
                warnings.warn(
                    f"table {self._table.name} has a row for none of the first {len(members):,} samples looked up: "
                    + self._mismatch(found, int(members[0])),
                    stacklevel=1,
                )
        if has_row.all():
            return block
        if self._missing == "error":
            absent = dict.fromkeys(members[~has_row].tolist(), self._absence(found))
            return block.keeping(members, absent | dict(found.problems))
        kept = has_row | np.isin(members, [*found.problems]) | (self._missing == "none")
        return block.keeping(members[kept], found.problems)

    def columns(self, cut: Cut, columns: Sequence[Column]) -> list[Any]:
        own = {at: self._sizes(cut, c) for at, c in enumerate(columns) if isinstance(c, Measure) and self._changes(c)}
        rest = [column for at, column in enumerate(columns) if at not in own]
        stored = iter(self.inner.columns(cut, rest) if rest else ())
        return [own[at] if at in own else next(stored) for at in range(len(columns))]

    def joined_column(self, cut: Cut, name: str) -> Values:
        if name not in self._table.columns:
            return self.inner.joined_column(cut, name)
        found = self._found(cut)
        # A filter must not take a row that is missing for one that fails it.
        absent = (found.places < 0) & (self._missing == "error")
        problems = Problems.coded(absent - 1, [self._absence(found)] if absent.any() else [])
        if found.problems:
            problems = Problems.of({**problems, **found.problems})
        return ArrowValues(self._table.column(name, found.places), problems=problems)

    def complete(self, numbers: Array, samples: list[Any]) -> None:
        self.inner.complete(numbers, samples)
        read, earlier = [sample for sample in samples if isinstance(sample, dict)], self.inner.joined
        for sample, row in zip(read, self._table.records([self._matcher.of_sample(each, earlier) for each in read])):
            sample.update(row or dict.fromkeys(self._table.columns))
            for name in self._documents:  # as a shard would hold it, for `.decode()` to parse
                if isinstance(sample[name], str):
                    sample[name] = sample[name].encode()

    def _found(self, cut: Cut, rows: BlockColumns | None = None) -> _Found:
        if (last := self._last) is None or last[:2] != (cut, self._request):
            texts, problems = self._matcher.of_block(rows or BlockColumns(self.inner, cut, self._request))
            last = self._last = _Found(cut, self._request, texts, self._table.find(texts), problems)
        return last

    def _mismatch(self, found: _Found, row: int) -> str:
        """Keys that lost their zeros, or are another field's values, match nothing."""
        (text,), (on, to) = ArrowValues(found.texts.arrow()[row:][:1]), self._table.match
        return (
            f"its first key is {self._table.first_key()}, and theirs is {readable(text)}. Its {' and '.join(on)} "
            f"must match their {' and '.join(to)} as text; check on=, or name another of their fields with to="
        )

    def _absence(self, found: _Found) -> str:
        if (found.places >= 0).any():
            return f"has no row in table {self._table.name}; add one, or give join() missing='drop' or 'none'"
        return f"has no row in table {self._table.name}, nor has any sample near it: {self._mismatch(found, 0)}"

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
        name = None if measure.column is None else f"{measure.column} with {self._identity}"
        found: SizeColumn = self.inner.columns(cut, [Measure(completed, measure.measures, size_id=name)])[0]
        return found


def depends_on(measure: Measure, columns: Collection[str]) -> bool:
    """Whether a sample's size may differ once it has these fields."""
    if callable(measure.spec):
        return True
    named = _named(measure)
    if not named and any(extension(name) in NAMED for name in columns):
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
