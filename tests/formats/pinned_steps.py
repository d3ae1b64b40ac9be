"""Every stage, transform and collate whose pickle release 0.2 wrote, with the samples that each is tried on.

Nothing here may change: the fixtures describe exactly these inputs. Add to it instead.
"""

import io
import wave
import zlib
from collections.abc import Mapping

import numpy as np
import webdataset as wds
from PIL import Image

import wds_stages as ws
from tests.formats import pinned


def _ppm(height, width, kind=b"P6"):
    values = bytes(n * 7 % 251 for n in range(height * width * (3 if kind == b"P6" else 1)))
    return kind + b" %d %d 255 " % (width, height) + values


def _wav(count):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 100, 0, "NONE", ""))
        sound.writeframes(np.arange(count, dtype="<i2").tobytes())
    return file.getvalue()


def _keyed(make):
    return [{"__key__": str(n), **make(n)} for n in range(1, 12)]


SAMPLES = {
    "images": lambda: _keyed(lambda n: {"ppm": _ppm(8 + n % 3 * 8, 16), "mask": _ppm(8 + n % 3 * 8, 16, b"P5")}),
    "tokens": lambda: _keyed(lambda n: {"input_ids": list(range(n)), "targets": [n] * n, "json": {"n": n}}),
    "features": lambda: _keyed(lambda n: {"feats": np.full((3, 3 + n), n, np.float32)}),
    "latents": lambda: _keyed(lambda n: {"latent": np.full((2, 2 + n % 2, 4), n, np.float32)}),
    "sounds": lambda: _keyed(lambda n: {"wav": _wav(40 * n)}),
    "clips": lambda: _keyed(lambda n: {"clip": np.arange((8 + n) * 768).astype(np.uint8).reshape(-1, 16, 16, 3)}),
}


def count_tokens(sample):
    return len(sample["input_ids"])


def add_note(sample, shape, rng):
    return {**sample, "note": int(rng.integers(99))}


def cubic(shape):
    return shape.length**3


def first_keys(samples):
    return {"first": samples[0]["__key__"]}


class Doubled(ws.LengthBuckets):
    def assign(self, size, rng=None):
        return ws.Shape(length=1 << size.length.bit_length())


def stages():
    """Each with the name of its samples."""
    nearest = {"interpolation": "nearest"}  # the other kernels may round otherwise on another CPU
    fit = ws.fit_image("ppm", output="tensor", crop="random", flip=True, together={"mask": "nearest"}, **nearest)
    views = {"a": {"count": 2, "shape": (4, 4), "scale": (0.3, 0.9)}, "b": {"crop": "center", "crop_pct": 0.5}}
    several = ws.fit_image("ppm", output="tensor", crop="random_resized", shape=(8, 8), crops=views, **nearest)
    framed = ws.fit_image("ppm", key="x", crop="pad", fill=9, shape=(6, 6), **nearest)
    pad = ws.dict_collate_and_pad(
        ["input_ids", "targets"], pad_multiple=4, value={"targets": -1}, padding_side="left", dtype="int32"
    )
    sound = {"transform": ws.load_audio("wav", sample_rate=100, key="wave"), "collate": ws.dict_collate_and_pad("wave")}
    clips, tiers = ws.VideoBuckets({1: [(16, 16, 1)]}), {"shapes": [(4, 4), (8, 8)], "tiers": [0, 1]}
    lengths, lenient, grid = ws.LengthBuckets(), wds.ignore_and_continue, ws.PatchGrid(4, max_patches=8)
    patches = ws.fit_image("ppm", output="tensor", crop="none", **nearest)
    by_kind = {
        "images": {
            "batched": ws.batched(3, transform=several, remainder="pad", seed=2),
            "padded pictures": ws.batched(4, transform=framed, handler=lenient),
            "aspect": ws.bucket_batched(
                ws.AspectBuckets([(4, 8), (8, 4)]), batch_size={(4, 8): 2, (8, 4): 3}, transform=fit, sync="shape"
            ),
            "every tier": ws.bucket_batched(ws.AspectBuckets(**tiers, pick="all"), budget=128, transform=fit),
            "multiscale": ws.multiscale_batched(ws.MultiScale(8, 2, divisor=2), transform=fit, seed=1),
            "progressive": ws.multiscale_batched(ws.Progressive(4, 8, 1, steps=4, stages=2, divisor=2), transform=fit),
            "multigrid": ws.multigrid_batched(ws.Multigrid(ws.Shape(8, 8), 1, milestones=[0, 4, 6]), transform=fit),
            "patches": ws.pack_batched(16, rows=2, grid=grid, size="ppm", transform=patches),
            "patches and more": ws.pack_batched(
                32, grid=grid, size=_patches_and_more, transform=patches, collate=ws.patch_collate(4)
            ),
        },
        "tokens": {
            "lengths": ws.bucket_batched(lengths, budget=48, size="input_ids", collate=pad, batch_multiple=2),
            "stated lengths": ws.bucket_batched(
                ws.LengthBuckets([4, 8]), budget=999, cost=ws.quadratic_cost(9), size="json.n", collate=pad
            ),
            "own functions": ws.bucket_batched(
                lengths, budget=3000, cost=cubic, size=count_tokens, size_id="1", transform=add_note, buffer_bytes=999
            ),
            "own assign": ws.bucket_batched(Doubled(), budget=32, size="input_ids"),
            "own collate": ws.batched(2, collate=first_keys, remainder="drop"),
            "windows": ws.bucket_batched(
                lengths, batch_size=3, size="input_ids", max_length=5, overlong="split", collate=pad
            ),
            "too long": ws.bucket_batched(lengths, batch_size=3, size="json.n", max_length=5, handler=lenient),
            "packs": ws.pack_batched(16, rows=2, max_samples=3, size="input_ids", cost=cubic, remainder="pad"),
            "flat packs": ws.pack_batched(
                8, overlong="truncate", collate=ws.pack_collate("input_ids", labels="targets", flatten=True, value=3)
            ),
        },
        "features": {
            "fixed length": ws.bucket_batched(
                lengths, budget=40, collate=ws.dict_collate_and_pad("feats", axis=1, max_length=10, truncate=True)
            ),
        },
        "latents": {"exact": ws.bucket_batched(ws.ExactBuckets("CHW"), budget=36, size="latent")},
        "sounds": {
            "seconds": ws.bucket_batched(lengths, budget=9, **sound),
            "pieces": ws.bucket_batched(lengths, budget=4, max_length=1.5, overlong="split", **sound),
        },
        "clips": {
            "video": ws.bucket_batched(
                clips, batch_size=2, transform=ws.fit_video("clip", window="random", stride=2, flip=True)
            ),
            "frames": ws.bucket_batched(
                ws.AspectBuckets([(16, 16)]),
                batch_size=2,
                transform=ws.fit_video("clip", key="v", frames=12, short="loop", window="start"),
            ),
        },
    }
    return {name: (stage, kind) for kind, some in by_kind.items() for name, stage in some.items()}


def _patches_and_more(sample):
    return 9 + int(sample["__key__"])


def parts():
    """Transforms and collates by themselves, each with a stage to put it in and the name of its samples."""

    def transforming(transform):
        return ws.bucket_batched(ws.AspectBuckets([(16, 16)]), batch_size=3, size=_square, transform=transform)

    def collating(collate):
        return ws.batched(3, collate=collate)

    def packing(collate):
        return ws.pack_batched(16, size="input_ids", collate=collate)

    def patching(collate):
        fit = ws.fit_image("ppm", crop="none", key="x", interpolation="nearest")
        return ws.pack_batched(16, grid=ws.PatchGrid(4, max_patches=8), transform=fit, collate=collate)

    return {
        "fit_image": (ws.fit_image("ppm", crop="random", interpolation="nearest"), transforming, "images"),
        "fit_video": (ws.fit_video("clip", frames=2, output="pil", stride=3), transforming, "clips"),
        "load_audio": (ws.load_audio(mono=False), transforming, "sounds"),
        "dict_collate": (ws.dict_collate, collating, "tokens"),
        "dict_collate_and_pad": (ws.dict_collate_and_pad("input_ids", max_length=12, value=7), collating, "tokens"),
        "pack_collate": (ws.pack_collate(value=5), packing, "tokens"),
        "patch_collate": (ws.patch_collate(4, key="x"), patching, "images"),
    }


def _square(sample):
    return ws.Shape(16, 16)


def pickled():
    found = {name: stage for name, (stage, _) in stages().items()} | {name: part[0] for name, part in parts().items()}
    list(found["lengths"](SAMPLES["tokens"]()))  # a stage that has run holds more
    found["evaluation"] = stages()["windows"][0].evaluation()
    return found | {"tar_samples": ws.tar_samples(wds.warn_and_continue), "split_by_rank": ws.split_by_rank(1, 2)}


def _plain(value):
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if isinstance(value, (bytes, Image.Image)) or hasattr(value, "shape"):
        array = np.asarray(value)
        return [str(array.dtype), array.shape, zlib.crc32(array.tobytes())]
    return value


def behaviour(name, thing):
    """For each key of its batches, a digest of their values. A later release may add keys."""
    if name == "split_by_rank":
        return {"shards": pinned.digest(list(thing("abcd")))}
    if name == "tar_samples":
        return {"handler": thing.handler.__name__}
    if name in parts():
        _, stage_of, kind = parts()[name]
        thing = stage_of(thing)
    else:
        kind = "tokens" if name == "evaluation" else stages()[name][1]
    batches = [_plain(batch) for batch in thing(SAMPLES[kind]())]
    return {key: pinned.digest([batch[key] for batch in batches]) for key in batches[0]}
