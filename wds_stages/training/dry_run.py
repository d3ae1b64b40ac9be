"""A look at a run before paying for it."""

from __future__ import annotations

import warnings

import numpy as np

from ..catalog.tar.shard_list import ShardList
from ..core.checks import whole
from ..execution.planned.dataset import PlannedDataset
from ..execution.planned.fetches import read_cost
from ..execution.stages import Stage
from ..plans.position import Position
from ..plans.share import Share
from ..rules.plan_epoch import Table, population_of, table_rule
from ..rules.report import Report, make_report

_PLACES = 32


def plan_report(data: PlannedDataset | Table, stage: Stage, *, world_size: int = 1, num_workers: int = 0) -> Report:
    """What `wds-stages plan` prints: buckets, steps, waste, balance and advice. Nothing is decoded.

    For a dataset of several blocks it also makes and keeps the counts that a run would.

    >>> import wds_stages as ws
    >>> plan_report(ws.Sizes(length=[2, 4, 4, 4]), ws.bucket_batched(ws.LengthBuckets(), batch_size=4)).padded
    0.125
    """
    world_size, num_workers = whole("world_size", world_size), whole("num_workers", num_workers, 0)
    if not isinstance(data, PlannedDataset):
        return make_report(population_of(data, stage, None, 0, True), table_rule(stage), world_size, num_workers)[0]
    if data.batching is not None:
        raise ValueError("pass the shards without their stage, and the stage beside them")
    dataset = data.compose(stage)
    blocks, shards = dataset.shares.blocks(), dataset.source.shards
    counts = blocks.counts()
    block = int(counts.argmax())
    report, plan = make_report(blocks.population(block, 0), blocks.settings.rule, world_size, num_workers)
    report.samples, report.skipped = int(counts.sum()) + blocks.skipped(block), report.skipped + blocks.skipped(block)
    if len(counts) > 1 or blocks.supply:
        whole_epoch = _length(dataset, 0, world_size)
        report.with_epoch = round(report.with_epoch * whole_epoch / report.steps)
        report.blocks, report.steps = len(counts), whole_epoch
    share = plan.share(world_size // 2)
    report.shards_per_batch, report.shards_in_20_steps = (_shards_met(share, shards, steps) for steps in (1, 20))
    report.bytes_per_byte = read_cost(share, shards).bytes_per_byte
    if supply := blocks.supply:
        report.parts = supply.shares(0)
        for epoch in range(blocks.steady_from + 1) if blocks.steady_from else ():
            report.phases.append({"steps": _length(dataset, epoch, world_size), "parts": supply.shares(epoch)})
    return report


def _length(dataset: PlannedDataset, epoch: int, world_size: int) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are in the report's advice
        return dataset.shares.course(Position(epoch), world_size, None).stretch(Position(epoch), 0)[0].length


def _shards_met(share: Share, shards: ShardList, steps: int) -> float:
    """In so many steps in a row, on average over some places in the share."""
    firsts = np.linspace(0, max(0, len(share) - steps), _PLACES, dtype=int)
    spans = zip(share.bounds[firsts], share.bounds[np.minimum(firsts + steps, len(share))])
    return float(np.mean([len(set(shards.starts.searchsorted(share.indices[a:b], "right"))) for a, b in spans]))
