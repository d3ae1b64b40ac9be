"""Images as they are really saved, and the optional decoders."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import wds_stages as ws
from tests.helpers import encode, noise, psnr, smooth, write_samples
from wds_stages import Shape
from wds_stages.media.image import decode as fast
from wds_stages.media.image.decode import Picture
from wds_stages.sizing.measure import Measure

PIXELS = smooth(24, 40)


def fitted(sample, shape=(24, 40), field=None):
    return np.asarray(ws.fit_image(field)(sample, Shape(*shape), np.random.default_rng(0))["image"])


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_with(*chunks, last=False):
    data = encode(PIXELS, "PNG")
    at = len(data) - 12 if last else 33
    return data[:at] + b"".join(chunks) + data[at:]


@pytest.fixture(params=["with the images extra", "without it"])
def either_decoder(request, monkeypatch):
    if request.param == "without it":
        monkeypatch.setattr(fast, "optional", lambda *_: None)


@pytest.mark.parametrize("last", [False, True])
def test_a_png_may_hold_megabytes_of_text(last, either_decoder):
    text = b"{}" * (2 << 20)
    for each in (
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(text)),
        chunk(b"iTXt", b"workflow\0\1\0\0\0" + zlib.compress(text)),
        chunk(b"iCCP", b"profile\0\0" + zlib.compress(text)),
        chunk(b"tEXt", b"workflow\0" + text),
    ):
        assert (fitted({"png": png_with(each, last=last)}) == PIXELS).all()


def orientation_chunks(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    raw = b"\nexif\n%8d\n%s\n" % (len(exif.tobytes()), exif.tobytes().hex("\n", -36).encode())
    xmp = b'<rdf:Description tiff:Orientation="%d"/>' % orientation
    return [
        chunk(b"tEXt", b"Raw profile type exif\0" + raw),
        chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(raw)),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(b"<tiff:Orientation>%d<" % orientation)),
        chunk(b"tEXt", b"exif\0" + exif.tobytes()),
    ]


@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
def test_a_png_is_turned_as_its_text_says(orientation):
    for each in orientation_chunks(orientation):
        for data in (png_with(each), png_with(each, last=True)):
            image = Image.open(io.BytesIO(data))
            shown = np.asarray(ImageOps.exif_transpose(image))
            assert not np.array_equal(shown, PIXELS)
            for value in (data, image.convert("RGB")):
                assert Measure()({"png": value}).hw == shown.shape[:2]
                assert (fitted({"png": value}, shown.shape[:2]) == shown).all()


def test_exif_wins_over_xmp_and_damaged_text_turns_nothing():
    assert Measure()({"png": png_with(orientation_chunks(6)[2], orientation_chunks(1)[0])}).hw == (24, 40)
    for body in (b"\nexif\n 9\nzz", b""):
        for kind in (b"tEXt", b"zTXt", b"iTXt"):
            assert (fitted({"png": png_with(chunk(kind, b"Raw profile type exif\0" + body))}) == PIXELS).all()


@pytest.mark.parametrize(
    ("ending", "form"),
    [
        *[(form.lower(), form) for form in ("TGA", "PCX", "QOI", "SGI", "DDS", "DIB", "MPO")],
        *[("j2k", "JPEG2000"), ("pnm", "PPM"), ("im", "IM"), ("rgb", "SGI"), ("apng", "PNG")],
    ],
)
@pytest.mark.filterwarnings("ignore:IM image format")
def test_the_formats_that_pillow_opens(ending, form, tmp_path):
    Image.init()
    if form not in Image.SAVE:
        pytest.skip(f"this Pillow cannot write {form}")
    data = encode(PIXELS, form)
    assert ws.IndexedShards(write_samples(tmp_path, [{ending: data, "txt": b"x"}])).sizes()[0] == Shape(24, 40)
    assert psnr(fitted({ending: data, "txt": b"x"}), PIXELS) > 20
    assert Measure("picture", "picture")({"picture": data}) == Shape(24, 40)
    assert psnr(fitted({"picture": data}, field="picture"), PIXELS) > 20


def test_a_rare_ending_gives_way_to_a_common_one():
    assert Measure()({"mask.tga": encode(noise(3, 3), "TGA"), "jpg": encode(PIXELS)}) == Shape(24, 40)


def saved_ways():
    clear = np.dstack([noise(33, 47), noise(33, 47, 1)[..., 0]])
    opaque = Image.fromarray(noise(33, 47)).convert("RGBA")
    gamma = PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", struct.pack(">I", 30_000))
    return {
        "png": encode(noise(33, 47), "PNG"),
        "png with gamma": encode(noise(33, 47), "PNG", pnginfo=gamma),
        "png with alpha": encode(clear, "PNG"),
        "png with unused alpha": encode(opaque, "PNG"),
        "webp": encode(noise(33, 47), "WEBP"),
        "lossless webp": encode(noise(33, 47), "WEBP", lossless=True),
        "webp with exif": encode(noise(33, 47), "WEBP", exif=b"Exif\0\0MM\0*"),
    }


@pytest.mark.parametrize("name", saved_ways())
def test_the_optional_decoders_give_the_pixels_that_pillow_does(name, monkeypatch):
    pytest.importorskip("kornia_rs" if "png" in name else "webp")
    data = saved_ways()[name]
    with monkeypatch.context() as patch:
        patch.setattr(Picture, "source", lambda _: pytest.fail("Pillow decoded it"))
        quick = fitted({"png": data}, (20, 30))
    monkeypatch.setattr(fast, "optional", lambda *_: None)
    assert (quick == fitted({"png": data}, (20, 30))).all()


def test_transparency_is_not_lost_to_a_fast_decoder():
    black = np.zeros((24, 40, 4), np.uint8)
    for data in (
        encode(black[..., :3], "PNG", transparency=(0, 0, 0)),
        encode(black, "WEBP"),
        encode(black, "WEBP", lossless=True),
    ):
        assert (fitted({"png": data}) == 255).all()


@pytest.mark.parametrize("form", ["PNG", "WEBP"])
def test_a_file_that_is_cut_short_is_an_error(form, either_decoder):
    data = encode(noise(24, 40), form)
    with pytest.raises(ValueError, match=r"cannot be decoded|damaged image"):
        fitted({"png": data[: len(data) // 2]})
