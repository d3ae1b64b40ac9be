"""Gives each row of a plan what its rule needs besides one size: a value to arrange by, or further lengths."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...core.lengths import NamedSizes
from ...core.naming import sample_name
from ...core.seeds import value_code
from ...core.shape import Array
from ...media.fields import named_field
from ...sizing.axis import Axis
from ...sizing.measure import Measure
from ..source import Block, Cut, Request, Source, Wrapper
from .block_columns import BUILT_IN, BlockColumns, stored_columns
from .vocabulary import Vocabulary


def labelled(source: Source, column: str) -> Source:
    if column not in BUILT_IN and not (vocabulary := Vocabulary(source)).has(column):
        raise ValueError(f"arrange names the unknown column {column!r}; {vocabulary.advice(column)}")
    return source.wrapped(lambda inner: Labelled(inner, column))


def with_axes(source: Source, axis: Axis) -> Source:
    fields = dict.fromkeys(
        (name for leaf in source.leaves() for name in (*leaf.source.joined, *leaf.source.shards.fields)), 1
    )
    for other in axis.others:
        # A sample that lacks the field has the length 0, and so a slip in its name would pass unseen.
        if other.column.names_file and named_field(fields, str(other.column.spec)) is None:
            raise ValueError(
                f"the axis {other.name!r} is that of {other.column.spec!r}, but the fields are {list(fields)}"
            )
    return source.wrapped(lambda inner: WithAxes(inner, axis))


class WithAxes(Wrapper):
    """Where the first axis is asked for, its populations' sizes have them all."""

    def __init__(self, inner: Source, axis: Axis) -> None:
        super().__init__(inner)
        self._axes = axis, *axis.others

    def sizes_key(self, measure: Measure | None) -> Any:
        if measure != self._axes[0].column:
            return self.inner.sizes_key(measure)
        keys = [self.inner.sizes_key(axis.column) for axis in self._axes]
        return None if None in keys else keys

    def extent(self, request: Request) -> int:
        return max(self.inner.extent(replace(request, measure=axis.column)) for axis in self._axes)

    def block(self, cut: Cut, request: Request) -> Block:
        block = self.inner.block(cut, request)
        if request.measure != self._axes[0].column:
            return block
        found = self.inner.columns(cut, [axis.column for axis in self._axes])
        columns = [column.in_unit(axis.column.unit) for axis, column in zip(self._axes, found)]
        problems = dict(block.problems)
        for axis, column in zip(self._axes, columns):
            problems |= {
                row: axis.named(text) for row, text in column.problems.items() if problems.get(row, text) == text
            }
        sizes = NamedSizes({str(axis.name): column.lengths for axis, column in zip(self._axes, columns)})
        return replace(block, population=replace(block.population, sizes=sizes), problems=problems)


class Labelled(Wrapper):
    """Its populations have the mark "value", a number that is the same for equal values in any part or block."""

    def __init__(self, inner: Source, column: str) -> None:
        super().__init__(inner)
        self._column = column

    def key(self) -> Any:
        return None if (key := self.inner.key()) is None else [key, "labels", self._column]

    def extent(self, request: Request) -> int:
        extent = self.inner.extent(request)
        self.check(stored_columns(self.inner, [self._column]))
        return extent

    def block(self, cut: Cut, request: Request) -> Block:
        rows = BlockColumns(self.inner, cut, request)
        values, block = rows[self._column], rows.block
        listed, problems = values.tolist(), dict(values.problems)
        try:
            codes = {value: -1 if value is None or value != value else value_code(value) for value in set(listed)}
        except TypeError:
            row = next(row for row, value in enumerate(listed) if isinstance(value, (list, dict)))
            raise ValueError(
                f"arrange needs one value of {self._column!r} for each sample, but sample "
                f"{sample_name(*rows.key_and_url(row))} has {str(listed[row])[:100]}; name a part of it"
            ) from None
        marks: Array = np.fromiter(map(codes.__getitem__, listed), np.int64, len(listed))
        lacking = f"has no {self._column!r} to arrange batches by; give it one, or leave it out with where()"
        problems = dict.fromkeys(np.flatnonzero(marks < 0).tolist(), lacking) | problems
        population = replace(block.population, marks={**block.population.marks, "value": marks})
        return replace(
            block, population=population, problems={**problems, **block.problems} if problems else block.problems
        )
