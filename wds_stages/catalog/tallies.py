"""Keeps each block's tally in a file, which the ranks that share a folder make between them."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..media.kinds import REVISION
from ..plans.course import Tally
from ..storage import arrayfile
from ..storage.files import cache_home, digest, locked

VERSION = 1


class Tallies:
    """With no `key`, nothing says when they would be out of date, so each process makes its own."""

    def __init__(self, key: Any, blocks: int, beside: Path | None) -> None:
        self._blocks, homes = blocks, [*[beside] * bool(beside), cache_home() / "counts"]
        self._folders = [] if key is None else [home / digest(VERSION, REVISION, key) for home in homes if home]

    def gather(self, count: Callable[[int], Tally]) -> list[Tally]:
        """Every block's, made by `count` where none is kept."""
        found = [self._load(block) for block in range(self._blocks)]
        if missing := [block for block, tally in enumerate(found) if tally is None]:
            folder = self._writable()
            with tqdm(total=len(missing), desc="counting", unit="block", delay=2) as progress:
                # Ranks that start together first pass over the blocks that another is at, then wait for those.
                for wait in (False, True):
                    for block in [block for block in missing if found[block] is None]:
                        found[block] = self._make(folder, block, count, wait) if folder else count(block)
                        progress.update(found[block] is not None)
        return [tally for tally in found if tally is not None]

    def discard(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _load(self, block: int) -> Tally | None:
        for folder in self._folders:
            with contextlib.suppress(OSError, ValueError):
                return arrayfile.parse((folder / str(block)).read_bytes())[1]
        return None

    def _writable(self) -> Path | None:
        for folder in self._folders:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                if os.access(folder, os.W_OK):
                    return folder
        return None

    def _make(self, folder: Path, block: int, count: Callable[[int], Tally], wait: bool) -> Tally | None:
        with locked(folder / str(block), wait=wait) as mine:
            if not mine:
                return None
            if (tally := self._load(block)) is None:
                arrayfile.save(folder / str(block), {"version": VERSION}, tally := count(block))
            return tally
