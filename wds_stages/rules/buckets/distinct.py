"""The distinct sizes in a table of them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core.shape import Array, Shape, Sizes


def by_size(sizes: Sizes) -> Iterator[tuple[Shape, Array]]:
    """Each distinct size, rising, and the rows that have it.

    >>> [(size.length, rows.tolist()) for size, rows in by_size(Sizes(length=[7, 3, 7]))]
    [(3, [1]), (7, [0, 2])]
    """
    if not len(sizes):
        return
    columns = [_narrowed(column) for column in sizes.columns()]
    order = np.lexsort(columns[::-1])
    changes = np.any([np.diff(column[order]) != 0 for column in columns], axis=0)
    for rows in np.split(order, np.flatnonzero(changes) + 1):
        yield sizes[rows[0]], rows


def own_sizes(sizes: Sizes) -> tuple[Array, list[Shape]]:
    """A label for each row, and the distinct sizes, rising."""
    labels, shapes = np.empty(len(sizes), np.int32), []
    for label, (size, rows) in enumerate(by_size(sizes)):
        labels[rows] = label
        shapes.append(size)
    return labels, shapes


def _narrowed(column: Array) -> Array:
    """NumPy sorts integers of up to 16 bits by radix, which is several times quicker."""
    return column.astype(np.min_scalar_type(column.max())) if column.dtype.kind == "i" and column.min() >= 0 else column
