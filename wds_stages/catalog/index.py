"""One shard's index: its keys, where each field lies, and columns of values measured from the samples."""

from __future__ import annotations

import hashlib
import itertools
import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..core.shape import Array
from ..storage import arrayfile
from ..storage.names import is_note, may_belong, split_name
from ..storage.tar import DamageError, Member, follow, walk

VERSION = 1
_MEMBER_ARRAYS = ("fields", "offsets", "sizes", "marks")
_META = {
    "stamp": dict,
    "content": str,
    "fields": list,
    "damage": list,
    "columns": dict,
    "plain": bool,
    "tar_bytes": int,
}


@dataclass
class ShardIndex:
    """Sample i has the key `keys[key_bounds[i]:key_bounds[i + 1]]` and the members `bounds[i]:bounds[i + 1]`.

    A member has a field (its number in `meta["fields"]`), an offset and size in the unpacked tar, and a
    mark: its header's checksum, by which a reader notices a shard that is not the one indexed.
    """

    meta: dict[str, Any]
    arrays: dict[str, Array]

    def __len__(self) -> int:
        return len(self.arrays["bounds"]) - 1

    def key(self, position: int) -> str:
        start, stop = self.arrays["key_bounds"][position : position + 2].tolist()
        return self.arrays["keys"][start:stop].tobytes().decode("utf-8", "surrogateescape")

    def members(self, position: int) -> list[tuple[str, int, int, int]]:
        """The field, offset, size and mark of each of a sample's members."""
        start, stop = self.arrays["bounds"][position : position + 2].tolist()
        fields, *rest = (self.arrays[name][start:stop].tolist() for name in _MEMBER_ARRAYS)
        return list(zip([self.meta["fields"][field] for field in fields], *rest))

    def save(self, path: Path) -> None:
        arrayfile.save(path, {**self.meta, "version": VERSION}, self.arrays)

    @classmethod
    def checked(cls, meta: Any, arrays: dict[str, Array]) -> ShardIndex:
        """Raises ValueError for a file of another version, or one whose parts disagree."""
        try:
            sound = meta["version"] == VERSION and all(isinstance(meta[name], kind) for name, kind in _META.items())
            sound = sound and _sound(meta, arrays) and all(_sound_column(n, meta, arrays) for n in meta["columns"])
        except (LookupError, TypeError):
            sound = False
        if not sound:
            raise ValueError("a damaged index, or one of another version")
        return cls(meta, arrays)


def _sound(meta: dict[str, Any], arrays: dict[str, Array]) -> bool:
    keys, key_bounds, bounds = arrays["keys"], arrays["key_bounds"], arrays["bounds"]
    members = [arrays[name] for name in _MEMBER_ARRAYS]
    return bool(
        all(a.ndim == 1 and a.dtype.kind == "i" for a in (bounds, key_bounds, *members))
        and (keys.dtype, keys.shape, len(bounds)) == (np.dtype("u1"), (key_bounds[-1],), len(key_bounds))
        and all(edges[0] == 0 and (edges[1:] > edges[:-1]).all() for edges in (bounds, key_bounds))
        and all(len(array) == bounds[-1] and (array >= 0).all() for array in members)
        and (arrays["offsets"].astype(float) + arrays["sizes"] <= meta["tar_bytes"]).all()
        and (arrays["fields"] < len(meta["fields"])).all()
        and all(isinstance(field, str) for field in meta["fields"])
    )


def _sound_column(name: str, meta: dict[str, Any], arrays: dict[str, Array]) -> bool:
    """A JSON field is one array of text. Sizes are three: sides, length, and the number of a problem or -1."""
    if not name.startswith("size "):
        return name in arrays
    sides, lengths, codes = (arrays[f"{name} {part}"] for part in ("sides", "length", "problem"))
    count, problems = len(arrays["bounds"]) - 1, meta["columns"][name]["problems"]
    return bool(
        (sides.shape, lengths.shape, codes.shape) == ((count, 2), (count,), (count,))
        and (sides.dtype.kind, codes.dtype.kind, type(problems)) == ("i", "i", list)
        and lengths.dtype.kind in "if"
        and (codes < len(problems)).all()
    )


def scan(file: BinaryIO, shard: str) -> ShardIndex:
    """Indexes a plain tar from its headers. Damage is noted, and the whole samples before it are kept."""
    members: list[Member] = []
    damage, cut = [], None
    try:
        members.extend(walk(file, shard, file_size=os.fstat(file.fileno()).st_size))
    except DamageError as error:
        cut = error
    linked = any(member[5] is not None for member in members)
    by_name = {posixpath.normpath(member[0]): member for member in members} if linked else {}
    keys: list[str] = []
    fields: list[tuple[str, ...]] = []  # of each sample
    latest: dict[str, int] = {}
    names: dict[str, int] = {}
    rows: list[int] = []  # for each member: its sample, then its entries in the member arrays
    sample = None
    for member in members:
        if (split := split_name(member[0])) is None:
            continue
        key, field = split
        try:
            data = member if member[5] is None else follow(member, by_name, shard)
        except DamageError as error:
            damage.append(str(error))
            continue
        sample = latest.get(key)
        # A key that brings a field a second time is another sample, as in tars joined with cat.
        if sample is None or field in fields[sample]:
            sample = latest[key] = len(keys)
            keys.append(key)
            fields.append(())
        fields[sample] += (field,)
        rows += (sample, names.setdefault(field, len(names)), *data[1:4])
    kept = np.array([not is_note(*each) for each in zip(keys, fields)], bool)
    if cut is not None:
        damage.append(str(cut))
        if sample is not None and may_belong(keys[sample], cut.member):
            kept[sample] = False
    arrays = _packed(keys, np.array(rows, np.int64).reshape(-1, 5), kept)
    content = hashlib.blake2b(b"".join(arrays[n].tobytes() for n in ("keys", "sizes")), digest_size=10).hexdigest()
    return ShardIndex({"content": content, "fields": list(names), "damage": damage, "columns": {}}, arrays)


def _packed(keys: list[str], rows: Array, kept: Array) -> dict[str, Array]:
    rows = rows[kept[rows[:, 0]]]
    samples, *columns = rows[np.argsort(rows[:, 0], kind="stable")].T
    encoded = [key.encode("utf-8", "surrogateescape") for key in itertools.compress(keys, kept)]
    return {
        "keys": np.frombuffer(b"".join(encoded), np.uint8),
        "key_bounds": np.cumsum([0, *map(len, encoded)], dtype=np.int64),
        "bounds": np.append(np.flatnonzero(np.diff(samples, prepend=-1)), len(samples)),
        **{n: column.astype(kind) for n, column, kind in zip(_MEMBER_ARRAYS, columns, ("<i4", "<i8", "<i8", "<i4"))},
    }
