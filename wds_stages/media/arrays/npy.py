"""NumPy's `.npy` files, and `.npz` files of them.

NumPy's own reader evaluates the header as Python, which takes longer than loading a small array, and copies
the values. Here each distinct header is parsed once, and the values are viewed where they lie.
"""

from __future__ import annotations

import functools
import io
import math
import re
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.errors import Problem, unreadable
from ...core.file_slice import Encoded, FileSlice
from ...core.shape import Array
from .archive import Archive
from .lazy import LazyArray, shared_tensor

MAGIC = b"\x93NUMPY"
# NumPy refuses a longer header too.
_MOST_HEADER_BYTES = 10_012
_SHAPE = re.compile(rb"'shape':\s*\(([\dL, ]{0,400})\)")
_PLAIN_TYPE = re.compile(rb"'descr':\s*'([<>|=]?(?:b1|[iu][1248]|f[248]|c8|c16|V2))'")
_FORTRAN = re.compile(rb"'fortran_order':\s*True")


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None  # None for text, records and objects
    order: Any
    start: int
    stop: int


def is_npy(value: Any) -> bool:
    return isinstance(value, (bytes, FileSlice)) and value[:6] == MAGIC


def npy_shape(data: Encoded) -> tuple[int, ...]:
    return _header(data).shape


def npy_outline(data: Encoded) -> LazyArray:
    return LazyArray(npy_shape(data), lambda: npy_tensor(data[:]))


def npz_outline(data: Encoded) -> dict[str, LazyArray]:
    archive = Archive(data)

    def stored(name: str) -> LazyArray:
        head = archive.head(name, 512)  # enough for all but records with many fields
        shape = npy_shape(head if b"\n" in head[10:] else archive.head(name, _MOST_HEADER_BYTES))
        return LazyArray(shape, lambda: npy_tensor(archive.content(name)))

    return {name.removesuffix(".npy"): stored(name) for name in archive.members if name.endswith(".npy")}


def npy_view(data: bytes | memoryview) -> Array:
    """The array, read-only, in the memory of `data`."""
    shape, dtype, order, start, stop = _header(data)
    if dtype is None:
        array: Array = np.load(io.BytesIO(data), allow_pickle=False)
        return array
    if len(data) < stop:
        raise Problem(f"has a .npy file that is cut short, at {len(data)} of {stop} bytes; write it again or remove it")
    return np.ndarray(shape, dtype, data, start, None, order)


def npy_tensor(data: bytes | memoryview) -> torch.Tensor | Array:
    """A tensor in the memory of `data`; an array, if torch has no such type."""
    array = npy_view(data)
    if (dtype := array.dtype).kind in "biufc":
        return shared_tensor(array if dtype.isnative else array.astype(dtype.newbyteorder("=")))
    # "V2" is how NumPy saves the bfloat16 of ml_dtypes and JAX.
    return shared_tensor(array.view(np.int16)).view(torch.bfloat16) if dtype == "V2" else array


def _header(data: Encoded | memoryview) -> _Header:
    head = data[:12]
    size = 10 + head[8] + 256 * head[9] if len(head) == 12 and head[6] == 1 else 12 + int.from_bytes(head[8:], "little")
    return _parsed(bytes(data[: min(size, _MOST_HEADER_BYTES)]))


@functools.lru_cache(maxsize=1 << 14)
def _parsed(header: bytes) -> _Header:
    sides = _SHAPE.search(header) if header[:6] == MAGIC else None
    if sides is None:
        raise unreadable(".npy file", header[:16])
    shape = tuple(map(int, re.findall(rb"\d+", sides[1])))
    plain = _PLAIN_TYPE.search(header)
    dtype = np.dtype(plain[1].decode()) if plain else None
    stop = len(header) + (0 if dtype is None else math.prod(shape) * dtype.itemsize)
    return _Header(shape, dtype, "F" if _FORTRAN.search(header) else "C", len(header), stop)
