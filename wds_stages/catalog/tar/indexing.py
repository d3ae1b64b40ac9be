"""The indexes of a set of shards, built in parallel and shared with other ranks."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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

_MOST_PROCESSES = 16
# Less than this is indexed before a pool of processes would have started.
_PARALLEL_BYTES = 32 << 20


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


@dataclass
class Indexed:
    """A shard's entry (None if it cannot be read at all), its columns, and what is wrong with it."""

    entry: Entry | None
    columns: list[Any]
    errors: list[ShardError]


def index_shards(
    urls: Sequence[str], store: IndexStore, columns: Sequence[Column], *, workers: int | None = None, read: bool = True
) -> list[Indexed]:
    """Loads each shard's index, and builds what is missing. Without `read`, the columns stay on disk."""
    local = all(local_path(url) is not None for url in urls)
    visit = partial(_visit, store=store, columns=columns, read=read)
    found = list(in_parallel(partial(visit, build=False), urls, 1 if local else CONNECTIONS, fork=False))
    missing = [at for at, indexed in enumerate(found) if indexed is None]
    if missing:
        if workers is None and local:
            small = sum(os.path.getsize(str(local_path(urls[at]))) for at in missing) < _PARALLEL_BYTES
            workers = 1 if small else min(_MOST_PROCESSES, usable_cpus())
        with tqdm(total=len(missing), desc="indexing", unit="shard", delay=1) as progress:
            # Ranks that start together first pass over the shards that another is at, then wait for those.
            for wait in (False, True):
                todo = [at for at in missing if found[at] is None]
                built = in_parallel(partial(visit, wait=wait), [urls[at] for at in todo], workers or CONNECTIONS, local)
                for at, indexed in zip(todo, built):
                    found[at] = indexed
                    progress.update(indexed is not None)
    return [indexed for indexed in found if indexed is not None]


def _visit(
    url: str, *, store: IndexStore, columns: Sequence[Column], read: bool, build: bool = True, wait: bool = True
) -> Indexed | None:
    shard = Shard(url, store.options)

    def look() -> Found | None:
        stamp = shard.stamp()
        return store.build(shard, stamp, columns, wait=wait) if build else store.find(shard, stamp, columns)

    try:
        found = renewing(shard.name, look)
    except OutageError:
        raise
    except ShardError as error:
        return Indexed(None, [], [error])
    if found is None:
        return None
    path, index = found
    plain = index.meta["plain"]
    by_ranges = plain and shard.has_ranges and not index.scattered
    entry = Entry(
        url, len(index), path, index.meta["stamp"], index.meta["content"], plain, by_ranges, index.fingerprint
    )._replace(fields=tuple(index.meta["fields"]), options=store.options)
    return Indexed(
        entry, [read_column(index, c) for c in columns if read], [ShardError(d) for d in index.meta["damage"]]
    )
