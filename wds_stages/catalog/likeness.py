"""Whether an index that was made for another file, or at another time, serves this shard."""

from __future__ import annotations

import os
from functools import partial

import numpy as np

from ..storage.local import edge_sum
from ..storage.shard import Shard
from ..storage.tar import BLOCK, header_sum
from .index import ShardIndex, stored_sum

# A shard of up to this size is compared in every member. In a larger one, that would be a scan again.
_SMALL_BYTES, _SPOTS = 1 << 20, 16


def serves(index: ShardIndex, shard: Shard, stamp: dict[str, object]) -> bool:
    """It does if the size, both ends and, on a local disk, a spread of members agree. Readers check the rest."""
    made_for, size = index.meta["stamp"], stamp["size"]
    if index.meta["damage"] or "refuted" in made_for or not isinstance(size, int) or made_for.get("size") != size:
        return False
    if shard.remote:
        return not shard.has_ranges or made_for.get("edges") == edge_sum(shard.remote.read, size)
    if made_for.get("edges") != stamp.get("edges"):
        return False
    if not index.meta["plain"]:
        return True  # a compressed file ends in a checksum of all that it holds
    count = len(index.arrays["offsets"])
    spots = np.arange(count) if size <= _SMALL_BYTES else np.linspace(0, count, _SPOTS + 2, dtype=int)[1:-1][:count]
    with shard.open_file(1) as file:
        read, sums = partial(os.pread, file.fileno()), index.arrays.get("sums")
        for member in spots.tolist():
            offset, length, mark = (int(index.arrays[name][member]) for name in ("offsets", "sizes", "marks"))
            if header_sum(read(BLOCK, offset - BLOCK)) != mark:
                return False
            if sums is not None and stored_sum(read, offset, length) != sums[member]:
                return False
    return True
