"""What a sample costs, and how many fit in a batch."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from .checks import MOST_IN_BATCH, function, positive, whole
from .shape import Shape, as_shape, describe, describe_length

Cost: TypeAlias = Callable[[Shape], float]


def product_cost(shape: Shape) -> float:
    """The default cost: height × width × length."""
    return shape.height * shape.width * shape.length


def checked_cost(cost: Cost, shape: Shape) -> float:
    price = float(cost(shape))
    if not 0 < price < math.inf:
        raise ValueError(f"cost gave {price} for {describe(shape)}; it must return a number above zero")
    return price


@dataclass(frozen=True)
class quadratic_cost:
    """The cost d + d²/q, for attention: a sample of length `q` counts double.

    >>> quadratic_cost(30)(Shape(length=15.0))
    22.5
    """

    q: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", float(positive("q", self.q)))

    def __call__(self, shape: Shape) -> float:
        size = product_cost(shape)
        return size + size * size / self.q


def cost_name(cost: Cost) -> str | None:
    """What stands for one of our costs in the names of kept counts."""
    return (
        "product_cost" if cost is product_cost else f"_Quadratic(q={cost.q})" if type(cost) is quadratic_cost else None
    )


@dataclass(frozen=True)
class Capacity:
    """How many samples a batch holds: a count, a budget, or a budget with the count as its cap."""

    batch_size: int | Mapping[Shape, int] | None
    budget: float | None
    multiple: int = 1
    cost: Cost = product_cost

    @classmethod
    def checked(cls, batch_size: Any, budget: Any, multiple: Any, cost: Cost | None) -> Capacity:
        if batch_size is None and budget is None:
            raise ValueError("pass batch_size, or budget (the most a batch may cost), or both")
        if cost is not None:
            function("cost", cost)
        multiple = whole("batch_multiple", multiple)
        name = "batch_size" if multiple == 1 else f"with batch_multiple={multiple}, batch_size"
        if isinstance(batch_size, Mapping):
            batch_size = {_key(key): whole(name, size, multiple) for key, size in batch_size.items()}
        elif batch_size is not None:
            batch_size = whole(name, batch_size, multiple)
        budget = None if budget is None else positive("budget", budget)
        return cls(batch_size, budget, multiple, cost or product_cost)

    def cost_of(self, shape: Shape) -> float:
        return checked_cost(self.cost, shape)

    def count(self, shape: Shape, bucket: Shape | None = None) -> int:
        """The samples of `shape` in a full batch; 0 when even one is over the budget.

        A mapping is looked up by `bucket`, which differs from `shape` only for lengths.
        """
        counts = []
        if isinstance(self.batch_size, Mapping):
            counts.append(_look_up(self.batch_size, bucket or shape))
        elif self.batch_size is not None:
            counts.append(self.batch_size)
        if self.budget is not None:
            cost = self.cost_of(shape)
            fits = math.floor(self.budget / cost)
            counts.append(fits - (fits * cost > self.budget))
        return self.rounded(min(*counts, MOST_IN_BATCH))

    def rounded(self, count: int) -> int:
        """`count` lowered to the multiple. Below one multiple it stands, since the budget comes first."""
        return count - count % self.multiple or count

    def over_budget(self, shape: Shape) -> str:
        """Why a sample of this shape fits no batch."""
        what = f"is {describe_length(shape.length)} long" if shape.hw == (1, 1) else f"is {describe(shape)}"
        cost = self.cost_of(shape)
        price = "" if cost == shape.length else f" and costs {cost:.10g}"
        return f"{what}{price}, over the budget of {self.budget:.10g}; raise budget"


def _key(key: Any) -> Shape:
    if isinstance(key, numbers.Real):
        return Shape(length=positive("a key of batch_size", key))
    return as_shape("a key of batch_size", key)


def _look_up(sizes: Mapping[Shape, int], bucket: Shape) -> int:
    size = sizes.get(bucket) or sizes.get(Shape(*bucket.hw))
    if size is None:
        raise ValueError(f"batch_size has no entry for the bucket {bucket}; add one")
    return size
