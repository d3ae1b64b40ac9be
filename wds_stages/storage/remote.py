"""Remote files through fsspec, with retries."""

from __future__ import annotations

import json
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from ..core.errors import ShardError
from ..core.extras import need
from ..core.naming import shown

T = TypeVar("T")

CONNECTIONS = 16  # at once, for one rank
ATTEMPTS = 7
FIRST_PAUSE = 0.1
_SILENCE_SECONDS = 60
_BLOCK = 4 << 20
_BLOCKS_AHEAD = 4

# File systems are never dropped: one collected in a forked worker would close its parent's connections.
_SYSTEMS: dict[tuple[int, str, str], Any] = {}
_MAKING: dict[int, threading.Lock] = {}


class Status(NamedTuple):
    size: int | None
    version: str
    ranges: bool


def file_system(url: str, options: Mapping[str, Any]) -> Any:
    scheme = url.partition("://")[0]
    key = (os.getpid(), scheme, json.dumps(options, sort_keys=True, default=repr))
    with _MAKING.setdefault(os.getpid(), threading.Lock()):
        if key not in _SYSTEMS:
            if scheme in ("http", "https"):
                aiohttp = need("aiohttp", "remote")
                timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
                options = {**options, "client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})}}
            elif scheme == "s3":
                need("s3fs", "remote")
                config = {"max_pool_connections": CONNECTIONS, **options.get("config_kwargs", {})}
                options = {**options, "config_kwargs": config}
            fsspec = need("fsspec", "remote")
            _forget_inherited_loop()
            _SYSTEMS[key] = fsspec.filesystem(scheme, **options)
    return _SYSTEMS[key]


def _forget_inherited_loop() -> None:
    """Older fsspec keeps its event loop over a fork, without the thread that ran it, so every call would hang."""
    from fsspec import asyn

    if asyn.iothread[0] is not None and not asyn.iothread[0].is_alive():
        asyn.reset_lock()


def retrying(url: str, attempt: Callable[[], T]) -> T:
    """Tries with growing pauses, then fails with the shard's name."""
    for done in range(1, ATTEMPTS + 1):
        try:
            return attempt()
        except (ImportError, ShardError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".replace(url, shown(url))
            refused = getattr(error, "status", None) in (401, 403, 410) or "Credentials" in type(error).__name__
            if refused or isinstance(error, (FileNotFoundError, PermissionError)):
                raise ShardError(
                    f"shard {shown(url)} cannot be opened ({cause}); check the URL and your credentials"
                ) from error
            if done == ATTEMPTS:
                raise ShardError(
                    f"shard {shown(url)} could not be read in {done} attempts ({cause}); "
                    "check the server and the network"
                ) from error
            time.sleep(FIRST_PAUSE * 2 ** (done - 1) * random.SystemRandom().uniform(0.5, 1))
    raise AssertionError


class RemoteFile:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url
        self._options = options
        self._known: Status | None = None

    @property
    def _system(self) -> Any:
        return file_system(self.url, self._options)

    @property
    def status(self) -> Status:
        # Not a cached_property, which before Python 3.12 lets only one thread at a time ask about any file.
        if self._known is None:
            self._known = retrying(self.url, self._http_status if self.url.startswith("http") else self._status)
        return self._known

    def read(self, start: int, stop: int) -> bytes:
        def attempt() -> bytes:
            data: bytes = self._system.cat_file(self.url, start=start, end=stop)
            if len(data) != stop - start:
                raise OSError(f"asked for {stop - start} bytes and got {len(data)}; was the shard replaced?")
            return data

        return retrying(self.url, attempt)

    def blocks(self) -> Generator[bytes, None, None]:
        """The whole file, front to back. A lost connection goes on where it stopped."""
        size = self.status.size
        if size is None or not self.status.ranges:
            yield from self._download(size)
            return
        pool = ThreadPoolExecutor(_BLOCKS_AHEAD)
        try:
            ahead: deque[Any] = deque()
            for start in range(0, size, _BLOCK):
                ahead.append(pool.submit(self.read, start, min(size, start + _BLOCK)))
                if len(ahead) > _BLOCKS_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if size > _BLOCK and RemoteFile(self.url, self._options).status != self.status:
            raise ShardError(f"shard {shown(self.url)} was replaced while it was read; start the run again")

    def _status(self) -> Status:
        self._system.invalidate_cache(self.url)
        info = self._system.info(self.url)
        version = next((info[k] for k in ("ETag", "etag", "generation", "mtime", "created") if k in info), "")
        return Status(info["size"], str(version), True)

    def _get(self, **headers: str) -> Any:
        # A size keeps fsspec from a request of its own, which would report a 503 as a missing file.
        headers = {**self._options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        return self._system.open(self.url, block_size=0, size=1, headers=headers)

    def _http_status(self) -> Status:
        with self._get(Range="bytes=0-0") as file:
            headers, ranges = file.r.headers, file.r.status == 206
        size = headers.get("Content-Range", "").rpartition("/")[2] if ranges else headers.get("Content-Length", "")
        version = headers.get("ETag") or headers.get("Last-Modified", "")
        return Status(int(size) if size.isdigit() else None, version, ranges and size.isdigit())

    def _download(self, size: int | None) -> Generator[bytes, None, None]:
        file, done = None, 0

        def attempt() -> bytes:
            nonlocal file
            try:
                if file is None:
                    file = self._get()
                    while file.tell() < done:
                        if not file.read(min(_BLOCK, done - file.tell())):
                            raise OSError("the connection closed early")
                block: bytes = file.read(_BLOCK)
                if not block and size is not None and done < size:
                    raise OSError("the connection closed early")
                return block
            except Exception:
                if file is not None:
                    file.close()
                file = None
                raise

        try:
            while block := retrying(self.url, attempt):
                done += len(block)
                yield block
        finally:
            if file is not None:
                file.close()
