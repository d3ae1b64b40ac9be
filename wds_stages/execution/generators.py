"""The global generators of torch, NumPy and `random`, which the user's steps may draw from."""

from __future__ import annotations

import contextlib
import hashlib
import random
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")


def seed_globals(*parts: int | str) -> None:
    """Seeds them from `parts` alone. A GPU's generator stays as it is."""
    number = int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=20).digest(), "little")
    torch.default_generator.manual_seed(number >> 96)
    random.seed(number >> 32 & (1 << 64) - 1)
    np.random.seed(number & (1 << 32) - 1)


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Puts them back as they were."""
    of_torch, of_python = torch.default_generator.get_state(), random.getstate()
    of_numpy: Any = np.random.get_state(legacy=False)
    if "key" in of_numpy["state"]:  # NumPy takes a list back in a tenth of the time
        of_numpy["state"]["key"] = of_numpy["state"]["key"].tolist()
    try:
        yield
    finally:
        torch.default_generator.set_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def keeping_globals(items: Iterator[T], ahead: float = 0) -> Iterator[T]:
    """The same items, whose making leaves no trace in the generators.

    Saving those takes as long as reading ten small samples, so it makes items for `ahead` seconds at a time.
    """
    while True:
        made, until = [], time.perf_counter() + ahead
        try:
            with globals_kept():
                for item in items:
                    made.append(item)
                    if time.perf_counter() >= until:
                        break
        except Exception:
            yield from made
            raise
        if not made:
            return
        yield from made
