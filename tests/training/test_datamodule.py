import os

import pytest
import torch
from torch.utils.data import DataLoader

import wds_stages as ws
from tests.helpers import BUCKETS, all_keys, image_stage, real_keys, streamed
from wds_stages import Shape, Sizes
from wds_stages.rules.overlong import CHOICES


def as_rank(rank, world_size):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))


def test_builders_are_called_in_setup_with_one_ranks_values():
    as_rank(1, 4)
    calls = []
    data = ws.DataModule(
        lambda batch_size, budget, rank, world_size: calls.append((batch_size, budget, rank, world_size)),
        lambda batch_size: calls.append(batch_size),
        lambda **values: calls.append(values),
        global_batch_size=32,
        global_budget=1000,
        global_eval_batch_size=64,
    )
    assert calls == []
    data.setup("fit")
    data.setup()
    assert calls == [(8, 250, 1, 4), 16, {"batch_size": 16, "budget": 250}]


@pytest.mark.parametrize(
    ("builder", "options", "message"),
    [
        (lambda batch_size: [], {"global_batch_size": 10}, "10 does not divide among 4"),
        (lambda budget: [], {"global_budget": 10}, "10 does not divide among 4"),
        (lambda batch_size: [], {"global_budget": 8}, "pass global_batch_size"),
        (lambda budget: [1], {"global_budget": 8}, "map-style"),
        (lambda batch_size, colour: [], {"global_batch_size": 8}, "asks for 'colour'"),
        ([1], {}, "must build a dataset"),
    ],
)
def test_refusals(builder, options, message):
    as_rank(0, 4)
    with pytest.raises((ValueError, TypeError), match=message):
        ws.DataModule(builder, **options).train_dataloader()


def test_evaluation_is_not_shuffled_drops_nothing_and_keeps_to_the_base(shards):
    def build(batch_size):
        stage = ws.multiscale_batched(ws.MultiScale(16, batch_size, divisor=4), remainder="drop")
        return ws.IndexedShards(shards).compose(stage)

    loader = ws.DataModule(val=build, global_batch_size=4, global_eval_batch_size=8).val_dataloader()
    for batches in (list(loader), list(loader)):
        assert real_keys(batches) == all_keys(86)
        assert {(batch["__shape__"], len(batch["__key__"])) for batch in batches[:-1]} == {(Shape(16, 16), 8)}


def test_loader_defaults_and_steps_for_training_alone(shards, monkeypatch):
    def module(workers):
        def build(batch_size):
            return streamed(shards).compose(image_stage(batch_size))

        return ws.DataModule(build, build, global_batch_size=4, num_workers=workers, steps=3, prefetch_factor=3)

    assert (len(module(0).train_dataloader()), len(real_keys(module(0).val_dataloader()))) == (3, 86)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    inner = module(2).train_dataloader().pipeline[0]
    assert (inner.persistent_workers, inner.pin_memory, inner.prefetch_factor) == (True, True, 3)


def test_map_style_datasets():
    def seen(split, epoch):
        ids = []
        for rank in range(3):
            as_rank(rank, 3)
            data = ws.DataModule(*[lambda: [{"id": n} for n in range(10)]] * 2, global_batch_size=6)
            (loader := getattr(data, f"{split}_dataloader")()).set_epoch(epoch)
            ids.append([n for batch in loader for n in batch["id"][batch["__real__"]].tolist()])
        return ids

    assert seen("val", 0) == seen("val", 1) == [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]
    assert seen("train", 0) != seen("train", 1)
    assert [len(ids) for ids in seen("train", 0)] == [4, 4, 4]


class Rows:
    def __getitem__(self, request):
        return dict(zip(("index", "shape", "real"), request))


def test_the_batch_sampler_follows_the_plan():
    sizes, stage = Sizes(range(10, 60), range(60, 10, -1)), ws.bucket_batched(BUCKETS, batch_size=4, remainder="pad")
    sampler = ws.PlannedBatchSampler(sizes, stage, rank=1, world_size=2, seed=7)
    loader = DataLoader(Rows(), batch_sampler=sampler, collate_fn=ws.dict_collate, num_workers=1)
    for epoch in (0, 3):
        sampler.set_epoch(epoch)
        plan = ws.plan_epoch(sizes, stage, world_size=2, seed=7, epoch=epoch)
        expected = [
            (b.indices.tolist(), b.real.tolist(), b.shape) for b in (plan.batch(n, 1) for n in range(len(plan)))
        ]
        assert [(b["index"].tolist(), b["real"].tolist(), b["shape"][0]) for b in loader] == expected
        assert len(loader) == len(plan)


@pytest.mark.parametrize(
    "stage",
    [
        *(ws.bucket_batched(ws.LengthBuckets(), budget=32, max_length=16, overlong=how) for how in CHOICES[1:]),
        ws.pack_batched(16, rows=2),
        ws.pack_batched(64, grid=ws.PatchGrid(16, max_patches=32)),
    ],
)
def test_the_batch_sampler_refuses_what_indices_cannot_say(stage):
    with pytest.raises(ValueError, match="cannot say what"):
        ws.PlannedBatchSampler(Sizes(length=[9, 48]), stage)


def test_scaled_lr_works_beside_a_scheduler():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    scheduler, moves = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], 0.5), []
    for scale in (8, 2, 4, 1):
        weight.grad, before = torch.ones(1), weight.item()
        with ws.scaled_lr(optimizer, {"__lr_scale__": scale}):
            optimizer.step()
        scheduler.step()
        moves.append(before - weight.item())
    assert moves == [8, 2, 2, 0.5]
