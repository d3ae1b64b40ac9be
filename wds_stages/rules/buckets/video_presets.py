"""The published tables of sizes for `VideoBuckets`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

# Aspect class (height / width) to its sizes, each (height, width, weight).
Classes: TypeAlias = dict[float, list[tuple[int, int, float]]]

_SIDES = (144, 240, 256, 320, 384, 480, 512, 576, 720, 768, 960, 1024, 1072, 1280, 1440, 1920)
_WEIGHT_FROM_AREA = {144**2: 0.05, 256**2: 0.4, 384**2: 0.4, 512**2: 0.1, 480 * 720: 0.03, 768**2: 0.02}


def _three_classes(wide: dict[int, float], square: dict[int, float]) -> Classes:
    """Both tables map a short side to its weight."""
    return {
        2 / 3: [(side, side * 3 // 2, weight) for side, weight in wide.items()],
        1.0: [(side, side, weight) for side, weight in square.items()],
        3 / 2: [(side * 3 // 2, side, weight) for side, weight in wide.items()],
    }


def _grid(tall: Sequence[tuple[int, int]]) -> Classes:
    classes: Classes = {r: [] for r in sorted({r for h, w in tall for r in (h / w, w / h)})}
    for height in _SIDES:
        for width in _SIDES:
            if height * width <= 1536**2 and 0.5 <= height / width <= 2:
                weight = _WEIGHT_FROM_AREA[max(a for a in _WEIGHT_FROM_AREA if a <= height * width)]
                nearest = min((abs(ratio - height / width), ratio) for ratio in classes)[1]
                classes[nearest].append((height, width, weight))
    return classes


PRESETS: dict[str, Callable[[], Classes]] = {
    "fixed": lambda: _three_classes({480: 1.0}, {384: 0.4, 512: 0.6}),
    "three_scale": lambda: _three_classes({240: 0.2, 360: 0.5, 480: 0.3}, {256: 0.2, 384: 0.5, 512: 0.3}),
    "four_scale": lambda: _three_classes(
        {240: 0.2, 360: 0.5, 480: 0.2, 720: 0.1}, {256: 0.2, 384: 0.5, 512: 0.2, 768: 0.1}
    ),
    "default": lambda: _grid([(1, 1), (4, 3), (3, 2), (16, 9), (2, 1)]),
    "three_aspect": lambda: _grid([(1, 1), (3, 2)]),
}
