"""Reads the samples of a rank's share, from disk or through the spool."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...catalog.reader import Reader
from ...core.shape import Array
from ...core.workers import worker_place
from ...plans.share import Share
from .fetches import plan_fetches
from .spool import Spool

# A loader lets a worker run `prefetch_factor` turns ahead of the others. This is above the usual factors.
_LEAD_TURNS = 8


class ShareReader:
    """One worker's, for one stretch. The `reader` outlives it, and the rank's workers share `folder`."""

    def __init__(self, share: Share, folder: Path, reader: Reader) -> None:
        self.share, self.reader, self.fetches = share, reader, plan_fetches(share, reader)
        worker, self._workers = worker_place()
        self._spool = self.fetches and Spool(self.fetches, folder, reader, worker, self._workers)

    def warm(self) -> None:
        """Starts to fetch what its first batches need. It is called once, shortly before the stretch before ends."""
        if self._spool:
            self._spool.advance(0, -1)

    def read(self, row: int, places: Array, rows_at_once: int = 1) -> tuple[list[Any], list[int], list[int]]:
        """The samples (or errors) at these places of the share, with their shards and positions."""
        shards, positions = (part.tolist() for part in self.reader.locate(self.share.indices[places]))
        if not (self._spool and self.fetches):
            return self.reader.read(shards, positions), shards, positions
        self._spool.advance(row, row - (_LEAD_TURNS + rows_at_once) * self._workers)
        samples = [
            self.reader.read_one(shard, position) if number < 0 else self._spool.read(number, position)
            for shard, position, number in zip(shards, positions, self.fetches.range_of[places].tolist())
        ]
        return samples, shards, positions

    def close(self) -> None:
        if self._spool:
            self._spool.close()
