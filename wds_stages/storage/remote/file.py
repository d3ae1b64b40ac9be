"""One file on a server, read in one version."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from typing import Any

from webdataset.gopen import rewrite_url

from ...core.extras import need
from ..parallel import Background
from .systems import CLIENTS, S3, Files, file_system, kept
from .transport import BLOCK_BYTES, GivenUp, Status, Transport, Unwritable, Write, retrying

_BLOCKS_AHEAD = 4


def located(url: str) -> str:
    """Where a URL leads, under webdataset's GOPEN_REWRITE."""
    return str(rewrite_url(url))


def _kept_transport(location: str, options: Mapping[str, Any]) -> Transport:
    return kept("transport", location, options, lambda: _transport(location, options))


def _transport(location: str, options: Mapping[str, Any]) -> Transport:
    scheme = location.partition("://")[0]
    if scheme in ("http", "https"):
        need("requests", "remote")
        from .http import Http

        client = options.get("client_kwargs", {})
        merged = {**client, **options, "headers": {**client.get("headers", {}), **options.get("headers", {})}}
        # Options that only aiohttp knows, such as a connector or an SSL context, leave the reading to it.
        if set(merged) - {"client_kwargs"} <= Http.OPTIONS and isinstance(merged.get("ssl", True), bool):
            return Http(merged)
    system = file_system(location, options)
    if scheme == "hf" and hasattr(system, "endpoint"):
        need("requests", "remote")
        from .hub import Hub

        return Hub(system)
    return S3(system) if scheme in ("s3", "s3a") else Files(system)


def forget_listings() -> None:
    """At the start of a pass over shards: what was listed for an earlier one may be out of date."""
    for (process, kind, *_), client in list(CLIENTS.items()):
        if (process, kind) == (os.getpid(), "transport"):
            client.forget()


class RemoteFile:
    """Every read is of `version`, or else of the version that `status` found. Another is a ShardError."""

    def __init__(self, url: str, options: Mapping[str, Any], version: str | None = None) -> None:
        self.url, self._location, self._version = url, located(url), version
        self._options, self._process, self._own = options, os.getpid(), _kept_transport(self._location, options)
        self._known: Status | None = None

    @property
    def _transport(self) -> Transport:
        """A file that a worker inherits, as it does a manifest, must leave its parent's connections alone."""
        return self._own if self._process == os.getpid() else _kept_transport(self._location, self._options)

    @property
    def status(self) -> Status:
        # Not a cached_property, which before Python 3.12 lets only one thread at a time ask about any file.
        if self._known is None:
            self._known = retrying(self.url, lambda: self._transport.status(self._location), seen=self._seen)
            self._version = self._known.version if self._version is None else self._version
        return self._known

    @property
    def _seen(self) -> bool:
        return self._version is not None

    def read(self, start: int, stop: int) -> bytes:
        pieces: list[bytes] = []
        self.copy(start, stop, pieces.append)
        return b"".join(pieces)

    def copy(self, start: int, stop: int, write: Write) -> None:
        """Passes a range on as it arrives. A lost connection goes on where it stopped."""

        def took(piece: bytes) -> None:
            nonlocal start
            if start + len(piece) > stop:
                raise GivenUp("the server sent more than the range that was asked")
            try:
                write(piece)
            except OSError as error:
                raise Unwritable(error) from None
            start += len(piece)

        def attempt() -> None:
            if start < stop:
                self._transport.read(self._location, start, stop, self._version or "", took)
            if start < stop:
                if self._version:
                    self._transport.confirm(self._location, self._version)
                raise OSError(f"the answer ended {stop - start:,} bytes early")

        retrying(self.url, attempt, seen=self._seen)

    def whole(self) -> bytes:
        """A small file, in one request."""
        return retrying(self.url, lambda: b"".join(self._transport.stream(self._location, self._version or "")))

    def blocks(self) -> Generator[bytes, None, None]:
        """The whole file, front to back. A lost connection goes on where it stopped."""
        size, _, ranges = self.status
        if size is None or not ranges:
            yield from self._download(size)
            return
        with Background(_BLOCKS_AHEAD) as pool:
            ahead: deque[Future[bytes]] = deque()
            for start in range(0, size, BLOCK_BYTES):
                ahead.append(pool.submit(self.read, start, min(size, start + BLOCK_BYTES)))
                if len(ahead) > _BLOCKS_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        if size > BLOCK_BYTES:
            retrying(self.url, lambda: self._transport.confirm(self._location, self._version or ""), seen=True)

    def _download(self, size: int | None) -> Generator[bytes, None, None]:
        """From a server with no ranges, where going on means reading again up to that point."""
        stream: Generator[bytes, None, None] | None = None
        done = reached = 0

        def attempt() -> bytes:
            nonlocal stream, reached
            current, stream = stream, None
            if current is None:
                current, reached = self._transport.stream(self._location, self._version or ""), 0
            for block in current:
                if (reached := reached + len(block)) > done:
                    stream = current
                    return block[done - reached :]
            if reached < max(done, size or 0):
                raise OSError("the connection closed early")
            return b""

        try:
            while block := retrying(self.url, attempt, seen=True):
                done += len(block)
                yield block
        finally:
            if stream is not None:
                stream.close()
