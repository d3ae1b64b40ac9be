"""The copies of a sample lie in different steps, even where a pool or a length has few."""

import numpy as np
import pytest

import wds_stages as ws
from wds_stages.core.shape import Sizes
from wds_stages.plans.population import Population

COUNT, SHARDS = 6400, 64
LENGTHS = np.random.default_rng(0).lognormal(5, 0.7, COUNT).astype(int).clip(1, 1024)
STAGES = {"bands": ws.bucket_batched(ws.LengthBuckets(), budget=2048), "packs": ws.pack_batched(1024, rows=4)}


def planned(stage, times, world_size, epoch=0):
    population = Population(COUNT, Sizes(length=LENGTHS), np.full(SHARDS, COUNT // SHARDS))
    return STAGES[stage].rule.plan(population.repeated(times, "copy"), world_size, epoch, 0, None)


def real(plan):
    """Steps × ranks: the real samples."""
    batches = ([plan.batch(step, rank) for rank in range(plan.world_size)] for step in range(len(plan)))
    return [[batch.indices[batch.real] for batch in step] for step in batches]


@pytest.mark.parametrize(
    ("stage", "copies", "world_size"), [("bands", 2, 8), ("bands", 4, 4), ("packs", 2, 8), ("packs", 3, 2)]
)
@pytest.mark.parametrize("every", [1, 5])
def test_copies_seldom_share_a_step(stage, copies, world_size, every):
    times = np.where(np.arange(COUNT) % every, 1, copies)
    plan = planned(stage, times, world_size)
    steps = [np.concatenate(step) for step in real(plan)]
    assert np.bincount(np.concatenate(steps)).tolist() == times.tolist()
    # A step that takes more than one in `copies` of a pool may have no choice.
    taken = np.array([np.bincount(*step, len(plan.forms)) for step in zip(plan.layout.pool, plan.layout.count)])
    roomy = [step for step, own in zip(steps, taken) if (own * copies <= taken.sum(0)).all()]
    assert len(roomy) > 0.9 * len(steps)
    assert sum(len(step) - len(set(step)) for step in roomy) <= 0.01 * (times.sum() - COUNT)
    assert len(planned(stage, times, world_size, epoch=1)) == len(plan)
    costs = STAGES[stage].rule.waste(plan).costs
    assert costs.max(1).sum() <= 1.05 * costs.mean(1).sum()


def test_bands_dealt_again_keep_their_budget_and_most_samples_their_rank():
    steps, read = real(planned("bands", np.full(COUNT, 2), 8)), np.zeros((SHARDS, 8))
    for step in steps:
        for rank, batch in enumerate(step):
            assert len(batch) * LENGTHS[batch].max(initial=0) <= 2048
            np.add.at(read[:, rank], batch * SHARDS // COUNT, 1)
    assert read.max(1).sum() > 0.7 * read.sum()
