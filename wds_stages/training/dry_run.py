"""A look at a run before paying for it."""

from __future__ import annotations

from collections.abc import Iterable

from ..core.checks import whole
from ..core.shape import Shape, Sizes
from ..execution.planned.dataset import PlannedDataset
from ..execution.stage import Stage
from ..rules.plan_epoch import population_of
from ..rules.report import Report, make_report


def plan_report(
    data: PlannedDataset | Sizes | Iterable[Shape], stage: Stage, *, world_size: int = 1, num_workers: int = 0
) -> Report:
    """What `wds-stages plan` prints: buckets, steps, waste, balance and advice. Nothing is decoded.

    >>> import wds_stages as ws
    >>> plan_report(Sizes(length=[2, 4, 4, 4]), ws.bucket_batched(ws.LengthBuckets(), batch_size=4)).padded
    0.125
    """
    world_size, num_workers = whole("world_size", world_size), whole("num_workers", num_workers, 0)
    if not isinstance(data, PlannedDataset):
        return make_report(population_of(data, None, 0, True), stage, world_size, num_workers)[0]
    if data.batching is not None:
        raise ValueError("pass the shards without their stage, and the stage beside them")
    census = data.compose(stage).shares.census()
    report = make_report(census.population(0, 0), stage, world_size, num_workers)[0]
    report.samples, report.skipped = report.samples + census.skipped(0), report.skipped + census.skipped(0)
    return report
