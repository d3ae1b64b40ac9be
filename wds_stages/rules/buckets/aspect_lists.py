"""The published lists of aspect buckets, as (height, width) pairs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.checks import whole


def area_shapes(
    areas: Sequence[float], min_side: int | None, max_side: int | None, step: int
) -> list[tuple[int, tuple[int, int]]]:
    """The list of NovelAI and kohya for each of the rising `areas`, with the number of its area.

    >>> sorted(area_shapes([128 * 128], None, None, 64))
    [(0, (64, 192)), (0, (64, 256)), (0, (128, 128)), (0, (192, 64)), (0, (256, 64))]
    """
    low = max(1, math.isqrt(int(areas[0])) // 2 // step) * step if min_side is None else whole("min_side", min_side)
    high = max(low, math.isqrt(int(4 * areas[-1])) // step * step) if max_side is None else max_side
    high = whole("max_side", high, low)
    return [(tier, shape) for tier, area in enumerate(areas) for shape in _within(area, low, high, step)]


def sdxl_shapes() -> list[tuple[int, int]]:
    sides = range(512, 2049, 64)
    near = [(height, width) for height in sides for width in sides if 0.9 * 1024**2 <= height * width <= 1024**2]
    return [pair for pair in near if pair != (1344, 704)]


def _within(area: float, low: int, high: int, step: int) -> set[tuple[int, int]]:
    pairs = set()
    for side in range(low, high + 1, step):
        other = min(high, step * int(area // (side * step)))
        if other >= low:
            pairs |= {(side, other), (other, side)}
    if not pairs:
        raise ValueError(
            f"no shape with sides from {low} to {high} fits in an area of {area}; "
            "area counts pixels, so pass 512 * 512 rather than 512, or lower min_side"
        )
    square = min(high, math.isqrt(int(area)) // step * step)
    return pairs | {(square, square)} if square >= low else pairs
