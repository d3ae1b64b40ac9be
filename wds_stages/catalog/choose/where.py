"""Filters on indexed values: a function, an SQL expression, or one part of a split."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from ...core.checks import positive, whole
from ...core.naming import sample_name, shown
from ...core.shape import Array, Shape
from ..source import Block, Cut, Request, Source, Wrapper
from ..values import Values
from .block_columns import BUILT_IN, BlockColumns, size_named, stored_columns
from .key_hash import hash_keys, mixed
from .sql import Expression
from .vocabulary import Vocabulary, in_any_case


class Test(ABC):
    by_place = False  # whether its answers are known to depend on where the shards lie
    names: Sequence[str] = ()  # the columns that it is known to use

    @abstractmethod
    def judge(self, rows: BlockColumns) -> tuple[Array, Mapping[int, str]]:
        """The members that pass or cannot be judged, in order, and why each of the latter cannot."""

    @abstractmethod
    def key(self) -> Any:
        """Plain values that settle its answers; None if there are none."""

    def splits(self, seed: int) -> bool:
        return False


class Filtered(Wrapper):
    def __init__(self, inner: Source, test: Test) -> None:
        super().__init__(inner)
        self._test = test

    def key(self) -> Any:
        keys = [self.inner.key(), self._test.key(), *([shown(self.shards.url(0))] if self._test.by_place else [])]
        return None if None in keys else keys

    def splits(self, seed: int) -> int:
        return self.inner.splits(seed) + self._test.splits(seed)

    def extent(self, request: Request) -> int:
        extent = self.inner.extent(request)
        self.check(stored_columns(self.inner, self._test.names))  # before counts that were kept are trusted
        return extent

    def block(self, cut: Cut, request: Request) -> Block:
        rows = BlockColumns(self.inner, cut, request)
        if not len(rows.members):
            return rows.block
        kept, problems = self._test.judge(rows)
        # The user may have meant the stage's sizes, so it must make no difference.
        if staged := rows.with_stage_sizes():
            others, doubted = self._test.judge(staged)
            if len(odd := np.setdiff1d(np.setxor1d(kept, others), [*problems, *doubted])):
                raise rows.two_meanings(int(odd[0]))
        return rows.block.keeping(kept, problems)


class Sql(Test):
    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self._expression, self._vocabulary = Expression(text), vocabulary
        self.names = self._expression.names
        self.by_place = "url" in map(str.lower, self._expression.names)

    def key(self) -> Any:
        return ["sql", self._expression.query]

    def judge(self, rows: BlockColumns) -> tuple[Array, Mapping[int, str]]:
        columns, members = self._columns(rows), rows.members
        arrays = {name: values.arrow() for name, values in columns.items()}

        def among(chosen: Array, *, unknown: bool = False) -> Array:
            everyone = len(chosen) == rows.block.population.count
            own = {name: array if everyone else array.take(chosen) for name, array in arrays.items()}
            return chosen[self._expression.true_for(own, len(chosen), unknown=unknown)]

        # A value that could not be read is NULL. Where that leaves the answer open, the handler is told.
        kept, problems = among(members), [values.problems for values in columns.values() if values.problems]
        if not problems:
            return kept, {}
        doubted = members[np.isin(members, np.concatenate([each.rows for each in problems]), kind="table")]
        unjudged = among(doubted, unknown=True)
        causes = {row: next(each[row] for each in problems if row in each) for row in unjudged.tolist()}
        return np.sort(np.concatenate([kept, unjudged])), causes

    def _columns(self, rows: BlockColumns) -> dict[str, Values]:
        names = {name: in_any_case(name, [*rows.source.joined, *BUILT_IN]) for name in self._expression.names}
        fields = {name: own for name, own in names.items() if own not in BUILT_IN or own in rows.source.joined}
        for name in [name for name, own in fields.items() if own not in rows.source.joined]:
            if (spelt := self._vocabulary.spelling(name)) is None:
                raise self._unknown(name, searched_all=self._vocabulary.is_small())
            fields[name] = spelt
        found = dict(zip(fields, rows.fields([*fields.values()])))
        for name, own in fields.items():
            if found[name].is_blank() and not self._vocabulary.has(own):
                raise self._unknown(name, searched_all=True)
        return {name: found[name] if name in found else rows.built_in(own) for name, own in names.items()}

    def _unknown(self, name: str, *, searched_all: bool) -> ValueError:
        quotes = "; text goes in single quotes" * (f'"{name}"' in self._expression.text)
        rare = f". Only some shards were searched: for a field that few have, write json.{name}" * (not searched_all)
        advice = self._vocabulary.advice(name)
        return ValueError(f"{self._expression} names the unknown column {name!r}; {advice}{quotes}{rare}")


class _Unjudged(BaseException):  # so that a filter's own `except Exception` does not take it for an answer
    pass


class _Lists(dict[str, list[Any]]):
    """A block's columns as Python values, each made at its first use. What could not be read is an _Unjudged."""

    def __init__(self, rows: BlockColumns, named: Mapping[str, Values]) -> None:
        super().__init__({name: _listed(values) for name, values in named.items()})
        self._rows = rows

    def __missing__(self, name: str) -> list[Any]:
        if name in self._rows.source.joined:
            self[name] = _listed(self._rows.fields([name])[0])
        elif name in BUILT_IN:
            self[name] = _listed(self._rows.built_in(name))
        elif name == "hw":
            self[name] = _zipped(tuple, [self._rows.built_in("height"), self._rows.built_in("width")])
        elif name == "shape":
            self[name] = _zipped(Shape._make, self._rows.shapes())
        elif size_named(self._rows.source, name):
            self[name] = _listed(self._rows[name])
        else:
            raise KeyError(f"where() has no {name!r}; name it in fields=, as in where(fn, fields=[{name!r}])")
        return self[name]


def _listed(values: Values) -> list[Any]:
    return _marked(values.tolist(), values)


def _zipped(make: Callable[[Any], Any], columns: Sequence[Values]) -> list[Any]:
    return _marked(list(map(make, zip(*columns))), columns[-1])


def _marked(listed: list[Any], values: Values) -> list[Any]:
    marks = [_Unjudged(text) for text in values.problems.texts]
    for row, code in zip(values.problems.rows.tolist(), values.problems.codes.tolist()):
        listed[row] = marks[code]
    return listed


class Row:
    """One sample as `where` sees it: `height`, `width`, `length`, `hw`, `shape`, `key`, `url`, the joined columns
    and the named JSON fields.

    Each is an attribute and an item. A field that the sample lacks is None.
    """

    __slots__ = ("_at", "_lists")

    def __init__(self, at: int, lists: _Lists) -> None:
        self._at, self._lists = at, lists

    def __getitem__(self, name: str) -> Any:
        value = self._lists[name][self._at]
        if type(value) is _Unjudged:
            raise _Unjudged(*value.args)
        return value

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(error.args[0]) from None

    def get(self, name: str, default: Any = None) -> Any:
        value = self[name]
        return default if value is None else value


class Function(Test):
    def __init__(self, keeps: Callable[[Row], Any], fields: Iterable[str], id: str | None, vocabulary: Vocabulary):
        self._keeps, self._id, self._vocabulary = keeps, id, vocabulary
        self.names = self._fields = [fields] if isinstance(fields, str) else list(fields)
        if not all(isinstance(name, str) for name in [*self._fields, "" if id is None else id]):
            raise TypeError(f"where's fields and id must be strings, not {self._fields!r} and {id!r}")

    def __getstate__(self) -> dict[str, Any]:
        """Filters are mostly lambdas, which plain pickle cannot send to a spawned worker."""
        local = "<" in getattr(self._keeps, "__qualname__", "")
        return vars(self) | {"_keeps": _ByValue(self._keeps) if local else self._keeps}

    def key(self) -> Any:
        return None if self._id is None else ["function", self._id, self._fields]

    def judge(self, rows: BlockColumns) -> tuple[Array, Mapping[int, str]]:
        lists, kept, unjudged = _Lists(rows, self._named(rows)), [], {}
        for at in rows.members.tolist():
            try:
                if self._keeps(Row(at, lists)):
                    kept.append(at)
            except _Unjudged as cause:
                kept.append(at)
                unjudged[at] = cause.args[0]
            except TypeError as error:
                if not (lacking := [name for name in {*self._fields, *lists} if lists.get(name, {at: 0})[at] is None]):
                    raise
                raise ValueError(
                    f"where() failed on sample {sample_name(*rows.key_and_url(at))}, which lacks one of "
                    f"{self._fields or lacking} ({error}); give a default with row.get(name, default)"
                ) from error
        return np.array(kept, np.int64), unjudged

    def _named(self, rows: BlockColumns) -> dict[str, Values]:
        found = dict(zip(self._fields, rows.fields(self._fields)))
        for name in [name for name, values in found.items() if values.is_blank() and not self._vocabulary.has(name)]:
            if name not in BUILT_IN:
                raise ValueError(
                    f"where() names the field {name!r}, which no sample has; {self._vocabulary.advice(name)}"
                )
            del found[name]  # it needed no naming
        bare = {name.removeprefix("json."): values for name, values in found.items()}
        return {f"json.{name}": values for name, values in bare.items()} | bare | found


@dataclass
class _ByValue:
    function: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self.function),)


@dataclass(frozen=True)
class Split(Test):
    """The keys whose hash, as a fraction of the largest, is from `start` up to `stop`."""

    start: float
    stop: float
    seed: int

    names = ("key",)

    @classmethod
    def each_of(cls, fractions: Sequence[float], seed: int) -> list[Split]:
        edges = np.cumsum([0, *(positive("each of split's fractions", fraction) for fraction in fractions)])
        if len(fractions) < 2 or abs(edges[-1] - 1) > 1e-6:
            raise ValueError(
                f"split takes two or more fractions that add up to 1, as in split(0.99, 0.01), not {tuple(fractions)}"
            )
        edges[-1] = 1
        return [cls(start, stop, whole("seed", seed, 0)) for start, stop in itertools.pairwise(edges.tolist())]

    def key(self) -> Any:
        return ["split", self.start, self.stop, self.seed]

    def splits(self, seed: int) -> bool:
        return seed == self.seed

    def judge(self, rows: BlockColumns) -> tuple[Array, Mapping[int, str]]:
        hashes = hash_keys(rows.split_keys().text(), self.seed)[rows.members]
        for _ in range(rows.source.splits(self.seed)):  # each of those left only one span of the hashes
            hashes = mixed(hashes)
        places = (hashes >> np.uint64(11)) / 2**53
        return rows.members[(self.start <= places) & (places < self.stop)], {}
