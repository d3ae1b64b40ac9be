"""Reads chosen fields of samples that no plan has listed ahead, as those of joined shards.

On a server, a request for each sample would be slow. So a shard is divided into runs of about a megabyte, and a run
whose other samples will be wanted soon is fetched whole, into a folder that a rank's workers share.
"""

from __future__ import annotations

import bisect
import contextlib
import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import OutageError, ShardError
from ...core.file_slice import read_at
from ...core.shape import Array
from ...storage.files import locked, written_whole
from ...storage.parallel import Background
from ...storage.remote import CONNECTIONS, RemoteFile
from ...storage.scratch import Scratch
from ...storage.tar import BLOCK
from .reader import OpenShard, Reader, SideReader
from .shard_list import ShardList

# Fetching this much takes about as long as another request.
_RUN_BYTES, _MOST_RUN_BYTES, _LEAST_SAMPLES = 1 << 20, 16 << 20, 8
_GAP = 256 << 10  # fields that are not in use are fetched, up to this many bytes in a row, to save a request
_HELD_BYTES, _KNOWN_RUNS = 1 << 30, 4096
# A run is fetched if one in so many of its samples is wanted near the one that is read.
_SPARSEST = 16

# Given a place in the list that is read, and a distance, the storage numbers that are read at about the same time.
Near = Callable[[int, int], Array]


class _Range(NamedTuple):
    start: int
    stop: int
    shard: int
    shared: bool  # by the samples of a run


class FieldReader:
    def __init__(self, shards: ShardList) -> None:
        self._shards, self._reader, self._scratch = shards, SideReader(shards), Scratch()
        self._runs: dict[tuple[int, int, Collection[str] | None], list[_Range]] = {}
        self._unswept = _HELD_BYTES

    def names(self, number: int) -> list[str]:
        """Those of a sample's fields."""
        reader = self._reader.get()
        shard, position = map(int, reader.locate(np.array(number)))
        return [member[0] for member in reader.shard(shard).index.members(position)]

    def read(self, numbers: Array, fields: frozenset[str] | None, near: Near) -> list[dict[str, Any] | ShardError]:
        """Each sample with just these fields (None for all), or why it cannot be read."""
        reader = self._reader.get()
        shards, positions = (each.tolist() for each in reader.locate(numbers))
        if not reader.reaches_server(shards):
            return reader.read(shards, positions, fields)
        wanted = [
            _caught(partial(self._ranges, reader, shard, position, fields, partial(near, at)))
            for at, (shard, position) in enumerate(zip(shards, positions))
        ]
        with contextlib.ExitStack() as stack:
            parts = dict.fromkeys(part for own in wanted if isinstance(own, list) for part in own)
            held: dict[_Range, Any] = {part: self._opened(part, stack) for part in parts}
            with Background(CONNECTIONS) as pool:
                lacking = [part for part, read in held.items() if read is None]
                held.update(zip(lacking, pool.map(lambda part: _caught(partial(self._fetched, part, stack)), lacking)))

            def sample(shard: int, position: int, own: list[_Range]) -> Any:
                def read(size: int, offset: int) -> bytes:
                    part = own[bisect.bisect_right(own, offset, key=lambda each: each.start) - 1]
                    if isinstance(source := held[part], ShardError):
                        raise source
                    data: bytes = source(size, offset - part.start)
                    return data

                return reader.shard(shard).samples([position], read, 0, fields)[0]

            return [
                _caught(partial(sample, shard, position, own))
                if isinstance(own, list)
                else own or reader.read([shard], [position], fields)[0]
                for shard, position, own in zip(shards, positions, wanted)
            ]

    def _ranges(
        self, reader: Reader, shard: int, position: int, fields: frozenset[str] | None, near: Callable[[int], Array]
    ) -> list[_Range] | None:
        """Those that hold a sample's fields, in order. None for a shard that is not read by ranges."""
        if not (opened := reader.shard(shard)).entry.by_ranges:
            return None
        usual = max(1, opened.index.meta["tar_bytes"] // len(opened.index))
        step = max(1, _RUN_BYTES // usual, min(_LEAST_SAMPLES, _MOST_RUN_BYTES // usual))
        start = position - position % step
        stop, first = min(start + step, len(opened.index)), int(self._shards.starts[shard])
        if (ranges := self._runs.get(run := (shard, start, fields))) is None:
            others = near(4 * step) - first
            if np.count_nonzero((start <= others) & (others < stop)) < max(2, (stop - start) // _SPARSEST):
                return _spanning(opened, shard, position, position + 1, fields)
            if len(self._runs) >= _KNOWN_RUNS:
                self._runs.clear()
            ranges = self._runs[run] = _spanning(opened, shard, start, stop, fields)
        if len(ranges) < 2:
            return ranges
        own = _spanning(opened, shard, position, position + 1, fields)
        return [part for part in ranges if any(part.start <= each.start < part.stop for each in own)]

    def _opened(self, part: _Range, stack: contextlib.ExitStack) -> Callable[[int, int], bytes] | None:
        """What reads a range that has been fetched. It stays readable if another worker removes its file."""
        with contextlib.suppress(FileNotFoundError):
            if part.shared:
                stack.callback(os.close, handle := os.open(self._path(part), os.O_RDONLY))
                return partial(read_at, handle)
        return None

    def _fetched(self, part: _Range, stack: contextlib.ExitStack) -> Callable[[int, int], bytes]:
        entry = self._shards.entry(part.shard)
        remote = RemoteFile(entry.url, entry.options, entry.stamp["version"])
        with locked(self._path(part)) if part.shared else contextlib.nullcontext():
            if read := self._opened(part, stack):
                return read
            data = remote.read(part.start, part.stop)
            if part.shared:
                with written_whole(self._path(part)) as file:
                    file.write(data)
                self._sweep(len(data))
        return lambda size, offset: data[offset : offset + size]

    def _path(self, part: _Range) -> Path:
        return self._scratch.folder() / f"range-{part.shard}-{part.start}-{part.stop}"

    def _sweep(self, added: int) -> None:
        """Now and then, removes the ranges that were fetched longest ago."""
        self._unswept += added
        if self._unswept < _HELD_BYTES // 32:
            return
        self._unswept, files, held = 0, [], 0
        for path in self._scratch.folder().glob("range-*"):
            with contextlib.suppress(FileNotFoundError):
                files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            if (held := held + size) > _HELD_BYTES:
                path.unlink(missing_ok=True)


def _spanning(opened: OpenShard, shard: int, start: int, stop: int, fields: Collection[str] | None) -> list[_Range]:
    """Few ranges that hold these fields, with their headers, of the samples at the positions `start` to `stop`."""
    arrays, names = opened.index.arrays, opened.index.meta["fields"]
    members = slice(*arrays["bounds"][[start, stop]].tolist())
    spans = zip(*(arrays[name][members].tolist() for name in ("offsets", "sizes", "fields")))
    ranges: list[_Range] = []
    for offset, size, field in sorted(spans):
        if fields is None or names[field] in fields:
            begins = ranges.pop().start if ranges and offset - ranges[-1].stop <= _GAP else offset - BLOCK
            ranges.append(_Range(begins, offset + size, shard, stop - start > 1))
    return ranges


def _caught(read: Callable[[], Any]) -> Any:
    """Its result, or the error of a shard that is missing or has changed."""
    try:
        return read()
    except OutageError:
        raise
    except ShardError as error:
        return error
