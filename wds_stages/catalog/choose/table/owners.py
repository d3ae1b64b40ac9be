"""Sees to it that a row which is found by a sample's key goes to one stored sample only."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ....core.naming import shown
from ....core.shape import Array
from ....plans.population import BLOCK_SIZE
from ....storage.files import digest
from ....storage.shard import Shard
from ...source import Request, Source
from ...tar.source import AllSamples
from ...values import ArrowValues, Text
from ..block_columns import BlockColumns
from .lookup import Table
from .match import KEY, SHARD, readable, shard_name


class _Stored:
    """Numbers the samples of several sources from 1, so that one which they share, or list twice, has one number."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.urls: list[str] = []
        self._starts, self._bases, known = [1], {}, dict[str, int]()
        for shards in dict.fromkeys(source.shards for source in sources):
            bases = []
            for number, count in enumerate(shards.counts.tolist()):
                if (identity := Shard(url := shards.url(number), {}).identity) not in known:
                    known[identity] = self._starts[-1]
                    self._starts.append(self._starts[-1] + count)
                    self.urls.append(shown(url))
                bases.append(known[identity])
            self._bases[shards] = np.array(bases, np.int64) - shards.starts[:-1]
        self.identities = list(known)

    def numbers(self, source: Source, stored: Array) -> Array:
        numbers: Array = stored + self._bases[source.shards][source.shards.starts.searchsorted(stored, "right") - 1]
        return numbers

    def url(self, number: int) -> str:
        return self.urls[int(np.searchsorted(self._starts, number, "right")) - 1]


def refuse_shared_rows(table: Table, sources: Sequence[Source], texts: Callable[[BlockColumns], Text]) -> None:
    """Takes a pass over the keys of all the parts of a dataset, which a cache makes only once for each."""
    to = set(table.match.to)
    if not to & {KEY, SHARD}:  # as for a table of speakers, whose rows are meant to be shared
        return
    stored = _Stored(sources)
    if KEY not in to:
        return _refuse_shared_names(table, stored.urls)

    def check(sources: Sequence[Source]) -> None:
        keys = [source.key() for source in sources]
        name = None if None in keys else digest(keys, stored.identities, stored.urls)
        table.once(name, lambda scratch: _pass(table, sources, texts, stored, scratch))

    if to <= {KEY, SHARD}:  # most often no two samples of the shards clash, and then no filter need be run
        try:
            return check([AllSamples(shards) for shards in dict.fromkeys(source.shards for source in sources)])
        except _Shared:
            pass
    check(sources)


class _Shared(ValueError):
    pass


def _pass(
    table: Table, sources: Sequence[Source], texts: Callable[[BlockColumns], Text], stored: _Stored, scratch: Path
) -> None:
    with tempfile.TemporaryFile(dir=scratch) as file:
        owners = np.memmap(file, np.int64, "w+", shape=table.rows)
        for source in sources:
            for cut in source.cuts(BLOCK_SIZE):
                rows = BlockColumns(source, cut, Request.bare())
                keys = texts(rows)
                found = rows.members[table.find(keys)[rows.members] >= 0]
                places, own = table.numbers(keys)[found], stored.numbers(source, rows.block.population.stored(found))
                before = owners[places]
                owners[places] = own
                others = np.where((before != 0) & (before != own), before, owners[places])
                for at in np.flatnonzero(others != own)[:1]:
                    (key,) = ArrowValues(keys.arrow()[found[at] :][:1])
                    raise _Shared(_message(table, key, *sorted([stored.url(own[at]), stored.url(others[at])])))


def _message(table: Table, key: str, first: str, second: str) -> str:
    if first == second:
        fix = "give each a key of its own, or match on a field that tells them apart, with to="
    elif SHARD in table.match.to:
        fix = "put enough of each shard's path in the table to tell those apart"
    else:
        fix = (
            "join each dataset before you mix them, or name the shard too, as in on=('shard', 'key'), to=('url', 'key')"
        )
    return f"table {table.name} would give its row {readable(key)} to two samples, in {first} and {second}; {fix}"


def _refuse_shared_names(table: Table, urls: Sequence[str]) -> None:
    named: dict[str, str] = {}
    for url in urls:
        if (other := named.setdefault(name := shard_name(url, table.shards), url)) != url:
            raise ValueError(_message(table, name, other, url))
