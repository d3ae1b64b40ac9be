"""What a plan crops, pads and costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..core.shape import Array, Shape
from ..plans.plan import Plan
from .buckets.aspect_shapes import cropped_share


class Packing(NamedTuple):
    """The rows of a plan that packs."""

    capacity: float
    rows: int  # those with a real sample
    least_rows: int  # that any packer needs for the same samples
    fill: float  # the share of all the batches' rows that real samples take
    example_rows: list[list[float]]  # the lengths in some rows, from all through the epoch


class AxisWaste(NamedTuple):
    padded: float | None  # None for an axis of a pack that has no capacity
    balance: float  # the busiest rank's cost, divided by the mean, averaged over the steps that have any

    @classmethod
    def of(cls, costs: Array, padded: float | None) -> AxisWaste:
        """`costs` are steps × ranks."""
        busy = costs[costs.any(1)]
        return cls(padded, float((busy.max(1) / busy.mean(1)).mean()) if len(busy) else 1.0)


class Waste(NamedTuple):
    costs: Array  # steps × ranks
    cropped: float = 0.0  # the mean share of an image
    padded: float = 0.0  # of the batches' length
    upscaled: float = 0.0  # of the samples
    packing: Packing | None = None
    axes: Mapping[str, AxisWaste] | None = None


def picture_waste(plan: Plan, cost_of: Callable[[Shape], float]) -> Waste:
    """For batches whose samples are all brought to their form's shape."""
    costs = np.array([cost_of(form.shape) for form in plan.forms])[plan.form] * plan.totals()
    sizes = plan.population.true_sizes
    if sizes is None or sizes.height is None:
        return Waste(costs)
    heights, widths, lengths = sizes.take(plan.seen(len(plan))).columns()
    shapes = np.array([form.shape for form in plan.forms], float)[plan.form.ravel()]
    high, wide, long = shapes.repeat(plan.real_counts().ravel(), axis=0).T  # each sample's batch's
    return Waste(
        costs,
        cropped=float(cropped_share(heights / widths, high / wide).mean()),
        padded=float(np.maximum(0, long - lengths).sum() / long.sum()),
        upscaled=float(((high > heights) | (wide > widths)).mean()),
    )
