"""Gives each row of a plan the value of a column, for a rule that arranges batches by it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...core.naming import sample_name
from ...core.seeds import value_code
from ...core.shape import Array
from ..source import Block, Cut, Request, Source, Wrapper
from .block_columns import BUILT_IN, BlockColumns, stored_columns
from .vocabulary import Vocabulary


def labelled(source: Source, column: str) -> Source:
    if column not in BUILT_IN and not (vocabulary := Vocabulary(source)).has(column):
        raise ValueError(f"arrange names the unknown column {column!r}; {vocabulary.advice(column)}")
    return source.wrapped(lambda inner: Labelled(inner, column))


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
