"""Filters on indexed values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from ..core.shape import Shape
from ..media.measure import Measure
from .columns import JsonField, SizeColumn
from .reader import Reader
from .source import Block, Cut, Request, Source, Wrapper


class _Unmeasured(Exception):
    pass


class Row:
    """One sample as `where` sees it: `height`, `width`, `length`, `shape` and the named JSON fields.

    Each is an attribute and an item. A field that the sample lacks is None.
    """

    def __init__(self, at: int, fields: dict[str, list[Any]], sizes: Callable[[], SizeColumn]) -> None:
        self._at, self._fields, self._sizes = at, fields, sizes

    def __getitem__(self, name: str) -> Any:
        if name in self._fields:
            return self._fields[name][self._at]
        if name not in (*Shape._fields, "shape", "hw"):
            raise KeyError(f"where() has no {name!r}; name it in fields=, as in where(fn, fields=[{name!r}])")
        column = self._sizes()
        if self._at in column.problems:
            raise _Unmeasured
        shape = Shape._make([*column.sides[self._at].tolist(), column.lengths[self._at].item()])
        return shape if name == "shape" else getattr(shape, name)

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(error.args[0]) from None

    def get(self, name: str, default: Any = None) -> Any:
        value = self[name]
        return default if value is None else value


@dataclass(frozen=True)
class Filter:
    keeps: Callable[[Row], Any]
    fields: tuple[str, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        """Filters are mostly lambdas, which plain pickle cannot send to a spawned worker."""
        if "<" not in getattr(self.keeps, "__qualname__", ""):
            return Filter, (self.keeps, self.fields)
        return _unpickled, (cloudpickle.dumps(self.keeps), self.fields)


class Filtered(Wrapper):
    def __init__(self, inner: Source, chosen: Filter) -> None:
        super().__init__(inner)
        self._filter = chosen

    def key(self) -> Any:
        return None

    def block(self, cut: Cut, request: Request) -> Block:
        block, names = self.inner.block(cut, request), self._filter.fields
        population, paths = block.population, [path.removeprefix("json.") for path in names]
        columns = [c.tolist() for c in self.columns(cut, [JsonField(path) for path in paths])] if paths else []
        fields = {name: column for path, column in zip(paths, columns) for name in (path, f"json.{path}")}
        measure = request.measure
        sizes = functools.cache(lambda: self.columns(cut, [measure or Measure()])[0])
        kept, unmeasured = [], {}
        for at in population.rows(np.arange(len(population))).tolist():
            try:
                if self._filter.keeps(Row(at, fields, sizes)):
                    kept.append(at)
            except _Unmeasured:
                kept.append(at)
                unmeasured[at] = sizes().problems[at]
            except TypeError as error:
                if all(column[at] is not None for column in columns):
                    raise
                raise ValueError(
                    f"where() failed on sample {Reader(self.shards).name(population.stored(at))}, which lacks one of "
                    f"{list(names)} ({error}); give a default with row.get(name, default)"
                ) from error
        return block.keeping(np.array(kept, np.int64), unmeasured)


def _unpickled(keeps: bytes, fields: tuple[str, ...]) -> Filter:
    return Filter(cloudpickle.loads(keeps), fields)
