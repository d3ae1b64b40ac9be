"""Streams samples from shards."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from torch.utils.data import get_worker_info
from webdataset import reraise_exception

from ..core.checks import function
from ..core.errors import Handler, OutageError, SampleError, ShardError
from ..core.factory import Made, factory
from ..core.failures import Failures
from .remote import forget_listings
from .shard import Shard
from .swap import refuse_unfinished
from .tar import DamageError, Member, follow, is_note, may_belong, split_name, walk

# Keys are remembered to notice one that comes back. So that memory does not grow with the shard, only
# this many of the first are kept, and up to this many of the latest.
_REMEMBERED = 2048


@dataclass(frozen=True)
class TarSamples(Made):
    handler: Handler
    options: Mapping[str, Any]

    def __call__(self, shards: Iterable[Any]) -> Iterator[dict[str, Any]]:
        failures, swaps = Failures(self.handler), dict[str, dict[str, str]]()
        forget_listings()
        for item in shards:
            shard = Shard(os.fspath(item["url"] if isinstance(item, Mapping) else item), self.options)
            refuse_unfinished([shard.path] if shard.path else [], swaps)
            for sample in _samples(shard):
                if type(sample) is dict:
                    failures.succeeded()
                    yield sample
                elif not failures.report(sample):
                    return
        # One of several workers may have been dealt nothing but a bad shard, which the handler has let go.
        if getattr(get_worker_info(), "num_workers", 1) == 1:
            failures.finish()


@factory
def tar_samples(handler: Handler = reraise_exception, *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """A faster, stricter stage in place of `wds.tarfile_to_samples()`.

    It reads links, concatenated and compressed tars and fsspec URLs (with `storage_options`), and passes
    over stray files. A damaged shard, or a key whose fields are not adjacent, goes to `handler`.

        wds.DataPipeline(wds.SimpleShardList(urls), ws.split_by_rank(), wds.split_by_worker, ws.tar_samples())
    """
    function("handler", handler)
    return TarSamples(handler, dict(storage_options or {}))


def _samples(shard: Shard) -> Iterator[Any]:
    """Yields samples, and errors for the handler."""
    first: dict[str, tuple[str, ...]] = {}
    latest: dict[str, tuple[str, ...]] = {}
    key, url = "", shard.name
    sample: dict[str, Any] = {}
    try:
        with contextlib.ExitStack() as stack:
            stream, links = stack.enter_context(shard.open()), _Links(shard, stack)
            for member in walk(stream, shard.name):
                if (split := split_name(member[0])) is None:
                    continue
                if split[0] != key or split[1] in sample:
                    if sample and (len(sample) > 3 or not is_note(key, sample)):
                        if len(latest) == _REMEMBERED:
                            latest = {}
                        (first if len(first) < _REMEMBERED else latest)[key] = tuple(sample)
                        yield sample
                    key, sample = split[0], {"__key__": split[0], "__url__": url}
                    # A key that brings a field a second time is another sample, as in tars joined with cat.
                    if (earlier := first.get(key) or latest.get(key)) and split[1] not in earlier:
                        yield _apart(key, split[1], shard)
                        key, sample = "", {}
                        continue
                try:
                    sample[split[1]] = member[4] if member[5] is None else links.read(member)
                except DamageError as error:
                    yield error
        if sample and not is_note(key, sample):
            yield sample
    except OutageError:
        raise
    except ShardError as error:
        if sample and not may_belong(key, getattr(error, "member", None)):
            yield sample
        yield error


def _apart(key: str, field: str, shard: Shard) -> SampleError:
    return SampleError(
        f"sample {key} in {shard.name} has fields that are not adjacent: its .{field} comes after other samples; "
        "read the shard with ws.IndexedShards, which joins them, or pack it again with `tar --sort=name`",
        key=key,
        url=shard.url,
    )


@contextlib.contextmanager
def _up_to_damage() -> Iterator[None]:
    """For the second reading of a shard. The first reports damage when it gets there."""
    try:
        yield
    except OutageError:
        raise
    except ShardError:
        pass


class _Links:
    """Finds what links stand for, on a second reading of the shard that begins at the first link."""

    def __init__(self, shard: Shard, stack: contextlib.ExitStack) -> None:
        self._shard, self._stack = shard, stack
        self._file: BinaryIO | None = None
        self._members: dict[str, Member] = {}

    def read(self, link: Member) -> bytes:
        if self._file is None:
            self._file = file = self._stack.enter_context(self._shard.open())
            with _up_to_damage():
                if not file.seekable():
                    self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                    shutil.copyfileobj(file, self._file)
            size = self._file.seek(0, os.SEEK_END)
            self._file.seek(0)
            with _up_to_damage():
                for member in walk(self._file, self._shard.name, file_size=size):
                    self._members[posixpath.normpath(member[0])] = member
        _, offset, size, *_ = follow(link, self._members, self._shard.name)
        self._file.seek(offset)
        return self._file.read(size)
