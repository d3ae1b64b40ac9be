"""A JSON header and NumPy arrays in one file, which processes map rather than copy. It holds no pickle.

Layout: 8 magic bytes; the CRC-32 of all that follows it and the header's length, as little-endian uint32;
the header, `{"meta": ..., "arrays": {name: [dtype, shape]}}`; then each array, at a multiple of 8 bytes.
"""

from __future__ import annotations

import json
import math
import mmap
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.shape import Array
from .files import written_whole

MAGIC = b"WDSSTAGE"
_TYPES = {name: np.dtype(name) for name in ("|b1", "|u1", "<i4", "<u4", "<i8", "<f8")}


def save(path: Path, meta: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    layout = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
    header = json.dumps({"meta": meta, "arrays": layout}).encode()
    parts = [struct.pack("<I", len(header))]
    for data in (header, *(array.tobytes() for array in arrays.values())):
        parts += [data, bytes(-len(data) % 8)]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    with written_whole(path) as file:
        file.write(MAGIC + struct.pack("<I", checksum))
        file.writelines(parts)


def load(path: Path, *, verify: bool = True) -> tuple[Any, dict[str, Array]]:
    with open(path, "rb") as file:
        # A FUSE mount with no page cache refuses a shared mapping. Pages that are only read are shared all the same.
        return parse(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ), verify=verify)


def parse(data: bytes | mmap.mmap, *, verify: bool = True) -> tuple[Any, dict[str, Array]]:
    """The header's meta and read-only views of the arrays. Raises ValueError if damaged."""
    try:
        checksum, size = struct.unpack("<II", data[8:16])
        if data[:8] != MAGIC or (verify and zlib.crc32(memoryview(data)[12:]) != checksum):
            raise ValueError("wrong magic or checksum")
        header, offset, arrays = json.loads(data[16 : 16 + size]), 16 + size, {}
        for name, (dtype, shape) in header["arrays"].items():
            offset += -offset % 8
            if min(shape) < 0:
                raise ValueError("negative shape")
            arrays[name] = np.frombuffer(data, _TYPES[dtype], math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes
        return header["meta"], arrays
    except (struct.error, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"damaged file: {error!r}") from None
