"""Buckets, a schedule and a whole rule, written as a user would, outside the package."""

from dataclasses import dataclass, replace

import numpy as np

import wds_stages as ws
from wds_stages.execution.stages import Stage
from wds_stages.media.needs import Needs
from wds_stages.plans.layout import bucket_layout
from wds_stages.plans.plan import Plan
from wds_stages.rules.grouping import Grouping, Ready
from wds_stages.rules.rule import Rule
from wds_stages.sizing.resolve import Sizing


class Halves:
    shapes = (ws.Shape(8, 16), ws.Shape(16, 8))

    def assign(self, size, rng=None):
        return self.shapes[size.height > size.width]


class ByLot:
    shapes = (ws.Shape(8, 8), ws.Shape(16, 16))

    def assign(self, size, rng=None):
        return self.shapes[rng.integers(2)]


class Growing:
    def at(self, step, seed=0):
        return ws.Step(ws.Shape(8 + step // 4 % 4, 8), 3 + step % 2)


@dataclass(frozen=True)
class ParityRule(Rule):
    """Samples of odd length never share a batch with those of even length."""

    batch_size: int
    remainder: str = "partial"

    def plan(self, population, world_size, epoch, first_step, refuse):
        rng = population.generator("parity", epoch)
        labels = population.member_sizes().columns()[2] % 2
        counts, sizes = np.bincount(labels, minlength=2), [self.batch_size] * 2
        layout = bucket_layout(
            counts, sizes, [1, 1], world_size=world_size, sync="cost", remainder=self.remainder, rng=rng
        )
        forms = [ws.Step(ws.Shape(length=98 + parity), self.batch_size) for parity in (0, 1)]
        return Plan.fill(population, labels, layout, forms, pad=self.remainder == "pad", epoch=epoch, rng=rng)

    def grouping(self, place):
        return _ByParity(self.batch_size)

    def settings(self):
        return {"kind": "parity", "batch_size": self.batch_size, "remainder": self.remainder}

    def with_settings(self, settings):
        return replace(self, batch_size=settings["batch_size"], remainder=settings["remainder"])


class _ByParity(Grouping):
    def __init__(self, batch_size):
        self.batch_size, self.waiting = batch_size, {}

    def add(self, item, size, weight):
        self.waiting.setdefault(size.length % 2, []).append(item)

    def due(self):
        return self._ready(self.batch_size)

    def flush(self):
        return self._ready(1)

    def owed(self):
        return len(self.waiting)

    def _ready(self, least):
        for parity in [parity for parity, items in self.waiting.items() if len(items) >= least]:
            yield Ready(self.waiting.pop(parity), ws.Shape(length=98 + parity), self.batch_size)


def parity_batched(batch_size, *, size, transform, collate, remainder="partial", seed=0, handler=None):
    return Stage(
        ParityRule(batch_size, remainder),
        transform,
        collate,
        seed,
        handler,
        Sizing.of(size, None, "length", Needs(), Needs()),
    )
