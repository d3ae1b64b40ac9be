"""Runs some of these jobs on each rank under torchrun: on_ranks.py JOB,JOB SHARD_FOLDER OUTPUT_FOLDER."""

import itertools
import json
import os
import random
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import webdataset as wds

import wds_stages as ws
from tests.helpers import image_stage, real_keys, streamed

PHOTO_BUCKETS = ws.AspectBuckets.for_area(64 * 64, min_side=32, max_side=128, step=8)


def in_step(loader):
    """Each batch, after an all-reduce that would hang if another rank had fewer."""
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        yield batch


def two_epochs(urls, out):
    loader = ws.WebLoader(ws.IndexedShards(urls).compose(image_stage(8)), num_workers=2)
    return [real_keys(in_step(loader)) for _ in range(2)]


def killed(urls, out):
    loader = ws.WebLoader(ws.IndexedShards(urls).compose(image_stage(8)), num_workers=1)
    if (out / "state.json").exists():
        loader.load_state_dict(json.loads((out / "state.json").read_text()))
        return real_keys(in_step(loader))
    batches = in_step(loader)
    (out / f"before-{dist.get_rank()}.json").write_text(json.dumps(real_keys(itertools.islice(batches, 5))))
    if dist.get_rank() == 0:
        (out / "state.json").write_text(json.dumps(loader.state_dict()))
    next(batches)
    os.kill(os.getpid(), signal.SIGKILL)


def with_epoch(urls, out):
    result = []
    for workers, method in [(0, None), (1, "fork"), (3, "fork")]:
        length = ws.epoch_length(86, 4, num_workers=workers)
        dataset = streamed(urls).compose(image_stage()).with_epoch(length.per_worker)
        loader = wds.WebLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=method)
        batches = list(in_step(loader))
        result.append([len(batches), length.per_rank, sorted({url for batch in batches for url in batch["__url__"]})])
    return result


def stock_recipe(urls, out):
    """The steps that were promised, those of each of 20 epochs, and the bucket of each sample that came."""
    fit = ws.fit_image(output="tensor", crop="random", flip=True)
    stage = ws.bucket_batched(PHOTO_BUCKETS, batch_size=8, transform=fit)
    length = ws.epoch_length(240, stage, num_workers=2)
    source = wds.WebDataset(urls, resampled=True, shardshuffle=False, nodesplitter=wds.split_by_node)
    # Resampling takes its seed from the clock unless it is told not to.
    source.pipeline[0] = wds.ResampledShards(urls, deterministic=True)
    dataset = source.compose(shuffled).decode().compose(stage).with_epoch(length.per_worker)
    loader = wds.WebLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    torch.manual_seed(dist.get_rank())
    epochs = [list(in_step(loader)) for _ in range(20)]
    shapes = [batch["image"].shape[2:] for epoch in epochs for batch in epoch for _ in batch["__key__"]]
    return [length.per_rank, list(map(len, epochs)), shapes]


def shuffled(samples):
    return wds.shuffle(100, seed=random.random())(samples)


def schedules(urls, out):
    fit, result = ws.fit_image(output="tensor"), {}
    stages = {
        "multiscale": ws.multiscale_batched(ws.MultiScale(16, 2, divisor=4), transform=fit),
        "multigrid": ws.multigrid_batched(ws.Multigrid(ws.Shape(16, 16), 1, milestones=[0, 8, 16, 20]), transform=fit),
    }
    for (name, stage), source, workers in itertools.product(stages.items(), (streamed, ws.IndexedShards), (0, 2, 3)):
        steps = 11 if source is streamed else None
        loader = ws.WebLoader(source(urls).compose(stage), num_workers=workers, steps=steps)
        shapes = [[b["__step__"], *b["image"].shape[2:]] for _ in range(2) for b in in_step(loader)]
        result.setdefault(f"{name} {source.__name__}", []).append(shapes)
    return result


def disagreement(urls, out):
    odd, messages = dist.get_rank() == 1, []
    for dataset in (
        ws.IndexedShards(urls[odd:]).compose(image_stage()),
        ws.IndexedShards(urls, seed=int(odd)).compose(image_stage()),
        ws.IndexedShards(urls).compose(image_stage(4 + odd)),
    ):
        try:
            next(iter(ws.WebLoader(dataset)))
        except ValueError as error:
            messages.append(str(error))
    return messages


def gradients(urls, out):
    """DDP's gradient at each step, with the samples behind it."""
    torch.manual_seed(0)
    model, result = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False)), []
    for remainder in ("partial", "pad"):
        stage = image_stage(7, remainder=remainder, sync="shape")
        for batch in ws.WebLoader(ws.IndexedShards(urls).compose(stage)):
            colours = batch["image"].float().mean((2, 3)) / 255
            model.zero_grad()
            (model(colours)[:, 0].square() * ws.loss_weight(batch)).sum().backward()
            result.append([model.module.weight.grad.tolist(), colours[batch["__real__"]].tolist()])
    return result


def data_module(urls, out):
    def planned(batch_size):
        (out / f"built-{dist.get_rank()}").touch()
        return ws.IndexedShards(urls).compose(image_stage(batch_size))

    def stream(batch_size):
        return streamed(urls[:shards], empty_check=False).compose(image_stage(batch_size))

    shards = 3
    data = ws.DataModule(planned, planned, stream, global_batch_size=8, num_workers=1)
    data.prepare_data()
    prepared = [len(list(Path(urls[0]).parent.glob("*.wsidx"))), (out / f"built-{dist.get_rank()}").exists()]
    data.setup()
    loaders = [data.train_dataloader(), data.val_dataloader(), data.test_dataloader()]
    shards = 1  # one rank has none
    loaders.append(ws.DataModule(test=stream, global_batch_size=8).test_dataloader())
    return [prepared, *(real_keys(in_step(loader)) for loader in loaders)]


def accelerate(urls, out):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(3, 1)
    ours = ws.WebLoader(ws.IndexedShards(urls).compose(image_stage()), num_workers=1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), ours)
    assert loader is ours
    accelerator.register_for_checkpointing(loader)

    def train(batches):
        for batch in batches:
            accelerator.backward((model(batch["image"].float().mean((2, 3)))[:, 0] * ws.loss_weight(batch)).sum())
            optimizer.step()
            yield batch

    seen = real_keys(train(itertools.islice(loader, 4)))
    accelerator.save_state(out / "checkpoint")
    accelerator.wait_for_everyone()
    loader.set_epoch(7)
    accelerator.load_state(out / "checkpoint")
    return seen + real_keys(train(loader))


if __name__ == "__main__":
    jobs, urls, out = sys.argv[1].split(","), sorted(map(str, Path(sys.argv[2]).glob("*.tar"))), Path(sys.argv[3])
    dist.init_process_group("gloo")
    result = {job: globals()[job](urls, out) for job in jobs}
    (out / f"rank-{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
