"""A bucketed loop on a stock webdataset pipeline and loader. Run write_images.py first."""

import torch
import webdataset as wds
from model import SmallCNN

import wds_stages as ws


def main():
    buckets = ws.AspectBuckets.for_area(96 * 96, min_side=48, max_side=192, step=16)
    stage = ws.bucket_batched(buckets, batch_size=16, transform=ws.fit_image(output="tensor", crop="random", flip=True))
    length = ws.epoch_length(480, stage, num_workers=2)
    dataset = (
        wds.WebDataset("shards/images-{000000..000007}.tar", resampled=True, shardshuffle=False, nodesplitter=None)
        .shuffle(200)
        .decode()  # with no arguments this leaves images as bytes, for fit_image
        .compose(stage)
        .with_epoch(length.per_worker)
    )
    loader = wds.WebLoader(dataset, batch_size=None, num_workers=2)

    torch.manual_seed(0)
    model = SmallCNN()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(3):
        total = 0.0
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["cls"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / length.per_rank:.4f}")


if __name__ == "__main__":
    main()
