"""Resolution tiers: each offers an image one shape, and draws among them fill fixed quotas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...core.shape import Array, Shape, Sizes


class Offer(NamedTuple):
    labels: Array  # for each image, its place in `shapes`
    shapes: Sequence[Shape | None]  # None where the tier has no shape for an image
    fits: Array


class Tier(Protocol):
    def one(self, size: Shape) -> tuple[Shape | None, bool]: ...

    def many(self, sizes: Sizes) -> Offer: ...


class ListedTier:
    """Offers the shape of the nearest aspect ratio; of several with that ratio, the largest that fits."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        by_ratio: dict[float, list[Shape]] = {}
        for shape in sorted(shapes):
            by_ratio.setdefault(shape.height / shape.width, []).append(shape)
        self._alike = [by_ratio[ratio] for ratio in sorted(by_ratio)]
        self.smallest = [alike[0] for alike in self._alike]
        self.larger = [(place, shape) for place, alike in enumerate(self._alike) for shape in alike[1:]]
        # Neighbours meet at the geometric mean of their ratios. Squared ratios of whole numbers make a
        # tie exact, and an edge moved down by one bit gives the tie to the upper shape.
        edges = []
        for low, high in zip(self.smallest, self.smallest[1:]):
            edge = (low.height * high.height) / (low.width * high.width)
            edges.append(edge if low < high else math.nextafter(edge, 0))
        self._edges = np.array(edges)

    def one(self, size: Shape) -> tuple[Shape | None, bool]:
        shape, *larger = self._alike[self._nearest(size.height, size.width)]
        shape = max((each for each in larger if _holds(size, each)), default=shape)
        return shape, shape.height <= size.height and shape.width <= size.width

    def many(self, sizes: Sizes) -> Offer:
        heights, widths, _ = columns = sizes.columns()
        nearest = self._nearest(heights, widths)
        labels = nearest.copy()
        for label, (place, shape) in enumerate(self.larger, len(self.smallest)):
            labels[(nearest == place) & _holds(columns, shape)] = label
        high, wide = np.array([shape.hw for shape in self.smallest], np.int32).T.take(nearest, axis=1)
        shapes = [*self.smallest, *(shape for _, shape in self.larger)]
        return Offer(labels, shapes, (high <= heights) & (wide <= widths))

    def _nearest(self, height: Any, width: Any) -> Any:
        return self._edges.searchsorted((1.0 * height * height) / (1.0 * width * width))


def _holds(size: Sequence[Any], shape: Shape) -> Any:
    height, width, length = size
    return (shape.height <= height) & (shape.width <= width) & (shape.length == 1 or shape.length <= length)


class AreaTier:
    """Offers an image's own size, shrunk to `area` if it is larger, with each side floored to `step`.

    This gives the shapes of `bucket_no_upscale` in kohya's sd-scripts. With an area of 512² and a step of 64,
    300x500 keeps its size and is cropped to 256x448, and 1080x1920 is shrunk to 384x683 and cropped to 384x640.
    """

    def __init__(self, area: float, step: int) -> None:
        self._area, self._step = area, step

    def one(self, size: Shape) -> tuple[Shape | None, bool]:
        offer = self.many(Sizes([size.height], [size.width]))
        return offer.shapes[0], bool(offer.fits[0])

    def many(self, sizes: Sizes) -> Offer:
        heights, widths = (column.astype(np.int64) for column in sizes.columns()[:2])
        areas = heights * widths
        high, wide = self._floored(np.where(areas > self._area, self._shrunk(widths / heights), [heights, widths]))
        pairs, labels = np.unique(high << 32 | wide, return_inverse=True)
        sides = (divmod(pair, 1 << 32) for pair in pairs.tolist())
        shapes = [Shape(height, width) if height and width else None for height, width in sides]
        return Offer(labels, shapes, (areas >= self._area) & (high > 0) & (wide > 0))

    def _shrunk(self, ratios: Array) -> Array:
        """Heights and widths of about `area`, with one side on the grid: the one that keeps width / height best."""
        exact_width = np.sqrt(self._area * ratios)
        grid_width, grid_height = self._floored(exact_width), self._floored(self._area / exact_width)
        by_width = np.array([_rounded(grid_width / ratios), grid_width])
        by_height = np.array([grid_height, _rounded(grid_height * ratios)])
        with np.errstate(divide="ignore", invalid="ignore"):  # a strip thinner than the step
            errors = [abs(wide / high - ratios) for high, wide in map(self._floored, (by_width, by_height))]
        return np.where(errors[0] < errors[1], by_width, by_height)

    def _floored(self, sides: Array) -> Array:
        floored: Array = _rounded(sides) // self._step * self._step
        return floored


def _rounded(values: Array) -> Array:
    return (values + 0.5).astype(np.int64)


def kinds_of(offers: Array) -> Array:
    """A number for each row of `offers` (images × tiers; labels from -1), equal for equal rows."""
    kinds = np.zeros(len(offers), np.int64)
    for labels in offers.T:
        codes = kinds * (int(labels.max(initial=0)) + 2) + labels + 1
        kinds = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    return kinds


def draw_by_quota(offers: Array, weights: Sequence[float], rng: np.random.Generator) -> Array:
    """One of each image's offers. Images with the same offers share a quota, and `rng` says who gets which.

    With weights 1 and 3, four images that are offered the shapes [2, 7] get one 2 and three 7s, and an image
    that is offered [5, -1] gets 5.
    """
    kinds = kinds_of(offers)
    order = rng.permutation(len(kinds))
    order = order[np.argsort(kinds[order].astype(np.min_scalar_type(kinds.max())), kind="stable")]
    labels = np.full(len(kinds), -1, np.int32)
    # What rounding has kept from each tier so far, among the images that fit the same tiers.
    owed: dict[bytes, Array] = {}
    for rows in np.split(order, np.cumsum(np.bincount(kinds))[:-1]):
        offered = offers[rows[0]]
        if (open_tiers := offered >= 0).any():
            shares = np.array(weights)[open_tiers]
            due = owed.get(open_tiers.tobytes(), 0) + len(rows) * shares / shares.sum()
            counts = _whole_numbers(due, len(rows))
            owed[open_tiers.tobytes()] = due - counts
            labels[rows] = offered[open_tiers].repeat(counts)
    return labels


def _whole_numbers(due: Array, total: int) -> Array:
    """Counts of at least 0 that sum to `total`, as near to `due` as can be."""
    counts: Array = np.maximum(0, np.floor(due) - 1).astype(np.int64)
    for _ in range(total - counts.sum()):
        counts[np.argmax(due - counts)] += 1
    while counts.sum() > total:
        counts[np.argmax(np.where(counts, counts - due, -np.inf))] -= 1
    return counts
