import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import wds_stages as ws
from tests.helpers import encode, noise, npy, psnr, shared, smooth
from wds_stages import Shape
from wds_stages.media.image.header import read_header

CROPS = ["center", "random", "random_resized", "pad", "none"]
FORMATS = [
    ("JPEG", {}),
    ("JPEG", {"progressive": True}),
    ("PNG", {}),
    ("WEBP", {}),
    ("WEBP", {"lossless": True}),
    ("TIFF", {}),
    ("GIF", {}),
    ("BMP", {}),
]


def fit(value, shape, seed=0, field="jpg", **options):
    return ws.fit_image(**options)({field: value}, Shape(*shape), np.random.default_rng(seed))


def turned(pixels, kind, orientation, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(pixels, kind, **options, **({"exif": exif} if orientation else {}))


def with_pillow(data, shape, top_left):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    scale = max(shape[0] / image.height, shape[1] / image.width)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    return np.asarray(image)[top_left[0] :, top_left[1] :][: shape[0], : shape[1]]


sides = st.integers(1, 200)


@given(sides, sides, st.sampled_from(FORMATS), st.integers(0, 8))
def test_the_header_gives_the_size_of_a_full_decode(height, width, form, orientation):
    data = turned(noise(height, width), form[0], orientation, **form[1])
    assert read_header(data).shown == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size[::-1]


def test_png_exif_after_the_pixels_and_stray_bytes_in_a_jpeg():
    exif = b"eXIf" + b"MM\0*\0\0\0\x08\0\1\x01\x12\0\3\0\0\0\1\0\6\0\0\0\0\0\0"
    png = encode(noise(10, 20), "PNG")
    png = png[:-12] + struct.pack(">I", len(exif) - 4) + exif + struct.pack(">I", zlib.crc32(exif)) + png[-12:]
    assert fit(png, (8, 8))["original_size"] == (20, 10)
    jpeg = encode(smooth(40, 60)).replace(b"\xff\xdb", b"\0\1\xff\xff\xdb", 1)
    assert psnr(fit(jpeg, (40, 60))["image"], smooth(40, 60)) > 25


@given(sides, sides, st.integers(2, 90), st.integers(2, 90), st.integers(1, 8), st.sampled_from(CROPS[:2]))
def test_any_geometry_matches_pillow(height, width, high, wide, orientation, crop):
    data = turned(smooth(height, width), "PNG", orientation)
    result = fit(data, (high, wide), crop=crop)
    assert result["image"].size == (wide, high)
    assert psnr(result["image"], with_pillow(data, (high, wide), result["crop_top_left"])) > 36


@given(st.integers(200, 1300), st.integers(200, 1300), st.integers(1, 8))
def test_a_reduced_jpeg_is_not_shifted(height, width, orientation):
    data = turned(smooth(height, width), "JPEG", orientation, quality=95)
    result = fit(data, (64, 80))
    assert psnr(result["image"], with_pillow(data, (64, 80), result["crop_top_left"])) > 38


@pytest.mark.parametrize(("folder", "side"), [("photos", 256), ("photos_large", 512)])
def test_quality_on_real_photos(folder, side):
    buckets, scores = ws.AspectBuckets.for_area(side**2, min_side=side // 2, max_side=side * 2, step=32), []
    for path in sorted(shared(f"data/{folder}").rglob("*.jpg")):
        data = path.read_bytes()
        shape = buckets.assign(Shape(*read_header(data).shown)).hw
        result = fit(data, shape)
        scores.append(psnr(result["image"], with_pillow(data, shape, result["crop_top_left"])))
    assert np.median(scores) >= 40
    assert min(scores) >= 30


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("RGBA", (9, 9), (255, 0, 0, 128)), "PNG", (255, 127, 127)),
        (Image.new("LA", (9, 9), (0, 0)), "PNG", (255, 255, 255)),
        (Image.new("I;16", (9, 9), 100 * 257), "PNG", (100, 100, 100)),
        (Image.new("F", (9, 9), 0.5), "TIFF", (128, 128, 128)),
        (Image.new("1", (9, 9), 1), "PNG", (255, 255, 255)),
        (Image.new("L", (9, 9), 77), "JPEG", (77, 77, 77)),
        (Image.new("CMYK", (9, 9), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_mode_comes_out_as_a_viewer_shows_it(image, kind, colour):
    for value in (encode(image, kind), image):
        result = fit(value, (4, 4))["image"]
        assert result.mode == "RGB"
        assert np.abs(np.asarray(result, int) - colour).max() <= 1


def test_decoded_forms_give_the_same_picture():
    pixels = smooth(40, 60)
    chw = torch.tensor(pixels).permute(2, 0, 1)
    expected = fit(encode(pixels, "PNG"), (16, 16), output="tensor")["image"]
    assert (expected.dtype, expected.shape) == (torch.uint8, (3, 16, 16))
    for value in (Image.fromarray(pixels), pixels, pixels / np.float32(255), chw, chw / 255, npy(pixels)):
        assert torch.equal(fit(value, (16, 16), field="picture", output="tensor")["image"], expected)


def test_an_image_that_webdataset_decoded_is_still_turned():
    data = turned(smooth(40, 60), "JPEG", 6)
    assert psnr(fit(Image.open(io.BytesIO(data)).convert("RGB"), (30, 20))["image"], fit(data, (30, 20))["image"]) > 30


def test_the_encoded_field_is_replaced_and_the_input_kept():
    sample = {"__key__": "k", "jpg": encode(noise(40, 80)), "txt": b"hi"}
    result = ws.fit_image(key="x")(sample, Shape(20, 20), np.random.default_rng(0))
    assert result | {"x": 0} == {
        "__key__": "k",
        "txt": b"hi",
        "x": 0,
        "original_size": (40, 80),
        "crop_top_left": (0, 10),
        "crop_box": (0, 20, 40, 60),
    }
    assert list(sample) == ["__key__", "jpg", "txt"]


def test_pad_keeps_the_whole_picture():
    result = fit(Image.new("RGB", (80, 40), "red"), (20, 20), crop="pad", fill=9, output="tensor")
    assert result["padding"] == (5, 0, 5, 0)
    assert result["image"][0, :, 0].tolist() == [9] * 5 + [255] * 10 + [9] * 5


def test_flips_and_random_crops_follow_the_generator():
    pixels = noise(16, 64)
    results = [fit(pixels, (16, 16), seed, crop="random", flip=True) for seed in range(40)]
    assert 10 < sum(result["flipped"] for result in results) < 30
    assert len({result["crop_top_left"] for result in results}) > 15
    for result in results:
        source = pixels[:, ::-1] if result["flipped"] else pixels
        assert (np.asarray(result["image"]) == source[:, result["crop_top_left"][1] :][:, :16]).all()


@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("output", ["pil", "tensor"])
def test_a_mask_and_a_depth_map_take_the_same_crop_and_flip(crop, output):
    labels = np.random.default_rng(0).choice([0, 200], (4, 6)).astype(np.uint8).repeat(40, 0).repeat(40, 1)
    sample = {
        "png": encode(labels, "PNG"),
        "mask.png": encode(labels[::2, ::2], "PNG"),
        "depth.png": encode(labels.astype(np.uint16) * 100, "PNG"),
        "flow.npy": npy(np.dstack([labels, labels]).astype(np.float32)),
        "edges.png": encode(labels, "PNG"),
    }
    together = {"mask.png": "nearest", "depth.png": "bilinear", "flow.npy": "bilinear", "edges.png": "image"}
    for seed in range(6):
        transform = ws.fit_image(crop=crop, flip=True, output=output, together=together, fill={"mask.png": 0})
        result = {k: np.asarray(v) for k, v in transform(sample, Shape(64, 72), np.random.default_rng(seed)).items()}
        grey = result["image"][0] if output == "tensor" else result["image"][..., 0]
        assert set(np.unique(result["mask.png"])) <= {0, 200}
        assert np.mean((grey > 100) == (result["mask.png"] > 100)) > 0.97
        assert np.abs(result["depth.png"] / 100 - grey).mean() < 3
        assert np.abs(result["flow.npy"][1] - grey).mean() < 3
        assert (result["edges.png"] == result["image"]).all()


def test_too_many_pixels_are_refused_before_decoding():
    png = encode(noise(8, 8), "PNG")
    with pytest.raises(ValueError, match=r"90000x90000 pixels.*set_limits\(image_pixels"):
        fit(png[:16] + struct.pack(">II", 90_000, 90_000) + png[24:], (8, 8))
    ws.set_limits(image_pixels=63)
    with pytest.raises(ValueError, match="limit of 63"):
        fit(png, (8, 8))


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"<html>", "web page"), (encode(noise(64, 64))[:900], "cannot be decoded"), (b"%!PS", "unknown")],
    ids=["empty", "html", "cut", "postscript"],
)
def test_bad_images_name_the_key_the_shard_the_cause_and_the_fix(data, cause):
    stage = ws.bucket_batched(ws.AspectBuckets([(8, 8)]), batch_size=1, transform=ws.fit_image())
    with pytest.raises(ws.SampleError, match=rf"sample k in s\.tar .*{cause}.*warn_and_continue"):
        list(stage([{"__key__": "k", "__url__": "s.tar", "jpg": data}]))
