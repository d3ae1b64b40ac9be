"""Masks and other fields that go with an image, and how they are padded."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import wds_stages as ws
from tests.helpers import Collect, encode, npy, real_keys, streamed, write_samples
from tests.media.test_images import turned
from wds_stages import Shape


def labels(height=40, width=60):
    return (
        np.random.default_rng(1)
        .choice([0, 200], (height // 10, width // 10))
        .astype(np.uint8)
        .repeat(10, 0)
        .repeat(10, 1)
    )


def shown(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def fit(sample, shape=(32, 32), method="nearest", output="tensor", **options):
    transform = ws.fit_image("png", output=output, together={"mask": method}, **options)
    return pickle.loads(pickle.dumps(transform))(sample, Shape(*shape), np.random.default_rng(3))


def agreement(result):
    mask = result["mask"].reshape(-1, *result["image"].shape[1:])[-1]
    return ((result["image"][0] > 100) == (mask > 100)).float().mean()


FORMS = {
    "png": lambda mask: encode(mask, "PNG"),
    "half": lambda mask: encode(mask[::2, ::2], "PNG"),
    "pil": Image.fromarray,
    "npy": npy,
    "channels last": lambda mask: np.dstack([mask] * 3),
    "channels first": lambda mask: torch.tensor(np.stack([mask] * 3)),
}


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("method", ["nearest", "bilinear", "image"])
def test_a_mask_follows_the_images_orientation_or_is_refused(orientation, method):
    photo = turned(labels(), "PNG", orientation)
    for form in FORMS.values():
        for made_on, mask in (("stored", labels()), ("shown", shown(photo))):
            sample, options = {"png": photo, "mask": form(mask)}, {"method": method, "crop": "random", "flip": True}
            assert agreement(fit(sample, together_as=made_on, **options)) > 0.95
            if orientation > 4:
                assert agreement(fit(sample, **options)) > 0.95
            else:
                with pytest.raises(ValueError, match='together_as="stored"'):
                    fit(sample, **options)
    assert agreement(fit({"png": photo, "mask": photo}, method=method, together_as="shown")) > 0.95


def test_a_mask_whose_size_cannot_tell_or_is_a_quarter_turn_off_goes_to_the_handler(tmp_path):
    square, wide = labels(40, 40), labels()
    pairs = [(square, 6, square), (wide, 6, square), (wide, 1, wide.T), (wide, 6, wide), (wide, 1, square)]
    samples = [{"png": turned(photo, "PNG", turn), "mask.npy": npy(mask)} for photo, turn, mask in pairs]
    urls, transform = write_samples(tmp_path, samples), ws.fit_image(together={"mask.npy": "nearest"})
    for source in (streamed(urls), ws.IndexedShards(urls)):
        options = {"batch_size": 1, "transform": transform, "handler": (errors := Collect())}
        batches = source.compose(ws.bucket_batched(ws.AspectBuckets([(16, 16)]), **options))
        assert sorted(real_keys(batches)) == ["0003", "0004"]
        assert ["quarter turn" in text for text in sorted(map(str, errors))] == [False, False, True]
    with pytest.raises(ValueError, match="correct together_as"):
        fit({"png": samples[3]["png"], "mask": wide}, together_as="shown")


@pytest.mark.parametrize("channels", [0, 1, 2, 5, 21, 80])
@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_an_arrays_channels_are_told_by_the_images_size(channels, method):
    for mask in (labels(), labels()[::2, ::2], labels()[::2, ::3]):
        first = np.broadcast_to(mask, (channels, *mask.shape))
        for array in (first, first.transpose(1, 2, 0), npy(first.transpose(1, 2, 0)), torch.tensor(first)):
            result = fit({"png": encode(labels(), "PNG"), "mask": array}, (32, 24), method)
            assert result["mask"].shape == (channels, 32, 24)
            assert not channels or agreement(result) > 0.9


def test_channels_that_cannot_be_told_are_refused():
    with pytest.raises(ValueError, match="cannot be told from its channels"):
        fit({"png": encode(labels(40, 40), "PNG"), "mask": np.zeros((40, 40, 40))})


@pytest.mark.parametrize("output", ["tensor", "pil"])
@pytest.mark.parametrize(("method", "value"), [("nearest", 255), ("nearest", -100), ("bilinear", float("inf"))])
def test_each_field_has_its_own_fill(output, method, value):
    sample = {"png": encode(labels(), "PNG"), "mask": encode(labels(), "PNG")}
    for name in ("image", "png"):
        result = fit(sample, (60, 60), method, output, crop="pad", fill={name: (124, 116, 104), "mask": value})
        image, mask = np.asarray(result["image"]), np.asarray(result["mask"])
        image = image if output == "pil" else image.transpose(1, 2, 0)
        assert (image[:10] == (124, 116, 104)).all() and (image[10:50, :, 1] == labels()).all()
        assert (mask[:10] == value).all() and (mask[50:] == value).all() and (mask[10:50] == labels()).all()


def test_a_second_image_takes_the_images_fill_and_coloured_labels_their_own():
    sample = {"png": encode(labels(), "PNG"), "mask": np.dstack([labels()] * 3)}
    assert fit(sample, method="image", crop="pad", fill=[1, 2, 3])["mask"][:, 0, 0].tolist() == [1, 2, 3]
    assert fit(sample, crop="pad", fill={"mask": (4, 5, 6)})["mask"][:, 0, 0].tolist() == [4, 5, 6]
    with pytest.raises(ValueError, match="3 channel"):
        fit(sample, crop="pad", fill={"mask": (4, 5)})


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (0, "needs a label for the padding of 'mask'"),
        ({"masks": 255}, r"takes only \['image', 'mask'\]"),
        ({"mask": "ignore"}, "is a number"),
        ({"mask": 0, "image": 256}, "at most 255"),
        ({"mask": 0, "image": (1, 2)}, "red, green, blue"),
    ],
)
def test_a_fill_that_would_mislabel_is_refused_when_built(fill, message):
    with pytest.raises(ValueError, match=message):
        ws.fit_image(crop="pad", together={"mask": "nearest"}, fill=fill)


def test_a_normalised_image_is_not_clipped():
    with pytest.raises(ValueError, match="as if normalised"):
        ws.fit_image("x")({"x": labels() / 127.5 - 1}, Shape(8, 8), None)
