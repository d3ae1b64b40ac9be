"""Gives each image a grid of patches with its own aspect ratio."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.checks import one_of, whole
from ..core.shape import Shape, as_shape

RULES = ("siglip2", "qwen2vl")
# SigLIP 2 halves the range of scales until it is under 1e-5. The same arithmetic gives the same grids.
_LEAST_SCALE, _MOST_SCALE, _HALVINGS = 1e-5 / 10, 100.0, 24


@dataclass(frozen=True)
class PatchGrid:
    """For `pack_batched(grid=...)`: scales an image to at most `max_patches` patches of `patch` pixels.

    `rule="siglip2"` scales every image, up or down, to the most patches that fit. `"qwen2vl"` keeps a
    image's size unless it has more than `max_patches` or fewer than `min_patches`. Both give the grids of
    transformers' processors. Sides are multiples of `merge` patches; all counts are of patches before merging.

    >>> PatchGrid(16, max_patches=256).assign(Shape(height=480, width=640))
    Shape(height=224, width=288, length=252)
    """

    patch: int = 16
    max_patches: int = field(kw_only=True)
    min_patches: int = field(default=1, kw_only=True)
    merge: int = field(default=1, kw_only=True)
    rule: str = field(default="siglip2", kw_only=True)

    def __post_init__(self) -> None:
        for name in ("patch", "merge", "max_patches", "min_patches"):
            object.__setattr__(self, name, whole(name, getattr(self, name)))
        one_of("rule", self.rule, RULES)
        if self.max_patches < (least := max(self.min_patches, self.merge**2)):
            raise ValueError(f"max_patches must be at least min_patches and merge², {least}, not {self.max_patches}")

    @property
    def name(self) -> str:
        """What stands for it in a state. Stored states hold this text, so it must not change."""
        limits = f"max_patches={self.max_patches}, min_patches={self.min_patches}"
        return f"PatchGrid(patch={self.patch}, {limits}, merge={self.merge}, rule='{self.rule}')"

    def assign(self, size: Shape, rng: np.random.Generator | None = None) -> Shape:
        """The height and width in pixels that an image of this size is scaled to; the length counts its patches."""
        return _assigned(self, *as_shape("size", size).hw)

    def grids(self, height: Any, width: Any) -> tuple[Any, Any]:
        """Patches down and across, for one size or for arrays of them."""
        most = self.max_patches // self.merge**2
        height, width = np.asarray(height, float), np.asarray(width, float)
        down, across = self._largest(height, width, most) if self.rule == "siglip2" else self._nearest(height, width)
        # A sliver, whose short side is raised to one patch, would pass the limit in either processor.
        tall = down > across
        down = np.where(tall, np.clip(most // across, 1, down), down)
        across = np.clip(most // down, 1, across)
        return np.minimum(down, most).astype(np.int64) * self.merge, across.astype(np.int64) * self.merge

    def _largest(self, height: Any, width: Any, most: int) -> tuple[Any, Any]:
        sides, unit = np.stack([height, width]), self.patch * self.merge
        low, high = np.full(height.shape, _LEAST_SCALE), np.full(height.shape, _MOST_SCALE)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            down, across = np.ceil(sides * middle / unit)
            fits = down * across <= most
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        down, across = np.ceil(sides * low / unit)
        return down, across

    def _nearest(self, height: Any, width: Any) -> tuple[Any, Any]:
        sides, unit = np.stack([height, width]), self.patch * self.merge
        least, most = self.min_patches * self.patch**2, self.max_patches * self.patch**2
        rounded = np.rint(sides / unit)
        pixels = rounded[0] * rounded[1] * unit**2
        shrunk = np.maximum(1, np.floor(sides / np.sqrt(height * width / most) / unit))
        grown = np.ceil(sides * np.sqrt(least / (height * width)) / unit)
        down, across = np.where(pixels > most, shrunk, np.where(pixels < least, grown, rounded))
        return down, across


@functools.lru_cache(1 << 14)
def _assigned(grid: PatchGrid, height: int, width: int) -> Shape:
    down, across = map(int, grid.grids(height, width))
    return Shape(down * grid.patch, across * grid.patch, down * across)
