"""Reads the samples of a rank's share, from disk or through the spool."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...catalog.tar.reader import Reader
from ...core.process import worker_place
from ...core.shape import Array
from ...plans.share import Share
from .spool import Spool


class ShareReader:
    """One worker's, for one stretch. The `reader` outlives it, and the rank's workers share `folder`."""

    def __init__(self, share: Share, folder: Path, reader: Reader) -> None:
        self.share, self.reader, self._folder = share, reader, folder
        self._spool: Spool | None = None

    def warm(self) -> None:
        """Starts to fetch what its first batches need. It is called once, shortly before the stretch before ends."""
        if self.reader.remote:
            self._started().warm()

    def read(self, row: int, places: Array, rows_at_once: int = 1) -> tuple[list[Any], list[int], list[int]]:
        """The samples (or errors) at these places of the share, with their shards and positions."""
        shards, positions = (part.tolist() for part in self.reader.locate(self.share.indices[places]))
        if self.reader.reaches_server(shards):
            return self._started().read(places, shards, positions), shards, positions
        return self.reader.read(shards, positions), shards, positions

    def _started(self) -> Spool:
        self._spool = self._spool or Spool(self.share, self._folder, self.reader, *worker_place())
        return self._spool

    def close(self) -> None:
        if self._spool:
            self._spool.close()
