"""The last step of both ways of running: transform, collate, label."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ..core.errors import sample_error
from ..core.failures import Failures
from ..core.nesting import check_nesting
from ..core.problem import NOT_THE_SAMPLE, explain
from ..core.seeds import generator
from ..core.shape import Shape
from ..media.measure import Measure
from .run import Counts

Transform: TypeAlias = Callable[[Any, Shape, np.random.Generator], Any]
Collate: TypeAlias = Callable[[list[Any]], Any]


class Item(NamedTuple):
    """A sample on its way to a batch. `origin` seeds its generator, and ends with its number."""

    sample: Any
    key: Any
    url: Any
    origin: tuple[int | str, ...]
    notes: Mapping[str, Any] | None = None  # what the batch says of it, besides its key and shard

    def again(self, piece: int) -> Item:
        """One of several uses of this sample, each with its own generator, and its own dict to change."""
        return self._replace(sample=copy.copy(self.sample), origin=("piece", piece, *self.origin))


class HandlerStop(Exception):
    """The handler answered False."""


@dataclass
class Finisher:
    transform: Transform | None
    collate: Collate
    seed: int
    measure: Measure | None
    failures: Failures
    counts: Counts

    def fail(self, item: Item, problem: str, cause: BaseException | None = None) -> None:
        """Tells the handler. Returns only if it says to go on."""
        error = sample_error(item.key, item.url, problem, unnamed=f"number {item.origin[-1]}")
        error.__cause__ = cause
        self.skip(error)

    def skip(self, error: Exception) -> None:
        self.counts.skipped += 1
        if not self.failures.report(error):
            raise HandlerStop from error

    def prepare(self, item: Item, shape: Shape, *, report: bool = True) -> Item | None:
        """The transformed sample, or None if it failed. A repeat is not reported, as its original is."""
        try:
            sample = item.sample
            if self.transform is not None:
                sample = self.transform(sample, shape, generator(self.seed, *item.origin))
            check_nesting(sample)
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            if report:
                self.fail(item, explain(error, "failed in the transform"), error)
            return None
        if self.transform is None:
            return item
        if sample is None:
            if report:
                self.fail(item, "became None in the transform; make the transform return the sample")
            return None
        self.failures.succeeded()
        return Item(sample, *item[1:])

    def fits(self, item: Item, shape: Shape, *, report: bool = True) -> bool:
        """False if the sample is longer than its metadata said."""
        try:
            if self.measure is not None:
                self.measure.verify(item.sample, shape)
        except ValueError as error:
            if report:
                self.fail(item, explain(error, "cannot be measured"), error)
            return False
        return True

    def batch(self, items: Sequence[Item | None], real: Sequence[bool], shape: Shape, labels: Mapping[str, Any]) -> Any:
        """Collates. Each None becomes a repeat of another item, of which there must be one."""
        self.failures.succeeded()
        good = [item for item in items if item is not None]
        marks = [mark and item is not None for item, mark in zip(items, real)]
        filled = [good[at % len(good)] if item is None else item for at, item in enumerate(items)]
        batch = self.collate([item.sample for item in filled])
        self.counts.batches += 1
        self.counts.emitted += sum(marks)
        self.counts.repeated += len(marks) - sum(marks)
        notes = {name: [(item.notes or {})[name] for item in filled] for name in filled[0].notes or ()}
        if "__source__" in notes:
            self.counts.add(Counts(parts=Counter(itertools.compress(notes["__source__"], marks))))
        if isinstance(batch, dict):
            batch.update(notes)
            batch["__key__"], batch["__url__"] = [item.key for item in filled], [item.url for item in filled]
            batch.update(labels, __real__=torch.from_numpy(np.array(marks)), __shape__=shape)
        return batch
