"""Multigrid training (Wu et al., 2020)."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...core.checks import MOST_IN_BATCH, one_of, whole
from ...core.shape import Shape, Step, as_shape

# For each long-cycle stage: what the frames are divided by, and the multiple of the base batch.
_LONG_CYCLE = ((4, 8), (2, 4), (2, 2), (1, 1))
# For each stage, its short cycle: (which side, from `_sides`; the further multiple of the batch).
_FULL_CYCLE = (("half", 4), ("middle", 2), ("full", 1))
_SMALL_CYCLE = {"x3d": (("small", 2), ("middle", 1)), "slowfast": (("half", 2), ("middle", 1), ("middle", 1))}


class Multigrid:
    """Cycles from short, small clips in large batches to the base shape, within each learning-rate phase.

    `milestones` are the steps where the learning rate drops, with 0 first and the total last. A step's
    `lr_scale` is the factor for the learning rate, and its `batch_multiple` is its stage's multiple of
    `batch_size`: split batch norm that many ways. Images work too, with a base of length 1.

    >>> schedule = Multigrid(Shape(height=224, width=224, length=16), 8, milestones=[0, 40, 65, 85, 100])
    >>> schedule.at(1)
    Step(shape=Shape(height=158, width=158, length=4), batch_size=64, lr_scale=8.0, batch_multiple=8)
    """

    def __init__(
        self, base: Sequence[float], batch_size: int, *, milestones: Iterable[int], variant: str = "x3d"
    ) -> None:
        self.base = as_shape("base", base)
        self.batch_size = whole("batch_size", batch_size, 1, MOST_IN_BATCH // 16)
        self.variant = one_of("variant", variant, _SMALL_CYCLE)
        self.milestones = marks = [whole("a milestone", step, 0) for step in milestones]
        if len(marks) < 2 or marks[0] != 0 or any(a >= b for a, b in zip(marks, marks[1:])):
            raise ValueError(f"milestones must rise from 0 to the total number of steps, not {marks}")
        self._starts = [a - (-k * (b - a) // 4) for a, b in zip(marks, marks[1:-1]) for k in range(4)]
        heights, widths = (_sides(side, variant) for side in self.base.hw)
        frames = whole("the length of base", self.base.length)
        self._cycles = [
            [
                Step(
                    Shape(heights[side], widths[side], max(1, frames // fewer)),
                    self.batch_size * multiple * more,
                    float(multiple),
                    multiple,
                )
                for side, more in (_SMALL_CYCLE[variant] if stage < 2 else _FULL_CYCLE)
            ]
            for stage, (fewer, multiple) in enumerate(_LONG_CYCLE)
        ]

    @property
    def total_steps(self) -> int:
        """The last milestone."""
        return self.milestones[-1]

    @property
    def shapes(self) -> list[Shape]:
        return sorted({step.shape for cycle in self._cycles for step in cycle})

    def settings(self) -> dict[str, Any]:
        """For a loader's state, so that the batch size can change within a run."""
        plain = {"batch_size": self.batch_size, "variant": self.variant}
        return plain | {"base": list(self.base), "milestones": list(self.milestones)}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Multigrid:
        return cls(**{name: settings[name] for name in ("base", "batch_size", "milestones", "variant")})

    def stage(self, step: int) -> int:
        """The long-cycle stage of this step, 0 to 3. The last phase, and anything after it, is stage 3."""
        return 3 if step >= self.milestones[-2] else (bisect.bisect_right(self._starts, step) - 1) % 4

    def at(self, step: int, seed: int = 0) -> Step:
        """The shape, batch size and learning-rate factor of this global step."""
        step = whole("step", step, 0)
        cycle = self._cycles[self.stage(step)]
        return cycle[step % len(cycle)]


def _sides(side: int, variant: str) -> dict[str, int]:
    if variant == "x3d":
        middle = math.floor(side / math.sqrt(2))
        sides = {"small": math.floor(middle / math.sqrt(2)), "half": side // 2, "middle": middle}
    else:
        sides = {"half": round(side / 2), "middle": round(side / math.sqrt(2))}
    return {"full": side} | {name: max(1, value) for name, value in sides.items()}
