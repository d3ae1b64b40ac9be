"""Turns a rank's samples on remote shards into few, long byte ranges, a wave at a time.

A wave is the next run of samples in reading order. Only its shards' indexes are opened. Each shard is divided into
cells, and a cell that holds one of the wave's samples is fetched with all else in it that the rank needs soon. The
first wave is short and its cells small, so that the first batch comes quickly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from ...catalog.tar.index import ShardIndex
from ...catalog.tar.indexing import Entry
from ...catalog.tar.reader import load_index
from ...catalog.tar.shard_list import ShardList
from ...core.errors import OutageError, ShardError
from ...core.shape import Array
from ...plans.share import Share
from ...storage.urls import local_path

# A sample is fetched at most a few waves and one horizon before its use, which bounds what waits on disk.
WAVE_BYTES, HORIZON_BYTES = 128 << 20, 1 << 30
_WAVE_SAMPLES, _HORIZON_SAMPLES = 1 << 14, 1 << 17
_FIRST_SAMPLES, _GROWTH = 16, 4
_CELLS = (8 << 20, 2 << 20, 512 << 10, 128 << 10, 1)
# The first wave fetches only this much before it is needed. A second small one would cost more than the wait it hides.
_FIRST_EARLY = 12 << 20
_FIRST_SHARE = 0.03  # of the share at most, since it is also fetched for an epoch that may never come
# Each gap that is fetched saves a request. The narrowest are, up to this share of the bytes used.
_WASTE = 0.06
_HEADERS = 8 << 10  # the most that lies between neighbours and still counts as theirs
# A wave of very many, very short ranges would be slow beyond use, so there more is wasted.
_MANY_RANGES, _SHORT_RANGE = 256, 16 << 10

Mapper: TypeAlias = Callable[[Callable[[int], Entry | None], list[int]], Iterable[Entry | None]]


class Range(NamedTuple):
    shard: int
    start: int
    stop: int
    last: int  # the last place of the share that needs it


class Wave(NamedTuple):
    """What to fetch so that all places of the share before `stop` can be read. `ranges` are in order of need."""

    stop: int
    ranges: list[Range]
    places: Array  # those that the ranges hold, also later ones
    range_of: Array  # for each of them


class _Samples(NamedTuple):
    """Samples, each with its place in the share and its bytes in its shard."""

    places: Array
    numbers: Array
    shards: Array
    starts: Array
    stops: Array

    def at(self, rows: Array) -> _Samples:
        return _Samples(*(column[rows] for column in self))


class Waves:
    """Every worker of a rank makes the same waves, so they agree on the ranges without talking."""

    def __init__(
        self,
        share: Share,
        shards: ShardList,
        workers: int = 1,
        *,
        remote_only: bool = True,
        left_out: Array | None = None,
        judges: bool = False,
    ) -> None:
        """With `judges`, it takes every shard for one that can be read by ranges."""
        self._numbers, self._shards, self._remote_only = share.indices, shards, remote_only
        self._taken = np.zeros(len(share.indices), bool) if left_out is None else left_out.copy()
        self._count = max(_FIRST_SAMPLES, int(share.bounds[min(workers, len(share))]))
        self._left_out, self._judges = left_out, judges
        self._is_scattered: dict[int, bool] = {}
        self.stop = self.fetched = self.wasted = 0

    @property
    def ended(self) -> bool:
        return self.stop == len(self._numbers)

    def next(self, mapper: Mapper = map) -> Wave:
        """`mapper` may open the shards in parallel. After an error, the same wave can be asked for again."""
        places = np.arange(self.stop, min(len(self._numbers), self.stop + min(self._count, _WAVE_SAMPLES)))
        touched = np.unique(self._shard_of(places)).tolist()
        entries = {shard: entry for shard, entry in zip(touched, mapper(self._entry, touched)) if entry}
        later = places[-1] + 1 + np.flatnonzero(~self._taken[places[-1] + 1 :][:_HORIZON_SAMPLES])
        samples = self._located(np.concatenate([places, later]), entries)

        # The wave ends early if its samples are large, and so does the horizon.
        samples = samples if self._left_out is None else samples.at(np.flatnonzero(~self._left_out[samples.places]))
        before = np.cumsum(samples.stops - samples.starts) - (samples.stops - samples.starts)
        past = samples.places[before >= WAVE_BYTES]
        stop = int(min([places[-1] + 1, *past[:1]]))
        used = int((samples.stops - samples.starts)[samples.places < stop].sum())
        usual = max(1, used // (stop - self.stop))
        near = (before < WAVE_BYTES + HORIZON_BYTES) & (samples.places < stop + HORIZON_BYTES // usual)
        samples = samples.at(np.flatnonzero(near & ~self._taken[samples.places]))
        samples = samples.at(np.lexsort((samples.starts, samples.shards)))

        early = HORIZON_BYTES if self.stop else min(_FIRST_EARLY, int(_FIRST_SHARE * usual * len(self._numbers)))
        wave = self._joined(*_in_cells(samples, stop, early), stop)
        self._taken[wave.places] = True
        self._count = max(1, min(_GROWTH * (stop - self.stop), WAVE_BYTES // usual))
        self.stop = stop
        return wave

    def _shard_of(self, places: Array) -> Array:
        return self._shards.starts.searchsorted(self._numbers[places], "right") - 1

    def _entry(self, shard: int) -> Entry | None:
        entry = self._shards.readable(shard)
        return (
            entry
            if entry
            and (
                entry.by_ranges or (not self._remote_only and (self._judges or (entry.plain and local_path(entry.url))))
            )
            else None
        )

    def _located(self, places: Array, entries: dict[int, Entry]) -> _Samples:
        """Those of the places that lie in these shards."""
        numbers, shards = self._numbers[places], self._shard_of(places)
        starts, stops = np.zeros((2, len(places)), np.int64)
        for shard, rows in _by_shard(shards, list(entries)):
            try:
                index = load_index(entries[shard])
            except OutageError:
                raise
            except ShardError:
                continue
            if not (entries[shard].by_ranges or self._judges) and self._scattered(shard, index):
                continue
            starts[rows], stops[rows] = index.extents(numbers[rows] - self._shards.starts[shard])
        return _Samples(places, numbers, shards, starts, stops).at(np.flatnonzero(stops))

    def _scattered(self, shard: int, index: ShardIndex) -> bool:
        if shard not in self._is_scattered:
            self._is_scattered[shard] = index.scattered
        return self._is_scattered[shard]

    def _joined(self, samples: _Samples, cells: Array, stop: int) -> Wave:
        """Makes one range of each cell's samples, and cuts it at the gaps that are too wide to fetch."""
        if not len(cells):
            return Wave(stop, [], cells, cells)
        sizes = samples.stops - samples.starts
        gaps = np.maximum(0, samples.starts[1:] - samples.stops[:-1])
        gaps[(np.diff(samples.numbers) == 1) & (gaps <= _HEADERS)] = 0
        apart = np.diff(cells) != 0
        narrowest = np.flatnonzero(~apart)[np.argsort(gaps[~apart], kind="stable")]
        waste, left = np.cumsum(gaps[narrowest]), len(cells) - np.arange(len(narrowest))  # ranges before each join
        used = int(sizes[np.diff(samples.numbers, prepend=-1) != 0].sum())  # copies of a sample are fetched once
        allowed = max(0, _WASTE * (self.fetched - self.wasted + used) - self.wasted)
        too_short = (left > _MANY_RANGES) & (used + waste < _SHORT_RANGE * left)
        apart[narrowest] = (waste > allowed) & ~too_short

        heads = np.flatnonzero(np.concatenate([[True], apart]))
        starts, stops = samples.starts[heads], np.maximum.reduceat(samples.stops, heads)
        order = np.argsort(np.minimum.reduceat(samples.places, heads))
        columns = samples.shards[heads], starts, stops, np.maximum.reduceat(samples.places, heads)
        self.fetched += int((stops - starts).sum())
        self.wasted += int(gaps[~apart].sum())
        ranges = list(map(Range, *(column[order].tolist() for column in columns)))
        return Wave(stop, ranges, samples.places, np.argsort(order).repeat(np.diff(heads, append=len(cells))))


def _by_shard(shards: Array, wanted: list[int]) -> Iterator[tuple[int, Array]]:
    rows = np.flatnonzero(np.isin(shards, wanted))
    rows = rows[np.argsort(shards[rows], kind="stable")]
    for own in np.split(rows, np.flatnonzero(np.diff(shards[rows])) + 1) if len(rows) else ():
        yield int(shards[own[0]]), own


def _in_cells(samples: _Samples, stop: int, early: int) -> tuple[_Samples, Array]:
    """The samples that share a cell with one that is needed before `stop`, and the number of each one's cell.

    The cells are the largest that fetch no more than `early` bytes before their time. `samples` are in stored order.
    """
    due, sizes = samples.places < stop, samples.stops - samples.starts
    for size in _CELLS:
        cells = np.cumsum(
            (np.diff(samples.shards, prepend=-1) != 0) | (np.diff(samples.starts // size, prepend=-1) != 0)
        )
        taken = np.bincount(cells, due)[cells] > 0
        if sizes[taken & ~due].sum() <= early:
            break
    return samples.at(np.flatnonzero(taken)), cells[taken]


class ReadCost(NamedTuple):
    bytes_per_byte: float  # read, for each byte used
    samples_per_request: float


def read_cost(share: Share, shards: ShardList, most_samples: int = 50_000) -> ReadCost:
    """What reading a share from a server would cost, wherever its shards are. A long one is judged by its start.

    A sample's tar headers count as used. Indexes do not count at all.
    """
    waves, samples, requests = Waves(share, shards, remote_only=False, judges=True), 0, 0
    while not waves.ended and waves.stop < most_samples:
        wave = waves.next()
        samples, requests = samples + len(wave.places), requests + len(wave.ranges)
    return ReadCost(waves.fetched / max(1, waves.fetched - waves.wasted), samples / max(1, requests))
