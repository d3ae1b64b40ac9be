"""Holds the budget where buckets take arrays as they are stored, and a transform then enlarges them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.problem import Problem
from ..core.shape import Shape, describe
from ..media.measure import Measure
from ..rules.rule import Rule
from .finish import Transform


@dataclass(frozen=True)
class WithinBudget:
    """The user's transform, whose result is measured again."""

    transform: Transform
    measure: Measure
    rule: Rule

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        sample = self.transform(sample, shape, rng)
        if sample is None or callable(self.measure.spec):  # such a function has had its say
            return sample
        try:
            size = self.measure(sample)
        except (Problem, ValueError):  # the transform has renamed the array, or given it other axes
            return sample
        if size != shape and not self.rule.budget_holds(size, shape):
            raise Problem(
                f"grew from {describe(shape)} to {describe(size)} in the transform, so its batch would pass the "
                "budget; pass a size= function that gives the size after the transform, or use batch_size alone"
            )
        return sample
