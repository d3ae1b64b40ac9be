"""Finds, for each sample of some shards, its partner: the sample of another dataset that has the same key."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.errors import Handler, sample_error
from ...core.naming import shown
from ...core.shape import Array
from ...plans.population import BLOCK_SIZE
from ...storage.files import cache_home, digest, locked, naming, written_whole
from ...storage.scratch import Scratch
from ..columns import KEYS
from ..source import Request, Source
from ..tar.reader import Reader
from ..tar.shard_list import ShardList
from ..tar.source import AllSamples
from ..values import Text
from .block_columns import BlockColumns
from .key_hash import hash_keys

VERSION = 1
_FACTS = 3  # the numbers before the partners' in the file


class Partners:
    """They are kept in a file of the cache, which all of a machine's ranks and workers map.

    `handler` is told of the other dataset's samples that its filters cannot judge.
    """

    def __init__(self, shards: ShardList, other: Source, handler: Handler) -> None:
        other.extent(Request.bare())
        for each in (shards, other.shards):
            each.load(())
            each.check([KEYS])
        self._scratch = None if (key := other.key()) else Scratch()
        folder = self._scratch.folder() if self._scratch else cache_home() / "joins"
        self._path = folder / digest(VERSION, shards.identity, key)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(self._path):
            if not self._path.exists():
                _write(self._path, shards, other, handler)
        # How many samples have one, whether any two have the same, and a checksum of who has which.
        self.found, self.repeats, self.checksum = self._file[:_FACTS].tolist()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_file"}

    @property
    def numbers(self) -> Array:
        """By storage number, the partner's, or -1."""
        return self._file[_FACTS:]

    @functools.cached_property
    def _file(self) -> Array:
        try:
            # Unlike NumPy's, this mapping keeps no file handle, of which a mix of many joined parts would run out.
            return torch.from_file(str(self._path), False, self._path.stat().st_size // 8, dtype=torch.int64).numpy()
        except OSError as error:
            raise OSError(f"the cached keys of a join are gone ({error}); start the run again") from None


def _write(path: Path, shards: ShardList, other: Source, handler: Handler) -> None:
    """Keys are sorted into lots by their hashes, so that no more than a block of them is in memory."""
    count = int(shards.starts[-1])
    lots = -(-(count + int(other.shards.starts[-1])) // BLOCK_SIZE)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, naming(path), written_whole(path) as file:
        for side, source in enumerate((other, AllSamples(shards))):
            for records in _hashed(source, side, handler):
                lot_of = records[:, 0] % np.uint64(lots)
                for lot in range(lots):
                    with open(f"{folder}/{lot}", "ab") as spill:
                        spill.write(records[lot_of == lot].tobytes())
        for start in range(-_FACTS, count, BLOCK_SIZE):
            file.write(np.full(min(BLOCK_SIZE, count - start), -1, "<i8").tobytes())
        file.flush()
        mapped, found, repeats = np.memmap(file.name, "<i8", "r+"), 0, False
        for lot in range(lots):
            own, partners = _matched(np.fromfile(f"{folder}/{lot}", np.uint64).reshape(-1, 4), other.shards)
            mapped[_FACTS + own] = partners
            found, repeats = found + len(own), repeats or bool((np.diff(partners) == 0).any())
        mapped[:_FACTS] = found, repeats, zlib.crc32(mapped[_FACTS:].data)
        mapped.flush()
        os.fsync(file.fileno())


def _hashed(source: Source, side: int, handler: Handler) -> Iterator[Array]:
    """For each member: two hashes, which together tell its key from every other; `side`; and its storage number."""
    for cut in source.cuts(BLOCK_SIZE):
        rows = BlockColumns(source, cut, Request.bare())
        population, problems = rows.block.sound()
        for number, problem in problems.items():
            with contextlib.closing(Reader(source.shards)) as reader:
                if not handler(error := sample_error(*reader.key_and_url(number), problem)):
                    raise error
        keys, members = rows.built_in("key").text(), population.rows(np.arange(len(population)))
        if (keys.data[keys.bounds[:-1]] == ord(".")).any():  # as `tar -C folder .` names them
            keys = Text.of(key.removeprefix("./") for key in keys)
        columns = [hash_keys(keys, 0)[members], hash_keys(keys, 1)[members], side, population.stored(members)]
        yield np.stack([np.broadcast_to(np.asarray(each, np.uint64), len(members)) for each in columns], 1)


def _matched(records: Array, other: ShardList) -> tuple[Array, Array]:
    """The samples that have a partner, and those partners, with equal ones side by side."""
    records = records[np.lexsort(records[:, 2::-1].T)]
    ours, numbers = records[:, 2] == 1, records[:, 3].astype(np.int64)
    begins = np.ones(len(records), bool)
    begins[1:] = (records[1:, :2] != records[:-1, :2]).any(1)
    if len(twice := np.flatnonzero(~begins & ~ours)):
        key, places = _named([(other, int(number)) for number in numbers[twice[0] - 1 : twice[0] + 1]])
        raise ValueError(
            f"the shards given to join() have the key {key!r} twice, in {places}, so it does not tell which sample is "
            "meant; remove one, or leave it out with where()"
        )
    heads = np.flatnonzero(begins)[begins.cumsum() - 1]
    found = ours & ~ours[heads]
    return numbers[found], numbers[heads[found]]


def refuse_shared_partners(sources: Sequence[Source], partners: dict[ShardList, Partners], count: int) -> None:
    """Raises if two samples in use would get the fields of the same one of the other dataset's `count`."""
    if len(partners) == 1 and not any(each.repeats for each in partners.values()):
        return
    # Running the filters is needed only if the shards have such samples at all.
    if _sharing(list(map(AllSamples, partners)), partners, count) and (pair := _sharing(sources, partners, count)):
        key, places = _named(pair)
        raise ValueError(
            f"the key {key!r} is in {places}, and join() would give both samples the same fields; join each dataset "
            "with its own shards before you mix them, or keep one of the two with where()"
        )


def _sharing(sources: Sequence[Source], partners: dict[ShardList, Partners], count: int) -> list[tuple[ShardList, int]]:
    """Two samples with one partner, if there are any. A shard that is listed again has the same samples."""
    urls: dict[str, tuple[int, ShardList, int]] = {}  # a number for each shard, and where it is listed
    codes = {
        shards: np.array(
            [urls.setdefault(shards.url(n), (len(urls), shards, n))[0] for n in range(len(shards.counts))], np.int64
        )
        for shards in partners
    }
    most = max(int(shards.counts.max()) for shards in partners)
    owners = np.zeros(count, np.int64)  # for each partner: 1 + its sample's shard and position, in one number
    for source in sources:
        for cut in source.cuts(BLOCK_SIZE):
            population, starts = source.block(cut, Request.bare()).sound()[0], source.shards.starts
            numbers = population.stored(population.rows(np.arange(len(population))))
            numbers = numbers[partners[source.shards].numbers[numbers] >= 0]
            theirs, shards = partners[source.shards].numbers[numbers], starts.searchsorted(numbers, "right") - 1
            own = 1 + codes[source.shards][shards] * most + numbers - starts[shards]
            owners[theirs] = np.where(owners[theirs] == 0, own, owners[theirs])
            for at in itertools.islice(np.flatnonzero(owners[theirs] != own), 1):
                places = [divmod(int(each) - 1, most) for each in sorted((owners[theirs[at]], own[at]))]
                listed = [(list(urls.values())[code], position) for code, position in places]
                return [(each, int(each.starts[number]) + position) for (_, each, number), position in listed]
    return []


def _named(samples: Sequence[tuple[ShardList, int]]) -> tuple[str, str]:
    """Their key, and their shards."""
    urls = []
    for shards, number in samples:
        with contextlib.closing(Reader(shards)) as reader:
            key, url = reader.key_and_url(number)
        urls.append(shown(url))
    return key, " and in ".join(urls)
