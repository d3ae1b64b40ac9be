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
from ...core.shape import Array
from ...media.kinds import extension
from ...media.paths import json_value
from ...storage.files import digest
from ..columns import JsonField
from ..source import Block, Cut, Request, Source
from ..values import ArrowValues, Problems, Text, Values
from .adding import Adding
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


class Joined(Adding):
    def __init__(self, inner: Source, matcher: _Matcher, missing: str) -> None:
        super().__init__(inner)
        self._matcher, self._table, self._missing = matcher, matcher.table, missing
        self.names = self._table.columns
        self._documents = [name for name in self._table.columns if extension(name) == "json"]
        self._request = Request.bare()  # of the block last given, whose rows the columns must match
        self._last: _Found | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def key(self) -> Any:
        inner = self.inner.key()
        return None if inner is None else [inner, "join", self.identity, self._missing]

    @property
    def identity(self) -> str:
        """With `to=url`, which rows the samples get depends on where their shards lie."""
        to = self._table.match.to
        return digest(self._table.digest, to, shown(self.shards.url(0)) if SHARD in to else None)

    def block(self, cut: Cut, request: Request) -> Block:
        rows = BlockColumns(self.inner, cut, inner := self._inner_request(request))
        block, members, self._request = rows.block, rows.members, replace(Request.bare(), measure=inner.measure)
        self._matcher.check()
        plain = self._missing == "none" and self._table.tried and self._table.match.to == (KEY,)
        found = None if plain else self._found(cut, rows)
        block = self._sized(block, cut, request)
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

    def reading(self, used: Collection[str] | None, measured: Collection[str] | None) -> Source:
        """It may need any of the other fields to find a sample's row."""
        return super().reading(used, None)

    def add(self, numbers: Array, samples: list[Any]) -> None:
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
