"""Opens a shard wherever it is, and unpacks it."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import shlex
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import cached_property
from typing import Any, BinaryIO

from webdataset.gopen import gopen, gopen_schemes

from ..core.errors import ShardError
from ..core.limits import limit, past
from ..core.naming import shown, unsigned, without_secrets
from .local import LocalFile, file_version, stamp_of
from .opener import open_remote
from .remote import RemoteFile, located
from .urls import local_path

_BUFFER = 1 << 17
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


class Shard:
    """A local file (`path`), a file on a server (`remote`), or a command's output (neither).

    `url` may hold secrets; `name` does not. `version` is the one that a server must send.
    """

    def __init__(self, url: str, options: Mapping[str, Any], version: str | None = None) -> None:
        self.url = url
        self.name = shown(url)
        self.path = local_path(url)
        self.options, self._version = options, version

    @cached_property
    def remote(self) -> RemoteFile | None:
        scheme = located(self.url).partition(":")[0]
        if self.path is not None or scheme == "pipe":
            return None
        try:
            return RemoteFile(self.url, self.options, self._version)
        except (ImportError, ValueError):
            if gopen_schemes.get(scheme, open_remote) is open_remote:
                raise
            return None  # webdataset has a command for this scheme

    @property
    def has_ranges(self) -> bool:
        return bool(self.remote and self.remote.status.ranges)

    @property
    def identity(self) -> str:
        """The same for this shard from any working folder, and under any signature."""
        return unsigned(located(self.url)) if self.path is None else os.path.abspath(self.path)

    def stamp(self) -> dict[str, Any]:
        """Values that change when the shard does."""
        if self.remote:
            return {"size": self.remote.status.size, "version": self.remote.status.version}
        if self.path is None:
            # All that can be known of a command is the state of the files it names.
            words = []
            with contextlib.suppress(ValueError):
                words = [word for word in shlex.split(located(self.url).partition(":")[2]) if os.path.isfile(word)]
            return {"size": None, "version": str([file_version(os.stat(word)) for word in words])}
        with self.open_file(1) as file:
            return stamp_of(file.fileno())

    def open_file(self, buffer: int = _BUFFER) -> io.BufferedReader:
        return io.BufferedReader(LocalFile(str(self.path), self.name), buffer)

    def is_plain_file(self) -> bool:
        """Whether members can be read in place, at their offsets."""
        if self.path is None:
            return False
        with self.open_file() as file:
            return _unpacker(file.raw.read(16) or b"") is None

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The tar's bytes, front to back, unpacked. A file that was rewritten meanwhile is an error at the end."""
        with contextlib.ExitStack() as stack:
            file = None if self.path is None else stack.enter_context(LocalFile(self.path, self.name))
            stream: io.BufferedReader[Any]
            if file:
                file.watch()
                stream = stack.enter_context(io.BufferedReader(file, _BUFFER))
            else:
                stream = stack.enter_context(block_reader(self.remote.blocks() if self.remote else self._piped()))
            unpacker = _unpacker(stream.peek(16))
            yield stack.enter_context(block_reader(self._unpacked(unpacker(stream)))) if unpacker else stream
            if file:
                file.check()

    def changed(self) -> ShardError:
        return ShardError(
            f"shard {self.name} changed after it was indexed; start the run again, which rebuilds the index, "
            "and write new data under new names"
        )

    def _piped(self) -> Generator[bytes, None, None]:
        try:
            pipe = gopen(self.url)
            try:
                while block := pipe.read(_BUFFER):
                    yield block
            except BaseException:
                if command := getattr(pipe, "proc", None):
                    command.terminate()  # closing waits for it, and it may be waiting for a server
                with contextlib.suppress(OSError):
                    pipe.close()
                raise
            pipe.close()
        except OSError as error:
            # webdataset's error repeats the command, secrets and all, before its exit status.
            cause = without_secrets(str(error).rpartition("): ")[2].partition(" {")[0])
            raise ShardError(f"shard {self.name} failed ({cause}); run the command to see why") from None

    def _unpacked(self, packed: Any) -> Generator[bytes, None, None]:
        total, most = 0, limit("unpacked_bytes")
        try:
            while block := packed.read1(_BUFFER):
                if (total := total + len(block)) > most:
                    raise ShardError(f"shard {self.name} unpacks to a size in bytes {past('unpacked_bytes')}")
                yield block
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            what = "is cut short" if isinstance(error, EOFError) else "is damaged"
            raise ShardError(f"shard {self.name} {what} ({error}); download or write it again") from error


def _unpacker(head: bytes) -> Callable[[Any], Any] | None:
    return next((opener for magic, opener in _UNPACKERS.items() if re.match(magic, head)), None)


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        self._blocks.close()
        super().close()


def block_reader(blocks: Generator[bytes, None, None]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(blocks), _BUFFER)
