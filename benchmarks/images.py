"""Tar bytes to uint8 batches of 8, against `.decode("pil")`, bicubic resize, crop and stack (CPU time)."""

import io
from functools import partial
from unittest import mock

import numpy as np
import simplejpeg
import webdataset as wds
from PIL import Image

import wds_stages as ws
from wds_stages.media.image import decode as fast

from . import by_hand, inputs
from .measure import drain, race, show

ROUNDS = 3


def floor(files):
    """The least that any decoder does: entropy decoding, to one pixel a block."""
    for data in files:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, min_factor=8)


def without_extra(pipeline):
    with mock.patch.object(fast, "optional", lambda *_: None):
        drain(pipeline)


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def saved_as(form, data):
    opened(data).save(out := io.BytesIO(), form)
    return out.getvalue()


def show_psnr(name, pairs):
    errors = [np.mean((np.asarray(ours, np.float32) - np.asarray(exact)) ** 2) for ours, exact in pairs]
    scores = 10 * np.log10(255**2 / np.maximum(1e-4, errors))
    show(f"{name}: PSNR, median", np.median(scores), ".1f", least=40)
    show(f"{name}: PSNR, worst", min(scores), ".1f", least=30)


def beside_baseline(files, stage):
    for batch in stage({"jpg": data, "source": [data]} for data in files):
        for image, (data,) in zip(batch["image"], batch["source"]):
            yield image, by_hand.fit(opened(data), batch["__shape__"].hw)


def compare(name, files, side, target, folder, ending="jpg", planned_target=None):
    urls = inputs.write(folder, ({ending: data, "cls": 0} for data in files), 1000)
    buckets = inputs.buckets_of(side)
    stage = ws.bucket_batched(buckets, batch_size=8, transform=ws.fit_image(output="tensor"))
    theirs = partial(by_hand.bucketed, shapes=[shape.hw for shape in buckets.shapes], batch_size=8, field=ending)
    pipelines = [
        wds.WebDataset(urls, shardshuffle=False).decode("pil").compose(theirs),
        wds.WebDataset(urls, shardshuffle=False).decode().compose(stage),
        inputs.our_samples(urls).compose(wds.decode(), stage),
        ws.IndexedShards(urls).decode("pil").compose(stage),
        ws.IndexedShards(urls).decode().compose(stage),
    ]
    last = partial(floor, files) if ending == "jpg" else partial(without_extra, pipelines[-1])
    base, stock, streamed, with_pil, planned, other = race(*(partial(drain, p) for p in pipelines), last, rounds=ROUNDS)
    aside = "the floor is" if ending == "jpg" else "without the images extra,"
    note = f"baseline {base / len(files) * 1000:.2f} ms an image; {aside} {base / other:.1f}x"
    show(f"{name}: on wds.WebDataset", base / stock, least=target, note=note)
    show(f"{name}: on tar_samples", base / streamed, least=target)
    show(f"{name}: on IndexedShards", base / planned, least=planned_target or target)
    if ending == "jpg":
        show(f'{name}: the same with .decode("pil"), over without', planned / with_pil, least=0.8)
    show_psnr(name, beside_baseline(files, stage))
    return stock / planned


def resize_and_center_crop(image, resized=256, side=224):
    """What torchvision's `Resize` and `CenterCrop` have Pillow do."""
    wide, high = (resized * each // min(image.size) for each in image.size)
    top, left = round((high - side) / 2), round((wide - side) / 2)
    return image.resize((wide, high), Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))


def evaluation(files):
    fit = ws.fit_image(crop_pct=0.875)
    ours = (fit({"jpg": data}, ws.Shape(224, 224), None)["image"] for data in files)
    show_psnr(
        "crop_pct=0.875, against Resize and CenterCrop", zip(ours, map(resize_and_center_crop, map(opened, files)))
    )


def run(data, scratch):
    photos = inputs.photos(data)
    large, progressive = inputs.large_photos(data), inputs.large_photos(data, progressive=True)
    planned = compare("photos to 256²", photos, 256, 2.4, scratch / "a", planned_target=2.6)
    show("photos to 256²: planned over streamed", planned, least=1.0)
    compare("large photos to 512²", large, 512, 5.5, scratch / "b")
    compare("large photos to 1024²", large, 1024, 4.7, scratch / "c")
    compare("large progressive photos to 512²", progressive[::2], 512, None, scratch / "d")
    for form, target in (("PNG", 2.0), ("WebP", 1.8)):
        files = [saved_as(form, photo) for photo in photos[::4]]
        compare(f"photos as {form} to 256²", files, 256, target, scratch / form, form.lower())
    evaluation(photos)
