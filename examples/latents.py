"""Caches latents once, on any number of ranks, and then trains from them. Give it a folder of images:

torchrun --nproc-per-node 2 examples/latents.py PHOTOS
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

import wds_stages as ws


def encode_images(images):
    """Stands in for a VAE: 4 channels at an eighth of each side."""
    small = F.avg_pool2d(images / 127.5 - 1, 8)
    return torch.cat([small, small.mean(1, keepdim=True)], 1).bfloat16()


def encode_text(text):
    """Stands in for a text encoder: 8 numbers for each letter. The photos have no captions, so it gets their paths."""
    return torch.sin(torch.tensor(list(text.encode()))[:, None] * torch.arange(1, 9)).half()


@torch.no_grad()
def cache():
    """Encodes the images that have no latents yet, so a job that was killed goes on where it stopped."""
    buckets = ws.AspectBuckets.for_area(192 * 192, step=32)
    stage = ws.bucket_batched(buckets, batch_size=8, transform=ws.fit_image(output="tensor"))
    with ws.Writer("latents/%06d.tar", max_count=32) as out:
        for batch in ws.WebLoader(out.remaining(ws.IndexedShards("images")).decode().compose(stage)):
            results = {
                "latent.pth": encode_images(batch["image"]),  # .npy cannot hold bfloat16
                "text.npy": [encode_text(text) for text in batch["json"]["source"]],
                "json": {"original_size": batch["original_size"]},
            }
            out.write(batch, results)


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Conv2d(4, 16, 3, padding=1), torch.nn.Conv2d(16, 4, 3, padding=1)
        self.text = torch.nn.Linear(8, 16)

    def forward(self, noisy, text, mask):
        prompt = (text * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.last(F.silu(self.first(noisy) + self.text(prompt)[..., None, None]))


def train():
    pad = ws.dict_collate_and_pad("text.npy")
    stage = ws.bucket_batched(ws.ExactBuckets("CHW"), size="latent.pth", budget=8 * 24 * 24, collate=pad)
    loader = ws.WebLoader(ws.IndexedShards("latents").compose(stage))
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Denoiser())
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(3):
        loader.set_epoch(epoch)
        totals = torch.zeros(2)
        for batch in loader:
            noise = torch.randn(batch["latent.pth"].shape)
            guess = model(batch["latent.pth"] + noise, batch["text.npy"].float(), batch["text.npy_mask"])
            loss = ((guess - noise).square().mean((1, 2, 3)) * ws.loss_weight(batch)).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals += torch.tensor([loss.item() / len(loader) / dist.get_world_size(), batch["__real__"].sum()])
        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {totals[0]:.4f} on {totals[1]:.0f} latents")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if dist.get_rank() == 0 and not any(Path("images").glob("*.tar")):
        ws.write_shards(sys.argv[1], "images/%06d.tar")
    dist.barrier()
    cache()
    dist.barrier()  # all ranks have finished their shards
    train()
    dist.destroy_process_group()
