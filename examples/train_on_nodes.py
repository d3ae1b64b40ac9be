"""Trains from S3 on many nodes. Upload the shards with their .wsidx files, and run this on each node:

torchrun --nnodes 2 --nproc-per-node 8 --node-rank N --master-addr HOST train_on_nodes.py

Run it in a folder that the nodes share. Kill it at any time and start it again, on as many nodes as you then have.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import wds_stages as ws


def build(batch_size):
    buckets = ws.AspectBuckets.for_area(256 * 256, min_side=128, max_side=512, step=32)
    fit = ws.fit_image(output="tensor", crop="random", flip=True)
    stage = ws.bucket_batched(buckets, batch_size=batch_size, transform=fit)
    return ws.IndexedShards("s3://my-bucket/shards/*.tar").decode().compose(stage)


if __name__ == "__main__":
    gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpu else "cpu")
    if gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpu else "gloo")
    data = ws.DataModule(train=build, global_batch_size=16, num_workers=2)
    data.prepare_data()
    loader = data.train_dataloader()

    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    model = nn.parallel.DistributedDataParallel(net.to(device))
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists("checkpoint.pt"):
        for name, state in torch.load("checkpoint.pt", map_location="cpu").items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, 10):
        loader.set_epoch(epoch)
        for batch in loader:
            logits = model(batch["image"].to(device) / 255)
            losses = nn.functional.cross_entropy(logits, batch["cls"].to(device), reduction="none")
            optimizer.zero_grad()
            (losses * ws.loss_weight(batch).to(device)).sum().backward()
            optimizer.step()
            if dist.get_rank() == 0 and loader.step % 5 == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.new")
                os.replace("checkpoint.new", "checkpoint.pt")
    dist.destroy_process_group()
