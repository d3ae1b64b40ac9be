"""Random generators derived from tuples; nothing here touches global state."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence


class _Hashed(ISpawnableSeedSequence):
    """A hash is mixed well enough to seed a generator directly; SeedSequence would mix it again, for each sample."""

    def __init__(self, text: str) -> None:
        self._text, self._children = text, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        kind = np.dtype(dtype).newbyteorder("<")
        data = hashlib.shake_128(self._text.encode("utf-8", "surrogatepass")).digest(n_words * kind.itemsize)
        return np.frombuffer(data, kind).astype(dtype)

    def spawn(self, n_children: int) -> list[_Hashed]:
        self._children += n_children
        return [_Hashed(f"{self._text}\0child {self._children - n}") for n in range(n_children)]


def generator(*parts: int | str) -> np.random.Generator:
    """A generator that depends on `parts` alone, the same in every process."""
    return np.random.Generator(np.random.PCG64(_Hashed("\0".join(map(str, parts)))))  # type: ignore[arg-type]


def value_code(value: Any) -> int:
    """A number for a label, such as a class or a part's name, which is the same in every process. 3.0 is 3."""
    text = f"{int(value)}" if isinstance(value, float) and value.is_integer() else f"{value}"
    return int.from_bytes(hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=7).digest(), "little")
