"""`fit_image`: evaluation crops, `crop_box`, and several crops of one image."""

import io
import pickle

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image

import wds_stages as ws
from tests.helpers import encode, noise, psnr, shared, smooth
from wds_stages import Shape


def fit(value, hw, seed=0, **options):
    return ws.fit_image(**options)({"jpg": value}, Shape(*hw), np.random.default_rng(seed))


# From timm 1.0's `transforms_imagenet_eval`, on torchvision: the scaled size, and the crop's top and left.
@pytest.mark.parametrize(
    ("size", "shape", "crop_pct", "crop", "scaled", "top_left"),
    [
        ((333, 500), (224, 224), 0.875, "center", (256, 384), (16, 80)),
        ((500, 375), (224, 224), 0.875, "center", (341, 256), (58, 16)),
        ((240, 322), (224, 224), 0.875, "center", (256, 343), (16, 60)),
        ((300, 451), (224, 224), 0.95, "center", (235, 353), (6, 64)),
        ((240, 320), (224, 224), 0.95, "center", (235, 313), (6, 44)),
        ((375, 500), (224, 224), 1.0, "center", (224, 298), (0, 37)),
        ((300, 451), (96, 160), 0.9, "center", (118, 177), (11, 8)),
        ((300, 451), (224, 224), 0.875, "none", (256, 256), (16, 16)),
    ],
)
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"])
def test_evaluation_is_timms(size, shape, crop_pct, crop, scaled, top_left, interpolation):
    image = Image.fromarray(noise(size[0] // 4, size[1] // 4)).resize(size[::-1], Image.Resampling.BICUBIC)
    result = fit(image, (1, 1), shape=shape, crop=crop, crop_pct=crop_pct, interpolation=interpolation)
    least = 35 if interpolation in ("nearest", "box") else 40  # a tie between two source pixels may go either way
    expected = np.asarray(image.resize(scaled[::-1], Image.Resampling[interpolation.upper()]))
    assert result["crop_top_left"] == top_left
    assert psnr(result["image"], expected[top_left[0] :, top_left[1] :][: shape[0], : shape[1]]) > least


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_evaluation_on_real_photos(interpolation):
    scores = []
    for path in sorted(shared("data/photos").rglob("*.jpg"))[::20]:
        image = Image.open(io.BytesIO(data := path.read_bytes())).convert("RGB")
        wide, high = (128 * side // min(image.size) for side in image.size)
        expected = np.asarray(image.resize((wide, high), Image.Resampling[interpolation.upper()]))
        expected = expected[round((high - 112) / 2) :, round((wide - 112) / 2) :][:112, :112]
        scores.append(psnr(fit(data, (112, 112), crop_pct=0.875, interpolation=interpolation)["image"], expected))
    assert np.median(scores) >= 40
    assert min(scores) >= 30


@pytest.mark.parametrize("crop", ["center", "random", "random_resized", "pad", "none"])
def test_crop_box_moves_a_point_with_the_picture(crop):
    exif = Image.Exif()
    exif[0x0112] = 6
    shown = np.zeros((300, 420, 3), np.uint8)
    shown[134:146, 194:206] = 255
    data, seen = encode(np.rot90(shown), exif=exif, quality=95), 0
    for seed in range(12):
        result = fit(data, (64, 48), seed, crop=crop, flip=True, output="tensor", scale=(0.3, 1))
        box, (above, before, below, after) = result["crop_box"], result.get("padding", (0, 0, 0, 0))
        assert 0 <= box.top < box.bottom <= 300
        assert 0 <= box.left < box.right <= 420
        if box.top < 125 and box.bottom > 155 and box.left < 185 and box.right > 215:
            y = (140 - box.top) / (box.bottom - box.top) * (64 - above - below) + above
            x = (200 - box.left) / (box.right - box.left)
            x = (1 - x if result["flipped"] else x) * (48 - before - after) + before
            weights = result["image"][0].numpy() * (result["image"][0].numpy() > 8)
            centre = [(weights * (axis + 0.5)).sum() / weights.sum() for axis in np.indices(weights.shape)]
            assert centre == pytest.approx([y, x], abs=0.25)
            seen += 1
    assert seen >= 4


DINO = {
    "global": {"count": 2, "scale": (0.4, 1)},
    "local": {"count": 3, "shape": (16, 16), "scale": (0.05, 0.4)},
    "whole": {"crop": "none", "flip": False},
}


def test_several_crops_cost_one_decode(monkeypatch):
    calls, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a, **k: calls.append(k) or decode(*a, **k))
    image = Image.fromarray(smooth(400, 600))
    transform = pickle.loads(pickle.dumps(ws.fit_image(output="tensor", crop="random_resized", flip=True, crops=DINO)))
    stage = ws.bucket_batched(ws.AspectBuckets([(32, 40)]), batch_size=2, transform=transform)
    (batch,) = stage([{"jpg": encode(image, quality=95)}] * 2)
    assert len(calls) == 2
    assert all(calls)  # each at a reduced size
    assert [batch[name].shape for name in DINO] == [(2, 2, 3, 32, 40), (2, 3, 3, 16, 16), (2, 3, 32, 40)]
    assert (batch["local"].dtype, batch["whole_crop_box"][0]) == (torch.uint8, (0, 0, 400, 600))
    assert len({box for boxes in batch["local_crop_box"] for box in boxes}) == 6
    for name in ("global", "local"):
        for crop, box, flipped in zip(batch[name][1], batch[f"{name}_crop_box"][1], batch[f"{name}_flipped"][1]):
            expected = np.asarray(image.resize(crop.shape[:0:-1], box=(box.left, box.top, box.right, box.bottom)))
            assert psnr(crop.permute(1, 2, 0).numpy(), expected[:, ::-1] if flipped else expected) > 35


def test_a_shape_of_its_own_serves_batches_that_have_none():
    assert fit(noise(30, 40), (1, 1), shape=(8, 12))["image"].size == (12, 8)
    with pytest.raises(ValueError, match="give fit_image a shape="):
        fit(noise(30, 40), (1, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop_pct": 87.5}, "such as 0.875"),
        ({"crop_pct": 0}, "above zero"),
        ({"crop_pct": 0.9, "crop": "pad"}, "does not apply"),
        ({"interpolation": "cubic"}, "'bicubic', 'bilinear'"),
        ({"shape": 224}, r"\(height, width\)"),
        ({"crops": 2}, "maps names to options"),
        ({"crops": {"a": {"size": 96}}}, "'count', 'shape'"),
        ({"crops": {"a": {"count": 0}}}, "count of 'a'"),
        ({"crops": DINO, "together": {"mask.png": "nearest"}}, "cannot go with"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ws.fit_image(**options)
