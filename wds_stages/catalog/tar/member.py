"""A long recording in a shard, of which only the parts that a span needs are read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from ...core.errors import ShardError
from ...core.file_slice import FileSlice
from ...core.shape import Span
from ...media.kind import Excerpt, Wanted
from ...media.kinds import excerpts
from ...media.needs import Decodes
from ...storage.parallel import Background
from ...storage.remote import CONNECTIONS

_LEAST_REQUEST = 16 << 10


class _Shard(Protocol):
    @property
    def entry(self) -> Any: ...

    def bytes_at(self, start: int, stop: int) -> bytes: ...


class Member(FileSlice):
    """It is sliced as bytes are, so `member[:]` is the whole file. It keeps its header, and what `ahead` fetched."""

    def __init__(self, shard: _Shard, offset: int, size: int, head: bytes) -> None:
        super().__init__(-1, offset, size)
        self._shard, self._header = shard, {0: head}
        self._parts: dict[int, bytes] | None = None  # None until a span is known: all that is read is then header

    @property
    def remote(self) -> bool:
        return bool(self._shard.entry.by_ranges)

    def fetch(self, start: int, stop: int) -> bytes:
        for first, data in (*self._header.items(), *(self._parts or {}).items()):
            if first <= start < first + len(data):
                own = data[start - first : stop - first]
                return own if start + len(own) == stop else own + self.fetch(start + len(own), stop)
        end = min(self._size, max(stop, start + _LEAST_REQUEST)) if self.remote else stop
        data = self._shard.bytes_at(self._offset + start, self._offset + end)
        if len(data) < end - start:
            raise ShardError(f"shard {self._shard.entry.url.partition('?')[0]} has been cut short; restore it")
        if self._parts is not None:
            self._parts[start] = data
        elif self.remote and len(self._header) < 16 and len(data) < self._size // 8:
            self._header[start] = data
        return data[: stop - start]

    def ahead(self, name: str, span: Span, decodes: Decodes) -> Member:
        """A copy that has fetched, in one request, what the span is expected to need."""
        own = Member(self._shard, self._offset, self._size, b"")
        own._header = self._header
        with contextlib.suppress(ValueError):  # the transform meets it again, and tells the handler
            wanted = Wanted(fps=decodes.fps, sound=decodes.kind == "sound")
            (found,) = excerpts(name, own, [span], wanted, decodes.sample_rate)
            own._parts = {}
            if isinstance(found, Excerpt):
                own.fetch(found[1].start, found[1].stop)
        return own


def fetch_ahead(wanted: Iterable[tuple[Any, Span]], decodes: Decodes) -> None:
    """For samples and their spans in seconds, fetches all their parts from the server at once."""
    jobs = [
        (sample, name, span)
        for sample, span in wanted
        for name, value in (sample.items() if isinstance(sample, Mapping) else ())
        if type(value) is Member and value.remote and decodes.field in (None, name)
    ]
    if jobs:
        with Background(CONNECTIONS) as pool:
            fetched = list(pool.map(lambda job: job[0][job[1]].ahead(job[1], job[2], decodes), jobs))
        for (sample, name, _), member in zip(jobs, fetched):
            sample[name] = member
