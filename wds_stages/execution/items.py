"""What a batch is made from, planned or streamed, and where the samples that fail go."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.errors import MissingField, sample_error
from ..core.failures import Failures
from ..core.run import Counts
from ..core.shape import Shape, Span
from ..rules.uses import ONCE, Origin, Use


class Item(NamedTuple):
    """A sample on its way to a batch. Its `origin` and its `use` seed its generator."""

    sample: Any
    key: Any
    url: Any
    origin: Origin
    use: Use = ONCE
    span: Span | None = None  # where this use lies in the sample, once it has been cut
    segment: Span | None = None  # where it lies in its recording, if the sample is a segment

    def became(self, sample: Any) -> Item:
        return Item(sample, *self[1:])


class Frame(NamedTuple):
    """What a rule says of one batch."""

    shape: Shape
    total: int  # its samples, with the repeats that fill it
    labels: Mapping[str, Any]
    # Where a batch is rows of samples: each one's row, and the shapes of those that are no repeats.
    rows: Sequence[int] | None = None
    shapes: Sequence[Shape] | None = None
    notes: Mapping[str, Sequence[Any]] | None = None  # what their source says of those samples, by name
    used: Sequence[float] | None = None  # in a mix, their lengths
    runs: Sequence[int] | None = None  # in an arranged batch, the run that each belongs to

    def shape_at(self, place: int) -> Shape:
        return self.shape if self.shapes is None else self.shapes[place]


@dataclass
class Skips:
    """Tells the handler of samples that fail, and counts them. Its methods raise Stop if the handler says so."""

    failures: Failures
    counts: Counts
    missing_hint: str = ""  # what else may be why a sample from a shard lacks a field

    def fail(self, item: Item, problem: str, cause: BaseException | None = None) -> None:
        if isinstance(cause, MissingField) and item.url:
            problem += self.missing_hint
        error = sample_error(item.key, item.url, problem, unnamed=f"number {item.origin[-1]}")
        error.__cause__ = cause
        self.skip(error)

    def skip(self, error: Exception) -> None:
        self.counts.skipped += 1
        self.failures.skip(error)
