"""Jobs for Lightning on two ranks, started by its own launcher, and the model that notes what it is given."""

import datetime
import importlib
import json
import logging
import multiprocessing
import os
import sys
import time
from functools import partial

import lightning
import torch
from torch.utils.data import DataLoader

import wds_stages as ws
from tests.helpers import real_keys, streamed
from tests.training.tokens import VOCABULARY, run_jobs, token_data, token_stage, tokens
from wds_stages.lightning import ShardDataModule

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Notes:
    """`seen` gets (epoch, batch index, keys) for training, and `evaluated` the real keys by hook, epoch and set."""

    def __init__(self, asks_for_length=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.asks_for_length = torch.nn.Embedding(VOCABULARY, 1), asks_for_length
        self.seen, self.evaluated = [], {}

    def training_step(self, batch, batch_idx):
        self.seen.append([self.current_epoch, batch_idx, real_keys([batch]), batch.get("__step__")])
        return (self.layer(batch["input_ids"]).square().mean((1, 2)) * ws.loss_weight(batch)).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.evaluated.setdefault(f"epoch {self.current_epoch}, set {dataloader_idx}", []).extend(real_keys([batch]))

    def predict_step(self, batch):
        return real_keys([batch])

    def configure_optimizers(self):
        if self.asks_for_length:
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Model(Notes, lightning.LightningModule):
    pass


def trainer_for(package=lightning, **options):
    logging.getLogger(package.Trainer.__module__.partition(".trainer")[0]).setLevel(logging.ERROR)
    defaults = {"accelerator": "cpu", "num_sanity_val_steps": 0, "enable_checkpointing": False, **QUIET}
    return package.Trainer(**defaults | options)


def two_ranks(**options):
    return trainer_for(**{"devices": 2, "strategy": "ddp", "max_epochs": 2} | options)


def module(folder, *more, **options):
    return ShardDataModule(partial(token_data, folder), *more, global_batch_size=6, **options)


def stopped_by_max_steps(folder, out):
    logs = []
    for steps, checkpoint in ((-1, None), (3, None), (-1, out / "3.ckpt")):
        model, trainer = Model(), two_ranks(max_steps=steps, num_sanity_val_steps=1)
        sets = [partial(token_data, folder), partial(token_data, f"{folder}/part-000.tar")]
        trainer.fit(model, datamodule=module(folder, sets), ckpt_path=checkpoint)
        trainer.save_checkpoint(out / f"{steps}.ckpt")
        logs.append([model.seen, model.evaluated, model.layer.weight.tolist()])
    return logs


def predict(folder, out):
    data = module(folder, predict=partial(token_data, folder))
    return [key for keys in two_ranks().predict(Model(), datamodule=data) for key in keys]


class Rows:
    def __len__(self):
        return 23

    def __getitem__(self, request):
        row, _, real = request
        return {"input_ids": torch.tensor(tokens(row)[:3]), "__key__": f"{row:04d}", "__real__": real}


def batch_sampler(folder, out):
    """Unstopped, stopped in the second epoch, resumed, and for prediction."""

    def loader():
        sampler = ws.PlannedBatchSampler(ws.Sizes(length=[len(tokens(row)) for row in range(23)]), token_stage(3))
        return DataLoader(Rows(), batch_sampler=sampler, num_workers=1)

    logs = []
    for steps, checkpoint in ((-1, None), (6, None), (-1, out / "6.ckpt")):
        trainer = two_ranks(max_steps=steps)
        trainer.fit(model := Model(), loader(), ckpt_path=checkpoint)
        trainer.save_checkpoint(out / f"{steps}.ckpt")
        logs.append(model.seen)
    return [*logs, [key for keys in two_ranks().predict(Model(), loader()) for key in keys]]


def fresh_workers(folder, out):
    """Workers that inherit nothing: they have no process group, and Lightning's launcher sets no RANK."""
    vars(sys.modules["__main__"]).update(__file__=None, __spec__=None)  # or each would import Lightning
    multiprocessing.set_forkserver_preload(["tests.training.tokens", "wds_stages.api"])
    stream = streamed(f"{folder}/part-{{000..002}}.tar").decode()
    data = module(
        folder,
        lambda batch_size: stream.compose(token_stage(batch_size)),
        num_workers=1,
        multiprocessing_context="forkserver",
    )
    two_ranks().fit(model := Model(), datamodule=data)
    return [model.seen, model.evaluated]


def packs_of_a_mix(folder, out):
    def build():
        parts = {"twice": f"{folder}/part-000.tar", "once": f"{folder}/part-{{001..002}}.tar"}
        mixed = ws.mix({name: ws.IndexedShards(urls) for name, urls in parts.items()}, repeats={"twice": 2})
        return mixed.compose(ws.pack_batched(16, rows=2, collate=ws.pack_collate("npy")))

    class Packed(Model):
        def training_step(self, batch, batch_idx):
            self.seen.append([self.current_epoch, batch_idx, real_keys([batch]), None])
            return self.layer(batch["input_ids"]).square().mean()

    logs = []
    for steps, checkpoint in ((-1, None), (2, None), (-1, out / "2.ckpt")):
        (trainer := two_ranks(max_steps=steps)).fit(model := Packed(), ShardDataModule(build), ckpt_path=checkpoint)
        trainer.save_checkpoint(out / f"{steps}.ckpt")
        logs.append(model.seen)
    return logs


def long_preparation(folder, out):
    def slow():
        time.sleep(1.5 * (torch.distributed.get_rank() == 0))
        return token_data(folder, 3)

    class Impatient(ShardDataModule):
        def setup(self, stage):
            torch.distributed.group.WORLD.set_timeout(datetime.timedelta(minutes=5))
            super().setup(stage)

    torch.distributed.barrier()
    torch.distributed.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
    two_ranks(max_epochs=1).fit(model := Model(), Impatient(slow))
    return model.seen


def other_name(folder, out):
    package = importlib.import_module("pytorch_lightning")
    model = type("Model", (Notes, package.LightningModule), {})()
    two_ranks(package=package, max_epochs=1).fit(model, datamodule=module(folder))
    return model.seen


def tensor_parallel(folder, out):
    """The shards are opened outside the builders, which ask for no rank."""

    class Whole(Model):
        def configure_model(self):
            pass

    planned, stream = ws.IndexedShards(folder).decode(), streamed(f"{folder}/part-{{000..002}}.tar").decode()
    data = ShardDataModule(
        lambda batch_size: planned.compose(token_stage(batch_size)),
        lambda batch_size: stream.compose(token_stage(batch_size)),
        global_batch_size=6,
    )
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    two_ranks(strategy=strategy, max_epochs=1).fit(model := Whole(), datamodule=data)
    return [model.seen, model.evaluated]


def one_device_of_two(folder, out):
    """As Lightning advises for a test after training."""
    rank = torch.distributed.get_rank()
    torch.distributed.destroy_process_group()
    if rank == 0:
        data = ShardDataModule(val=partial(token_data, folder), global_batch_size=6)
        trainer_for(devices=1).validate(model := Model(), datamodule=data, verbose=False)
        return model.evaluated


class Spawned(Model):
    def on_fit_end(self):
        with open(f"{self.trainer.default_root_dir}/{self.global_rank}.json", "w") as file:
            json.dump(self.seen, file)


def spawned(folder, out):
    """A fork server's ranks get all by pickle, as spawned ones do, and share one import of Lightning."""
    multiprocessing.set_forkserver_preload(["tests.scripts.with_lightning", "wds_stages.api", "torch._dynamo"])
    trainer = two_ranks(
        strategy=lightning.pytorch.strategies.DDPStrategy(start_method="forkserver"), max_epochs=1, default_root_dir=out
    )
    trainer.fit(Spawned(), datamodule=module(folder))


if __name__ == "__main__" and sys.argv[3:] == ["spawn"]:
    spawned(*sys.argv[1:3])
elif __name__ == "__main__":
    early = {"given the size": ws.epoch_length(1000, 10, num_workers=0, world_size=2).per_rank}
    try:
        steps = ws.epoch_length(1000, 10, num_workers=0).per_rank
    except ValueError as error:
        steps, early["at the call"] = None, str(error)

    def length_before_launch(folder, out):
        try:
            next(iter(ws.WebLoader(streamed(f"{folder}/part-{{000..002}}.tar").repeat(), steps=steps)))
        except ValueError as error:
            early["at the loader"] = str(error)
        return early

    jobs = [stopped_by_max_steps, length_before_launch, predict, batch_sampler, other_name, tensor_parallel]
    jobs += [fresh_workers, packs_of_a_mix, long_preparation]
    run_jobs([*jobs, one_device_of_two], rank=os.environ.get("LOCAL_RANK", "0"))
