"""The samples of a dataset whose keys are not yet in some other shards."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.naming import shown
from ...core.shape import Array
from ...plans.population import BLOCK_SIZE
from ...storage.files import naming
from ...storage.scratch import Scratch
from ..source import Request, Source
from ..values import Text
from .block_columns import BlockColumns
from .key_hash import hash_keys
from .where import Filtered, Test

_BITS = 53  # that a float holds exactly
_STAND_INS = 64


def fingerprints(keys: Text) -> Array:
    """Two hashes of each key, which together tell it from every other. As complex numbers, NumPy sorts them as one."""
    first, second = (hash_keys(keys, seed) >> np.uint64(64 - _BITS) for seed in (0, 1))
    result: Array = first + 1j * second
    return result


class KeySet(Test):
    """The keys of some sources, each of which must have its own. As a filter, it passes the samples with other keys.

    Their fingerprints lie sorted in a temporary file, so no more than a block of them is ever in memory.
    """

    names = ("key",)

    def __init__(self, sources: Sequence[Source], advice: str) -> None:
        self._scratch, self._identity = Scratch(), [source.shards.identity for source in sources]
        folder = self._scratch.folder()
        self._path = folder / "keys"
        lots = sum(len(source.cuts(BLOCK_SIZE)) for source in sources)
        with naming(self._path), open(self._path, "wb") as file:
            for _, found in _members(sources):
                lot_of = np.minimum(found.real * (lots / 2**_BITS), lots - 1).astype(np.int64)
                for lot in range(lots):
                    with open(folder / str(lot), "ab") as spill:
                        spill.write(found[lot_of == lot].tobytes())
            for lot in range(lots):
                found = np.sort(np.fromfile(folder / str(lot), complex))
                (folder / str(lot)).unlink()
                if len(twice := found[1:][found[1:] == found[:-1]]):
                    raise ValueError(f"{_places(sources, twice[0])}; {advice}")
                file.write(found.tobytes())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sorted"}

    def holds(self, wanted: Array) -> Array:
        """For each of these fingerprints."""
        if not len(self._sorted):
            return np.zeros(len(wanted), bool)
        held: Array = self._sorted.take(self._sorted.searchsorted(wanted), mode="clip") == wanted
        return held

    def key(self) -> Any:
        return ["not in", self._identity]

    def judge(self, rows: BlockColumns) -> tuple[Array, Mapping[int, str]]:
        return rows.members[~self.holds(fingerprints(rows.built_in("key").text())[rows.members])], {}

    @functools.cached_property
    def _sorted(self) -> Array:
        return np.asarray(np.memmap(self._path, complex, "r")) if self._path.stat().st_size else np.empty(0, complex)


class _LeftOver(Filtered):
    @property
    def may_be_empty(self) -> bool:
        return True

    def stand_ins(self) -> Array:
        """What is left in the end is the damaged samples, so one that is written already fills their batches."""
        population = self.inner.block(self.inner.cuts(BLOCK_SIZE)[0], Request.bare()).population
        numbers: Array = population.stored(population.rows(np.arange(min(_STAND_INS, len(population)))))
        return numbers


def unwritten(source: Source, written: KeySet) -> Source:
    """Each sample that is left, once, also of a mix."""
    source = source.evaluation()
    parts = [leaf.source for leaf in source.leaves()]
    KeySet(parts, "the output could not tell them apart, so give each dataset a Writer of its own, or use where()")
    if len(parts) > 1:  # a mix refuses a part that has no samples
        unfinished = source.only(lambda part: not all(written.holds(found).all() for _, found in _members([part])))
        source = unfinished or parts[0]
    return source.wrapped(lambda inner: _LeftOver(inner, written))


def _members(sources: Sequence[Source]) -> Iterator[tuple[BlockColumns, Array]]:
    for source in sources:
        for cut in source.cuts(BLOCK_SIZE):
            rows = BlockColumns(source, cut, Request.bare())
            yield rows, fingerprints(rows.built_in("key").text())[rows.members]


def _places(sources: Sequence[Source], fingerprint: complex) -> str:
    found = [
        rows.key_and_url(int(at)) for rows, own in _members(sources) for at in rows.members[own == fingerprint][:2]
    ]
    (key, first), (_, second) = found[:2]
    return f"two samples have the key {key!r}, in {shown(first)} and in {shown(second)}"
