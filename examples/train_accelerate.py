"""Exact epochs with accelerate, and two batches in each optimizer step. Run write_images.py first, then:

torchrun --nproc-per-node 2 examples/train_accelerate.py [--stop 40 | --resume]
"""

import contextlib
import itertools
import math

import torch
from accelerate import Accelerator
from flags import parser
from model import SmallCNN

import wds_stages as ws

CHECKPOINT, ACCUMULATE, EPOCHS = "checkpoints/accelerate", 2, 3


def train(accelerator, flags):
    buckets = ws.AspectBuckets.for_area(96 * 96, min_side=48, max_side=192, step=16)
    stage = ws.bucket_batched(buckets, batch_size=4, transform=ws.fit_image(output="tensor", crop="random"))
    loader = ws.WebLoader(ws.IndexedShards("shards/images-*.tar").decode().compose(stage), num_workers=1)

    torch.manual_seed(0)
    model = torch.nn.Sequential(SmallCNN(), torch.nn.Dropout(0.02))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 3e-3))
    # The loader's length is already one rank's. A prepared scheduler would take a step for each process at each call.
    steps = math.ceil(len(loader) / ACCUMULATE)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.5, total_iters=EPOCHS * steps)
    accelerator.register_for_checkpointing(loader, scheduler)
    if flags.resume:
        accelerator.load_state(CHECKPOINT)

    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        step = epoch * steps + loader.step // ACCUMULATE
        batches, history = iter(loader), []
        while group := list(itertools.islice(batches, ACCUMULATE)):
            for batch, weights in zip(group, ws.loss_weight(group)):
                with contextlib.nullcontext() if batch is group[-1] else accelerator.no_sync(model):
                    images, labels = (batch[name].to(accelerator.device) for name in ("image", "cls"))
                    losses = torch.nn.functional.cross_entropy(model(images), labels, reduction="none")
                    accelerator.backward((losses * weights.to(accelerator.device)).sum())
                history.append(losses.mean().item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if (step := step + 1) == flags.stop:
                return
        accelerator.print(f"epoch {epoch}: loss {sum(history) / len(history):.4f}, lr {scheduler.get_last_lr()[0]:.4f}")


if __name__ == "__main__":
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    train(accelerator, parser.parse_args())
    accelerator.save_state(CHECKPOINT)
    accelerator.end_training()
