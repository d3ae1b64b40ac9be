"""Writes encoded samples into tars that appear, indexed, only once all are whole."""

from __future__ import annotations

import contextlib
import os
import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeAlias

from ..catalog.columns import DEFAULT_COLUMNS
from ..catalog.tar.index_store import IndexStore
from ..catalog.tar.indexing import index_shards
from ..storage.files import locked, naming
from ..storage.swap import Swap
from ..storage.tar import BLOCK
from .pattern import Pattern

# A sample's key (None for its running number) and its fields.
Encoded: TypeAlias = tuple[str | None, dict[str, bytes]]
# The hidden files of a shard, or of its index, that was being made.
_LEFT_OVER = re.compile(r"\.(.*\.tar)(?:\.wsidx(?:\.\w+)?)?\.(?:partial|lock)")


@dataclass
class Written:
    shards: list[Path] = field(default_factory=list)
    samples: int = 0
    size: int = 0  # bytes
    fields: Counter[str] = field(default_factory=Counter)  # the samples that have each
    classes: list[str] = field(default_factory=list)  # `cls` is the position here
    skipped: list[str] = field(default_factory=list)  # unreadable media and empty rows, each with the reason
    unused: list[Path] = field(default_factory=list)  # files that are neither media nor beside any
    unlisted: list[Path] = field(default_factory=list)  # samples that a folder's metadata has no row for
    shared_stems: int = 0
    like_fields: list[Path] = field(default_factory=list)  # samples named as a.mask.png is beside a.jpg

    @property
    def captions(self) -> int:
        return self.fields["txt"]


class Tars:
    """The shards of one pattern."""

    def __init__(self, pattern: str | os.PathLike[str], overwrite: bool) -> None:
        self.pattern, self.written, self._overwrite = Pattern(pattern), Written(), overwrite
        self._swap = Swap(self.pattern.path)

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """What is packed inside takes the place of the earlier shards, unless it ends in an error."""
        folder = self.pattern.folder
        folder.mkdir(parents=True, exist_ok=True)
        with self._locked():
            finished, earlier = self._recover(), self.pattern.existing()
            if earlier and not self._overwrite:
                raise FileExistsError(
                    f"{folder} already holds {len(earlier)} shard(s) of this name, such as {earlier[0]}"
                    + ", from a stopped write that has now been finished" * finished
                    + "; use another name, or pass --overwrite to replace them"
                )
            try:
                yield
                if earlier and not self.written.shards:
                    raise ValueError(
                        f"there are no samples to write, so the {len(earlier)} shard(s) of {self.pattern.path} were "
                        "kept; a generator gives its samples only once, so make a new one"
                    )
                if self.written.shards:
                    self._swap.commit([path.name for path in self.written.shards], earlier)
                self._swap.finish()
            except BaseException:
                self._swap.finish()
                raise
        index_written(self.written.shards)

    def finish(self) -> list[Path]:
        """Ends a write that was stopped, and gives the shards that there are then."""
        with self._locked():
            self._recover()
            shards = [self.pattern.folder / name for name in self.pattern.existing()]
        index_written(shards)
        return shards

    def pack(self, samples: Iterator[Encoded], most_count: int, most_bytes: int) -> None:
        written, sample = self.written, next(samples, None)
        while sample is not None:
            written.shards.append(path := self.pattern.folder / self.pattern.name(len(written.shards)))
            with naming(path), open(self._swap.staged(path.name), "wb") as file:
                for _ in range(most_count):
                    key, fields = sample
                    add_sample(file, key or numbered(written.samples), fields)
                    written.samples += 1
                    written.fields.update(fields.keys())
                    sample = next(samples, None)
                    if sample is None or file.tell() + sum(map(len, sample[1].values())) > most_bytes:
                        break
                written.size += end_tar(file)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with locked(self.pattern.path, wait=False) as mine:
            if not mine:
                raise FileExistsError(
                    f"another process is writing {self.pattern.path}; wait for it, or use another name"
                )
            yield

    def _recover(self) -> bool:
        """Clears away what a killed write left. Gives whether it had got as far as its swap, which is then finished."""
        remove_left_overs(self.pattern)
        return self._swap.finish()


def remove_left_overs(pattern: Pattern) -> None:
    for name in os.listdir(pattern.folder):
        if (left := _LEFT_OVER.fullmatch(name)) and pattern.fits(left[1]):
            (pattern.folder / name).unlink(missing_ok=True)


def add_sample(file: BinaryIO, key: str, fields: Mapping[str, bytes]) -> None:
    for name, data in fields.items():
        header = tarfile.TarInfo(f"{key}.{name}")
        header.size = len(data)
        file.writelines([header.tobuf(tarfile.GNU_FORMAT), data, bytes(-len(data) % BLOCK)])


def end_tar(file: BinaryIO) -> int:
    """Gives its size, once it is all on the disk."""
    file.write(bytes(2 * BLOCK))
    file.flush()
    os.fsync(file.fileno())
    return file.tell()


def index_written(shards: Sequence[Path]) -> None:
    for indexed in index_shards([*map(str, shards)], IndexStore(None, {}), DEFAULT_COLUMNS, read=False):
        for error in indexed.errors:
            raise error


def numbered(number: int) -> str:
    """A key that can confuse no tar reader, as a file's name might."""
    return f"{number:09d}"
