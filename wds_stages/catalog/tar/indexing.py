"""The indexes of a set of shards, built in parallel and shared with other ranks."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tqdm import tqdm

from ...core.errors import OutageError, ShardError
from ...core.process import usable_cpus
from ...storage.local import renewing
from ...storage.parallel import in_parallel
from ...storage.remote import CONNECTIONS
from ...storage.shard import Shard
from ...storage.urls import local_path
from ..columns import Column, read_column
from .index_store import Found, IndexStore
from .measuring import Effort, in_child

_MOST_PROCESSES = 16
# Less than this is indexed before a pool of processes would have started.
_PARALLEL_BYTES = 32 << 20
_PATIENCE_SECONDS = 0.5


class Entry(NamedTuple):
    """What a reader needs to know of one indexed shard."""

    url: str
    samples: int
    index_path: Path
    stamp: dict[str, Any]
    content: str
    plain: bool  # not compressed
    by_ranges: bool  # plain, with each sample in one piece, and on a server that sends parts of it
    fingerprint: str = ""  # of the samples' bytes alone; "" if the index has no checksums
    fields: tuple[str, ...] = ()
    options: Mapping[str, Any] = {}  # for fsspec
    doubted: str | None = None  # the shard's version, if the index was made for another and columns need a check
    records: Mapping[str, list[str]] = {}  # the names in each computed column that the index keeps, by its id
    cache: bool = False  # what is fetched of it is kept on the local disk

    @property
    def version(self) -> str:
        """The shard's, when it was opened."""
        return str(self.stamp["version"] if self.doubted is None else self.doubted)


@dataclass
class Indexed:
    """A shard's entry (None if it cannot be read at all), its columns, and what is wrong with it."""

    entry: Entry | None
    columns: list[Any]
    errors: list[ShardError]


_Built: TypeAlias = list[Indexed | None]
_Visit: TypeAlias = Callable[..., Indexed | None]


def index_shards(
    urls: Sequence[str], store: IndexStore, columns: Sequence[Column], *, workers: int | None = None, read: bool = True
) -> list[Indexed]:
    """Loads each shard's index, and builds what is missing. Without `read`, the columns stay on disk."""
    local = all(local_path(url) is not None for url in urls)
    visit = partial(_visit, store=store, columns=columns, read=read)
    found = list(in_parallel(visit, urls, 1 if local else CONNECTIONS, fork=False))
    if missing := [at for at, indexed in enumerate(found) if indexed is None]:
        lacking = [urls[at] for at in missing]
        functions = [column for column in columns if column.is_function]
        with contextlib.closing(_Progress(len(missing), "computing" if functions else "indexing")) as progress:
            if functions:
                built = _by_functions(visit, lacking, workers or usable_cpus(), functions, progress)
            else:
                built = _by_probes(visit, lacking, workers, local, progress)
        for at, indexed in zip(missing, built):
            found[at] = indexed
    return [indexed for indexed in found if indexed is not None]


def _by_probes(visit: _Visit, urls: Sequence[str], workers: int | None, local: bool, progress: _Progress) -> _Built:
    if workers is None and local:
        small = sum(os.path.getsize(str(local_path(url))) for url in urls) < _PARALLEL_BYTES
        workers = 1 if small else min(_MOST_PROCESSES, usable_cpus())
    built: _Built = [None] * len(urls)
    for wait, todo in _rounds(built):
        job = partial(visit, wait=wait, effort=Effort())
        for at, indexed in zip(todo, in_parallel(job, [urls[at] for at in todo], workers or CONNECTIONS, local)):
            built[at] = indexed
            progress.report(at, indexed is not None)
    return built


def _by_functions(
    visit: _Visit, urls: Sequence[str], cpus: int, functions: Sequence[Column], progress: _Progress
) -> _Built:
    """In forked processes, and never in threads, which a user's function may not be safe in."""
    built: _Built = [None] * len(urls)
    cpus = cpus if _can_fork() else 1
    # Sizes may be made at every start, and are often done before a pool would have started.
    forks_at = time.monotonic() + _PATIENCE_SECONDS * all(column.gives == "sizes" for column in functions)

    def build(wait: bool, processes: int, at: int) -> Indexed | None:
        progress.report(at, 0)
        indexed = visit(urls[at], wait=wait, effort=Effort(processes, partial(progress.report, at), forks_at))
        progress.report(at, indexed is not None)
        return indexed

    for at in itertools.takewhile(lambda _: time.monotonic() < forks_at, range(len(urls))):
        built[at] = build(False, cpus, at)
    for wait, todo in _rounds(built):
        each = min(cpus, -(-2 * cpus // len(todo)))  # few shards get several processes each
        results = in_parallel(
            in_child(partial(build, wait, each)), todo, cpus, fork=True, meanwhile=progress.show, abort=progress.stop
        )
        for at, indexed in zip(todo, results):
            built[at] = indexed
    return built


def _rounds(built: _Built) -> Iterator[tuple[bool, list[int]]]:
    """Ranks that start together first pass over the shards that another is at, then wait for those."""
    for wait in (False, True):
        if todo := [at for at, indexed in enumerate(built) if indexed is None]:
            yield wait, todo


def _can_fork() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


class _Progress:
    """The fraction of each shard that is done, in memory that forked processes share."""

    def __init__(self, shards: int, doing: str) -> None:
        shared = np.frombuffer(mmap.mmap(-1, 8 * (1 + shards)), np.float64)
        self._stopped, self._done, self._owner = shared[:1], shared[1:], (os.getpid(), threading.get_ident())
        form = "{l_bar}{bar}| {n:.1f}/{total} shards [{elapsed}<{remaining}]"
        self._bar, self._shown = tqdm(total=shards, desc=doing, delay=1, bar_format=form, miniters=0), 0.0

    def report(self, place: int, fraction: float) -> None:
        if self._stopped[0]:
            raise KeyboardInterrupt
        self._done[place] = fraction
        if self._owner == (os.getpid(), threading.get_ident()):
            self.show()

    def show(self) -> None:
        if time.monotonic() > self._shown + 0.1:
            self._shown = time.monotonic()
            self._bar.update(max(0.0, float(self._done.sum()) - self._bar.n))

    def stop(self) -> None:
        self._stopped[0] = 1

    def close(self) -> None:
        self.stop()
        self._shown = 0.0
        self.show()
        self._bar.close()


def _visit(
    url: str,
    *,
    store: IndexStore,
    columns: Sequence[Column],
    read: bool,
    effort: Effort | None = None,
    wait: bool = True,
) -> Indexed | None:
    """With no `effort`, it only looks for an index."""
    shard = Shard(url, store.options)

    def look() -> tuple[str, Found | None]:
        stamp = shard.stamp()
        found = store.build(shard, stamp, columns, effort, wait=wait) if effort else store.find(shard, stamp, columns)
        return stamp["version"], found

    try:
        version, found = renewing(shard.name, look)
    except OutageError:
        raise
    except ShardError as error:
        return Indexed(None, [], [error])
    if found is None:
        return None
    path, index = found
    plain = index.meta["plain"]
    by_ranges = plain and shard.has_ranges and not index.scattered
    entry = Entry(url, len(index), path, index.meta["stamp"], index.meta["content"], plain, by_ranges)._replace(
        fingerprint=index.fingerprint,
        fields=tuple(index.meta["fields"]),
        options=store.options,
        cache=store.cache,
        doubted=None if index.vouches_for(None, version) else version,
        records={id: kept["names"] for id, kept in index.meta["columns"].items() if "names" in kept},
    )
    return Indexed(
        entry, [read_column(index, c) for c in columns if read], [ShardError(d) for d in index.meta["damage"]]
    )
