"""Reads chosen fields of samples that no plan has listed ahead, as those of joined shards.

On a server, a request for each sample would be slow. So a shard is divided into runs of about 2 MB, and a run whose
other samples will be wanted soon is fetched whole, into a folder that a rank's workers share. Once two runs in a row
have been read, the next is fetched ahead.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import OutageError, ShardError
from ...core.file_slice import read_at
from ...core.shape import Array
from ...storage.files import locked, written_whole
from ...storage.parallel import Background
from ...storage.remote import CONNECTIONS
from ...storage.scratch import Scratch
from ...storage.tar import BLOCK
from .reader import OpenShard, Reader, SideReader, fetch_range
from .shard_list import ShardList

# A longer run would save requests, but waste more where a filter leaves few of its samples.
_RUN_BYTES, _MOST_RUN_BYTES, _LEAST_SAMPLES = 2 << 20, 16 << 20, 8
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
        self._runs: dict[tuple[int, int, Collection[str] | None], tuple[_Range, ...]] = {}
        self._steps: dict[int, int] = {}  # the samples in each of a shard's runs
        self._unswept = _HELD_BYTES

    def names(self, number: int) -> list[str]:
        """Those of a sample's fields."""
        reader = self._reader.get()
        shard, position = map(int, reader.locate(np.array(number)))
        return [member[0] for member in reader.shard(shard).index.members(position)]

    def read(self, numbers: Array, fields: frozenset[str] | None, near: Near) -> list[dict[str, Any] | ShardError]:
        """Each sample with just these fields (None for all), or why it cannot be read. `__key__` may be absent."""
        reader = self._reader.get()
        shards, positions = (each.tolist() for each in reader.locate(numbers))
        if not reader.reaches_server(shards):
            return reader.read(shards, positions, fields)
        found: list[Any] = [None] * len(shards)
        places: dict[tuple[_Range, ...], list[int]] = {}  # of the samples that lie in the same ranges
        for at, (shard, position) in enumerate(zip(shards, positions)):
            try:
                if own := self._ranges(reader.shard(shard), shard, position, fields, near, at):
                    places.setdefault(own, []).append(at)
                else:
                    found[at] = reader.read([shard], [position], fields)[0] if own is None else {}
            except OutageError:
                raise
            except ShardError as error:
                found[at] = error
        with contextlib.ExitStack() as stack:
            held: dict[_Range, Any] = {part: self._opened(part, stack) for own in places for part in own}
            if lacking := [part for part, read in held.items() if read is None]:
                with Background(CONNECTIONS) as pool:
                    held.update(zip(lacking, pool.map(lambda part: _caught(self._fetched, part, stack), lacking)))
            for own, ats in places.items():
                samples = _caught(_read_from, reader, own, held, [positions[at] for at in ats], fields)
                for at, sample in zip(ats, samples if isinstance(samples, list) else itertools.repeat(samples)):
                    found[at] = sample
        return found

    def _ranges(
        self, opened: OpenShard, shard: int, position: int, fields: frozenset[str] | None, near: Near, at: int
    ) -> tuple[_Range, ...] | None:
        """Those that hold a sample's fields, in order. None for a shard that is not read by ranges."""
        if not opened.entry.by_ranges:
            return None
        if (step := self._steps.get(shard)) is None:
            usual = max(1, opened.index.meta["tar_bytes"] // opened.entry.samples)
            step = self._steps[shard] = max(1, _RUN_BYTES // usual, min(_LEAST_SAMPLES, _MOST_RUN_BYTES // usual))
        start = position - position % step
        if (ranges := self._runs.get((shard, start, fields))) is None:
            stop, end = (min(start + runs * step, opened.entry.samples) for runs in (1, 2))
            others = near(at, 4 * step) - self._shards.starts[shard]
            if not _is_wanted(start, stop, others):
                return _spanning(opened, shard, position, position + 1, fields)
            if (shard, start - step, fields) in self._runs and _is_wanted(stop, end, others):
                following = _spanning(opened, shard, stop, end, fields)
                threading.Thread(target=self._fetch_ahead, args=(following,), daemon=True).start()
            if len(self._runs) >= _KNOWN_RUNS:
                self._runs.clear()
            ranges = self._runs[shard, start, fields] = _spanning(opened, shard, start, stop, fields)
        if len(ranges) < 2:
            return ranges
        own = _spanning(opened, shard, position, position + 1, fields)
        return tuple(part for part in ranges if any(part.start <= each.start < part.stop for each in own))

    def _opened(self, part: _Range, stack: contextlib.ExitStack) -> Callable[[int, int], bytes] | None:
        """What reads a range that has been fetched. It stays readable if another worker removes its file."""
        with contextlib.suppress(FileNotFoundError):
            if part.shared:
                stack.callback(os.close, handle := os.open(self._path(part), os.O_RDONLY))
                return partial(read_at, handle)
        return None

    def _fetched(self, part: _Range, stack: contextlib.ExitStack) -> Callable[[int, int], bytes]:
        entry = self._shards.entry(part.shard)
        with locked(path := Path(self._path(part))) if part.shared else contextlib.nullcontext():
            if read := self._opened(part, stack):
                return read
            data = fetch_range(entry, part.start, part.stop)
            if part.shared:
                with written_whole(path) as file:
                    file.write(data)
                self._sweep(len(data))
        return lambda size, offset: data[offset : offset + size]

    def _fetch_ahead(self, parts: Sequence[_Range]) -> None:
        # An error comes again when a sample is read, in the thread that can raise it.
        with contextlib.suppress(ShardError, OSError), contextlib.ExitStack() as stack:
            for part in parts:
                self._fetched(part, stack)

    @cached_property
    def _folder(self) -> Path:
        return self._scratch.folder()

    def _path(self, part: _Range) -> str:
        return f"{self._folder}/range-{part.shard}-{part.start}-{part.stop}"

    def _sweep(self, added: int) -> None:
        """Now and then, removes the ranges that were fetched longest ago."""
        self._unswept += added
        if self._unswept < _HELD_BYTES // 32:
            return
        self._unswept, files, held = 0, [], 0
        for path in self._folder.glob("range-*"):
            with contextlib.suppress(FileNotFoundError):
                files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            if (held := held + size) > _HELD_BYTES:
                path.unlink(missing_ok=True)


def _is_wanted(start: int, stop: int, positions: Array) -> bool:
    """Whether enough of a run's samples are among these."""
    return bool(np.count_nonzero((start <= positions) & (positions < stop)) >= max(2, (stop - start) // _SPARSEST))


def _spanning(
    opened: OpenShard, shard: int, start: int, stop: int, fields: Collection[str] | None
) -> tuple[_Range, ...]:
    """Few ranges that hold these fields, with their headers, of the samples at the positions `start` to `stop`."""
    arrays, names = opened.index.arrays, opened.index.meta["fields"]
    members = slice(*arrays["bounds"][[start, stop]].tolist())
    spans = zip(*(arrays[name][members].tolist() for name in ("offsets", "sizes", "fields")))
    ranges: list[_Range] = []
    for offset, size, field in sorted(spans):
        if fields is None or names[field] in fields:
            begins = ranges.pop().start if ranges and offset - ranges[-1].stop <= _GAP else offset - BLOCK
            ranges.append(_Range(begins, offset + size, shard, stop - start > 1))
    return tuple(ranges)


def _read_from(
    reader: Reader,
    parts: Sequence[_Range],
    held: Mapping[_Range, Any],
    positions: list[int],
    fields: Collection[str] | None,
) -> list[Any]:
    """Samples of one shard. `held` has what reads each range, or why it could not be fetched."""
    for error in [held[part] for part in parts if isinstance(held[part], ShardError)]:
        raise error

    def read(size: int, offset: int) -> bytes:
        part = next(part for part in reversed(parts) if part.start <= offset)
        data: bytes = held[part](size, offset - part.start)
        return data

    source, shift = (held[parts[0]], parts[0].start) if len(parts) == 1 else (read, 0)
    return reader.shard(parts[0].shard).samples(positions, source, shift, fields)


def _caught(read: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, or the error of a shard that is missing or has changed."""
    try:
        return read(*arguments)
    except OutageError:
        raise
    except ShardError as error:
        return error
