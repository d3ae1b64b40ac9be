"""Tar bytes to uint8 batches of 8, against `.decode("pil")`, bicubic resize, crop and stack (CPU time)."""

import io
from functools import partial

import numpy as np
import simplejpeg
import webdataset as wds
from PIL import Image

import wds_stages as ws

from . import by_hand, inputs
from .measure import drain, race, show


def floor(files):
    """The least that any decoder does: entropy decoding, to one pixel a block."""
    for data in files:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, min_factor=8)


def quality(files, stage):
    scores = []
    for batch in stage({"jpg": data, "source": [data]} for data in files):
        for image, (data,) in zip(batch["image"], batch["source"]):
            exact = by_hand.fit(Image.open(io.BytesIO(data)).convert("RGB"), batch["__shape__"].hw)
            scores.append(10 * np.log10(255**2 / max(1e-4, (image.float() - exact).square().mean().item())))
    return np.median(scores), min(scores)


def compare(name, distinct, copies, side, target, folder):
    files = distinct * copies
    urls = inputs.write(folder, ({"jpg": data, "cls": 0} for data in files), 1000)
    buckets = inputs.buckets_of(side)
    stage = ws.bucket_batched(buckets, batch_size=8, transform=ws.fit_image(output="tensor"))
    theirs = partial(by_hand.bucketed, shapes=[shape.hw for shape in buckets.shapes], batch_size=8)
    pipelines = [
        wds.WebDataset(urls, shardshuffle=False).decode("pil").compose(theirs),
        wds.WebDataset(urls, shardshuffle=False).decode().compose(stage),
        inputs.our_samples(urls).compose(wds.decode(), stage),
        ws.IndexedShards(urls).decode().compose(stage),
    ]
    base, stock, streamed, planned, least = race(*(partial(drain, p) for p in pipelines), partial(floor, files))
    note = f"baseline {base / len(files) * 1000:.2f} ms a picture; the floor is {base / least:.1f}x"
    show(f"{name}: on wds.WebDataset", base / stock, least=target, note=note)
    show(f"{name}: on tar_samples", base / streamed, least=target)
    show(f"{name}: on IndexedShards", base / planned, least=target)
    median, worst = quality(distinct, stage)
    show(f"{name}: PSNR, median", median, ".1f", least=40)
    show(f"{name}: PSNR, worst", worst, ".1f", least=30)
    return stock / planned


def run(data, scratch):
    large, progressive = inputs.large_photos(data), inputs.large_photos(data, progressive=True)
    planned = compare("photos to 256²", inputs.photos(data), 3, 256, 2.0, scratch / "a")
    show("photos to 256²: planned over streamed", planned, least=1.0)
    compare("large photos to 512²", large, 2, 512, 5.0, scratch / "b")
    compare("large photos to 1024²", large, 2, 1024, 4.0, scratch / "c")
    compare("large progressive photos to 512²", progressive, 1, 512, None, scratch / "d")
