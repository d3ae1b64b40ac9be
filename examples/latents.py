"""Caches latents once, on any number of ranks, and then trains from them. Give it a folder of pictures:

torchrun --nproc-per-node 2 examples/latents.py PHOTOS
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

import wds_stages as ws


def encode_pictures(images):
    """Stands in for a VAE: 4 channels at an eighth of each side."""
    small = F.avg_pool2d(images / 127.5 - 1, 8)
    return torch.cat([small, small.mean(1, keepdim=True)], 1).bfloat16()


def encode_text(text):
    """Stands in for a text encoder: 8 numbers for each letter. The photos have no captions, so it gets their paths."""
    return torch.sin(torch.tensor(list(text.encode()))[:, None] * torch.arange(1, 9)).half()


@torch.no_grad()
def cached(loader):
    for batch in loader:
        latents = encode_pictures(batch["image"])
        # A rank that runs short is given repeats, which must not be written.
        for row in batch["__real__"].nonzero().flatten().tolist():
            yield {
                "__key__": batch["__key__"][row],
                "latent.pth": latents[row],  # .npy cannot hold bfloat16
                "text.npy": encode_text(batch["json"]["source"][row]),
                "json": {"original_size": batch["original_size"][row]},
            }


def cache(photos):
    if dist.get_rank() == 0:
        ws.write_shards(photos, "pictures/%06d.tar", overwrite=True)
    dist.barrier()
    buckets = ws.AspectBuckets.for_area(192 * 192, step=32)
    stage = ws.bucket_batched(buckets, batch_size=8, transform=ws.fit_image(output="tensor"))
    loader = ws.WebLoader(ws.IndexedShards("pictures", shuffle=False).decode().compose(stage))
    ws.write_shards(cached(loader), f"latents.partial/rank{dist.get_rank()}-%06d.tar", max_count=32)
    dist.barrier()
    if dist.get_rank() == 0:  # so that a cache that some rank did not finish is never trained on
        Path("latents.partial").rename("latents")
    dist.barrier()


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
    if not Path("latents").exists():
        cache(sys.argv[1])
    train()
    dist.destroy_process_group()
