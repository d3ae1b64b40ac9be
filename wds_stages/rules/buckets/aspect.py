"""Buckets by aspect ratio, for images."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.checks import one_of, positive, whole
from ...core.seeds import generator
from ...core.shape import Array, Measures, Shape, Sizes, as_shape, as_sizes
from .aspect_shapes import area_shapes, least_cropping, sdxl_shapes
from .saved import Saveable
from .tiers import AreaTier, ListedTier, Tier, draw_by_quota, kinds_of

PICKS = ("largest", "random", "all")
_SLICE = 1 << 20


class AspectBuckets(Saveable):
    """Puts each image in the shape that crops it least; of shapes with one ratio, the largest that fits in it.

    `shapes` are Shapes or (height, width) pairs. `tiers` gives a number to each shape, higher for higher
    resolution. An image is large enough for a tier whose nearest shape fits inside it, and `pick` chooses among
    those (else it takes the lowest): the "largest"; a "random" one by `weights`, one a tier from the lowest up,
    afresh in each epoch; or "all", once each. `areas` and `step` stand in place of shapes for
    `for_area(upscale=False)`.

    >>> AspectBuckets([(512, 512), (384, 640)]).assign(Shape(height=1080, width=1920)).hw
    (384, 640)
    """

    kind = "aspect"
    measures: Measures = "picture"
    pick = "largest"
    weights: Sequence[float] | None = None
    _areas: Sequence[float] = ()
    _step = 64

    def __init__(
        self,
        shapes: Iterable[Sequence[float]] = (),
        *,
        tiers: Sequence[int] | None = None,
        pick: str = "largest",
        weights: Iterable[float] | None = None,
        areas: Iterable[float] = (),
        step: int = 64,
    ) -> None:
        given = [as_shape("a bucket", shape) for shape in shapes]
        levels = [0] * len(given) if tiers is None else [whole("a tier", tier, 0) for tier in tiers]
        self._areas, self._step = [positive("area", area) for area in areas], whole("step", step)
        if bool(given) == bool(self._areas) or len(levels) != len(given):
            raise ValueError("AspectBuckets needs at least one shape (or else areas), and with tiers= one tier a shape")
        if any(low >= high for low, high in zip([self._step**2 - 1, *self._areas], self._areas)):
            raise ValueError(f"areas must rise from {step} * {step} or more, not {self._areas}; area counts pixels")
        self._entries = sorted(set(zip(levels, given)))
        self._tiers = self._made_tiers()
        self.shapes: Sequence[Shape] = sorted(set(given))
        self.pick = one_of("pick", pick, PICKS)
        if pick != "largest" and tiers is None and given:
            raise ValueError(f"pick={pick!r} chooses among tiers; pass tiers=, or give for_area several areas")
        if weights is not None:
            if pick != "random":
                raise ValueError(f'weights are for pick="random", not {pick!r}; pass that, or leave them out')
            self.weights = _weights(weights, len(self._tiers))

    @classmethod
    def for_area(
        cls,
        area: float | Iterable[float],
        *,
        min_side: int | None = None,
        max_side: int | None = None,
        step: int = 64,
        pick: str = "largest",
        weights: Iterable[float] | None = None,
        upscale: bool = True,
    ) -> AspectBuckets:
        """The buckets of NovelAI and kohya's sd-scripts: the widest shapes on a grid within `area`.

        Several areas make resolution tiers, with `weights` in the same order. The sides run by default from half
        that of the least area to twice that of the largest.

        `upscale=False` is kohya's `bucket_no_upscale`, which has no list of shapes, and so no use for `min_side`
        and `max_side`: an image keeps its size, or is shrunk to the area, and its sides are floored to `step`.

        >>> len(AspectBuckets.for_area(512 * 512, min_side=256, max_side=1024).shapes)
        17
        >>> AspectBuckets.for_area(512 * 512, upscale=False).assign(Shape(height=300, width=500)).hw
        (256, 448)
        """
        given = [positive("area", a) for a in (area if isinstance(area, Iterable) else [area])]
        areas, step = sorted(set(given)), whole("step", step)
        if not areas:
            raise ValueError("for_area needs at least one area")
        # A subclass's constructor need not know of the options that are not used.
        options: dict[str, Any] = {} if pick == "largest" else {"pick": pick}
        if weights is not None:
            options["weights"] = [weight for _, weight in sorted(zip(given, _weights(weights, len(given))))]
        if not upscale:
            return cls(areas=areas, step=step, **options)
        entries = area_shapes(areas, min_side, max_side, step)
        return cls([shape for _, shape in entries], tiers=[tier for tier, _ in entries], **options)

    @classmethod
    def sdxl(cls) -> AspectBuckets:
        """The 40 shapes that SDXL was trained on."""
        return cls(sdxl_shapes())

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
        """The bucket of an image of this size; with pick="all", its largest.

        A random pick draws with `rng`. Without one the draw depends on the size alone.
        """
        offered = self._offered(size)
        if self.pick != "random":
            return offered[max(offered)]
        shares = self._shares
        ends = list(itertools.accumulate(shares[tier] for tier in offered))
        drawn = bisect.bisect_left(ends, (rng or generator("aspect", str(size))).random() * ends[-1])
        return list(offered.values())[drawn]

    def assign_all(self, sizes: Sizes, rng: np.random.Generator) -> tuple[Array, Sequence[Shape]]:
        """`assign` for every row: a label for each (-1 if it has no bucket), and the shape of each label."""
        offers, shapes = self.offers(sizes)
        if self.pick == "random":
            return draw_by_quota(offers, self._shares, rng), shapes
        labels = offers[:, 0]
        for higher in offers.T[1:]:
            np.copyto(labels, higher, where=higher >= 0)
        return labels, shapes

    def assign_each(self, size: Shape) -> list[Shape]:
        """An image's bucket in each tier that it is large enough for, else in the lowest."""
        return list(self._offered(size).values())

    def offers(self, sizes: Sizes) -> tuple[Array, Sequence[Shape]]:
        """`assign_each` for every row: labels (images × tiers; -1 for none), and the shape of each label."""
        label_of: dict[Shape | None, int] = {shape: label for label, shape in enumerate([None, *self.shapes], -1)}
        offers = np.empty((len(self._tiers), len(sizes)), np.int32)
        for start in range(0, len(sizes), _SLICE):
            rows = slice(start, start + _SLICE)
            part = sizes.take(rows)
            placed = np.zeros(len(part), bool)
            for number, tier in reversed(list(enumerate(self._tiers))):
                labels, shapes, fits = tier.many(part)
                known = np.array([label_of.setdefault(shape, len(label_of) - 1) for shape in shapes], np.int32)
                offers[number, rows] = np.where(fits if number else fits | ~placed, known[labels], -1)
                placed |= fits
        met = [shape for shape in label_of if shape is not None]
        if self.shapes:
            return offers.T, met
        # The order in which shapes were met depends on that of the rows, which a plan must not.
        place = {shape: label for label, shape in enumerate(sorted(met))}
        return np.array([*map(place.get, met), -1], np.int32)[offers].T, list(place)

    def strata(self, sizes: Sizes) -> Array:
        """Equal numbers for images that can stand in for each other; -1 for those with no bucket."""
        if self.pick == "largest":
            return self.assign_all(sizes, generator("strata"))[0]
        offers = self.offers(sizes)[0]
        return np.where((offers >= 0).any(1), kinds_of(offers), -1)

    def evaluation(self) -> AspectBuckets:
        """The buckets for evaluation: each image once, in its largest tier."""
        return self if self.pick == "largest" else self._with(pick="largest", weights=None)

    def arguments(self) -> dict[str, Any]:
        if self._areas:
            arguments: dict[str, Any] = {"areas": list(self._areas), "step": self._step}
        else:
            arguments = {"shapes": [list(s.hw if s.length == 1 else s) for _, s in self._entries]}
            if len(self._tiers) > 1 or self.pick != "largest":
                arguments["tiers"] = [tier for tier, _ in self._entries]
        if self.pick != "largest":
            arguments |= {"pick": self.pick, "weights": self.weights}
        return arguments

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tiers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._tiers = self._made_tiers()

    @property
    def _shares(self) -> Sequence[float]:
        """A weight of 0 is next to nothing, so that an image with no other tier still takes that one."""
        weights = self.weights or [1] * len(self._tiers)
        return [weight or 1e-18 * max(weights) for weight in weights]

    def _with(self, **changes: Any) -> AspectBuckets:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _listed_tiers(self) -> list[ListedTier]:
        levels = sorted({level for level, _ in self._entries})
        return [ListedTier([shape for tier, shape in self._entries if tier == level]) for level in levels]

    def _made_tiers(self) -> Sequence[Tier]:
        return self._listed_tiers() or [AreaTier(area, self._step) for area in self._areas]

    def _offered(self, size: Shape) -> dict[int, Shape]:
        """The shapes that `pick` chooses among, by tier."""
        size = Shape(*size)
        if not (size.height > 0 and size.width > 0):
            raise ValueError(f"an image of {size.height}x{size.width} has no aspect ratio")
        offers = [tier.one(size) for tier in self._tiers]
        if fitting := {tier: shape for tier, (shape, fits) in enumerate(offers) if shape and fits}:
            return fitting
        if (lowest := offers[0][0]) is None:
            raise ValueError(f"{size.height}x{size.width} would have a side under step={self._step}, unless upscaled")
        return {0: lowest}


def _weights(weights: Iterable[float], count: int) -> list[float]:
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable):
        raise ValueError(f"weights must be a list with one number for each area or tier, not {weights!r}")
    checked = [0 if weight == 0 else positive("a weight", weight) for weight in weights]
    if len(checked) != count:
        raise ValueError(f"weights must have one number for each of the {count} areas or tiers, not {checked}")
    if not any(checked):
        raise ValueError(f"at least one of the weights must be above zero, not {checked}")
    return checked
