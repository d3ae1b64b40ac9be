"""Jobs for two ranks in a process group that names no backend and times out quickly."""

import collections
import datetime
import itertools
import time
from unittest import mock

import torch
import torch.distributed as dist
import webdataset as wds
from torch.utils.data import DataLoader
from tqdm import tqdm

import wds_stages as ws
from tests.helpers import real_keys, streamed
from tests.training.tokens import VOCABULARY, run_jobs, token_data, token_stage
from wds_stages.execution.planned import agreement


def loader(folder, batch_size=2, **options):
    return ws.WebLoader(token_data(folder, batch_size, **options))


def first_error(batches):
    try:
        next(iter(batches))
    except ValueError as error:
        return str(error)


def peeks(folder, out):
    """Rank 0 alone looks at this loader, at a like one and at another, while rank 1 has started to train."""
    patience, agreement._PATIENCE_SECONDS = agreement._PATIENCE_SECONDS, 0.2
    train, seen = loader(folder, 3), []
    if dist.get_rank() == 0:
        for each in (loader(folder, 4), train, loader(folder, 3)):
            next(iter(each))
    for each in (train, loader(folder, 5)):
        seen.append([])
        for batch in each:
            dist.all_reduce(torch.ones(1))
            seen[-1] += real_keys([batch])
    agreement._PATIENCE_SECONDS = patience
    return seen


def differ_after_peeks(folder, out):
    batches = loader(folder, 6 + dist.get_rank())
    dist.barrier()
    return first_error(tqdm(batches) if dist.get_rank() == 0 else batches)


def late_rank_differs(folder, out):
    """Leaves the ranks with unequal numbers of errors, so it comes after the other checks."""
    patience, agreement._PATIENCE_SECONDS = agreement._PATIENCE_SECONDS, 0.1
    for turn in range(2):
        if turn == dist.get_rank():
            message = first_error(loader(folder, 8 + turn))
        dist.barrier()
    agreement._PATIENCE_SECONDS = min(patience, 0.1)
    return message


def stores(folder, out):
    """Whether torch's two ways to the group's store lead to one that the ranks share."""
    agreement.group_store().set(f"public {dist.get_rank()}", "1")
    dist.barrier()
    return dist.distributed_c10d._get_default_store().check([f"public {1 - dist.get_rank()}"])


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 3), torch.nn.Linear(3, 1))


def accumulated(folder, out):
    """DDP's gradient over steps of three batches, by tokens and by samples, with the samples behind it."""
    ddp, results = torch.nn.parallel.DistributedDataParallel(model()), []
    for counts, remainder in itertools.product(("input_ids_length", None), ("partial", "pad")):
        batches = iter(loader(folder, None, budget=30, remainder=remainder))
        while step := list(itertools.islice(batches, 3)):
            ddp.zero_grad()
            for batch, weights in zip(step, ws.loss_weight(step, counts=counts)):
                losses = ddp(batch["input_ids"])[..., 0].square() * batch["input_ids_mask"]
                (losses.sum(1) / batch["input_ids_length"] * weights).sum().backward()
            repeats = sum(int((~batch["__real__"]).sum()) for batch in step)
            results.append([counts, ddp.module[1].weight.grad.tolist(), real_keys(step), repeats])
    return results


def long_preparation(folder, out):
    def slow():
        time.sleep(1.5)
        return token_data(folder, 2)

    def fails():
        raise OSError("no disk")

    dist.barrier()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.5))
    with mock.patch.object(dist, "new_group", side_effect=ConnectionError("gloo cannot connect")):
        began = time.monotonic()
        ws.DataModule(slow).prepare_data()
        waited = time.monotonic() - began
        try:
            ws.DataModule(fails).prepare_data()
        except (OSError, RuntimeError) as error:
            return [waited > 1.4, str(error)]


def silent_rank(folder, out):
    """Rank 0 stands for a killed one: it gives no sign of life for longer than the other waits."""
    with mock.patch.multiple(agreement, _PULSE_SECONDS=5 if dist.get_rank() == 0 else 0.01, _SILENCE_SECONDS=0.3):
        try:
            with agreement.waited_for("the job"):
                time.sleep(1 - dist.get_rank())
        except RuntimeError as error:
            return str(error)


def prepared_by_accelerate(folder, out):
    """For each loader: True if accelerate leaves it alone, else its batches or the error that they end in."""
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    def first_tokens(batches):
        return batches[0]["input_ids"][:, :1]

    def outcome(given, **options):
        prepared = prepare_data_loader(given, **options) if options else accelerator.prepare(given)
        return prepared is given or first_error(prepared) or "runs"

    def stream(**options):
        return streamed(f"{folder}/part-{{000..002}}.tar", **options).decode().compose(token_stage(2))

    accelerator = Accelerator(cpu=True)
    datasets = {
        "planned": token_data(folder, 2),
        "our loader": loader(folder),
        "in a pipeline": wds.DataPipeline(token_data(folder, 2), wds.map(dict)),
        "split_by_rank": stream(),
        "split_by_node": stream(nodesplitter=wds.split_by_node),
        "not split": stream(nodesplitter=None),
        "resampled": stream(resampled=True),
    }
    found = {"left alone": outcome(loader(folder))}
    found["dispatched"] = outcome(DataLoader(datasets["planned"], collate_fn=first_tokens))
    found["in a worker"] = outcome(DataLoader(stream(), collate_fn=first_tokens, num_workers=1), dispatch_batches=False)
    sampler = ws.PlannedBatchSampler(16, ws.batched(2))
    found["sampler"] = outcome(DataLoader(collections.defaultdict(int), batch_sampler=sampler), even_batches=False)
    for name, dataset in datasets.items():
        found[name] = outcome(DataLoader(dataset, collate_fn=first_tokens), dispatch_batches=False)
    return found


if __name__ == "__main__":
    dist.init_process_group()
    jobs = [peeks, differ_after_peeks, late_rank_differs, stores, accumulated, prepared_by_accelerate]
    run_jobs([*jobs, silent_rank, long_preparation])
    dist.destroy_process_group()
