"""Keeps the blocks' tallies, which the ranks that share a folder make between them.

While they are being made, each block's is a file in the folder `KEY.blocks`. Then all go into the one file `KEY`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..core.errors import ShardError
from ..core.naming import shown
from ..core.shape import Array
from ..media.kinds import REVISION
from ..plans.course import Tally
from ..storage import arrayfile
from ..storage.files import cache_home, digest, locked, written_whole
from ..storage.remote import RemoteFile, file_system

VERSION = 1


@dataclass
class CountsHome:
    """Where some shards' counts are kept for all who read those shards: in a folder, or under a URL.

    Runs only read from a server. `wds-stages plan` sets `uploads`.
    """

    folder: Path | None = None
    url: str | None = None  # it may end in a query
    options: Mapping[str, Any] = field(default_factory=dict)
    uploads: bool = False

    def fetch(self, name: str) -> bytes | None:
        with contextlib.suppress(ShardError):
            return RemoteFile(self._of(name), self.options).whole() if self.url else None
        return None

    def upload(self, file: Path) -> None:
        url = self._of(file.name)
        try:
            if url.startswith(("http://", "https://")):
                raise OSError("plain HTTP is only read")
            file_system(url, self.options).put_file(str(file), url)
        except OSError as error:
            warnings.warn(
                f"the counts cannot be put beside the manifest ({error}), so they serve only runs that share this "
                f"cache; for the others, copy {file} to {shown(url)}",
                stacklevel=1,
            )

    def _of(self, name: str) -> str:
        folder, mark, query = str(self.url).partition("?")
        return f"{folder}/{name}{mark}{query}"


class Tallies:
    """With no `key`, nothing says when they would be out of date, so each process makes its own."""

    def __init__(self, key: Any, blocks: int, home: CountsHome | None) -> None:
        self._blocks, self._name = blocks, digest(VERSION, REVISION, _canonical(key))
        self._home = home if home and key is not None else CountsHome()
        folders = () if key is None else filter(None, (self._home.folder, cache_home() / "counts"))
        self._files = [folder / self._name for folder in folders]

    def gather(self, count: Callable[[int], Tally]) -> list[Tally]:
        """Every block's, made by `count` where none is kept."""
        tallies = self._kept() or self._fetched() or self._made(count)
        if self._home.uploads and self._home.url and self._files[0].exists() and not self._fetched():
            self._home.upload(self._files[0])
        return tallies

    def discard(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):
                file.unlink()
            shutil.rmtree(_unfinished(file), ignore_errors=True)

    def _kept(self) -> list[Tally] | None:
        for file in self._files:
            with contextlib.suppress(OSError, ValueError):
                return self._parsed(file.read_bytes())
        return None

    def _fetched(self) -> list[Tally] | None:
        if (data := self._home.fetch(self._name)) is None:
            return None
        try:
            tallies = self._parsed(data)
        except ValueError:
            return None
        with contextlib.suppress(OSError):
            self._files[0].parent.mkdir(parents=True, exist_ok=True)
            with written_whole(self._files[0]) as file:
                file.write(data)
        return tallies

    def _parsed(self, data: bytes) -> list[Tally]:
        tallies: dict[str, dict[str, Array]] = {str(block): {} for block in range(self._blocks)}
        for label, array in arrayfile.parse(data)[1].items():
            block, _, name = label.partition(" ")
            tallies.setdefault(block, {})[name] = array
        if len(tallies) != self._blocks or not all(tallies.values()):
            raise ValueError("they are of other blocks")
        return list(tallies.values())

    def _made(self, count: Callable[[int], Tally]) -> list[Tally]:
        file, found = self._writable(), dict[int, Tally]()
        with tqdm(total=self._blocks, desc="counting", unit="block", delay=2) as progress:
            # Ranks that start together first pass over the blocks that another is at, then wait for those.
            for wait in (False, True):
                for block in [block for block in range(self._blocks) if block not in found]:
                    if file is None:
                        found[block] = count(block)
                    else:
                        with locked(path := _unfinished(file) / str(block), wait=wait) as mine:
                            if not mine:
                                continue
                            if (tally := _loaded(path)) is None:
                                if kept := self._kept():  # another rank has finished, and removed the block's file
                                    return kept
                                arrayfile.save(path, {"version": VERSION}, tally := count(block))
                            found[block] = tally
                    progress.update()
        tallies = [found[block] for block in range(self._blocks)]
        if file is not None:
            _finish(file, tallies)
        return tallies

    def _writable(self) -> Path | None:
        for file in self._files:
            with contextlib.suppress(OSError):
                _unfinished(file).mkdir(parents=True, exist_ok=True)
                if os.access(_unfinished(file), os.W_OK):
                    return file
        return None


def _unfinished(file: Path) -> Path:
    return file.with_suffix(".blocks")


def _loaded(path: Path) -> Tally | None:
    with contextlib.suppress(OSError, ValueError):
        return arrayfile.parse(path.read_bytes())[1]
    return None


def _finish(file: Path, tallies: list[Tally]) -> None:
    """The folder of blocks stays, since other ranks may be about to take a lock in it."""
    with contextlib.suppress(OSError), locked(file, wait=False) as mine:
        if mine:
            arrays = {f"{block} {name}": array for block, tally in enumerate(tallies) for name, array in tally.items()}
            arrayfile.save(file, {"version": VERSION}, arrays)
            for block in range(len(tallies)):
                (_unfinished(file) / str(block)).unlink(missing_ok=True)


def _canonical(key: Any) -> Any:
    """The command line gives a budget of 200.0 where a script gives 200."""
    if dataclasses.is_dataclass(key):
        return _canonical(list(vars(key).values()))
    if isinstance(key, (list, tuple)):
        return [_canonical(part) for part in key]
    return int(key) if isinstance(key, float) and key.is_integer() else key
