"""Writes encoded samples into tars that appear, indexed, only once all are whole."""

from __future__ import annotations

import contextlib
import os
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from ..catalog.columns import DEFAULT_COLUMNS
from ..catalog.tar.index_store import IndexStore
from ..catalog.tar.indexing import index_shards
from ..storage.files import hidden_beside, locked, naming
from ..storage.tar import BLOCK
from ..storage.urls import INDEX_SUFFIX

# A sample's key (None for its running number) and its fields.
Encoded: TypeAlias = tuple[str | None, dict[str, bytes]]


@dataclass
class Written:
    shards: list[Path] = field(default_factory=list)
    samples: int = 0
    size: int = 0  # bytes
    fields: Counter[str] = field(default_factory=Counter)  # the samples that have each
    classes: list[str] = field(default_factory=list)  # `cls` is the position here
    skipped: list[str] = field(default_factory=list)  # unreadable media and empty rows, each with the reason
    unused: list[Path] = field(default_factory=list)  # files that are neither media nor beside any
    shared_stems: int = 0
    like_fields: list[Path] = field(default_factory=list)  # samples named as a.mask.png is beside a.jpg

    @property
    def captions(self) -> int:
        return self.fields["txt"]


class Tars:
    """The shards that a pattern such as "shards/train-%06d.tar" names."""

    def __init__(self, pattern: str, overwrite: bool) -> None:
        path = Path(pattern)
        parts = re.fullmatch(r"([^%]*)%0?\d*d([^%]*\.tar)", path.name)
        if parts is None or "%" in str(path.parent) or "://" in pattern:
            raise ValueError(f"the pattern must be a local path like 'shards/train-%06d.tar', not {pattern!r}")
        ours = re.compile(re.escape(parts[1]) + r"\d+" + re.escape(parts[2]))
        self.folder, self.written = path.parent, Written()
        self._pattern = pattern
        self._earlier = sorted(p for p in self.folder.glob("*") if ours.fullmatch(p.name))
        if self._earlier and not overwrite:
            raise FileExistsError(
                f"{self.folder} already holds {len(self._earlier)} shard(s) of this name, such as "
                f"{self._earlier[0].name}; use another name, or pass --overwrite to replace them"
            )

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """What is packed inside takes the place of the earlier shards, unless it ends in an error."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(Path(self._pattern % 0), wait=False) as mine:
            if not mine:
                raise FileExistsError(f"another process is writing {self._pattern}; wait for it, or use another name")
            try:
                yield
                for path in self._earlier:
                    Path(f"{path}{INDEX_SUFFIX}").unlink(missing_ok=True)
                    path.unlink()
                for path in self.written.shards:
                    os.replace(_partial(path), path)
            finally:
                for path in self.written.shards:
                    _partial(path).unlink(missing_ok=True)
        urls = [str(path) for path in self.written.shards]
        for indexed in index_shards(urls, IndexStore(None, {}), DEFAULT_COLUMNS, read=False):
            for error in indexed.errors:
                raise error

    def pack(self, samples: Iterator[Encoded], most_count: int, most_bytes: int) -> None:
        written, sample = self.written, next(samples, None)
        while sample is not None:
            written.shards.append(path := Path(self._pattern % len(written.shards)))
            with naming(path), open(_partial(path), "wb") as file:
                for _ in range(most_count):
                    key, fields = sample
                    for name, data in fields.items():
                        header = tarfile.TarInfo(f"{key or numbered(written.samples)}.{name}")
                        header.size = len(data)
                        file.writelines([header.tobuf(tarfile.GNU_FORMAT), data, bytes(-len(data) % BLOCK)])
                    written.samples += 1
                    written.fields.update(fields.keys())
                    sample = next(samples, None)
                    if sample is None or file.tell() + sum(map(len, sample[1].values())) > most_bytes:
                        break
                file.write(bytes(2 * BLOCK))
                file.flush()
                os.fsync(file.fileno())
                written.size += file.tell()


def numbered(number: int) -> str:
    """A key that can confuse no tar reader, as a file's name might."""
    return f"{number:09d}"


def _partial(path: Path) -> Path:
    return hidden_beside(path, "partial")
