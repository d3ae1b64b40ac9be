"""Lists of aspect buckets, as (height, width) pairs: the published ones, and those that crop a dataset least."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...core.checks import whole
from ...core.shape import Array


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


# A fitted shape fills at least this much of the area, unless the grid has nothing fuller for that side.
_LEAST_FILL = 0.85
_MOST_CANDIDATES = 1500


def cropped_share(ratio: Array, bucket_ratio: Array | float) -> Array:
    """The share of an image that is lost when it covers a bucket; both ratios are height / width."""
    share: Array = 1 - np.minimum(ratio / bucket_ratio, bucket_ratio / ratio)
    return share


def least_cropping(ratios: Array, count: int, area: float, step: int) -> list[tuple[int, int]]:
    """The best `count` (height, width) pairs, by dynamic programming over the shapes sorted by ratio."""
    ratios = np.sort(ratios)
    shapes = _candidates(ratios, area, step)
    at = np.array([height / width for height, width in shapes])
    sums, inverse_sums = (np.concatenate([[0], np.cumsum(v)]) for v in (ratios, 1 / ratios))

    # The crop of the sorted samples start:stop, when their bucket's ratio is above or below theirs.
    def from_above(start: Array | int, stop: Array | int, ratio: Array) -> Array:
        return np.asarray(stop - start - (sums[stop] - sums[start]) / ratio)

    def from_below(start: Array | int, stop: Array | int, ratio: Array) -> Array:
        return np.asarray(stop - start - (inverse_sums[stop] - inverse_sums[start]) * ratio)

    cut = np.searchsorted(ratios, at)
    low, high = at[:, None], at[None, :]
    middle = np.searchsorted(ratios, np.sqrt(low * high))
    between = from_below(cut[:, None], middle, low) + from_above(middle, cut[None, :], high)
    between[np.tril_indices(len(at))] = np.inf
    tail = from_below(cut, len(ratios), at)

    best = from_above(0, cut, at)
    parents: list[Array] = []
    for _ in range(count - 1):
        totals = best[:, None] + between
        if (totals.min(0) + tail).min() > (best + tail).min() - 1e-9 * len(ratios):
            break
        parents.append(totals.argmin(0))
        best = totals.min(0)
    chosen = [int((best + tail).argmin())]
    for parent in reversed(parents):
        chosen.append(int(parent[chosen[-1]]))
    return [shapes[i] for i in chosen]


def _candidates(ratios: Array, area: float, step: int) -> list[tuple[int, int]]:
    """Shapes near `area` in order of ratio, the largest of each ratio."""
    cells = int(area // step**2)
    if cells < 1:
        raise ValueError(f"no shape with sides of {step} fits in an area of {area}; area counts pixels")
    pairs = set()
    for short in range(1, math.isqrt(cells) + 1):
        longest = cells // short
        # On a fine grid a few lengths a side already give every ratio that matters.
        shortest = max(short, longest - 4, min(longest, math.ceil(_LEAST_FILL * cells / short)))
        for long in range(shortest, longest + 1):
            pairs |= {(short * step, long * step), (long * step, short * step)}
    by_ratio = {height / width: (height, width) for height, width in sorted(pairs)}
    at = np.array(sorted(by_ratio))
    if len(at) > _MOST_CANDIDATES:
        wanted = np.quantile(ratios, np.linspace(0, 1, _MOST_CANDIDATES // 2))
        above = np.searchsorted(at, wanted).clip(1, len(at) - 1)
        at = at[np.union1d(above - 1, above)]
    return [by_ratio[ratio] for ratio in at]
