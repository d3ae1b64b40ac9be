"""Reads the samples of a rank's share: straight from a quick disk, and else through the spool."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np

from ...catalog.tar.reader import Reader
from ...core.process import worker_place
from ...core.shape import Array
from ...plans.order import WINDOW
from ...plans.share import Share
from .spool import Spool

# A disk is slow once so many reads in a row have each waited this long for a sample, as on a network's file system.
_SLOW_READS, _SLOW_SECONDS = 3, 2e-4
# So many of a share's first samples are read a few at a time, to find that out soon.
_TRIED, _AT_A_TIME = 12, 2
# The next epoch may never come. With fewer samples, its whole first window would add over an eighth to a lone epoch.
_LONG_EPOCH = 8 * WINDOW


class ShareReader:
    """One worker's, for one stretch. The `reader` outlives it, and the rank's workers share `folder`."""

    def __init__(self, share: Share, folder: Path, reader: Reader) -> None:
        self.share, self.reader, self._folder = share, reader, folder
        self._spool: Spool | None = None
        self._tried, self._looked = 0, 0.0
        wholes = share.marks.get("whole")
        self._in_parts = None if wholes is None or reader.parts_above == np.inf else wholes > reader.parts_above

    @property
    def reads_ahead(self) -> bool:
        return self.reader.remote or self.reader.slow_reads >= _SLOW_READS

    def warm(self, *, next_epoch: bool = False) -> None:
        """Starts to fetch what its first batches need. It is called once, shortly before the stretch before ends."""
        if self.reads_ahead:
            self._started().warm(first_only=next_epoch and len(self.share.indices) < _LONG_EPOCH)

    def read(self, row: int, places: Array, rows_at_once: int = 1) -> tuple[list[Any], list[int], list[int]]:
        """The samples (or errors) at these places of the share, with their shards and positions."""
        shards, positions = (part.tolist() for part in self.reader.locate(self.share.indices[places]))
        if self._in_parts is None or not (apart := self._in_parts[places]).any():
            return self._whole(places, shards, positions), shards, positions
        rest = np.flatnonzero(~apart).tolist()
        whole = iter(
            self._whole(places[rest], [shards[at] for at in rest], [positions[at] for at in rest]) if rest else ()
        )
        own = zip(apart.tolist(), shards, positions)
        return [self.reader.read_in_parts(*where) if part else next(whole) for part, *where in own], shards, positions

    def _whole(self, places: Array, shards: list[int], positions: list[int]) -> list[Any]:
        found: list[Any] = []
        self.reader.reaches_server(shards)
        while (done := len(found)) < len(shards):
            if self._tried >= _TRIED or not self._tried:
                self._follow_others()
            if self.reads_ahead:
                return found + self._started().read(places[done:], shards[done:], positions[done:])
            stop = done + _AT_A_TIME if self._tried < _TRIED else len(shards)
            began = time.perf_counter() - time.thread_time()
            found += self.reader.read(shards[done:stop], positions[done:stop])
            slow = time.perf_counter() - time.thread_time() - began > _SLOW_SECONDS * (len(found) - done)
            self._tried += len(found) - done
            self.reader.slow_reads = self.reader.slow_reads + 1 if slow else 0
        return found

    def _follow_others(self) -> None:
        """Once one of a rank's workers reads ahead, all must, or each would read the same bytes again."""
        if not self.reads_ahead and (now := time.monotonic()) - self._looked > 0.02:
            self._looked = now
            if Spool.in_use(self._folder):
                self.reader.slow_reads = _SLOW_READS

    def _started(self) -> Spool:
        if self._spool is None:
            local = self.reader.slow_reads >= _SLOW_READS
            self._spool = Spool(
                self.share, self._folder, self.reader, *worker_place(), local=local, left_out=self._in_parts
            )
        return self._spool

    def close(self, *, keep: bool = False) -> None:
        """With `keep`, what it has fetched stays for the next pass."""
        if self._spool:
            self._spool.close(keep=keep)
