"""Training and exact validation with Lightning, on two devices. Run write_images.py first, then:

python examples/train_lightning.py [--stop 40 | --resume]
"""

from functools import partial

import lightning
import torch
from flags import parser
from model import SmallCNN

import wds_stages as ws
from wds_stages.lightning import ShardDataModule


def build(urls, crop, batch_size):
    buckets = ws.AspectBuckets.for_area(96 * 96, min_side=48, max_side=192, step=16)
    stage = ws.bucket_batched(buckets, batch_size=batch_size, transform=ws.fit_image(output="tensor", crop=crop))
    return ws.IndexedShards(urls).decode().compose(stage)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = SmallCNN()

    def training_step(self, batch):
        losses = torch.nn.functional.cross_entropy(self.model(batch["image"]), batch["cls"], reduction="none")
        return (losses * ws.loss_weight(batch)).sum()

    def on_validation_epoch_start(self):
        self.sums = torch.zeros(2, device=self.device)

    def validation_step(self, batch):
        losses = torch.nn.functional.cross_entropy(self.model(batch["image"]), batch["cls"], reduction="none")
        self.sums += torch.stack([losses[batch["__real__"]].sum(), batch["__real__"].sum()])

    def on_validation_epoch_end(self):
        loss, count = self.trainer.strategy.reduce(self.sums, reduce_op="sum")
        self.print(f"epoch {self.current_epoch}: loss {loss / count:.4f} on {count:.0f} validation images")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


if __name__ == "__main__":
    flags, checkpoint = parser.parse_args(), "checkpoints/lightning.ckpt"
    lightning.seed_everything(0)
    data = ShardDataModule(
        train=partial(build, "shards/images-{000000..000006}.tar", "random"),
        val=partial(build, "shards/images-000007.tar", "center"),
        global_batch_size=16,
        num_workers=1,
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    accelerator = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    trainer = lightning.Trainer(accelerator=accelerator, devices=2, max_epochs=3, max_steps=flags.stop, **quiet)
    trainer.fit(Classifier(), datamodule=data, ckpt_path=checkpoint if flags.resume else None)
    trainer.save_checkpoint(checkpoint)
