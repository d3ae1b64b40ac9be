"""Fetches ranges ahead of their use, into a folder that a rank's workers share."""

from __future__ import annotations

import contextlib
import heapq
import os
from functools import partial
from pathlib import Path
from typing import Any

from ...catalog.reader import Reader
from ...core.errors import OutageError, ShardError
from ...core.span import read_at
from ...storage.files import locked, written_whole
from ...storage.remote import CONNECTIONS, RemoteFile
from ...storage.threads import Background
from .fetches import Fetches

_READ_AHEAD = 512 << 20


class Spool:
    """Every worker needs some samples of every range, so each range is fetched by one and read by all.

    A worker fetches ahead, and later removes, every `workers`-th range. One that finds a range missing
    fetches it itself, so no worker ever depends on another.
    """

    def __init__(self, fetches: Fetches, folder: Path, reader: Reader, worker: int, workers: int) -> None:
        self._fetches, self._folder, self._reader = fetches, folder, reader
        self._next, self._workers = worker, workers
        self._pool = Background(max(2, CONNECTIONS // workers))
        self._held: list[tuple[int, int]] = []
        self._failed: dict[int, ShardError] = {}

    def advance(self, batch: int, done_by_all: int) -> None:
        """Fetches ahead of `batch`, and removes what no batch after `done_by_all` needs."""
        ranges, read_before = self._fetches.ranges, self._fetches.read_before
        while self._next < len(ranges) and read_before[ranges[self._next, 3]] <= read_before[batch] + _READ_AHEAD:
            self._pool.submit(self._fetch, self._next, wait=False)
            heapq.heappush(self._held, (int(ranges[self._next, 4]), self._next))
            self._next += self._workers
        while self._held and self._held[0][0] <= done_by_all:
            self._path(heapq.heappop(self._held)[1]).unlink(missing_ok=True)

    def read(self, number: int, position: int) -> dict[str, Any] | ShardError:
        """The sample at `position` of its shard, from the range `number`."""
        shard, start = self._fetches.ranges[number, :2].tolist()
        try:
            while True:
                with contextlib.suppress(FileNotFoundError):
                    handle = os.open(self._path(number), os.O_RDONLY)
                    break
                with contextlib.suppress(FileNotFoundError):  # a worker on a later pass removed the folder
                    self._fetch(number, wait=True)
            try:
                return self._reader.shard(shard).samples([position], partial(read_at, handle), start)[0]
            finally:
                os.close(handle)
        except OutageError:
            raise
        except ShardError as error:
            return error

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._workers == 1:
            for _, number in self._held:
                self._path(number).unlink(missing_ok=True)

    def _path(self, number: int) -> Path:
        return self._folder / f"range-{number}"

    def _fetch(self, number: int, *, wait: bool) -> None:
        shard, start, stop = self._fetches.ranges[number, :3].tolist()
        path = self._path(number)
        if wait:
            self._folder.mkdir(parents=True, exist_ok=True)
        with locked(path, wait=wait) as mine:
            if number in self._failed:
                raise self._failed[number]
            if mine and not path.exists():
                try:
                    entry = self._reader.shards.entry(shard)
                    data = RemoteFile(entry.url, entry.options, entry.stamp["version"]).read(start, stop)
                except OutageError:
                    raise
                except ShardError as error:
                    self._failed[number] = error
                    raise
                with written_whole(path) as file:
                    file.write(data)
