"""Where an image goes in a shape: the geometry of scaling, cropping and flipping."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.checks import one_of, positive
from ...core.errors import Problem
from ...core.shape import Shape

CROPS = ("center", "random", "random_resized", "pad", "none")
_LEAST_CROP_PCT = 0.01


class Window(NamedTuple):
    """Along one axis: the image is scaled to `scaled` pixels, and `size` are kept from `start` on."""

    scaled: int
    start: int
    size: int

    def mirrored(self) -> Window:
        return Window(self.scaled, self.scaled - self.start - self.size, self.size)

    def within(self, side: float) -> tuple[float, float]:
        """Where it starts and stops in a side of so many pixels."""
        return self.start * side / self.scaled, min(side, (self.start + self.size) * side / self.scaled)


class CropBox(NamedTuple):
    """What was kept of an image, in its own pixels as a viewer shows it, before any flip."""

    top: float
    left: float
    bottom: float
    right: float


class Placement(NamedTuple):
    """The windows are in the image as shown, after its flip. `padding` is (top, left, bottom, right)."""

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
    crop_pct: float = 1.0
    as_timm: bool = False  # round sizes and offsets as timm does, even with no margin

    def __post_init__(self) -> None:
        one_of("crop", self.crop, CROPS)
        for name, (low, high) in (("scale", self.scale), ("ratio", self.ratio)):
            if positive(name, low) > positive(name, high):
                raise ValueError(f"{name} must be (least, most), not {(low, high)}")
        if not _LEAST_CROP_PCT <= positive("crop_pct", self.crop_pct) <= 1:
            raise ValueError(f"crop_pct is the share of a side that is kept, such as 0.875, not {self.crop_pct!r}")
        if self.crop_pct != 1 and self.crop in ("pad", "random_resized"):
            raise ValueError(f'crop_pct does not apply to crop={self.crop!r}; use "center", "random" or "none"')

    @property
    def draws(self) -> bool:
        """Whether `place` needs a generator."""
        return self.flip or self.crop in ("random", "random_resized")

    def place(self, height: int, width: int, shape: Shape, rng: np.random.Generator) -> Placement:
        if shape.hw == (1, 1):
            raise Problem(
                "is in a batch whose shape has no height and width; use AspectBuckets or VideoBuckets, "
                "or give fit_image a shape=, as fit_video also takes"
            )
        flip = self.flip and bool(rng.random() < 0.5)
        down, across = shape.height / height, shape.width / width
        if self.crop == "pad":
            high, wide = (max(1, round(side * min(down, across))) for side in (height, width))
            below, right = shape.height - high, shape.width - wide
            padding = (below // 2, right // 2, below - below // 2, right - right // 2)
            return Placement(Window(high, 0, high), Window(wide, 0, wide), flip, padding)
        if self._like_timm and self.crop != "random_resized":
            high, wide = self._with_margin(height, width, shape)
            rows = self._window(high, shape.height, rng)
            return Placement(rows, self._window(wide, shape.width, rng), flip, (0, 0, 0, 0))
        if self.crop == "random_resized":
            down, across = self._zoomed(height, width, shape, rng)
        elif self.crop != "none":
            down = across = max(down, across)
        rows = self._window(round(height * down), shape.height, rng)
        return Placement(rows, self._window(round(width * across), shape.width, rng), flip, (0, 0, 0, 0))

    def notes(self, height: int, width: int, place: Placement) -> dict[str, Any]:
        """The fields that tell a model, or a user with boxes, what was done."""
        top, bottom = place.rows.within(height)
        left, right = (place.columns.mirrored() if place.flip else place.columns).within(width)
        notes: dict[str, Any] = {
            "original_size": (height, width),
            "crop_top_left": (place.rows.start, place.columns.start),
            "crop_box": CropBox(top, left, float(bottom), float(right)),
        }
        if self.flip:
            notes["flipped"] = place.flip
        if self.crop == "pad":
            notes["padding"] = place.padding
        return notes

    @property
    def _like_timm(self) -> bool:
        return self.as_timm or self.crop_pct != 1

    def _window(self, scaled: int, size: int, rng: np.random.Generator) -> Window:
        spare = max(0, scaled - size)
        if self.crop in ("center", "none") or not spare:
            # torchvision rounds a half to the even pixel.
            return Window(size + spare, round(spare / 2) if self._like_timm else spare // 2, size)
        return Window(size + spare, int(rng.integers(spare + 1)), size)

    def _with_margin(self, height: int, width: int, shape: Shape) -> tuple[int, int]:
        """The size to scale to, rounded as timm does it, which for a square is as torchvision's `Resize` does."""
        high, wide = (math.floor(side / self.crop_pct) for side in shape.hw)
        if self.crop == "none":
            return high, wide
        if high == wide:
            return high * height // min(height, width), wide * width // min(height, width)
        shrink = min(height / high, width / wide)
        return round(height / shrink), round(width / shrink)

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
