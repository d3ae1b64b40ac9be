"""A look at a run before paying for it."""

from __future__ import annotations

from collections.abc import Iterable

from ..core.checks import whole
from ..core.shape import Shape, Sizes
from ..execution.planned.indexed_shards import IndexedShards
from ..execution.stage import Stage
from ..rules.planner import population_of
from ..rules.report import Report, make_report


def plan_report(
    data: IndexedShards | Sizes | Iterable[Shape], stage: Stage, *, world_size: int = 1, num_workers: int = 0
) -> Report:
    """What `wds-stages plan` prints: buckets, steps, waste, balance and advice. Nothing is decoded.

    >>> import wds_stages as ws
    >>> plan_report(Sizes(length=[2, 4, 4, 4]), ws.bucket_batched(ws.LengthBuckets(), batch_size=4)).padded
    0.125
    """
    skipped = 0
    if isinstance(data, IndexedShards):
        if data.batching is not None:
            raise ValueError("pass the shards without their stage, and the stage beside them")
        planning = data.compose(stage).planning
        population, skipped = planning.population, planning.skipped
    else:
        population = population_of(data, None, 0, True)
    return make_report(
        population, stage, whole("world_size", world_size), whole("num_workers", num_workers, 0), skipped
    )
