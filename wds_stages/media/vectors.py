"""Reads one field of a whole batch at once, where every sample holds a plain `.npy` file with one axis.

For short sequences, such as tokens, making an array of each takes longer than reading it from the shard.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import repeat
from operator import contains, itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..core.shape import Array
from .fields import FieldSpec

# A header as NumPy writes it, up to the length. Any other is left to the reader of single files.
_OPENING = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '(<[iu][248]|<f[248]|\|[iu]1)', 'fortran_order': False, 'shape': \(", re.DOTALL
)


class Vectors(NamedTuple):
    field: FieldSpec
    files: list[bytes]
    lengths: list[int]
    dtype: np.dtype[Any]
    start: int  # of the values, in each file

    def joined(self) -> Array:
        """All the values end to end, read-only."""
        return np.frombuffer(b"".join(map(itemgetter(slice(self.start, None)), self.files)), self.dtype)


def stored_vectors(samples: Sequence[Any], key: FieldSpec) -> Vectors | None:
    """The files under `key`, or else `key`.npy; None unless all are whole, and differ only in their lengths.

    >>> import io
    >>> np.save(file := io.BytesIO(), np.array([5, 6], np.int16))
    >>> stored_vectors([{"ids.npy": file.getvalue()}] * 2, "ids").joined().tolist()
    [5, 6, 5, 6]
    """
    if set(map(type, samples)) != {dict}:
        return None
    field = key if any(map(contains, samples, repeat(key))) else f"{key}.npy"
    files = [sample.get(field) for sample in samples]
    if set(map(type, files)) != {bytes} or not (opening := _OPENING.match(files[0])):
        return None
    start, dtype = 10 + int.from_bytes(opening[1], "little"), np.dtype(opening[2].decode())
    sizes, width = list(map(len, files)), dtype.itemsize
    lengths, header = [(size - start) // width for size in sizes], opening[0].replace(b"%", b"%%") + b"%d,)"
    whole = min(lengths) >= 0 and sum(sizes) == start * len(files) + width * sum(lengths)
    if not (whole and all(map(bytes.startswith, files, map(header.__mod__, lengths)))):
        return None
    return Vectors(field, files, lengths, dtype, start)
