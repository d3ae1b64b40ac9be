"""What sources that add fields to samples have in common: sizes and functions must see those fields."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.shape import Array, Shape
from ...media.kinds import NAMED, extension
from ...sizing.measure import Measure
from ...storage.files import digest
from ..columns import Column, SizeColumn
from ..source import Block, Cut, Request, Source, Wrapper
from ..tar.measuring import StoredSample
from ..values import Problems


class Adding(Wrapper):
    """A subclass gives the `names` of its fields, an `identity`, `add`, and `joined_column` for those names."""

    names: Sequence[str]

    @property
    @abstractmethod
    def identity(self) -> Any:
        """Plain values that settle what each sample gets."""

    @abstractmethod
    def add(self, numbers: Array, samples: list[Any]) -> None:
        """As `complete`, for its own fields."""

    def key(self) -> Any:
        return (inner := self.inner.key()) and [inner, self.identity]

    def added_key(self) -> Any:
        return [self.inner.added_key(), self.identity]

    def sizes_key(self, measure: Measure | None) -> Any:
        return measure.id if measure and self._changes(measure) else self.inner.sizes_key(measure)

    @property
    def joined(self) -> Sequence[str]:
        return [*self.names, *self.inner.joined]

    def extent(self, request: Request) -> int:
        return self.inner.extent(self._inner_request(request))

    def block(self, cut: Cut, request: Request) -> Block:
        block = self.inner.block(cut, self._inner_request(request))
        if failed := self.problems(cut):
            block = replace(block, problems={**failed, **block.problems})
        return self._sized(block, cut, request)

    def _sized(self, block: Block, cut: Cut, request: Request) -> Block:
        if request.measure is None or not self._changes(request.measure):
            return block
        column = self.sizes(cut, request.measure).in_unit(request.measure.unit)
        return Block(replace(block.population, sizes=column.sizes), {**column.problems, **block.problems})

    def problems(self, cut: Cut) -> Mapping[int, str]:
        """By row, why samples cannot get its fields."""
        return {}

    def columns(self, cut: Cut, columns: Sequence[Column]) -> list[Any]:
        own = {at: self.sizes(cut, c) for at, c in enumerate(columns) if isinstance(c, Measure) and self._changes(c)}
        rest = [column for at, column in enumerate(columns) if at not in own]
        stored = iter(self.inner.columns(cut, rest) if rest else ())
        return [own[at] if at in own else next(stored) for at in range(len(columns))]

    def complete(self, numbers: Array, samples: list[Any]) -> None:
        # A sample that is being indexed comes alone, and knows its own place.
        if indexing := bool(samples) and type(samples[0]) is StoredSample:
            numbers = self.shards.starts[[self.shards.numbers_by_url[samples[0].url]]] + samples[0].position
        self.inner.complete(numbers, samples)
        self.add(numbers, samples)
        if indexing and isinstance(samples[0], Exception):
            raise samples[0]

    def sizes(self, cut: Cut, measure: Measure) -> SizeColumn:
        """For a measure that depends on its fields."""
        measure = self._meant(measure)
        return self._stated_sizes(cut, measure) or self.sizes_of_whole(cut, measure)

    def sizes_of_whole(self, cut: Cut, measure: Measure) -> SizeColumn:
        """Measures the samples with all their fields. The index keeps that while the added ones stay the same."""
        added = added_digest(self)
        name = measure.id and f"{measure.id} with {added}"
        function = seeing_added(self, replace(measure, unit=None))
        found: SizeColumn = self.inner.columns(
            cut, [Measure(function, measure.measures, size_id=name, empty=measure.empty)]
        )[0]
        return found

    def _stated_sizes(self, cut: Cut, measure: Measure) -> SizeColumn | None:
        """Where the size is nothing but columns of numbers."""
        paths, numbers = plain_paths(measure, self.joined), dict[str, Array]()
        problems: dict[int, str] = {}
        for axis, name in paths.items():
            values = self.joined_column(cut, name)
            found = values.as_numbers()
            if found is None and (axis != "length" or (found := values.list_lengths()) is None):
                return None
            numbers[axis] = np.nan_to_num(found, posinf=0, neginf=0)
            problems |= values.problems
        if not numbers:
            return None
        ones = np.ones(len(values), np.int64)
        *sides, lengths = (numbers.get(axis, ones) for axis in Shape._fields)
        sized = np.stack(sides, 1).round()
        good = (lengths > 0) & (sized.min(1) > 0) & (sized.max(1) < 2**31)
        if measure.empty:  # a value that is missing has been made 0 too
            listed, zeros = values.tolist(), np.flatnonzero(lengths == 0)
            good[zeros] = [listed[row] in (0, []) for row in zeros.tolist()]
        text = f"has no size above zero in {' and '.join(map(repr, paths.values()))}; fix that, or filter with where()"
        problems = dict.fromkeys(np.flatnonzero(~good).tolist(), text) | problems
        sized, lengths = np.where(good[:, None], sized, 1).astype(np.int32), np.where(good, lengths, 1)
        return SizeColumn(sized, lengths, Problems.of(problems))

    def _changes(self, measure: Measure) -> bool:
        return depends_on(self._meant(measure), self.names)

    def _meant(self, measure: Measure) -> Measure:
        """With no size= and no stored media or arrays, the column that the collate reads is measured."""
        own = [name for name in measure.collated if name in self.names and measure.spec is None]
        if not own or any(extension(name) in NAMED for name in self.shards.fields):
            return measure
        return replace(measure, spec=own[0])

    def _inner_request(self, request: Request) -> Request:
        return replace(request, measure=None) if request.measure and self._changes(request.measure) else request


def depends_on(measure: Measure, columns: Collection[str]) -> bool:
    """Whether a sample's size may differ once it has these fields."""
    if callable(measure.spec):
        return True
    named = measure.named
    if not named and any(extension(name) in NAMED for name in columns):
        return True
    return any(f"{path}.".startswith(f"{name}.") for path in named for name in columns)


def plain_paths(measure: Measure, columns: Collection[str]) -> Mapping[str, str]:
    """The column for each axis, if the size is nothing but columns."""
    named = measure.named
    paths = measure.spec if isinstance(measure.spec, Mapping) else {"length": named[0]} if len(named) == 1 else {}
    plain = set(paths.values()) <= set(columns) and (measure.measures != "picture" or "height" in paths)
    return paths if plain and not measure.stride else {}


def added_digest(source: Source) -> str | None:
    """What a column's id must hold if it is made from the source's whole samples; None if they are as stored."""
    return digest(source.added_key()) if source.joined else None


def seeing_added(source: Source, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For an index, which has only what is stored: the function, given each sample with its added fields."""
    _ = source.shards.numbers_by_url  # now, and not again in each process

    def completed(sample: StoredSample) -> Any:
        source.complete(np.zeros(1, np.int64), [sample])
        return function(sample)

    return completed
