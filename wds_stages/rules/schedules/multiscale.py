"""MobileViT's multi-scale sampling."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.checks import MOST_IN_BATCH, positive, whole
from ...core.cost import Capacity
from ...core.seeds import generator
from ...core.shape import Shape, Step, as_shape, describe
from .schedule import side_or_shape


class MultiScale:
    """One of a few resolutions at each step, with the batch size scaled to keep the pixels constant.

    `base` is a side or (height, width), and `batch_size` is one rank's batch at that size.

    >>> [(c.shape.height, c.batch_size) for c in MultiScale(256, 128).choices]
    [(128, 512), (192, 227), (256, 128), (320, 81), (384, 56)]
    """

    def __init__(
        self,
        base: int | Sequence[float],
        batch_size: int,
        *,
        min_scale: float = 0.5,
        max_scale: float = 1.5,
        num_scales: int = 5,
        divisor: int = 32,
    ) -> None:
        shape = side_or_shape("base", base)
        self.base = Step(shape, whole("batch_size", batch_size))
        if positive("min_scale", min_scale) > positive("max_scale", max_scale):
            raise ValueError(f"min_scale ({min_scale}) must not be above max_scale ({max_scale})")
        count, divisor = whole("num_scales", num_scales), whole("divisor", divisor)
        heights, widths = (
            [int(v // divisor) * divisor for v in np.linspace(int(s * min_scale), int(s * max_scale), count)]
            for s in shape.hw
        )
        if min(heights + widths) < 1:
            raise ValueError(f"{min_scale} of {describe(shape)} is under the divisor {divisor}; lower divisor")
        pixels = shape.height * shape.width * self.base.batch_size
        self.choices = [Step(Shape(h, w, shape.length), max(1, pixels // (h * w))) for h, w in zip(heights, widths)]

    @classmethod
    def from_shapes(
        cls, shapes: Iterable[int | Sequence[float]], *, budget: float, batch_multiple: int = 1
    ) -> MultiScale:
        """A schedule over your own shapes (or sides), each with as many samples as `budget` pixels allow.

        The shape of middle area is the base.

        >>> MultiScale.from_shapes([(160, 160), (320, 320)], budget=256 * 256 * 128).choices[1].batch_size
        81
        """
        capacity = Capacity.checked(None, budget, batch_multiple, None)
        choices = []
        for given in shapes:
            shape = side_or_shape("a shape", given)
            if not capacity.count(shape):
                raise ValueError(f"a shape {capacity.over_budget(shape)}")
            choices.append(Step(shape, capacity.count(shape)))
        if not choices:
            raise ValueError("from_shapes needs at least one shape")
        return cls.of(choices, sorted(choices, key=lambda c: capacity.cost_of(c.shape))[len(choices) // 2])

    @classmethod
    def of(cls, choices: Iterable[Step], base: Step) -> MultiScale:
        """A schedule over exactly these steps."""
        schedule = cls.__new__(cls)
        schedule.choices, schedule.base = list(choices), base
        return schedule

    def settings(self) -> dict[str, Any]:
        """For a loader's state, so that the batch size can change within an epoch."""
        return {"choices": [[*choice.shape, choice.batch_size] for choice in self.choices]}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> MultiScale:
        rows = settings["choices"]
        choices = [Step(as_shape("a shape", row[:3]), whole("a size", row[3], 1, MOST_IN_BATCH)) for row in rows]
        return cls.of(choices, choices[0])

    def evaluation(self) -> MultiScale:
        """The schedule for evaluation: the base shape and batch size at every step."""
        return MultiScale.of([self.base], self.base)

    @property
    def shapes(self) -> list[Shape]:
        return [choice.shape for choice in self.choices]

    def at(self, step: int, seed: int = 0) -> Step:
        """The scale of this step. Each run of `len(choices)` steps takes every scale once."""
        run, place = divmod(whole("step", step, 0), len(self.choices))
        return self.choices[_shuffled(len(self.choices), seed, run)[place]]


@functools.lru_cache(maxsize=8)
def _shuffled(count: int, seed: int, run: int) -> list[int]:
    return [int(i) for i in generator("scales", seed, run).permutation(count)]
