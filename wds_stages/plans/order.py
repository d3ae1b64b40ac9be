"""The plain shuffle, and the shuffle within a window."""

from __future__ import annotations

import numpy as np

from ..core.shape import Array

_WINDOW_BITS = 12
WINDOW = 1 << _WINDOW_BITS


def ranges(starts: Array, counts: Array, dtype: type = np.int64) -> Array:
    """The concatenation of arange(start, start + count) for each pair."""
    shifts: Array = (starts - (np.cumsum(counts) - counts)).astype(dtype)
    result: Array = np.repeat(shifts, counts)
    result += np.arange(len(result), dtype=dtype)
    return result


def plain_order(count: int, rng: np.random.Generator | None) -> Array:
    order: Array = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
    if rng:
        rng.shuffle(order)
    return order


def shuffle_parts(places: Array, parts: Array, rng: np.random.Generator) -> Array:
    """Shuffles `places` (rising within each part, whose lengths are `parts`) within parts and windows."""
    window = places >> _WINDOW_BITS
    breaks = np.zeros(len(places) + 1, bool)
    breaks[1:-1] = window[1:] != window[:-1]
    breaks[np.cumsum(parts)] = True
    # One sort of packed keys is several times faster than an argsort: segment, random bits, place in window.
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
