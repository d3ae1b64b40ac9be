"""The plain shuffle, and the reading order of planner 1, in which released states finish their epochs.

Shards are shuffled. They are cut into chunks of neighbouring samples, and the chunks are shuffled within
a group of shards. That order decides which rank gets a sample. Each rank's samples are then shuffled
within a window. So a remote reader fetches whole chunks, and holds about one window at a time.
"""

from __future__ import annotations

import numpy as np

from ..core.shape import Array

_CHUNK = 128
_GROUP = 8
_WINDOW_BITS = 12
WINDOW = 1 << _WINDOW_BITS
# With fewer shards a rank than this, groups span ranks: otherwise a sample would meet the same few
# batch-mates in every epoch.
_OWN_SHARDS = 4


def ranges(starts: Array, counts: Array, dtype: type = np.int64) -> Array:
    """The concatenation of arange(start, start + count) for each pair."""
    shifts: Array = (starts - (np.cumsum(counts) - counts)).astype(dtype)
    result: Array = np.repeat(shifts, counts)
    result += np.arange(len(result), dtype=dtype)
    return result


def reading_order(count: int, shards: Array | None, world_size: int, rng: np.random.Generator | None) -> Array:
    """The samples in the order that is cut into one run a rank. Without `shards`, a plain shuffle."""
    dtype = np.int32 if count < 2**31 else np.int64
    if rng is None or shards is None:
        order: Array = np.arange(count, dtype=dtype)
        if rng:
            rng.shuffle(order)
        return order
    turn = rng.permutation(np.flatnonzero(shards))
    starts, counts = (np.cumsum(shards) - shards)[turn], shards[turn]
    chunk = min(_CHUNK, max(1, count // (8 * world_size)))
    # Each shard's first chunk is cut short at random, so that chunks differ between epochs.
    phase = rng.integers(chunk, size=len(turn))
    chunks = -(-(counts + phase) // chunk)
    shard = np.repeat(np.arange(len(turn)), chunks)
    edge = ranges(np.zeros_like(chunks), chunks) * chunk - phase[shard]
    first, stop = np.maximum(edge, 0), np.minimum(edge + chunk, counts[shard])
    groups = max(1, len(turn) // _GROUP)
    if len(turn) >= _OWN_SHARDS * world_size:
        groups = world_size * max(1, groups // world_size)
    group = ((np.cumsum(counts) - counts / 2) * groups // count)[shard]
    mixed = np.argsort(group + rng.random(len(shard)))
    return ranges((starts[shard] + first)[mixed], (stop - first)[mixed], dtype)


def shuffle_parts(places: Array, parts: Array, rng: np.random.Generator) -> Array:
    """Shuffles `places` (rising within each part, whose lengths are `parts`) within parts and windows."""
    window = places >> _WINDOW_BITS
    breaks = np.zeros(len(places) + 1, bool)
    breaks[1:-1] = window[1:] != window[:-1]
    breaks[np.cumsum(parts)] = True
    # One sort of packed keys is several times quicker than an argsort: segment, random bits, place in window.
    keys = np.cumsum(breaks[:-1], dtype=np.uint64)
    keys <<= np.uint64(32)
    low = rng.integers(1 << (32 - _WINDOW_BITS), size=len(places), dtype=np.uint32)
    low <<= np.uint32(_WINDOW_BITS)
    low |= (places & (WINDOW - 1)).astype(np.uint32)
    keys |= low
    keys.sort()
    keys &= np.uint64(WINDOW - 1)
    window <<= _WINDOW_BITS
    window |= keys.astype(window.dtype)
    return window
