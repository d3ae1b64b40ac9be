"""Samples with the columns that a user's function has computed from them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.checks import function
from ...core.errors import OutageError, ShardError, sample_error
from ...core.shape import Array
from ..columns import Computed, has_column, records_at
from ..source import Cut, Source
from ..tar.reader import Reader, SideReader
from ..tar.shard_list import ShardList
from ..values import Values
from .adding import Adding, added_digest, seeing_added

# The most samples whose values a process holds, where they come from a manifest.
_HELD = 1 << 22


def computed(source: Source, fn: Callable[[Any], Any], id: str) -> Source:
    """Runs the function at once, since only its results tell which columns there are."""
    function("compute's first argument", fn)
    if not (isinstance(id, str) and id):
        raise TypeError(f'compute needs an id under which to keep its columns, such as id="v1", not {id!r}')
    made: dict[tuple[ShardList, str | None], _Records] = {}  # groups of one dataset share theirs

    def wrap(inner: Source) -> Source:
        shards, added = place = inner.shards, added_digest(inner)
        if place not in made:
            made[place] = _Records(shards, Computed(seeing_added(inner, fn) if added else fn, id, added))
        return WithComputed(inner, made[place])

    return source.wrapped(wrap)


class _Records:
    """A computed column of some shards, read a few samples at a time."""

    def __init__(self, shards: ShardList, column: Computed) -> None:
        self.column, self.names = column, shards.compute(replace(column, retries=True))
        self._shards, self._reader = shards, SideReader(shards)
        self._held: dict[int, list[Values]] = {}
        if not self.names:
            raise self._no_names()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}}

    def of(self, shard: int, positions: Sequence[int]) -> list[dict[str, Any]]:
        if shard not in self._held:
            if has_column(index := self._reader.get().shard(shard).index, self.column):
                return records_at(index, self.column, positions)
            while sum(len(columns[0]) for columns in self._held.values()) > _HELD:
                del self._held[next(iter(self._held))]
            parts = [replace(self.column, part=name) for name in self.names]
            self._held[shard] = self._shards.columns(np.array([shard]), parts)
        return [{name: values[at] for name, values in zip(self.names, self._held[shard])} for at in positions]

    def _no_names(self) -> Exception:
        shard = int(np.flatnonzero(self._shards.counts)[0])
        problems = self._shards.columns(np.array([shard]), [self.column])[0].problems
        if 0 not in problems:
            return ValueError("compute's function gave no column for any sample; return a dict, as in {'tokens': 12}")
        with contextlib.closing(Reader(self._shards)) as reader:
            key, url = reader.key_and_url(int(self._shards.starts[shard]))
        return sample_error(key, url, f"{problems[0]}. It gave no column for any other sample either", hint=False)


class WithComputed(Adding):
    def __init__(self, inner: Source, records: _Records) -> None:
        super().__init__(inner)
        self._records, self.names = records, records.names

    @property
    def identity(self) -> Any:
        return self._records.column.id

    def problems(self, cut: Cut) -> Mapping[int, str]:
        found: Values = self.inner.columns(cut, [self._records.column])[0]
        return found.problems

    def joined_column(self, cut: Cut, name: str) -> Values:
        if name not in self.names:
            return self.inner.joined_column(cut, name)
        values: Values = self.inner.columns(cut, [replace(self._records.column, part=name)])[0]
        return values

    def add(self, numbers: Array, samples: list[Any]) -> None:
        blank = dict.fromkeys(self.names)
        for shard, places, positions in _by_shard(self.shards, numbers, samples):
            try:
                records = self._records.of(shard, positions)
            except OutageError:
                raise
            except ShardError as error:
                for at in places:
                    samples[at] = error
                continue
            for at, record in zip(places, records):
                samples[at].update(blank | record)


def _by_shard(shards: ShardList, numbers: Array, samples: list[Any]) -> Iterator[tuple[int, list[int], list[int]]]:
    """Each shard, with the places in the list of those of its samples that were read, and their positions in it."""
    found = shards.starts.searchsorted(numbers, "right") - 1
    places: dict[int, tuple[list[int], list[int]]] = {}
    for at, (shard, position) in enumerate(zip(found.tolist(), (numbers - shards.starts[found]).tolist())):
        if isinstance(samples[at], dict):
            own = places.setdefault(shard, ([], []))
            own[0].append(at)
            own[1].append(position)
    return ((shard, *own) for shard, own in places.items())
