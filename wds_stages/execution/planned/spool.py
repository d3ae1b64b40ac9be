"""Fetches ranges ahead of their use, into a folder that a rank's workers share."""

from __future__ import annotations

import contextlib
import heapq
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...catalog.tar.reader import Reader, copy_range
from ...core.errors import OutageError, ShardError
from ...core.file_slice import read_at
from ...core.shape import Array
from ...plans.share import Share
from ...storage.files import locked, naming, written_whole
from ...storage.parallel import Background
from ...storage.remote import CONNECTIONS
from .fetches import Range, Waves

_WAVES_AHEAD = 2
_PATIENCE = 0.5  # seconds that a pass may be held up for the sake of the next
_FINISHED = 1 << 62
_IN_USE = "slow-disk"


class Spool:
    """Every worker needs some samples of every range, so each range is fetched by one and read by all.

    A worker fetches ahead, and later removes, every `workers`-th range. One that finds a range missing
    fetches it itself, so no worker ever depends on another, and no failure outlasts its cause.
    """

    def __init__(
        self,
        share: Share,
        folder: Path,
        reader: Reader,
        worker: int,
        workers: int,
        *,
        local: bool,
        left_out: Array | None,
    ) -> None:
        """With `local`, it reads shards on a disk too. `left_out` is True for the places that it is never asked for."""
        self._folder, self._reader, self._worker, self._workers = folder, reader, worker, workers
        self._waves, self._stops = Waves(share, reader.shards, workers, remote_only=not local, left_out=left_out), [0]
        self._range_of = np.zeros(len(share.indices), np.int32)  # 0 for a sample that is read without the spool
        self._ranges: dict[int, Range] = {}
        self._count = 0
        self._by_last: list[tuple[int, int]] = []
        self._own: dict[int, Future[None]] = {}
        self._failed: dict[int, ShardError] = {}  # by shard
        self._planning, self._lists = threading.Lock(), threading.Lock()
        self._planner, self._planned = Background(1), _done()
        self._ahead, self._urgent = Background(max(2, CONNECTIONS // workers)), Background(CONNECTIONS)
        self._place, self._closed = 0, False
        self._board, self._keeps = _Board(folder, worker, workers), False
        if local:
            (folder / _IN_USE).touch()

    @staticmethod
    def in_use(folder: Path) -> bool:
        return (folder / _IN_USE).exists()

    def warm(self, *, first_only: bool = False) -> None:
        """Starts on the waves that follow the place last read, and does not wait."""
        wanted = int(np.searchsorted(self._stops, self._place, "right")) + _WAVES_AHEAD * (not first_only)
        if len(self._stops) <= wanted and not self._waves.ended and self._planned.done():
            self._planned = self._planner.submit(self._plan, wanted, 0)

    def read(self, places: Array, shards: Sequence[int], positions: Sequence[int]) -> list[dict[str, Any] | ShardError]:
        """The samples at these places of the share, which come after all that were read before."""
        self._place = int(places[0])
        if self._stops[-1] <= places[-1]:
            self._plan(0, int(places[-1]) + 1)
        self._release(self._board.post(self._place))
        rows: dict[int, list[int]] = {}
        for row, number in enumerate(self._range_of[places].tolist()):
            rows.setdefault(number if number in self._ranges else 0, []).append(row)
        result: list[Any] = [None] * len(places)
        own = rows.pop(0, [])
        for row, sample in zip(own, self._reader.read([shards[at] for at in own], [positions[at] for at in own])):
            result[row] = sample
        # Whatever is not here yet is fetched at once, all together.
        coming = {n: self._urgent.submit(self._fetch, self._ranges[n], True) for n in rows if not self._has(n)}
        for number, own in rows.items():
            samples = self._samples(self._ranges[number], [positions[row] for row in own], coming.get(number))
            for row, sample in zip(own, samples):
                result[row] = sample
        self.warm()  # only now, so that the first batch has the network to itself
        return result

    def close(self, *, keep: bool) -> None:
        if keep:  # a worker that ends takes its threads with it
            wait([self._planned], _PATIENCE)
            wait(list(self._own.values()), _PATIENCE)
        self._closed, self._keeps = True, keep
        for pool in (self._planner, self._ahead, self._urgent):
            pool.shutdown()
        if self._board.leave(finished=not keep) and not keep:
            for path in self._folder.glob("*range-*"):
                path.unlink(missing_ok=True)

    def _plan(self, waves: int, stop: int) -> None:
        """Goes on until there are that many waves, and they reach that place."""
        while not (self._waves.ended or self._closed) and (len(self._stops) <= waves or self._stops[-1] < stop):
            with self._planning:
                if self._waves.ended or (len(self._stops) > waves and self._stops[-1] >= stop):
                    return
                wave, first = self._waves.next(self._urgent.map), self._count + 1
                with self._lists:
                    for self._count, part in enumerate(wave.ranges, first):
                        self._ranges[self._count] = part
                        heapq.heappush(self._by_last, (part.last, self._count))
                        if self._count % self._workers == self._worker and part.last >= self._place:
                            self._own[self._count] = self._ahead.submit(self._fetch, part, False)
                self._range_of[wave.places] = first + wave.range_of
                self._stops.append(wave.stop)

    def _release(self, place: int) -> None:
        """Removes the ranges that no place from this one on needs."""
        with self._lists:
            while self._by_last and self._by_last[0][0] < place:
                number = heapq.heappop(self._by_last)[1]
                path = self._path(self._ranges.pop(number))
                if fetching := self._own.pop(number, None):
                    fetching.cancel()
                    # Freeing a large file's pages takes long enough to hold up a batch.
                    self._urgent.submit(fetching.add_done_callback, partial(_remove, path))

    def _samples(self, part: Range, positions: list[int], coming: Future[None] | None) -> Sequence[Any]:
        try:
            if coming:
                coming.result()
            while True:
                with contextlib.suppress(FileNotFoundError):
                    handle = os.open(self._path(part), os.O_RDONLY)
                    break
                self._folder.mkdir(exist_ok=True)  # a worker on a later pass may have removed it
                self._fetch(part, True)
            try:
                return self._reader.shard(part.shard).samples(positions, partial(read_at, handle), part.start)
            finally:
                os.close(handle)
        except OutageError:
            raise
        except ShardError as error:
            return [error] * len(positions)

    def _has(self, number: int) -> bool:
        return os.path.exists(self._path(self._ranges[number]))

    def _path(self, part: Range) -> str:
        # Named by its bytes, so that even workers whose waves differ cannot misread each other's.
        return f"{self._folder}/range-{part.shard}-{part.start}-{part.stop}"

    def _fetch(self, part: Range, waits: bool) -> None:
        path = Path(self._path(part))
        with contextlib.suppress(FileNotFoundError), locked(path, wait=waits) as mine:
            if part.shard in self._failed:
                raise self._failed[part.shard]
            if not mine or path.exists():
                return
            entry = self._reader.shards.entry(part.shard)
            try:
                with written_whole(path) as file:
                    copy_range(entry, part.start, part.stop, file.write)
            except OutageError:
                raise
            except ShardError as error:  # it is gone or replaced, which asking again would not change
                self._failed[part.shard] = error
                raise
            if self._closed and not self._keeps:
                path.unlink()


class _Board:
    """A small file in which each of a rank's workers posts the place that it has reached, plus one."""

    def __init__(self, folder: Path, worker: int, workers: int) -> None:
        self._worker, self._workers = worker, workers
        folder.mkdir(exist_ok=True)
        self._path = folder / f"places-{workers}"
        self._handle = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
        self.post(0)

    def post(self, place: int) -> int:
        """Gives the place of the slowest worker."""
        return int(self._exchange(place + 1).min()) - 1

    def leave(self, *, finished: bool) -> bool:
        """Gives whether no other worker is reading."""
        try:
            return bool(np.isin(self._exchange(_FINISHED * finished), (0, _FINISHED)).all())
        finally:
            os.close(self._handle)

    def _exchange(self, value: int) -> Array:
        with naming(self._path):
            os.pwrite(self._handle, np.int64(value).tobytes(), 8 * self._worker)
        return np.frombuffer(os.pread(self._handle, 8 * self._workers, 0).ljust(8 * self._workers, b"\0"), np.int64)


def _remove(path: str, _: object) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _done() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future
