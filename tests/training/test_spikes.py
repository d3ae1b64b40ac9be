"""`keys_at` and `skip`, for finding and passing over the batches of a loss spike."""

from itertools import islice

import pytest

import wds_stages as ws
from tests.helpers import image_stage, streamed

STAGES = {
    "buckets": lambda: image_stage(3, remainder="pad"),
    "batched": lambda: ws.batched(3),
    "multigrid": lambda: ws.multigrid_batched(ws.Multigrid(ws.Shape(16, 16), 1, milestones=[0, 6, 12])),
    "groups": lambda: ws.batched(4, arrange=ws.Groups("cls", 2)),
}


def loader(shards, stage="buckets", rank=0, ranks=2, block_size=None, mixed=False, **options):
    dataset = ws.IndexedShards(shards, rank=rank, world_size=ranks, block_size=block_size)
    return ws.WebLoader((ws.mix({"p": dataset}, repeats=1.3) if mixed else dataset).compose(STAGES[stage]()), **options)


def keys(batches):
    return [batch["__key__"] for batch in batches]


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("block_size", [None, 30])
@pytest.mark.parametrize("stage", STAGES)
def test_keys_at_gives_every_ranks_batch_at_any_step(shards, stage, block_size, mixed):
    ranks = [loader(shards, stage, rank, block_size=block_size, mixed=mixed) for rank in range(2)]
    for _ in range(2):
        ahead = [ranks[0].keys_at(step) for step in range(len(ranks[0]))]
        asked = [ranks[1].keys_at(step) for _ in islice(ranks[1], 7) for step in (0, 8)]
        assert ahead == [list(step) for step in zip(*map(keys, ranks))]
        assert asked == [ahead[0], ahead[8]] * 7
    with pytest.raises(IndexError, match=f"has {len(ranks[0])} steps"):
        ranks[0].keys_at(len(ranks[0]))


@pytest.mark.parametrize("stage", ["buckets", "batched"])
def test_keys_at_follows_a_resume_on_other_ranks(shards, stage):
    before = [loader(shards, stage, rank, block_size=45) for rank in range(2)]
    steps = [list(step) for step in zip(*(keys(islice(each, 4)) for each in before))]
    after = [loader(shards, stage, rank, 3, block_size=45) for rank in range(3)]
    for each in after:
        each.load_state_dict(before[0].state_dict())
    told = [after[0].keys_at(step) for step in range(len(after[0]))]
    assert told == steps + [list(step) for step in zip(*map(keys, after))]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}, {"steps": 9}], ids=str)
@pytest.mark.parametrize("block_size", [None, 30])
@pytest.mark.parametrize("stage", ["buckets", "batched", "multigrid"])
def test_skip_passes_over_steps_before_a_loop_inside_one_and_over_an_epochs_end(shards, stage, block_size, options):
    plain, run = (loader(shards, stage, block_size=block_size, **options) for _ in range(2))
    length, expected, seen = len(plain), [*keys(plain), *keys(plain), *keys(plain)], []
    run.skip(1)
    for batch in run:
        seen.append(batch["__key__"])
        assert run.keys_at(run.step - 1)[0] == seen[-1]
        run.skip({2: 3, 7: length}.get(run.step, 0))
    assert (run.epoch, run.step) == (1, 7)
    resumed = loader(shards, stage, block_size=block_size, **options)
    resumed.load_state_dict(run.state_dict())
    assert seen == [expected[step] for step in (1, 5, 6)]
    assert keys(run) + keys(run) == keys(resumed) + keys(resumed) == expected[length + 7 :]


def test_a_stream_refuses_both(shards):
    run = ws.WebLoader(streamed(shards).compose(ws.batched(2)))
    for method in (run.skip, run.keys_at):
        with pytest.raises(TypeError, match=r"use ws\.IndexedShards"):
            method(1)
