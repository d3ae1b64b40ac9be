"""The warning for buckets with no list of shapes, when many of the shapes that turn up are rare."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.shape import Array, Shape
from .grouping import Grouping, Ready

# Any small dataset has a few rare shapes, and a few more steps than full batches would need.
_MANY_SHAPES, _MORE_STEPS = 5, 1.2


def warn_of_rare_shapes(counts: Array, batch_sizes: Sequence[int], world_size: int, steps: int) -> None:
    """`counts` and `batch_sizes` have an entry for each shape, and `steps` is what they take."""
    filled = counts / np.array(batch_sizes) / world_size  # steps
    rare, least = (filled > 0) & (filled < 1), math.ceil(filled.sum())
    if rare.sum() >= _MANY_SHAPES and steps > _MORE_STEPS * least:
        warnings.warn(
            f"{rare.sum()} of {np.count_nonzero(counts)} shapes are too rare to fill a step on {world_size} rank(s). "
            f"They hold {counts[rare].sum() / counts.sum():.0%} of the samples, and short or padded batches make "
            f"{steps} steps where {least} would do; use fewer shapes (make or cache the data with a "
            "coarser step, or with AspectBuckets.fit), or a smaller batch",
            stacklevel=2,
        )


class CountedShapes(Grouping):
    """Another grouping, with that warning at the end of a pass."""

    def __init__(self, inner: Grouping) -> None:
        self._inner, self._steps = inner, 0
        self._counts: Counter[tuple[Shape, int]] = Counter()  # samples, by shape and batch size

    def add(self, item: Any, size: Shape, weight: int) -> None:
        self._inner.add(item, size, weight)

    def due(self) -> Iterator[Ready]:
        return map(self._counted, self._inner.due())

    def flush(self) -> Iterator[Ready]:
        yield from map(self._counted, self._inner.flush())
        counts = np.array(list(self._counts.values()))
        warn_of_rare_shapes(counts, [size for _, size in self._counts], 1, self._steps)

    def _counted(self, ready: Ready) -> Ready:
        self._steps += 1
        self._counts[ready.shape, ready.capacity] += len(ready.items)
        return ready
