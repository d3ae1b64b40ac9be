"""What the last release could do, in today's time over that release's (CPU time)."""

import itertools
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import webdataset as wds

import wds_stages as ws

from . import inputs, reading
from .measure import drain, race, show
from .released import ROOT, both_versions, released_path

SLOWEST = 1.05


def own_copy(urls):
    """Each version writes indexes of its own beside the shards."""
    folder = Path(urls[0]).parent
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-released"))
    return sorted(map(str, copy.glob("*.tar")))


def by_length():
    return ws.bucket_batched(ws.LengthBuckets([10, 20, 30]), batch_size=16, size="json.n")


def samples_streamed(urls):
    return lambda: drain(inputs.our_samples(urls))


def samples_planned(urls):
    return lambda: drain(ws.IndexedShards(urls))


def batches_streamed(urls):
    return lambda: drain(inputs.our_samples(urls).compose(by_length()))


def batches_planned(urls):
    return lambda: drain(ws.IndexedShards(urls).compose(by_length()))


def resuming(urls):
    def loader():
        return ws.WebLoader(ws.IndexedShards(urls).compose(by_length()))

    def first_batch(state):
        (resumed := loader()).load_state_dict(state)
        next(iter(resumed))

    drain(itertools.islice(whole := loader(), len(whole) - 1))
    return partial(first_batch, whole.state_dict())


def indexing(urls):
    return partial(reading.index, urls)


def measuring(urls):
    def measure():
        for url in urls:
            Path(f"{url}.wsidx").unlink(missing_ok=True)
        ws.IndexedShards(urls).sizes()

    return measure


def pictures(urls, side, planned):
    stage = ws.bucket_batched(inputs.buckets_of(side), batch_size=8, transform=ws.fit_image(output="tensor"))
    source = ws.IndexedShards(urls) if planned else inputs.our_samples(urls)
    return partial(drain, source.compose(wds.decode(), stage))


def clips(path):
    clip, fit = path.read_bytes(), ws.fit_video(window="random")
    return lambda: [fit({"mp4": clip}, ws.Shape(224, 224, 16), np.random.default_rng(seed)) for seed in range(4)]


def speech(path):
    sound, load = path.read_bytes(), ws.load_audio()
    return lambda: [load({"flac": sound}, ws.Shape(length=60.0), None) for _ in range(30)]


def planning(data, name, count):
    sizes = inputs.table(data, name)
    sizes = sizes.take(np.random.default_rng(0).integers(len(sizes), size=count))
    stage = {
        "image_coco": ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=16),
        "speech_librispeech100": ws.bucket_batched(ws.LengthBuckets(), budget=200),
        "video_msasl": ws.bucket_batched(ws.VideoBuckets(), batch_size=1),
    }[name]
    return partial(ws.plan_epoch, sizes, stage, world_size=256, shards=[1000] * (count // 1000))


def help_text():
    def answer(folder, *flags):
        command = [sys.executable, *flags, "-m", "wds_stages", "--help"]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr

    now, before = race(partial(answer, ROOT), partial(answer, released_path()), rounds=3, clock=time.perf_counter)
    imported = [line.rpartition("|")[2].strip() for line in answer(ROOT, "-X", "importtime").splitlines()]
    of_torch = sum(name.partition(".")[0] == "torch" for name in imported)
    show(
        "wds-stages --help: modules of torch imported", of_torch, "d", most=0, note=f"{now:.2f} s, from {before:.2f} s"
    )


def run(data, scratch):
    help_text()
    small = reading.shards(scratch / "small", 10_000, 2_000)
    photos = inputs.write(scratch / "photos", ({"jpg": each, "cls": 0} for each in inputs.photos(data)), 1000)
    large = inputs.write(scratch / "large", ({"jpg": each, "cls": 0} for each in inputs.large_photos(data)), 1000)
    small, photos, large = ((urls, own_copy(urls)) for urls in (small, photos, large))
    on_shards = {
        "2 KB samples, streamed": (samples_streamed, small),
        "2 KB samples, planned": (samples_planned, small),
        "2 KB samples in batches, streamed": (batches_streamed, small),
        "2 KB samples in batches, planned": (batches_planned, small),
        "a resume at the last step, to its batch": (resuming, small),
        "indexing 2 KB samples": (indexing, small),
        "indexing and measuring photos": (measuring, photos),
        "photos to 256², streamed": (pictures, photos, 256, False),
        "photos to 256², planned": (pictures, photos, 256, True),
        "large photos to 512², planned": (pictures, large, 512, True),
    }
    others = {
        "windows of a clip": (clips, data / "media/bikes.mp4"),
        "a FLAC": (speech, data / "media/librispeech_2412-153948-0000.flac"),
        "planning a million images": (planning, data, "image_coco", 10**6),
        "planning a million utterances": (planning, data, "speech_librispeech100", 10**6),
        "planning a million clips": (planning, data, "video_msasl", 10**6),
    }
    with both_versions() as compare:

        def report(name, *arguments, **options):
            now, before = compare(*arguments, rounds=5, **options)
            show(name, now / before, most=SLOWEST, note=f"{1000 * now:,.0f} ms")

        for name, (job, (urls, copy), *more) in on_shards.items():
            report(name, job, urls, *more, released_arguments=(copy, *more))
        for name, arguments in others.items():
            report(name, *arguments)
