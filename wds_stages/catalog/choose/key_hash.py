"""A 64-bit hash of many keys at once. Splits depend on it, so it must never change."""

from __future__ import annotations

import numpy as np

from ...core.shape import Array
from ..values import Text

_AT_ONCE = 1 << 16  # keys, so that the arrays between the steps stay in the processor's cache
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def hash_keys(keys: Text, seed: int) -> Array:
    """Begins with the seed and the key's length, and mixes in the key's UTF-8, eight bytes at a time.

    >>> hash_keys(Text.of(["000123", "train/n01440764_10026"]), 0).tolist()
    [17460717883360451685, 1346189517726367234]
    """
    hashes = np.empty(len(keys), np.uint64)
    begun = mixed(np.array([(seed + 0x9E3779B97F4A7C15) % 2**64], np.uint64))
    for first in range(0, len(keys), _AT_ONCE):
        bounds = keys.bounds[first : first + _AT_ONCE + 1]
        padded = np.concatenate([keys.data[bounds[0] : bounds[-1]], np.zeros(8, np.uint8)])
        words = np.ndarray(len(padded) - 7, "<u8", padded.data, strides=1)  # the one that starts at each byte
        rows, places, left = np.arange(len(bounds) - 1), bounds[:-1] - bounds[0], np.diff(bounds)
        states = mixed(begun + left.astype(np.uint64))
        while len(rows):
            states = mixed(states ^ (words[places] & _FIRST_BYTES[np.minimum(left, 8)]))
            hashes[first + rows] = states
            longer = np.flatnonzero(left > 8)
            rows, places, left, states = rows[longer], places[longer] + 8, left[longer] - 8, states[longer]
    return hashes


def mixed(values: Array) -> Array:
    """The last steps of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    result: Array = values ^ (values >> np.uint64(31))
    return result
