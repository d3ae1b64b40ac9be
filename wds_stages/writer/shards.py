"""`write_shards`: packs a folder, a table or a program's samples into shards."""

from __future__ import annotations

import codecs
import glob
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..core.checks import whole
from ..core.seeds import generator
from .encode import encode_samples
from .folder import Folder, walk
from .layouts import METADATA
from .rows import dataset_rows, file_rows
from .table import TableRows
from .tars import Encoded, Tars, Written

# A streamed pipeline needs a shard for each worker of each rank, so a small dataset gets small shards.
_LEAST_SHARDS = 16
_TABLE = re.compile(r".*\.(parquet|(jsonl|ndjson)(\.gz)?)", re.IGNORECASE | re.DOTALL)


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
    classes: str | Iterable[str] | None = None,
) -> Written:
    """Writes indexed shards, which appear only once all are whole. `folder` is one of three things.

    A folder of images, audio, video or arrays, which is shuffled. A sample has its file, unchanged; `json` (its
    size, source path and label, added to any JSON beside it); `txt` if it has a caption; `cls` if it lies in a
    subfolder, numbered in sorted order or as in `classes`; and the arrays beside it. With `fields="mask.png"`,
    a.mask.png is a field of a.jpg too. Its key is 18 digits that follow from its path in the folder.

    JSON Lines or Parquet (a file, a pattern or a folder) or a `datasets.Dataset`, which is shuffled. Each column of
    whole numbers in lists becomes `NAME.npy`, media become fields, and the rest go in `json`. `column` names the
    tokens, without which a row is left out, and `fields` the other columns to keep. A key is its row's number.

    Samples: dicts with an optional `__key__`, kept in order, each value encoded as its name's ending says.

        write_shards("photos", "shards/train-%06d.tar")
        write_shards("rows.parquet", "shards/text-%06d.tar")
        write_shards(({"latent.npy": vae(image)} for image in images), f"latents/rank{rank}-%06d.tar")
    """
    tars = Tars(pattern, overwrite)
    most_count = None if max_count is None else whole("max_count", max_count)
    most_bytes, rng = whole("max_bytes", max_bytes), generator("write", whole("seed", seed, 0))
    given: Folder | TableRows
    if isinstance(folder, (str, os.PathLike)):
        if encoding is not None:
            codecs.lookup(encoding)
        given = _opened(Path(folder).expanduser(), _names(fields), column, _names(classes), encoding, tars.written)
    elif (rows := dataset_rows(folder)) is not None and classes is None:
        given = TableRows(rows, "the dataset", column, _names(fields), tars.written)
    elif fields is not None or column is not None or classes is not None:
        raise ValueError("fields=, column= and classes= are for files; give samples just the fields that you want")
    else:
        with tars.replacing():
            tars.pack(encode_samples(folder), most_count or Folder.most_in_shard, most_bytes)
        return tars.written
    with tars.replacing(), given.ready(tars.pattern.folder) as count:
        order = tqdm(rng.permutation(count), "writing", unit="sample")
        samples: Iterator[Encoded] = filter(None, map(given.sample, order))
        tars.pack(samples, most_count or min(given.most_in_shard, math.ceil(count / _LEAST_SHARDS)), most_bytes)
        if not tars.written.samples:
            raise ValueError(f"every file or row was skipped; the first: {tars.written.skipped[0]}")
    return tars.written


def _names(names: str | Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]


def _opened(
    path: Path,
    fields: list[str] | None,
    column: str | None,
    classes: list[str] | None,
    encoding: str | None,
    written: Written,
) -> Folder | TableRows:
    """A folder is one of media unless it has none, or a column is named: tables may lie beside images."""
    if path.is_dir():
        if column is None and (folder := Folder(path, fields or [], classes, encoding, written)).sources:
            return folder
        files = [parent / name for parent, names in walk(path) for name in names if _TABLE.fullmatch(name)]
        if column is None and all(file.name.lower() in METADATA for file in files):
            return folder
        written.unused.clear()
    else:
        files = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
    if not files:
        what = "holds no .jsonl or .parquet file" if path.is_dir() else "is not a folder or a file"
        raise ValueError(f"{path} {what}; pass a folder of images, audio or video, or JSON Lines or Parquet")
    if classes is not None:
        raise ValueError("the classes number the subfolders of a folder of media; leave them out for a table")
    return TableRows(file_rows(files, encoding), str(path), column, fields, written)
