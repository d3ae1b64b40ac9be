"""Trains a tiny vision transformer on images packed as patches, each at its own aspect ratio.

python examples/train_patches.py [FOLDER]

The folder holds one folder of images for each class. Without it, the shards of write_images.py are used.
"""

import sys

import torch
from torch import nn

import wds_stages as ws

PATCH, WIDTH, HEADS, MOST_SIDE, MOST_CLASSES = 8, 48, 2, 64, 16


class TinyViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(PATCH * PATCH * 3, WIDTH), nn.LayerNorm(WIDTH))
        self.places = nn.Parameter(torch.zeros(2, MOST_SIDE, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, MOST_CLASSES)

    def forward(self, batch):
        """One row of logits for each sample."""
        down, across = batch["patch_coord"].unbind(-1)
        x = self.embed(batch["patches"] / 127.5 - 1) + self.places[0, down] + self.places[1, across]
        owner, valid = batch["seq_idx"], batch["patch_valid"]
        apart = owner[:, :, None] != owner[:, None, :]  # a patch attends only to those of its own picture
        x = self.block(x, apart.repeat_interleave(HEADS, 0))
        counts = batch["spatial_shapes"].prod(1, keepdim=True)
        return self.head(x.new_zeros(len(counts), WIDTH).index_add(0, owner[valid], x[valid]) / counts)


def main():
    urls = "shards/images-*.tar"
    if sys.argv[1:]:
        ws.write_shards(sys.argv[1], "shards/patches-%06d.tar", overwrite=True)
        urls = "shards/patches-*.tar"
    stage = ws.pack_batched(256, rows=2, grid=ws.PatchGrid(PATCH, max_patches=MOST_SIDE))
    loader = ws.WebLoader(ws.IndexedShards(urls).map_dict(cls=int).compose(stage))
    torch.manual_seed(0)
    model = TinyViT()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(3):
        total = images = patches = slots = 0
        for batch in loader:
            losses = nn.functional.cross_entropy(model(batch), batch["cls"], reduction="none")
            optimizer.zero_grad()
            (losses * ws.loss_weight(batch)).sum().backward()
            optimizer.step()
            total, images = total + losses[batch["__real__"]].sum().item(), images + batch["__real__"].sum()
            patches, slots = patches + batch["patch_valid"].sum(), slots + batch["patch_valid"].numel()
        print(f"epoch {epoch}: loss {total / images:.3f} on {images} images; {patches / slots:.0%} of slots used")


if __name__ == "__main__":
    main()
