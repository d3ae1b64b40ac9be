"""Exact epochs on bucketed or multi-scale batches. Run write_images.py first, then:

torchrun --nproc-per-node 2 examples/train_ddp.py [--multiscale] [--stop 40 | --resume]
"""

import os

import torch
import torch.distributed as dist
from flags import parser
from model import SmallCNN

import wds_stages as ws

parser.add_argument("--multiscale", action="store_true")
flags, CHECKPOINT = parser.parse_args(), "checkpoints/ddp.pt"


def build(batch_size):
    fit = ws.fit_image(output="tensor", crop="random", flip=True)
    if flags.multiscale:
        stage = ws.multiscale_batched(ws.MultiScale(96, batch_size, divisor=16), transform=fit)
    else:
        buckets = ws.AspectBuckets.for_area(96 * 96, min_side=48, max_side=192, step=16)
        stage = ws.bucket_batched(buckets, batch_size=batch_size, transform=fit)
    return ws.IndexedShards("shards/images-*.tar").decode().compose(stage)


def train(device):
    data = ws.DataModule(build, global_batch_size=16, num_workers=1)
    data.prepare_data()
    loader = data.train_dataloader()

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(SmallCNN().to(device))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if flags.resume:
        for name, state in torch.load(CHECKPOINT, map_location="cpu").items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        history = []
        for step, batch in enumerate(loader, epoch * len(loader) + loader.step + 1):
            logits = model(batch["image"].to(device, non_blocking=True))
            losses = torch.nn.functional.cross_entropy(logits, batch["cls"].to(device), reduction="none")
            loss = (losses * ws.loss_weight(batch).to(device)).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append(loss.item())
            if step == flags.stop:
                return parts
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {sum(history) / len(history):.4f}, {loader.stats()}")
    return parts


if __name__ == "__main__":
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    parts = train(device)
    if dist.get_rank() == 0:  # the loader's state is the same on every rank
        os.makedirs("checkpoints", exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)
    dist.destroy_process_group()
