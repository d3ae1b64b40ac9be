"""Writes shards, trains a small model on them and saves a contact sheet: python examples/demo.py [FOLDER]

Each subfolder of FOLDER is a class. With no FOLDER it draws its own images.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from drawings import drawings
from model import SmallCNN

import wds_stages as ws


def write(folder):
    written = ws.write_shards(folder, "shards/demo-%06d.tar", overwrite=True)
    print(f"wrote {written.samples} images to {len(written.shards)} shards in shards/", *written.skipped, sep="\n")
    return ws.IndexedShards([str(path) for path in written.shards]).decode()


def write_drawings():
    with tempfile.TemporaryDirectory() as folder:
        for number, (label, image) in enumerate(drawings(240)):
            Path(folder, label).mkdir(exist_ok=True)
            image.save(Path(folder, label, f"{number}.jpg"), quality=90)
        return write(folder)


def stage(side, **crop):
    buckets = ws.AspectBuckets.for_area(side * side, min_side=side // 2, max_side=side * 2, step=side // 8)
    return ws.bucket_batched(buckets, batch_size=8, transform=ws.fit_image(output="tensor", **crop))


def labelled(sample):
    """Images in no subfolder form class 0."""
    return {**sample, "cls": sample.get("cls", 0)}


def train(shards):
    shards = shards.map(labelled)
    torch.manual_seed(0)
    model = SmallCNN(classes=1 + max(sample["cls"] for sample in shards))
    loader = ws.WebLoader(shards.compose(stage(64, crop="random", flip=True)), num_workers=1)
    optimizer = torch.optim.Adam(model.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=5 * len(loader), pct_start=0.1)
    for epoch in range(5):
        keys, total, start = [], 0.0, time.perf_counter()
        for batch in loader:
            losses = torch.nn.functional.cross_entropy(model(batch["image"]), batch["cls"], reduction="none")
            loss = (losses * ws.loss_weight(batch)).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rates.step()
            keys += batch["__key__"]
            total += loss.item()
        counts = f"{len(keys)} images, {len(set(keys))} distinct, {len(keys) / (time.perf_counter() - start):.0f}"
        print(f"epoch {epoch}: {counts} a second, loss {total / len(loader):.3f}")


def main():
    shards = write(sys.argv[1]) if len(sys.argv) > 1 else write_drawings()
    print(ws.plan_report(shards, stage(256)), end="\n\n")
    train(shards)
    shown = {}
    for batch in shards.compose(stage(256)):
        shown.setdefault(batch["__shape__"], batch)
        if len(shown) == 6:
            break
    ws.contact_sheet(shown.values()).save("shards/demo.png")
    print("saved some batches to shards/demo.png")


if __name__ == "__main__":
    main()
