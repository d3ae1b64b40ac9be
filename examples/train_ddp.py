"""Exact epochs on bucketed or multi-scale batches. Run write_images.py first, then:

torchrun --nproc-per-node 2 examples/train_ddp.py [--multiscale]
"""

import os
import sys

import torch
import torch.distributed as dist
from model import SmallCNN

import wds_stages as ws


def build(batch_size):
    fit = ws.fit_image(output="tensor", crop="random", flip=True)
    if "--multiscale" in sys.argv:
        stage = ws.multiscale_batched(ws.MultiScale(96, batch_size, divisor=16), transform=fit)
    else:
        buckets = ws.AspectBuckets.for_area(96 * 96, min_side=48, max_side=192, step=16)
        stage = ws.bucket_batched(buckets, batch_size=batch_size, transform=fit)
    return ws.IndexedShards("shards/images-*.tar").decode().compose(stage)


def main():
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    data = ws.DataModule(build, global_batch_size=16, num_workers=1)
    data.prepare_data()
    loader = data.train_dataloader()

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(SmallCNN().to(device))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(3):
        loader.set_epoch(epoch)
        total = 0.0
        for batch in loader:
            logits = model(batch["image"].to(device, non_blocking=True))
            losses = torch.nn.functional.cross_entropy(logits, batch["cls"].to(device), reduction="none")
            loss = (losses * ws.loss_weight(batch).to(device)).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {total / len(loader):.4f}, {loader.stats()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
