"""Buckets by aspect ratio, for pictures."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...core.checks import positive, whole
from ...core.shape import Array, Measures, Shape, Sizes, as_shape, as_sizes
from .aspect_fit import least_cropping
from .saved import Saveable

_SLICE = 1 << 20


class _Tier:
    """Shapes of about one area, searchable by aspect ratio."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        by_ratio: dict[float, list[Shape]] = {}
        for shape in sorted(shapes):
            by_ratio.setdefault(shape.height / shape.width, []).append(shape)
        self.shapes = [by_ratio[ratio][0] for ratio in sorted(by_ratio)]
        # Neighbours meet at the geometric mean of their ratios. Squared ratios of whole numbers make a
        # tie exact, and an edge moved down by one bit gives the tie to the upper shape.
        edges = []
        for low, high in zip(self.shapes, self.shapes[1:]):
            edge = (low.height * high.height) / (low.width * high.width)
            edges.append(edge if low < high else math.nextafter(edge, 0))
        self.edges = np.array(edges)

    def nearest(self, height: Any, width: Any) -> Any:
        return self.edges.searchsorted((1.0 * height * height) / (1.0 * width * width))


class AspectBuckets(Saveable):
    """Puts each picture in the shape that crops it least.

    `shapes` are Shapes or (height, width) pairs. `tiers` gives a number to each shape, higher for higher
    resolution: a picture goes to the highest tier whose nearest shape fits inside it, else the lowest.

    >>> AspectBuckets([(512, 512), (384, 640)]).assign(Shape(height=1080, width=1920)).hw
    (384, 640)
    """

    kind = "aspect"
    measures: Measures = "picture"

    def __init__(self, shapes: Iterable[Sequence[float]], *, tiers: Sequence[int] | None = None) -> None:
        given = [as_shape("a bucket", shape) for shape in shapes]
        levels = [0] * len(given) if tiers is None else [whole("a tier", tier, 0) for tier in tiers]
        if not given or len(levels) != len(given):
            raise ValueError("AspectBuckets needs at least one shape, and with tiers= one tier a shape")
        self._entries = sorted(set(zip(levels, given)))
        self._tiers = [_Tier([s for t, s in self._entries if t == level]) for level in sorted(set(levels))]
        self.shapes: Sequence[Shape] = sorted(set(given))

    @classmethod
    def for_area(cls, area: float | Iterable[float], *, min_side: int, max_side: int, step: int = 64) -> AspectBuckets:
        """The buckets of NovelAI and kohya's sd-scripts: the widest shapes on a grid within `area`.

        Several areas make resolution tiers.

        >>> len(AspectBuckets.for_area(512 * 512, min_side=256, max_side=1024).shapes)
        17
        """
        areas = sorted({positive("area", a) for a in (area if isinstance(area, Iterable) else [area])})
        low, step = whole("min_side", min_side), whole("step", step)
        high = whole("max_side", max_side, low)
        entries = [(tier, s) for tier, a in enumerate(areas) for s in _within(a, low, high, step)]
        return cls([shape for _, shape in entries], tiers=[tier for tier, _ in entries])

    @classmethod
    def sdxl(cls) -> AspectBuckets:
        """The 40 shapes that SDXL was trained on."""
        sides = range(512, 2049, 64)
        near = [(h, w) for h in sides for w in sides if 0.9 * 1024**2 <= h * w <= 1024**2]
        return cls(pair for pair in near if pair != (1344, 704))

    @classmethod
    def fit(cls, sizes: Sizes | Iterable[Shape], *, count: int, area: float, step: int = 64) -> AspectBuckets:
        """The `count` shapes of about `area` (never more), with sides on a grid of `step`, that crop least.

        There are fewer when more would not help.

        >>> AspectBuckets.fit(Sizes(height=[300, 600], width=[400, 800]), count=4, area=384 * 512).shapes
        [Shape(height=384, width=512, length=1)]
        """
        sizes = as_sizes(sizes)
        sizes.require("picture", "AspectBuckets.fit")
        if not len(sizes) or not sizes.valid().all():
            raise ValueError("AspectBuckets.fit needs at least one size, and every side above zero")
        height, width, _ = sizes.columns()
        ratios = height / width
        return cls(least_cropping(ratios, whole("count", count), positive("area", area), whole("step", step)))

    def assign(self, size: Shape, rng: np.random.Generator | None = None) -> Shape:
        """The bucket of a picture of this size."""
        height, width = size[:2]
        if not (height > 0 and width > 0):
            raise ValueError(f"a picture of {height}x{width} has no aspect ratio")
        for tier in reversed(self._tiers):
            shape: Shape = tier.shapes[tier.nearest(height, width)]
            if shape.height <= height and shape.width <= width:
                break
        return shape

    def assign_all(self, sizes: Sizes, rng: np.random.Generator) -> tuple[Array, Sequence[Shape]]:
        """`assign` for every row: a label for each, and the shape of each label."""
        label_of = {shape: label for label, shape in enumerate(self.shapes)}
        heights, widths, _ = sizes.columns()
        labels = np.empty(len(sizes), np.int32)
        for tier in self._tiers:
            table = np.array([(label_of[s], *s.hw) for s in tier.shapes], np.int32).T
            for start in range(0, len(sizes), _SLICE):
                rows = slice(start, start + _SLICE)
                label, height, width = table.take(tier.nearest(heights[rows], widths[rows]), axis=1)
                fits = tier is self._tiers[0] or (height <= heights[rows]) & (width <= widths[rows])
                np.copyto(labels[rows], label, where=fits)
        return labels, self.shapes

    def arguments(self) -> dict[str, Any]:
        shapes = [list(s.hw if s.length == 1 else s) for _, s in self._entries]
        tiers = [tier for tier, _ in self._entries]
        return {"shapes": shapes, "tiers": tiers} if len(self._tiers) > 1 else {"shapes": shapes}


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
