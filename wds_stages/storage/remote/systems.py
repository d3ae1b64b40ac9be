"""Object stores and the rest that fsspec reads."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Generator, Mapping
from typing import Any, ClassVar, TypeVar

from ...core.extras import need
from .transport import CONNECTIONS, PIECE_BYTES, Busy, LockedOut, Replaced, Status, Transport, Write, retrying

T = TypeVar("T")

_VERSIONS = ("blob_id", "ETag", "etag", "generation", "mtime", "created")
# One client of these serves every URL. For the rest, such as hdfs and sftp, the URL says which server to connect to.
_ANY_HOST = ("http", "https", "s3", "s3a", "hf")

# Clients are never dropped: one collected in a forked worker would close its parent's connections.
CLIENTS: dict[tuple[int, str, str, str], Any] = {}
_MAKING: dict[int, threading.RLock] = {}


def kept(kind: str, url: str, options: Mapping[str, Any], make: Callable[[], T]) -> T:
    """This process's one client of a kind, for this URL's server and these options."""
    scheme, _, rest = url.partition("://")
    server = scheme if scheme in _ANY_HOST else f"{scheme}://{rest.partition('/')[0]}"
    key = (os.getpid(), kind, server, json.dumps(dict(options), sort_keys=True, default=repr))
    with _MAKING.setdefault(os.getpid(), threading.RLock()):
        if key not in CLIENTS:
            CLIENTS[key] = make()
    client: T = CLIENTS[key]
    return client


def file_system(url: str, options: Mapping[str, Any]) -> Any:
    return kept("file system", url, options, lambda: _file_system(url, options))


def matching(pattern: str, options: Mapping[str, Any]) -> list[str]:
    """The URLs that a glob matches now."""
    system = file_system(pattern, options)
    system.invalidate_cache()
    names = retrying(pattern, lambda: system.glob(pattern))
    if pattern.partition("://")[0] in _ANY_HOST:
        return [system.unstrip_protocol(name) for name in names]
    # A file system lists its own paths, which lack the host, the port and the user.
    path = need("fsspec.core", "remote").strip_protocol(pattern)
    return [with_start_of(pattern, path, name) for name in names]


def with_start_of(url: str, other: str, name: str) -> str:
    """`url` and `other` are two forms of one address that end alike. Gives `name`, which is like the second, as the
    first would have it.

    >>> with_start_of("hdfs://named/data/*.tar", "/data/*.tar", "/data/0.tar")
    'hdfs://named/data/0.tar'
    """
    same = len(os.path.commonprefix([url[::-1], other[::-1]]))  # noqa: RUF071
    return url[: len(url) - same] + name.removeprefix(other[: len(other) - same])


def _file_system(url: str, options: Mapping[str, Any]) -> Any:
    scheme = url.partition("://")[0]
    if scheme in ("http", "https"):
        need("aiohttp", "remote")
        options = {**options, "client_kwargs": {"trust_env": True, **options.get("client_kwargs", {})}}
    elif scheme == "s3":
        need("s3fs", "remote")
        config = {"max_pool_connections": CONNECTIONS, **options.get("config_kwargs", {})}
        options = {**options, "config_kwargs": config}
    elif scheme == "hf":
        need("huggingface_hub", "hub")
    fsspec = need("fsspec", "remote")
    from fsspec import asyn

    # Older fsspec keeps its event loop over a fork, without the thread that ran it, so every call would hang.
    if asyn.iothread[0] is not None and not asyn.iothread[0].is_alive():
        asyn.reset_lock()
    if scheme in _ANY_HOST:
        return fsspec.filesystem(scheme, **options)
    return fsspec.core.url_to_fs(url, **options)[0]


class Files(Transport):
    """Any file system, by the calls that all have. One listing serves all the shards in it."""

    def __init__(self, system: Any) -> None:
        self.system = system

    def status(self, url: str) -> Status:
        return _status(self.system.info(url))

    def read(self, url: str, start: int, stop: int, version: str, write: Write) -> None:
        if self.system.async_impl:
            write(self.system.cat_file(url, start=start, end=stop))
            return
        with self.system.open(url, cache_type="none") as file:  # the others' cat_file reads megabytes ahead
            file.seek(start)
            write(file.read(stop - start))

    def stream(self, url: str, version: str) -> Generator[bytes, None, None]:
        yield self.system.cat_file(url)

    def confirm(self, url: str, version: str) -> None:
        self.system.invalidate_cache(url)
        if self.status(url).version != version:
            raise Replaced

    def forget(self) -> None:
        self.system.invalidate_cache()


class S3(Transport):
    """s3fs's own reads cannot be told which ETag to expect, so these go to its client."""

    # botocore takes far longer to parse its descriptions of S3 than to connect. Forked workers inherit these.
    _descriptions: ClassVar[Any] = None

    def __init__(self, system: Any) -> None:
        from aiobotocore.session import AioSession

        self.system = system
        if system.session is None:
            system.session = session = AioSession(**system.kwargs)
            S3._descriptions = S3._descriptions or session.get_component("data_loader")
            session.register_component("data_loader", S3._descriptions)

    def status(self, url: str) -> Status:
        return _status(self._call(self.system._info, url, refresh=True))

    def read(self, url: str, start: int, stop: int, version: str, write: Write) -> None:
        self._call(self._get, url, version, write, Range=f"bytes={start}-{stop - 1}")

    def stream(self, url: str, version: str) -> Generator[bytes, None, None]:
        pieces: list[bytes] = []
        self._call(self._get, url, version, pieces.append)
        yield from pieces

    async def _get(self, url: str, version: str, write: Write, **asked: str) -> None:
        bucket, key, version_id = self.system.split_path(url)
        asked |= {name: value for name, value in (("IfMatch", version), ("VersionId", version_id)) if value}
        answer = await self.system._call_s3("get_object", Bucket=bucket, Key=key, **self.system.req_kw, **asked)
        try:
            if version and answer.get("ETag", version) != version:
                raise Replaced
            while piece := await answer["Body"].read(PIECE_BYTES):
                write(piece)
        finally:
            answer["Body"].close()

    def _call(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        from botocore.exceptions import CredentialRetrievalError, NoCredentialsError, PartialCredentialsError
        from fsspec.asyn import sync

        try:
            return sync(self.system.loop, call, *arguments, **options)
        except (NoCredentialsError, PartialCredentialsError, CredentialRetrievalError) as error:
            raise LockedOut(error) from None
        except OSError as error:
            answer = getattr(error.__cause__, "response", None) or {}
            about = answer.get("ResponseMetadata", {})
            if about.get("HTTPStatusCode") in (412, 416):
                raise Replaced from None
            if answer.get("Error", {}).get("Code") in ("ExpiredToken", "InvalidAccessKeyId", "InvalidToken"):
                raise LockedOut(error) from None
            if (wait := about.get("HTTPHeaders", {}).get("retry-after", "")).isdigit():
                raise Busy(str(error), int(wait)) from None
            raise


def _status(info: Mapping[str, Any]) -> Status:
    version = next((info[name] for name in _VERSIONS if name in info), "")
    return Status(info["size"], str(version), True)
