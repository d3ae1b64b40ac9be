"""Packs a folder into shards."""

from __future__ import annotations

import codecs
import json
import math
import os
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..catalog.columns import DEFAULT_COLUMNS
from ..catalog.index_store import IndexStore
from ..catalog.indexing import index_shards
from ..core.checks import whole
from ..core.limits import limit, past
from ..core.problem import NOT_THE_SAMPLE, Problem, explain
from ..core.seeds import generator
from ..media.kinds import BY_ENDING, extension
from ..media.probe import probe
from ..storage.files import hidden_beside, locked, naming
from ..storage.tar import BLOCK
from ..storage.urls import INDEX_SUFFIX
from .folder import Source, list_folder

# A streamed pipeline needs a shard for each worker of each rank, so a small dataset gets small shards.
_LEAST_SHARDS, _MOST_SAMPLES = 16, 5000


@dataclass
class Written:
    shards: list[Path] = field(default_factory=list)
    samples: int = 0
    size: int = 0  # bytes
    captions: int = 0
    classes: list[str] = field(default_factory=list)  # `cls` is the position here
    skipped: list[str] = field(default_factory=list)  # unreadable media, each with the reason
    unused: list[Path] = field(default_factory=list)  # files that are neither media nor beside any
    shared_stems: int = 0


def write_shards(
    folder: str | os.PathLike[str],
    pattern: str | os.PathLike[str],
    *,
    max_count: int | None = None,
    max_bytes: int = 1 << 30,
    seed: int = 0,
    overwrite: bool = False,
    encoding: str | None = None,
) -> Written:
    """Packs a folder's images, audio and video into shuffled, indexed shards, with their bytes unchanged.

    A sample has its media, `json` (its size, source path and label, added to any JSON beside it), `txt` if
    it has a caption, and `cls` if it lies in a subfolder. The shards appear only once all are whole.

        write_shards("photos", "shards/train-%06d.tar")
    """
    pattern, root = os.path.expanduser(pattern), Path(folder).expanduser()
    earlier = _earlier_shards(pattern, overwrite)
    if encoding is not None:
        codecs.lookup(encoding)
    listing = list_folder(root)
    if not listing.sources:
        raise ValueError(f"{root} holds no images, audio or video; the known endings are {', '.join(BY_ENDING)}")
    if max_count is None:
        max_count = min(_MOST_SAMPLES, math.ceil(len(listing.sources) / _LEAST_SHARDS))
    most_count, most_bytes = whole("max_count", max_count), whole("max_bytes", max_bytes)
    classes = sorted({source.label for source in listing.sources if source.label is not None})
    written = Written(classes=classes, unused=listing.unused, shared_stems=listing.shared_stems)
    order = generator("write", whole("seed", seed, 0)).permutation(len(listing.sources))
    sources = tqdm((listing.sources[at] for at in order), "writing", len(order), unit="file")
    Path(pattern % 0).parent.mkdir(parents=True, exist_ok=True)
    with locked(Path(pattern % 0), wait=False) as mine:
        if not mine:
            raise FileExistsError(f"another process is writing {pattern}; wait for it, or use another name")
        try:
            _pack(_samples(sources, root, written, encoding), pattern, most_count, most_bytes, written)
            if not written.samples:
                raise ValueError(f"no file in {root} can be read; the first: {written.skipped[0]}")
            for path in earlier:
                Path(f"{path}{INDEX_SUFFIX}").unlink(missing_ok=True)
                path.unlink()
            for path in written.shards:
                os.replace(_partial(path), path)
        finally:
            for path in written.shards:
                _partial(path).unlink(missing_ok=True)
    for indexed in index_shards(
        [str(path) for path in written.shards], IndexStore(None, {}), DEFAULT_COLUMNS, read=False
    ):
        for error in indexed.errors:
            raise error
    return written


def _partial(path: Path) -> Path:
    return hidden_beside(path, "partial")


def _earlier_shards(pattern: str, overwrite: bool) -> list[Path]:
    path = Path(pattern)
    parts = re.fullmatch(r"([^%]*)%0?\d*d([^%]*\.tar)", path.name)
    if parts is None or "%" in str(path.parent) or "://" in pattern:
        raise ValueError(f"the pattern must be a local path like 'shards/train-%06d.tar', not {pattern!r}")
    ours = re.compile(re.escape(parts[1]) + r"\d+" + re.escape(parts[2]))
    found = sorted(p for p in path.parent.glob("*") if ours.fullmatch(p.name))
    if found and not overwrite:
        raise FileExistsError(
            f"{path.parent} already holds {len(found)} shard(s) of this name, such as {found[0].name}; "
            "use another name, or pass --overwrite to replace them"
        )
    return found


def _samples(sources: Any, root: Path, written: Written, encoding: str | None) -> Iterator[dict[str, bytes]]:
    numbers = {label: number for number, label in enumerate(written.classes)}
    for source in sources:
        suffix = extension(source.path.name)
        try:
            if not source.path.is_file():
                raise Problem("is a broken link, or no regular file")
            if source.path.stat().st_size > limit("member_bytes"):
                raise Problem(f"has a size in bytes {past('member_bytes')}")
            data = source.path.read_bytes()
            size = _size(suffix, data)
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            written.skipped.append(f"{source.path} {explain(error, 'cannot be read')}")
            continue
        sample = {suffix: data, "json": _metadata(source, root, size, encoding)}
        if (caption := source.caption(encoding)) is not None:
            sample["txt"] = caption.encode()
            written.captions += 1
        if source.label is not None:
            sample["cls"] = str(numbers[source.label]).encode()
        yield sample


def _size(suffix: str, data: bytes) -> dict[str, float]:
    return BY_ENDING[suffix].metadata(probe(suffix, data, "any"))


def _metadata(source: Source, root: Path, size: dict[str, float], encoding: str | None) -> bytes:
    ours = {"source": source.path.relative_to(root).as_posix()} | ({"label": source.label} if source.label else {})
    return json.dumps(ours | source.metadata(encoding) | size).encode()


def _pack(
    samples: Iterator[dict[str, bytes]], pattern: str, most_count: int, most_bytes: int, written: Written
) -> None:
    """Keys are running numbers, so that no file name can confuse a tar reader."""
    sample = next(samples, None)
    while sample is not None:
        written.shards.append(path := Path(pattern % len(written.shards)))
        with naming(path), open(_partial(path), "wb") as file:
            for _ in range(most_count):
                for name, data in sample.items():
                    header = tarfile.TarInfo(f"{written.samples:09d}.{name}")
                    header.size = len(data)
                    file.writelines([header.tobuf(tarfile.GNU_FORMAT), data, bytes(-len(data) % BLOCK)])
                written.samples += 1
                sample = next(samples, None)
                if sample is None or file.tell() + sum(map(len, sample.values())) > most_bytes:
                    break
            file.write(bytes(2 * BLOCK))
            file.flush()
            os.fsync(file.fileno())
            written.size += file.tell()
