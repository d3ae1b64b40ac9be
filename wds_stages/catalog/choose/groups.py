"""A source for each value of a field. Together they cost about as much as the source that they divide."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...core.naming import sample_name
from ...core.shape import Array, Sizes
from ...plans.course import Tally
from ...plans.population import BLOCK_SIZE, Population
from ...sizing.measure import Measure
from ..columns import Column, join_column, label
from ..counts import Tallies
from ..source import Block, Cut, Request, Source, Wrapper
from ..values import Problems, Values
from .block_columns import BlockColumns, stored_columns
from .vocabulary import Vocabulary

MOST_GROUPS = 100_000
_HELD, _BLOCKS_OF_COLUMNS = 4 * BLOCK_SIZE, 4
_NO_ROWS = np.empty(0, np.int64)


class _Members(NamedTuple):
    """A group's samples in one block of its source."""

    rows: Array = _NO_ROWS
    numbers: Array = _NO_ROWS
    sizes: Sizes | None = None
    problems: Problems = Problems()


class GroupTable:
    """Shared by a source's groups, which a mix asks for the same block in turn."""

    def __init__(self, source: Source, field: str, block_size: int) -> None:
        self.source, self.field = source, field
        self.blocks = len(source.cuts(block_size))
        source.check(stored_columns(source, [field]))
        self._last: tuple[Cut, Measure | None, dict[Any, _Members]] | None = None
        self._columns: dict[Cut, dict[Any, Any]] = {}
        # A mix passes over a rare group many times in one block, so the rarest are held whole.
        self._rare: set[Any] = set()
        self._held: dict[Cut, tuple[Measure | None, dict[Any, _Members]]] = {}
        self.counts = self._counted(source.cuts(block_size))
        values = sorted(self.counts, key=self.counts.__getitem__)
        self._rare = set(values[: np.cumsum([self.counts[value] for value in values]).searchsorted(_HELD, "right")])
        self._held.clear()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None, "_held": {}, "_columns": {}}

    def piece(self, cut: Cut, request: Request, value: Any) -> _Members:
        if value in self._rare and (held := self._held.get(cut)) and held[0] == request.measure:
            return held[1].get(value, _Members())
        return self._pieces(cut, request).get(value, _Members())

    def column(self, cut: Cut, name: Any, read: Callable[[Cut], Any]) -> Any:
        """A column of the source, which is read once for all the groups."""
        read_before = self._columns.pop(cut, {})
        most = max(_BLOCKS_OF_COLUMNS, cut.of * _HELD // int(self.source.shards.starts[-1]))
        self._columns = dict([*self._columns.items(), (cut, read_before)][-most:])
        if name not in read_before:
            read_before[name] = read(cut)
        return read_before[name]

    def _pieces(self, cut: Cut, request: Request) -> dict[Any, _Members]:
        if (last := self._last) is None or last[:2] != (cut, request.measure):
            last = self._last = cut, request.measure, self._divided(BlockColumns(self.source, cut, request))
            self._held[cut] = request.measure, {value: own for value, own in last[2].items() if value in self._rare}
        return last[2]

    def _divided(self, rows: BlockColumns) -> dict[Any, _Members]:
        values = rows[self.field]
        listed, population = values.tolist(), rows.block.population
        for row in values.problems:
            listed[row] = None
        own = listed if len(rows.members) == len(listed) else list(map(listed.__getitem__, rows.members.tolist()))
        try:
            distinct = dict.fromkeys(own)
        except TypeError:
            row = next(row for row in rows.members.tolist() if isinstance(listed[row], (list, dict)))
            part = next(iter(listed[row]), "name") if isinstance(listed[row], dict) else 0
            raise ValueError(
                f"group_by({self.field!r}) needs one value a sample, but sample {sample_name(*rows.key_and_url(row))} "
                f"has {str(listed[row])[:100]}; name a part of it, as in '{self.field}.{part}'"
            ) from None
        codes: dict[Any, int] = {}
        code_of = {value: codes.setdefault(value if value == value else None, len(codes)) for value in distinct}
        self._limit(len(codes))
        labels = np.fromiter(map(code_of.__getitem__, own), np.min_scalar_type(len(codes)), len(own))
        by_value = map(np.copy, np.split(rows.members[labels.argsort(kind="stable")], np.bincount(labels).cumsum()))
        problems, sizes = Problems.of({**rows.block.problems, **values.problems}), population.sizes
        return {
            value: _Members(each, population.stored(each), sizes and sizes.take(each), problems.take(each))
            for value, each in zip(codes, by_value)
        }

    def _limit(self, groups: int) -> None:
        if groups > MOST_GROUPS:
            raise ValueError(f"group_by({self.field!r}) makes over {MOST_GROUPS:,} groups; name a coarser field")

    def _counted(self, cuts: Sequence[Cut]) -> dict[Any, int]:
        """For several blocks it takes a pass over them all, which is shared and kept like a plan's counts."""

        def counts_in(number: int) -> list[tuple[Any, int]]:
            return [(value, len(piece.rows)) for value, piece in self._pieces(cuts[number], Request.bare()).items()]

        def as_tally(number: int) -> Tally:
            return {"json": np.frombuffer(json.dumps(counts_in(number), default=_unkept).encode(), np.uint8)}

        blocks: Iterable[Any] = map(counts_in, range(len(cuts)))
        if len(cuts) > 1 and (key := self.source.key()) is not None:
            kept = Tallies([key, "groups", self.field, len(cuts)], len(cuts), self.source.shards.counts_home)
            with contextlib.suppress(_UnkeptError):
                blocks = (json.loads(tally["json"].tobytes()) for tally in kept.gather(as_tally))
        counts = Counter[Any]()
        for block in blocks:
            counts.update(dict(block))
            self._limit(len(counts))
        return dict(counts)


class _UnkeptError(Exception):
    """A value is one that JSON cannot hold, such as a date."""


def _unkept(value: Any) -> None:
    raise _UnkeptError


class Group(Wrapper):
    """Its blocks' rows are its own samples alone, or a mix of 1,000 classes would hold the dataset 1,000 times."""

    def __init__(self, grouping: GroupTable, value: Any) -> None:
        super().__init__(grouping.source)
        self._grouping, self._value = grouping, value
        # That of the block last given, whose pieces are at hand.
        self._request = Request.bare()

    def key(self) -> Any:
        inner = self.inner.key()
        return None if inner is None else [inner, "group", self._grouping.field, self._value]

    def block(self, cut: Cut, request: Request) -> Block:
        self._request = replace(Request.bare(), measure=request.measure)
        pieces = [self._grouping.piece(inner, request, self._value) for inner in self._cuts(cut)]
        numbers = np.concatenate([piece.numbers for piece in pieces])
        shards = self.shards.starts.searchsorted(numbers, "right")
        runs = np.diff(np.flatnonzero(np.diff(shards, prepend=-1)), append=len(numbers))
        columns = [piece.sizes.columns() for piece in pieces if piece.sizes is not None] or [(_NO_ROWS,) * 3]
        sizes = Sizes(*map(np.concatenate, zip(*columns))) if request.measure else None
        problems = Problems.join((len(piece.rows), piece.problems) for piece in pieces)
        return Block(Population(len(numbers), sizes, runs, numbers=numbers), problems)

    def columns(self, cut: Cut, columns: Sequence[Column]) -> list[Any]:
        return [
            self._own(cut, label(each) if each.id else uuid.uuid4(), partial(self._stored, column=each))
            for each in columns
        ]

    def joined_column(self, cut: Cut, name: str) -> Values:
        values: Values = self._own(cut, (name,), partial(self.inner.joined_column, name=name))
        return values

    def joined_path(self, cut: Cut, name: str, path: str) -> Values:
        values: Values = self._own(cut, (name, path), partial(self.inner.joined_path, name=name, path=path))
        return values

    def split_keys(self, cut: Cut) -> Values:
        keys: Values = self._own(cut, ("split", "keys", ""), self.inner.split_keys)
        return keys

    def numbers(self, cut: Cut) -> Array:
        pieces = (self._grouping.piece(inner, self._request, self._value) for inner in self._cuts(cut))
        return np.concatenate([piece.numbers for piece in pieces])

    def _stored(self, cut: Cut, column: Column) -> Any:
        return self.inner.columns(cut, [column])[0]

    def _own(self, cut: Cut, name: Any, read: Callable[[Cut], Any]) -> Any:
        pieces = ((inner, self._grouping.piece(inner, self._request, self._value)) for inner in self._cuts(cut))
        return join_column([self._grouping.column(inner, name, read).take(piece.rows) for inner, piece in pieces])

    def _cuts(self, cut: Cut) -> list[Cut]:
        """The source's blocks that make up this one, none of which is larger than a block should be."""
        many = -(-self._grouping.blocks // cut.of)
        numbers = range(cut.number * many, (cut.number + cut.span) * many)
        # A lone block is in storage order, which a state relies on whatever `block_size` is now.
        shuffled = cut.shuffled if cut.of > 1 else many == 1
        return [Cut(number, cut.of * many, shuffled) for number in numbers]


def groups(source: Source, field: str, block_size: int) -> dict[Any, Source]:
    """By value, in sorted order, and last under None the samples that have none."""
    groupings = {id(leaf.source): GroupTable(leaf.source, field, block_size) for leaf in source.leaves()}
    values = {value for grouping in groupings.values() for value in grouping.counts}
    if values == {None} and not (vocabulary := Vocabulary(source)).has(field):
        raise ValueError(f"group_by names the unknown field {field!r}; {vocabulary.advice(field)}")
    if not values:
        raise ValueError("group_by finds no samples; loosen where()")

    def of(value: Any) -> Source | None:
        having = source.only(lambda part: value in groupings[id(part)].counts)
        return having and having.wrapped(lambda part: Group(groupings[id(part)], value))

    return {value: group for value in sorted(values, key=_order) if (group := of(value))}


def _order(value: Any) -> tuple[Any, ...]:
    return value is None, "" if isinstance(value, (int, float)) else type(value).__name__, value
