"""Notes each batch that Lightning sees: with_lightning.py SHARD_FOLDER OUTPUT_FOLDER STRATEGY RANKS [CHECKPOINT]."""

import json
import sys
from functools import partial
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import wds_stages as ws
from tests.helpers import image_stage, real_keys, summary
from wds_stages.lightning import ShardDataModule


def build(folder, batch_size):
    return ws.IndexedShards(folder).compose(image_stage(batch_size))


class Model(lightning.LightningModule):
    def __init__(self, out):
        super().__init__()
        self.out, self.layer = Path(out), torch.nn.Linear(3, 1)

    def note(self, kind, value):
        with (self.out / f"rank-{self.global_rank}.jsonl").open("a") as log:
            print(json.dumps([kind, self.current_epoch, value]), file=log)

    def training_step(self, batch):
        self.note("train", [self.global_step, summary(batch)])
        return (self.layer(batch["image"].float().mean((2, 3)) / 255)[:, 0] * ws.loss_weight(batch)).sum()

    def validation_step(self, batch):
        self.note("val", real_keys([batch]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(folder, out, strategy="auto", ranks=1, checkpoint=None, workers=1, builder=build, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(ranks),
        strategy=strategy,
        max_epochs=2,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        callbacks=[
            ModelCheckpoint(out, "{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(out, "end-{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
        ],
    )
    builders = partial(builder, folder), partial(build, folder)
    data = ShardDataModule(*builders, global_batch_size=12, num_workers=workers, **options)
    trainer.fit(Model(out), datamodule=data, ckpt_path=checkpoint)


if __name__ == "__main__":
    fit(*sys.argv[1:])
