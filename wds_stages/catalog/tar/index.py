"""One shard's index: its keys, where each field lies, and columns of values measured from the samples."""

from __future__ import annotations

import hashlib
import itertools
import os
import posixpath
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

import numpy as np

from ...core.shape import Array
from ...plans.order import ranges
from ...storage import arrayfile
from ...storage.files import digest
from ...storage.skim import members_of
from ...storage.tar import BLOCK, DamageError, Member, follow, header_sum, is_note, may_belong, split_name

VERSION = 1
# A member of up to this size is summed whole. Of a larger one, the ends are, which lie beside the headers.
SUMMED_WHOLE, _END = 16 << 10, 1 << 10
_MEMBER_ARRAYS = ("fields", "offsets", "sizes", "marks")
_PACKED = dict(zip((*_MEMBER_ARRAYS, "sums"), ("<i4", "<i8", "<i8", "<i4", "<u4")))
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

    A member has a field (its number in `meta["fields"]`), an offset and size in the unpacked tar, a
    mark (its header's checksum) and a sum (see `member_sum`). By the last two, a reader notices a shard that is
    not the one indexed. Release 0.1 wrote no sums, and no fingerprint.
    """

    meta: dict[str, Any]
    arrays: dict[str, Array]

    def __len__(self) -> int:
        return len(self.arrays["bounds"]) - 1

    @property
    def fingerprint(self) -> str:
        return str(self.meta.get("fingerprint", ""))

    def vouches_for(self, id: str | None, version: str) -> bool:
        """Whether a column was made from, or has been checked against, this version of the shard.

        An index also serves a copy of its shard, which may differ between the places that were compared.
        """
        if (checked := self.meta.get("checked")) and checked["version"] == version:
            return id in checked["columns"]
        return bool(self.meta["stamp"]["version"] == version or not self.meta["plain"])

    def note_checked(self, ids: Iterable[str | None], version: str) -> None:
        before = self.meta.get("checked", {})
        earlier = before["columns"] if before.get("version") == version else []
        self.meta["checked"] = {"version": version, "columns": [*earlier, *ids]}

    def matches(self, members: Array, read: Callable[[int, int], bytes], *, data: bool = True) -> bool:
        """Whether these members' tar headers and, with `data`, their sums are as they were indexed."""
        offsets, sizes, marks = (self.arrays[name][members].tolist() for name in ("offsets", "sizes", "marks"))
        sums = self.arrays["sums"][members].tolist() if data and "sums" in self.arrays else itertools.repeat(None)
        return all(
            header_sum(read(BLOCK, offset - BLOCK)) == mark and (own is None or stored_sum(read, offset, size) == own)
            for offset, size, mark, own in zip(offsets, sizes, marks, sums)
        )

    def matches_for(self, ids: Collection[str | None], read: Callable[[int, int], bytes]) -> bool:
        """Whether all that these columns were made from is as it was. Keys were made from the tar headers."""
        fields, kept = self.meta["fields"], self.meta["columns"]
        names = {name for id in ids if id in kept for name in kept[id].get("reads", fields)}
        members = np.flatnonzero(np.isin(self.arrays["fields"], [at for at, n in enumerate(fields) if n in names]))
        sums = dict(pair for id in ids if f"sums of {id}" in self.arrays for pair in self.arrays[f"sums of {id}"])
        return (
            self.matches(members, read)
            and all(crc32(read(self.arrays["sizes"][m], self.arrays["offsets"][m])) == own for m, own in sums.items())
            and ("keys" not in ids or self.matches(self.arrays["bounds"][:-1], read, data=False))
        )

    def key(self, position: int) -> str:
        start, stop = self.arrays["key_bounds"][position : position + 2].tolist()
        return self.arrays["keys"][start:stop].tobytes().decode("utf-8", "surrogateescape")

    def members(self, position: int) -> list[tuple[str, int, int, int]]:
        """The field, offset, size and mark of each of a sample's members."""
        start, stop = self.arrays["bounds"][position : position + 2].tolist()
        fields, *rest = (self.arrays[name][start:stop].tolist() for name in _MEMBER_ARRAYS)
        return list(zip([self.meta["fields"][field] for field in fields], *rest))

    def extents(self, positions: Array) -> tuple[Array, Array]:
        """For each of these samples, where its first member's header starts and its last member ends."""
        bounds = self.arrays["bounds"]
        counts = bounds[positions + 1] - bounds[positions]
        members, firsts = ranges(bounds[positions], counts), np.cumsum(counts) - counts
        offsets = self.arrays["offsets"][members]
        stops = np.maximum.reduceat(offsets + self.arrays["sizes"][members], firsts)
        return np.minimum.reduceat(offsets, firsts) - BLOCK, stops

    @property
    def scattered(self) -> bool:
        """Whether many samples have fields that lie far apart, so that a range for each would overlap the others."""
        starts, stops = self.extents(np.arange(len(self)))
        return bool((stops - starts).sum() > 1.05 * self.meta["tar_bytes"])

    def save(self, path: Path) -> None:
        arrayfile.save(path, {**self.meta, "version": VERSION}, self.arrays)

    @classmethod
    def checked(cls, meta: Any, arrays: dict[str, Array]) -> ShardIndex:
        """Raises ValueError for a file of another version, or one whose parts disagree."""
        try:
            sound = meta["version"] == VERSION and all(isinstance(meta[name], kind) for name, kind in _META.items())
            sound = sound and _sound(meta, arrays) and all(_sound_column(n, meta, arrays) for n in meta["columns"])
        except (LookupError, TypeError, AttributeError):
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
        and ("sums" not in arrays or (arrays["sums"].dtype, arrays["sums"].shape) == (np.dtype("<u4"), (bounds[-1],)))
        and (arrays["fields"] < len(meta["fields"])).all()
        and all(isinstance(field, str) for field in meta["fields"])
    )


def _sound_column(name: str, meta: dict[str, Any], arrays: dict[str, Array]) -> bool:
    """A JSON field is one array of text. Sizes are three: sides, length, and the number of a problem or -1."""
    for part in meta["columns"][name].get("names", ()):
        if f"{name} / {part}" not in arrays or arrays[f"bounds of {name} / {part}"].shape != arrays["bounds"].shape:
            return False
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


def member_sum(data: bytes) -> int:
    """The CRC-32 of a small member, or of a large one's ends."""
    return crc32(data if len(data) <= SUMMED_WHOLE else data[:_END] + data[-_END:])


def stored_sum(read: Callable[[int, int], bytes], offset: int, size: int) -> int:
    """The same, reading only what it covers. `read` takes a size and an offset."""
    return crc32(read(size, offset) if size <= SUMMED_WHOLE else read(_END, offset) + read(_END, offset + size - _END))


def scan(file: BinaryIO, shard: str) -> ShardIndex:
    """Indexes a plain tar from its headers. Damage is noted, and the whole samples before it are kept."""
    members, sums, cut = _summed_members(file, shard)
    linked = any(member[5] is not None for member in members)
    by_name = {posixpath.normpath(member[0]): member for member in members} if linked else {}
    damage: list[str] = []
    keys: list[str] = []
    fields: list[set[str]] = []  # of each sample
    latest: dict[str, int] = {}
    names: dict[str, int] = {}
    rows: list[int] = []  # for each member: its sample, then its entries in the member arrays
    sample = None
    for member in members:
        if (split := split_name(member[0])) is None:
            continue
        key, field = split
        try:
            _, offset, size, mark, _, _ = member if member[5] is None else follow(member, by_name, shard)
        except DamageError as error:
            damage.append(str(error))
            continue
        sample = latest.get(key)
        # A key that brings a field a second time is another sample, as in tars joined with cat.
        if sample is None or field in fields[sample]:
            sample = latest[key] = len(keys)
            keys.append(key)
            fields.append({field})
        else:
            fields[sample].add(field)
        rows += (sample, names.setdefault(field, len(names)), offset, size, mark, sums[offset])
    kept = ~np.fromiter(map(is_note, keys, fields), bool, len(keys))
    if cut is not None:
        damage.append(str(cut))
        if sample is not None and may_belong(keys[sample], cut.member):
            kept[sample] = False
    arrays = _packed(keys, np.fromiter(rows, np.int64, len(rows)).reshape(-1, 1 + len(_PACKED)), kept)
    content = _hash(arrays["keys"], arrays["sizes"])
    fingerprint = digest(content, list(names), _hash(arrays["bounds"], arrays["fields"], arrays["sums"]))
    meta = {"content": content, "fingerprint": fingerprint, "fields": list(names), "damage": damage, "columns": {}}
    return ShardIndex(meta, arrays)


def _summed_members(file: BinaryIO, shard: str) -> tuple[list[Member], dict[int, int], DamageError | None]:
    """The members without their data, the sum of the data at each offset, and the damage that ended the walk."""
    members: list[Member] = []
    sums: dict[int, int] = {}
    read = partial(os.pread, file.fileno())
    try:
        for run in members_of(file, shard):
            for name, offset, size, mark, data, link in run:
                members.append((name, offset, size, mark, None, link))
                sums[offset] = stored_sum(read, offset, size) if data is None else member_sum(data)
    except DamageError as error:
        return members, sums, error
    return members, sums, None


def _hash(*arrays: Array) -> str:
    return hashlib.blake2b(b"".join(array.tobytes() for array in arrays), digest_size=10).hexdigest()


def _packed(keys: list[str], rows: Array, kept: Array) -> dict[str, Array]:
    rows = rows[kept[rows[:, 0]]]
    samples, *columns = rows[np.argsort(rows[:, 0], kind="stable")].T
    encoded = [key.encode("utf-8", "surrogateescape") for key in itertools.compress(keys, kept)]
    return {
        "keys": np.frombuffer(b"".join(encoded), np.uint8),
        "key_bounds": np.cumsum([0, *map(len, encoded)], dtype=np.int64),
        "bounds": np.append(np.flatnonzero(np.diff(samples, prepend=-1)), len(samples)),
        **{name: column.astype(kind) for (name, kind), column in zip(_PACKED.items(), columns)},
    }
