"""Turns integer samples into floats, in memory that earlier recordings have given back.

A batch's recordings are freed together once they are collated. The allocator then returns their pages to the system,
and getting them back for the next batch takes longer than decoding a WAV.
"""

from __future__ import annotations

import weakref

import numpy as np

from ...core.shape import Array

# Memory that no array or tensor views any more, by its number of samples: from 128 KiB to 8 MiB, and 64 MiB in all.
_FREE: dict[int, list[Array]] = {1 << bits: [] for bits in range(15, 22)}
_MOST_FREE_SAMPLES = 16 << 20


def as_floats(samples: Array) -> Array:
    """Float32 from -1 to 1, of signed integers that fill their type."""
    floats = _empty(samples.size).reshape(samples.shape)
    floats[:] = samples
    floats *= np.float32(2.0 ** (1 - 8 * samples.itemsize))
    return floats


def _empty(count: int) -> Array:
    if (room := 1 << (count - 1).bit_length()) not in _FREE:
        return np.empty(count, np.float32)
    try:
        memory = _FREE[room].pop()
    except IndexError:
        memory = np.empty(room, np.float32)
    # A view of an array over a memoryview keeps that array alive, and not just the memory's owner.
    array: Array = np.frombuffer(memory.data, np.float32, count)
    weakref.finalize(array, _give_back, memory).atexit = False
    return array


def _give_back(memory: Array) -> None:
    if len(memory) + sum(room * len(free) for room, free in _FREE.items()) <= _MOST_FREE_SAMPLES:
        _FREE[len(memory)].append(memory)
