"""Samples with the fields of the sample that has their key in other shards."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from ...core.checks import one_of
from ...core.errors import Handler
from ...core.naming import shown
from ...core.shape import Array
from ...media.kinds import BY_ENDING, NOT_MEDIA, extension
from ...media.paths import split_path
from ...plans.order import ranges
from ...plans.population import BLOCK_SIZE
from ...sizing.measure import Measure
from ..columns import Column, JsonField, SizeColumn, join_column
from ..source import Block, Cut, Request, Source, Wrapper
from ..tar.field_reader import FieldReader
from ..tar.measuring import StoredSample, Unread
from ..tar.shard_list import ShardList
from ..values import Blank, ListValues, Problems, Values
from .adding import Adding
from .block_columns import size_named
from .join import MISSING
from .partners import Partners, refuse_shared_partners


def joined_shards(source: Source, other: Source, handler: Handler, missing: str) -> Source:
    """`handler` is the other dataset's."""
    one_of("missing", missing, MISSING)
    if other.leaves()[0].source is not other or other.joined:
        raise ValueError(
            "join() takes one IndexedShards, which may be filtered, but not a mix or a dataset with joined or "
            "computed columns; pass all its shards as one list, and add those columns after this join"
        )
    sources = [leaf.source for leaf in source.leaves()]
    partners = {shards: Partners(shards, other, handler) for shards in dict.fromkeys(each.shards for each in sources)}
    refuse_shared_partners(sources, partners, int(other.shards.starts[-1]))
    if missing != "error" and not any(each.found for each in partners.values()):
        warnings.warn(f"join() finds none of the samples' keys in {_name(other.shards)}", stacklevel=3)
    reader = FieldReader(other.shards)
    return source.wrapped(lambda inner: JoinedShards(inner, other, partners[inner.shards], reader, missing))


def refuse_unmatchable(source: Source, to: Sequence[str]) -> None:
    """A table finds a sample's row by its values as they are read, and these are not what a plan has for them."""
    for leaf in source.leaves():
        layer, unread = leaf.source, [name for name in to if size_named(leaf.source, name)]
        while isinstance(layer, Wrapper):
            unread += [name for name in to if isinstance(layer, JoinedShards) and name in layer.names]
            layer = layer.inner
        if unread:
            raise ValueError(
                f"join's to= cannot be {unread[0]!r}, a size or a whole field of joined shards; give the samples that "
                "value under another name with compute()"
            )


class JoinedShards(Adding):
    """The other shards' fields take the place of those with the same names."""

    def __init__(self, inner: Source, other: Source, partners: Partners, reader: FieldReader, missing: str) -> None:
        super().__init__(inner)
        self._other, self._partners, self._reader, self._missing = other.shards, partners, reader, missing
        self.names = list(other.shards.fields)
        self._chosen = other.key() or partners.checksum
        self._replaced = [name for name in self.names if name in (*inner.joined, *inner.shards.fields)]
        self._used: Collection[str] | None = None
        self._fields: frozenset[str] | None = None  # those that are read; None for all

    @property
    def identity(self) -> Any:
        return ["join", self._other.identity, self._chosen, self._missing]

    def reading(self, used: Collection[str] | None, measured: Collection[str] | None) -> Source:
        result = cast(JoinedShards, super().reading(used, measured))
        result._used, result._fields = self._used if used is None else used, None
        if result._used is not None and measured is not None:
            splits = (split_path(dict.fromkeys(self.names), path) for path in measured)
            result._fields = frozenset(self.names) & {*result._used, *(split[0] for split in splits if split)}
        return result

    def check(self, columns: Sequence[Column]) -> None:
        paths = [column.path for column in columns if isinstance(column, JsonField)]
        self._other.check([*columns, *map(JsonField, paths)])  # their "json" is not a joined one
        self.inner.check(columns)

    def extent(self, request: Request) -> int:
        if request.measure and self._side(request.measure) is self._other:
            self._other.check([request.measure])
        return super().extent(request)

    def block(self, cut: Cut, request: Request) -> Block:
        block = super().block(cut, request)
        members = block.population.rows(np.arange(len(block.population)))
        found = self._partners.numbers[block.population.stored(members)] >= 0
        if found.all() or self._missing == "none":
            return block
        if self._missing == "drop":
            return block.keeping(members[found], {})
        return block.keeping(members, dict.fromkeys(members[~found].tolist(), self._absence()))

    def joined_column(self, cut: Cut, name: str) -> Values:
        if name not in self.names:
            return self.inner.joined_column(cut, name)
        values: Values = self._theirs(cut, JsonField(name, in_json="json" not in self.names))
        return values

    def joined_path(self, cut: Cut, name: str, path: str) -> Values:
        if name not in self.names:
            return self.inner.joined_path(cut, name, path)
        values: Values = self._theirs(
            cut, JsonField(path.removeprefix("json."), name == "json" or "json" not in self.names)
        )
        return values

    def sizes(self, cut: Cut, measure: Measure) -> SizeColumn:
        """From the indexes of the side that has the measured field. Else the whole samples are measured."""
        if (side := self._side(measure)) is None:
            return self.sizes_of_whole(cut, measure)
        found: SizeColumn = self._theirs(cut, measure) if side is self._other else self.inner.columns(cut, [measure])[0]
        return found

    def add(self, numbers: Array, samples: list[Any]) -> None:
        partners = self._partners.numbers[numbers]
        places = [at for at, partner in enumerate(partners.tolist()) if partner >= 0 and isinstance(samples[at], dict)]
        if len(places) < len(samples):
            for at in np.flatnonzero(partners < 0).tolist():
                if isinstance(samples[at], dict):
                    samples[at].update(dict.fromkeys(self.names))
            numbers, partners = numbers[places], partners[places]
        for name in self._replaced:
            for at in places:
                samples[at][name] = None  # so that it is not read
                del samples[at][name]
        if places and type(samples[0]) is StoredSample:
            for name in self._reader.names(int(partners[0])):
                samples[0][name] = Unread(partial(self._field, numbers, name))
        elif places and self._fields != frozenset():
            for at, theirs in zip(places, self._reader.read(partners, self._fields, partial(self._near, numbers))):
                if isinstance(theirs, dict):
                    theirs["__key__"], theirs["__url__"] = samples[at]["__key__"], samples[at]["__url__"]
                    samples[at].update(theirs)
                else:
                    samples[at] = theirs

    def _field(self, numbers: Array, name: str) -> Any:
        (theirs,) = self._reader.read(self._partners.numbers[numbers], frozenset([name]), partial(self._near, numbers))
        if not isinstance(theirs, dict):
            raise theirs
        return theirs[name]

    def _near(self, numbers: Array, at: int, distance: int) -> Array:
        """A rank reads its shards front to back, so these are the partners that it wants at about the same time."""
        return self._partners.numbers[max(0, numbers[at] - distance) : numbers[at] + distance]

    def _side(self, measure: Measure) -> ShardList | None:
        """The shards that alone decide these sizes; None if it may take both."""
        if measure.is_function or measure.longest:
            return None
        ours = [name for name in (*self.inner.joined, *self.shards.fields) if name not in self.names]
        fields = dict.fromkeys([*ours, *self.names])
        named = [split[0] for path in measure.named if (split := split_path(fields, path))]
        if not named and isinstance(settled := measure.by_names(fields), tuple):
            named = [settled[0]]
        named = named or [name for name in fields if _may_give(name, measure)]
        if set(named) <= set(self.names):
            return self._other
        return (
            self.shards if set(named) <= set(ours) and not any(_may_give(n, measure) for n in self._replaced) else None
        )

    def _theirs(self, cut: Cut, column: Column) -> Any:
        """A column of the other shards, by the rows of our block. Only the shards that hold its partners are read."""
        other, partners = self._other, self._partners.numbers[self.numbers(cut)]
        shards = other.starts.searchsorted(partners, "right") - 1
        other.check([column])
        touched = np.unique(shards[partners >= 0])
        lots = np.split(touched, np.flatnonzero(np.diff(other.counts[touched].cumsum() // (2 * BLOCK_SIZE))) + 1)
        rows = [np.flatnonzero(partners < 0)]
        parts = [self._absent(column, len(rows[0]))]
        for lot in lots if len(touched) else ():
            rows.append(own := np.flatnonzero(np.isin(shards, lot)))
            places = ranges(other.starts[lot], other.counts[lot]).searchsorted(partners[own])
            part = other.columns(lot, [column])[0].take(places)
            # Values that are taken keep their whole column, which for shards in another order is all there is.
            held = len(lots) > 1 and column.gives != "sizes"
            parts.append(ListValues(part.tolist(), problems=part.problems) if held else part)
        return join_column(parts).take(np.concatenate(rows).argsort())

    def _absent(self, column: Column, count: int) -> Any:
        """For samples with no partner. A filter must not take one for a sample that fails it."""
        known = self._missing != "error" and column.gives != "sizes"
        problems = Problems.coded(np.full(count, -1 if known else 0), [self._absence()])
        if column.gives == "sizes":
            return SizeColumn(np.ones((count, 2), np.int32), np.ones(count, np.int64), problems)
        return Blank(count, problems=problems)

    def _absence(self) -> str:
        fixes = "missing='drop'" if self._missing == "none" else "missing='drop' or 'none'"
        return f"has a key that is not in the joined {_name(self._other)}; add it there, or give join() {fixes}"


def _may_give(name: str, measure: Measure) -> bool:
    """Whether a field may be the one that is measured, where none is named."""
    kind = BY_ENDING.get(ending := extension(name))
    return (measure.measures in kind.measures and not measure.axes) if kind else ending not in (*NOT_MEDIA, "json")


def _name(shards: ShardList) -> str:
    more = len(shards.counts) - 1
    return f"shards {shown(shards.url(0))}" + f" (with {more} more)" * bool(more)
