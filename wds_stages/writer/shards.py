"""`write_shards`: packs a folder, a table of tokens or a program's samples into shards."""

from __future__ import annotations

import codecs
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..core.checks import whole
from ..core.seeds import generator
from .encode import encode_samples
from .folder import Folder
from .rows import table_files
from .tars import Encoded, Tars, Written
from .tokens import TokenRows

# A streamed pipeline needs a shard for each worker of each rank, so a small dataset gets small shards.
_LEAST_SHARDS = 16


def write_shards(
    folder: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    pattern: str | os.PathLike[str],
    *,
    max_count: int | None = None,
    max_bytes: int = 1 << 30,
    seed: int = 0,
    overwrite: bool = False,
    encoding: str | None = None,
    fields: str | Iterable[str] | None = None,
    column: str | None = None,
) -> Written:
    """Writes indexed shards, which appear only once all are whole. `folder` is one of three things.

    A folder of images, audio, video or arrays, which is shuffled. A sample has its file, unchanged; `json` (its
    size, source path and label, added to any JSON beside it); `txt` if it has a caption; `cls` if it lies in a
    subfolder; and the arrays beside it. With `fields="mask.png"`, a.mask.png is a field of a.jpg too.

    JSON Lines or Parquet (a file, a pattern or a folder), which is shuffled. Each column of whole numbers in
    lists becomes `NAME.npy`, and the rest go in `json`. `column` names the tokens, if that is not plain, and
    `fields` the other columns to keep. A sample's key is its row's number.

    Samples: dicts with an optional `__key__`, kept in order, each value encoded as its name's ending says.

        write_shards("photos", "shards/train-%06d.tar")
        write_shards("rows.parquet", "shards/text-%06d.tar")
        write_shards(({"latent.npy": vae(image)} for image in images), f"latents/rank{rank}-%06d.tar")
    """
    tars = Tars(os.path.expanduser(pattern), overwrite)
    most_count = None if max_count is None else whole("max_count", max_count)
    most_bytes, rng = whole("max_bytes", max_bytes), generator("write", whole("seed", seed, 0))
    if not isinstance(folder, (str, os.PathLike)):
        if fields is not None or column is not None:
            raise ValueError("fields= and column= are for files; give samples just the fields that you want")
        with tars.replacing():
            tars.pack(encode_samples(folder), most_count or Folder.most_in_shard, most_bytes)
        return tars.written
    if encoding is not None:
        codecs.lookup(encoding)
    given = _opened(Path(folder).expanduser(), _names(fields), column, encoding, tars.written)
    with tars.replacing(), given.ready(tars.folder) as count:
        order = tqdm(rng.permutation(count), "writing", unit="sample")
        samples: Iterator[Encoded] = filter(None, map(given.sample, order))
        tars.pack(samples, most_count or min(given.most_in_shard, math.ceil(count / _LEAST_SHARDS)), most_bytes)
        if not tars.written.samples:
            raise ValueError(f"no file in {folder} can be read; the first: {tars.written.skipped[0]}")
    return tars.written


def _names(fields: str | Iterable[str] | None) -> list[str] | None:
    if fields is None:
        return None
    return [name.strip() for name in (fields.split(",") if isinstance(fields, str) else fields) if name.strip()]


def _opened(
    path: Path, fields: list[str] | None, column: str | None, encoding: str | None, written: Written
) -> Folder | TokenRows:
    """A folder is one of media unless it has none, or a column is named: tables may lie beside pictures."""
    if path.is_dir() and column is None:
        folder = Folder(path, fields or [], encoding, written)
        if folder.sources or not table_files(path):
            return folder
        written.unused.clear()
    return TokenRows(path, column, fields, encoding, written)
