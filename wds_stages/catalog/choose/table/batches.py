"""How much of a table is in memory at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

ROWS, BYTES = 1 << 14, 1 << 23


def batch_rows(rows: int, size: int) -> int:
    """The rows in a batch, where so many rows take `size` bytes."""
    return max(1, min(ROWS, BYTES * rows // max(1, size)))


def batches(rows: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch, held = [], 0
    for row in rows:
        batch.append(row)
        held += size(row)
        if len(batch) == ROWS or held >= BYTES:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch
