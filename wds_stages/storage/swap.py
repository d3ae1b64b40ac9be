"""Puts a set of new shards in place of an old one, so that no reader can find some of each.

The new shards are written into a hidden folder. Until a record of the swap lies there too, the old shards are
untouched, and the folder may be thrown away. From then on nothing in it is thrown away: readers refuse the shards
that the record names, and `finish` can be repeated until it gets to its end.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..core.errors import ShardError
from .files import hidden_beside, naming, written_whole

INDEX_SUFFIX = ".wsidx"
NOTICE = b"wds-stages is replacing these shards. If it was stopped, run `wds-stages write --finish PATTERN`.\n"
_RECORD = "swap.json"


class Swap:
    """For the shards of one pattern, such as shards/train-%06d.tar. Its user holds that pattern's lock."""

    def __init__(self, pattern: Path) -> None:
        self._folder, self._hidden = pattern.parent, hidden_beside(pattern, "partial")

    def staged(self, name: str) -> Path:
        """Where to write the shard that is to have this name."""
        self._hidden.mkdir(exist_ok=True)
        return self._hidden / f"{name}.new"

    def commit(self, new: Sequence[str], old: Sequence[str]) -> None:
        """The new shards must be whole, and on the disk."""
        with written_whole(self._hidden / _RECORD) as record:
            record.write(json.dumps({"new": new, "old": old}).encode())
            record.flush()
            os.fsync(record.fileno())

    def finish(self) -> bool:
        """Carries out a swap that was committed, and else throws away what was staged. Gives whether there was one."""
        if (names := _recorded(self._hidden)) is not None:
            _sync(self._hidden)
            first, *rest = new = names["new"]
            if self.staged(first).exists():
                # webdataset's own reader knows nothing of the record, but stops at a first shard that is no tar.
                with naming(notice := self._hidden / "notice"):
                    notice.write_bytes(NOTICE)
                self._put(notice, first)
                for name in sorted(set(names["old"]) - set(new)):
                    (self._folder / f"{name}{INDEX_SUFFIX}").unlink(missing_ok=True)
                    (self._folder / name).unlink(missing_ok=True)
                for name in [*rest, first]:
                    if self.staged(name).exists():
                        self._put(self.staged(name), name)
            _sync(self._folder)
            (self._hidden / _RECORD).unlink()
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._hidden)
        return names is not None

    def _put(self, path: Path, name: str) -> None:
        (self._folder / f"{name}{INDEX_SUFFIX}").unlink(missing_ok=True)
        os.replace(path, self._folder / name)


def refuse_unfinished(paths: Iterable[str], known: dict[str, dict[str, str]]) -> None:
    """Raises if one of these local shards is in a swap. `known` keeps what each folder's listing showed."""
    for folder, name in map(os.path.split, paths):
        if folder not in known:
            known[folder] = _in_swaps(Path(folder))
        if pattern := known[folder].get(name):
            raise ShardError(
                f"the write of {pattern} is still putting its shards in place, or was stopped there; all the new "
                f"shards are whole, so finish it with: wds-stages write --finish {shlex.quote(pattern)}"
            )


def _in_swaps(folder: Path) -> dict[str, str]:
    """The pattern of each shard that a record names."""
    try:
        hidden = [name for name in os.listdir(folder) if name[0] == "." and name.endswith(".tar.partial")]
    except OSError:  # whoever opens the shard says why
        return {}
    return {
        shard: str(folder / name[1:].removesuffix(".partial"))
        for name in hidden
        for shards in (_recorded(folder / name) or {}).values()
        for shard in shards
    }


def _recorded(hidden: Path) -> dict[str, list[str]] | None:
    try:
        names: dict[str, list[str]] = json.loads((hidden / _RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    return {kind: [os.path.basename(name) for name in names[kind]] for kind in ("new", "old")}


def _sync(folder: Path) -> None:
    """Keeps the order of these steps over a loss of power. Some file systems have no such call."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
