"""FLOP-balanced buckets for clips and still images."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...core.checks import one_of, positive, whole
from ...core.seeds import generator
from ...core.shape import Array, Measures, Shape, Sizes
from .saved import Saveable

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


_GOLDEN = 0.6180339887498949


class VideoBuckets(Saveable):
    """Gives a clip a size drawn from its aspect class, and as many frames as that size can afford.

    `classes` maps a ratio (height / width) to its sizes, each (height, width, weight); the default is the
    preset "default". Only sizes no larger in area than the clip are drawn. Sides are floored to
    `side_multiple`. Frames are at most `max_frames` and `max_pixels` / area, lowered to the form
    `frame_multiple`·k + `frame_offset`. A still image is a clip of one frame.

    With `fps`, a clip's length is the frames that it has at that rate, and `fit_video` samples it at that rate.

    >>> VideoBuckets.preset("fixed").assign(Shape(height=1080, width=1620, length=48))
    Shape(height=480, width=720, length=41)
    """

    kind = "video"
    measures: Measures = "picture"
    fps: float | None = None

    def __init__(
        self,
        classes: Mapping[Any, Iterable[Sequence[float]]] | None = None,
        *,
        max_frames: int = 49,
        max_pixels: int = 16_934_400,
        side_multiple: int = 16,
        frame_multiple: int = 8,
        frame_offset: int = 1,
        fps: float | None = None,
    ) -> None:
        self.fps = None if fps is None else positive("fps", fps)
        self.max_frames = whole("max_frames", max_frames)
        self.max_pixels = whole("max_pixels", max_pixels)
        self.side_multiple = whole("side_multiple", side_multiple)
        self.frame_multiple = whole("frame_multiple", frame_multiple)
        self.frame_offset = whole("frame_offset", frame_offset, 0)
        given = PRESETS["default"]() if classes is None else dict(classes)
        self.classes = dict(sorted((positive("a class", float(r)), self._sorted(s)) for r, s in given.items()))
        if not self.classes or not all(self.classes.values()):
            raise ValueError("VideoBuckets needs at least one aspect class, and at least one size in each")
        self._ratios = np.array(list(self.classes))
        self._sizes = list(self.classes.values())
        self._areas = [np.array([h * w for h, w, _ in sizes]) for sizes in self._sizes]
        self._weights = [np.cumsum([weight for *_, weight in sizes]) for sizes in self._sizes]
        lengths = np.unique(self._frames(np.arange(1, self.max_frames + 1))).tolist()
        self.shapes: Sequence[Shape] = sorted(
            {self._shape(size, length) for sizes in self._sizes for size in sizes for length in lengths}
        )

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> VideoBuckets:
        """ "fixed", "three_scale", "four_scale", "default" or "three_aspect", with any of the constructor's arguments.

        >>> VideoBuckets.preset("fixed", max_frames=17, fps=8).assign(Shape(height=480, width=720, length=80)).length
        17
        """
        classes = PRESETS[one_of("the preset", name, PRESETS)]()
        return cls(overrides.pop("classes", classes), **overrides)

    def assign(self, size: Shape, rng: np.random.Generator | None = None) -> Shape:
        """A shape for this clip, drawn with `rng`; without one the draw depends on the size alone."""
        if not min(size) > 0:
            raise ValueError(f"{size} is not the size of a clip")
        which = int(self._class(size.height, size.width))
        eligible = int(self._eligible(which, size.height * size.width))
        drawn = self._draw(which, eligible, (rng or generator("video", str(size))).random())
        return self._shape(self._sizes[which][drawn], size.length)

    def assign_all(self, sizes: Sizes, rng: np.random.Generator) -> tuple[Array, Sequence[Shape]]:
        """Draws by fixed quotas among like clips, so that each shape's count is the same in every epoch."""
        kinds = self.strata(sizes)
        order = rng.permutation(len(sizes))
        order = order[np.argsort(kinds[order], kind="stable")]
        label_of = {shape: label for label, shape in enumerate(self.shapes)}
        labels = np.empty(len(sizes), np.int32)
        for number, rows in enumerate(np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1)):
            rest, length = divmod(int(kinds[rows[0]]), self.max_frames + 1)
            count, which = divmod(rest, len(self._sizes))
            choices = np.array([label_of[self._shape(size, length)] for size in self._sizes[which][:count]])
            # Evenly spaced draws, at another offset in each group, so that rounding favours no size.
            evenly = (np.arange(len(rows)) + (number + 1) * _GOLDEN % 1) / len(rows)
            labels[rows] = choices[self._draw(which, count, evenly)]
        return labels, self.shapes

    def strata(self, sizes: Sizes) -> Array:
        """One number for each clip's count of eligible sizes, class and frames: clips that share it draw alike."""
        heights, widths, lengths = sizes.columns()
        classes, areas = self._class(heights, widths), heights.astype(np.int64) * widths
        eligible = np.empty(len(sizes), np.int64)
        for which in range(len(self._sizes)):
            eligible[classes == which] = self._eligible(which, areas[classes == which])
        kinds: Array = (eligible * len(self._sizes) + classes) * (self.max_frames + 1) + self._frames(lengths)
        return kinds

    def measuring(self) -> dict[str, Any]:
        return {"fps": self.fps}

    def arguments(self) -> dict[str, Any]:
        numbers = ("max_frames", "max_pixels", "side_multiple", "frame_multiple", "frame_offset")
        classes = {str(ratio): [list(size) for size in sizes] for ratio, sizes in self.classes.items()}
        rate = {} if self.fps is None else {"fps": self.fps}
        return {**{name: getattr(self, name) for name in numbers}, **rate, "classes": classes}

    def _sorted(self, sizes: Iterable[Sequence[float]]) -> list[tuple[int, int, float]]:
        checked = []
        for size in sizes:
            if not isinstance(size, Sequence) or len(size) != 3:
                raise ValueError(f"a size of VideoBuckets is (height, width, weight), not {size!r}")
            height, width = (whole("a side", side, self.side_multiple) for side in size[:2])
            checked.append((height, width, positive("a weight", size[2])))
        return sorted(checked, key=lambda size: (size[0] * size[1], size))

    def _class(self, height: Any, width: Any) -> Any:
        return np.searchsorted((self._ratios[1:] + self._ratios[:-1]) / 2, height / width)

    def _eligible(self, which: int, area: Any) -> Any:
        return np.maximum(1, np.searchsorted(self._areas[which], area, side="right"))

    def _draw(self, which: int, eligible: int, uniform: Any) -> Any:
        weights = self._weights[which][:eligible]
        return np.searchsorted(weights, uniform * weights[-1])

    def _frames(self, length: Any) -> Any:
        most = np.minimum(length, self.max_frames).astype(np.int64)
        return np.maximum(1, most - (most - self.frame_offset) % self.frame_multiple)

    def _shape(self, size: tuple[int, int, float], length: float) -> Shape:
        height, width = (side - side % self.side_multiple for side in size[:2])
        return Shape(height, width, int(self._frames(min(length, self.max_pixels // (height * width)))))
