"""How a rule groups a stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.shape import Shape


class StreamPlace(NamedTuple):
    """One worker's place. Workers answer in turn, so its k-th batch is the global step `first_step + k × workers`."""

    rng: np.random.Generator
    most_bytes: int
    first_step: int
    workers: int
    told: bool  # by ws.WebLoader; otherwise `first_step` counts from 0 on every pass


class Ready(NamedTuple):
    """A batch that leaves a grouping. `capacity` is above its count when it is short."""

    items: list[Any]
    shape: Shape
    capacity: int
    unseen: bool = False  # no earlier batch came from its bucket
    labels: dict[str, Any] | None = None
    # Where a batch is rows of samples: the row of each place up to `capacity`, and each item's own shape.
    rows: list[int] | None = None
    shapes: list[Shape] | None = None


class Grouping(ABC):
    """`add` each sample and take what is `due`; `flush` at the end. It never discards a sample."""

    # Its batches are numbered, so where the data starts again it goes on, with the samples that it holds.
    keeps_step = False

    @abstractmethod
    def add(self, item: Any, size: Shape, weight: int) -> None:
        """Takes a sample that holds `weight` bytes. Raises a Problem if it fits no batch."""

    @abstractmethod
    def due(self) -> Iterator[Ready]: ...

    @abstractmethod
    def flush(self) -> Iterator[Ready]: ...

    def emitted(self) -> None:  # noqa: B027
        """The last Ready became a batch, as it does unless all its samples fail."""
