"""Progressive resizing."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.checks import MOST_IN_BATCH, whole
from ...core.shape import Shape, Step, describe
from .multiscale import MultiScale
from .schedule import side_or_shape

_MOST_STAGES = 10_000


class Progressive:
    """Grows the images from `first` to `last` in even stages, and shrinks the batch to keep the pixels constant.

    Each is a side or (height, width), and sides are floored to `divisor`. `batch_size` is one rank's batch at the
    last size. The stages share `steps` steps equally, and the last goes on after them. `stages` lists the Step of
    each by the global step at which it begins.

    >>> schedule = Progressive(128, 224, 32, steps=1000)
    >>> [(start, stage.shape.height, stage.batch_size) for start, stage in schedule.stages.items()]
    [(0, 128, 98), (250, 160, 62), (500, 192, 43), (750, 224, 32)]
    """

    def __init__(
        self,
        first: int | Sequence[float],
        last: int | Sequence[float],
        batch_size: int,
        *,
        steps: int,
        stages: int = 4,
        divisor: int = 32,
    ) -> None:
        low, high = side_or_shape("first", first), side_or_shape("last", last)
        count, divisor = whole("stages", stages, 1, _MOST_STAGES), whole("divisor", divisor)
        self.total_steps = whole(f"with {count} stages, steps", steps, count)
        if low.height > high.height or low.width > high.width or low.length != high.length:
            raise ValueError(f"first ({describe(low)}) must be no larger than last ({describe(high)}), and as long")
        if min(low.hw) < divisor:
            raise ValueError(f"first ({describe(low)}) is under the divisor {divisor}; lower divisor")
        heights, widths = (
            [side // divisor * divisor for side in _growing(small, large, count)]
            for small, large in zip(low.hw, high.hw)
        )
        pixels = heights[-1] * widths[-1] * whole("batch_size", batch_size, 1, MOST_IN_BATCH)
        self._steps = [
            Step(Shape(height, width, high.length), min(MOST_IN_BATCH, pixels // (height * width)))
            for height, width in zip(heights, widths)
        ]
        self._settings = {"first": list(low), "last": list(high), "batch_size": self._steps[-1].batch_size}
        self._settings |= {"steps": self.total_steps, "stages": count, "divisor": divisor}

    @property
    def stages(self) -> dict[int, Step]:
        """Each stage, by its first step."""
        return {-(-number * self.total_steps // len(self._steps)): step for number, step in enumerate(self._steps)}

    @property
    def shapes(self) -> list[Shape]:
        return sorted({step.shape for step in self._steps})

    def at(self, step: int, seed: int = 0) -> Step:
        """The shape and batch size of this global step."""
        return self._steps[min(whole("step", step, 0), self.total_steps - 1) * len(self._steps) // self.total_steps]

    def settings(self) -> dict[str, Any]:
        """For a loader's state, so that the batch size can change within an epoch."""
        return copy.deepcopy(self._settings)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Progressive:
        return cls(**{name: settings[name] for name in ("first", "last", "batch_size", "steps", "stages", "divisor")})

    def evaluation(self) -> MultiScale:
        """The schedule for evaluation: the last shape and batch size at every step."""
        return MultiScale.of(self._steps[-1:], self._steps[-1])

    def __repr__(self) -> str:
        stages = (f"{s.batch_size} of {describe(s.shape)} from step {start}" for start, s in self.stages.items())
        return f"<Progressive: {', '.join(stages)}>"


def _growing(first: int, last: int, count: int) -> list[int]:
    """Evenly spaced sides that end at `last`."""
    return [first + (last - first) * stage // (count - 1) for stage in range(count - 1)] + [last]
