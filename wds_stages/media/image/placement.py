"""Where a picture goes in a shape: the geometry of scaling, cropping and flipping."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.checks import one_of, positive
from ...core.problem import Problem
from ...core.shape import Shape

CROPS = ("center", "random", "random_resized", "pad", "none")


class Window(NamedTuple):
    """Along one axis: the picture is scaled to `scaled` pixels, and `size` are kept from `start` on."""

    scaled: int
    start: int
    size: int

    def mirrored(self) -> Window:
        return Window(self.scaled, self.scaled - self.start - self.size, self.size)


class Placement(NamedTuple):
    """The windows are in the picture as shown, after its flip. `padding` is (top, left, bottom, right)."""

    rows: Window
    columns: Window
    flip: bool
    padding: tuple[int, int, int, int]


@dataclass(frozen=True)
class Cropping:
    crop: str
    flip: bool
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def __post_init__(self) -> None:
        one_of("crop", self.crop, CROPS)
        for name, (low, high) in (("scale", self.scale), ("ratio", self.ratio)):
            if positive(name, low) > positive(name, high):
                raise ValueError(f"{name} must be (least, most), not {(low, high)}")

    def place(self, height: int, width: int, shape: Shape, rng: np.random.Generator) -> Placement:
        if shape.hw == (1, 1):
            raise Problem("is in a batch whose shape has no height and width; use AspectBuckets or VideoBuckets")
        flip = self.flip and bool(rng.random() < 0.5)
        down, across = shape.height / height, shape.width / width
        if self.crop == "pad":
            high, wide = (max(1, round(side * min(down, across))) for side in (height, width))
            below, right = shape.height - high, shape.width - wide
            padding = (below // 2, right // 2, below - below // 2, right - right // 2)
            return Placement(Window(high, 0, high), Window(wide, 0, wide), flip, padding)
        if self.crop == "random_resized":
            down, across = self._zoomed(height, width, shape, rng)
        elif self.crop != "none":
            down = across = max(down, across)
        rows = self._window(round(height * down), shape.height, rng)
        return Placement(rows, self._window(round(width * across), shape.width, rng), flip, (0, 0, 0, 0))

    def notes(self, height: int, width: int, place: Placement) -> dict[str, Any]:
        """The fields that tell a model, or a user with boxes, what was done."""
        notes: dict[str, Any] = {
            "original_size": (height, width),
            "crop_top_left": (place.rows.start, place.columns.start),
        }
        if self.flip:
            notes["flipped"] = place.flip
        if self.crop == "pad":
            notes["padding"] = place.padding
        return notes

    def _window(self, scaled: int, size: int, rng: np.random.Generator) -> Window:
        spare = max(0, scaled - size)
        return Window(
            size + spare, spare // 2 if self.crop == "center" or not spare else int(rng.integers(spare + 1)), size
        )

    def _zoomed(self, height: int, width: int, shape: Shape, rng: np.random.Generator) -> tuple[float, float]:
        """Inception's crop: a share of the area, at a ratio near the shape's own. Ten tries, then no zoom."""
        for _ in range(10):
            area = height * width * rng.uniform(*self.scale)
            ratio = shape.width / shape.height * math.exp(rng.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
            high, wide = max(1.0, math.sqrt(area / ratio)), max(1.0, math.sqrt(area * ratio))
            if high <= height and wide <= width:
                return shape.height / high, shape.width / wide
        cover = max(shape.height / height, shape.width / width)
        return cover, cover
