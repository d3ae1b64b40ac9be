"""How long a trainer waits for data from a slow mount and from S3, and what feeding it costs (wall time).

The mount is a real one, which delays each read. The trainer sleeps for a fixed time a sample. Its photos go to
buckets of area 256², on two workers, and its first seconds include opening the dataset and starting the workers.
`WAITING="mounts idle"` in the environment picks some parts.
"""

import contextlib
import json
import multiprocessing
import os
import random
import resource
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import webdataset as wds

import wds_stages as ws
from tests.servers import CREDENTIALS, find_weed, s3_client

from . import by_hand, inputs, mount, peers, remote, tokens
from .measure import drain, race, show
from .regressions import own_copy
from .released import both_versions

STEP = 0.004  # seconds a photo, so 250 photos a second
LOADERS = {"ours": "ours_planned", "webdataset": "webdataset_by_hand", "Energon": "energon"}
BUCKETS = inputs.buckets_of(256)


def waits(title, folder, places, **environment):
    """`places(name)` is a context that gives what that loader is to open."""
    shares = {}
    for name, loader in LOADERS.items():
        if name != "Energon" or peers.PYTHON.exists():
            with places(name) as where:
                python = peers.PYTHON if name == "Energon" else sys.executable
                shares[name] = peers.answer(python, "waiting", loader, STEP, folder, json.dumps(where), **environment)
    for span, words in (("later", "from 10 to 20 s"), ("all", "in its first 20 s")):
        ours, *others = (each[span] for each in shares.values())
        note = ", ".join(f"{name} {each:.0%}" for name, each in zip([*shares][1:], others))
        show(f"{title}: the trainer waits, {words}", ours, ".1%", most=min(others), note=note)


def trainer(folder):
    len(our_photos(folder, 0))
    if peers.PYTHON.exists():
        peers.prepare_for_energon(folder)
    else:
        print("Energon is left out; run `make peers`")

    @contextlib.contextmanager
    def through_mount(page_cache, name):
        with mount.mounted(folder, 0.01, page_cache) as (point, *_):
            yield str(point)

    for page_cache in () if mount.why_not() else (True, False):
        waits(
            f"10 ms mount {'with' if page_cache else 'without'} a page cache",
            folder,
            partial(through_mount, page_cache),
        )
    if find_weed() is None:
        return print("S3 is skipped: it needs SeaweedFS; run `make tools`")
    *_, delay = meters = [multiprocessing.RawValue("d") for _ in range(3)]
    with remote.over_s3(folder, meters) as root:
        delay.value, endpoint = 0.03, os.environ["AWS_ENDPOINT_URL"]
        names = sorted(path.name for path in folder.glob("*.tar"))
        signed = [s3_client(endpoint).url(f"data/{name}") for name in names]  # webdataset reads them with curl
        places = {"ours": [f"{root}/{name}" for name in names], "webdataset": signed, "Energon": "msc://s3/"}
        options = {"base_path": "data", "endpoint_url": endpoint, "region_name": "us-east-1"}
        profiles = {"s3": {"storage_provider": {"type": "s3", "options": options}}}
        (config := folder.with_name("msc.json")).write_text(json.dumps({"profiles": profiles}))
        waits(
            "S3 at 30 ms",
            folder,
            lambda name: contextlib.nullcontext(places[name]),
            MSC_CONFIG=str(config),
            **CREDENTIALS,
        )


def our_photos(folder, workers):
    stage = ws.bucket_batched(BUCKETS, batch_size=8, transform=ws.fit_image(output="tensor"))
    return ws.WebLoader(ws.IndexedShards(folder).compose(stage), num_workers=workers)


def stock(folder, workers, *steps):
    dataset = inputs.stock_samples(sorted(map(str, folder.glob("*.tar")))).compose(*steps)
    return wds.WebLoader(dataset, batch_size=None, num_workers=workers)


def stock_photos(folder, workers):
    shapes = [shape.hw for shape in BUCKETS.shapes]
    return stock(folder, workers, wds.decode("pil"), partial(by_hand.bucketed, shapes=shapes, batch_size=8))


def our_tokens(folder, workers):
    return ws.WebLoader(tokens.dataset(folder, planned=True, packed=False), num_workers=workers)


def stock_tokens(folder, workers):
    def padded(samples):
        return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(each["npy"]) for each in samples], batch_first=True)

    return stock(folder, workers, wds.decode(), wds.batched(64, collation_fn=padded))


def mounts(name, folders, ours, theirs, delay, least):
    """The second folder is for the mount with no page cache, on which the stock reader takes long."""
    for page_cache, folder in zip((True, False), folders):
        size = sum(path.stat().st_size for path in folder.glob("*.tar"))
        for workers in (0, 4):
            spent = []
            for loader in (theirs, ours):
                with mount.mounted(folder, delay, page_cache) as (point, reads, sent):
                    began = time.perf_counter()
                    drain(loader(point, workers))
                    spent.append(time.perf_counter() - began)
            title = f"{name}, {1000 * delay:.0f} ms, {'a' if page_cache else 'no'} page cache, {workers} workers"
            note = f"{reads.value:,} reads, of {sent.value / size:.2f} times the shards' bytes"
            show(f"{title}: rate over stock", spent[0] / spent[1], least=least, note=note)


def read_calls(scratch):
    rng = np.random.default_rng(0)
    urls = inputs.write(scratch / "small", ({"bin": rng.bytes(2000), "cls": 0} for _ in range(20_000)), 5000)
    dataset = ws.IndexedShards(urls).compose(ws.batched(64))

    def calls(dataset):
        def so_far():
            return int(Path("/proc/self/io").read_text().split("syscr:")[1].split()[0])

        len(dataset)
        before = so_far()
        drain(dataset)
        return (so_far() - before) / 20_000

    show("read calls a 2 KB sample, from the page cache", calls(dataset), most=0.2)
    if not mount.why_not():
        with mount.mounted(scratch / "small", 0.001, False) as (point, reads, sent):
            drain(ws.IndexedShards(point).compose(ws.batched(64)))
        show("reads a 2 KB sample, at a 1 ms mount", reads.value / 20_000, ".3f", most=0.2)
        show("bytes read there, over the shards'", sent.value / sum(map(os.path.getsize, urls)), most=1.1)


class Ready(torch.utils.data.IterableDataset):
    def __iter__(self):
        image = torch.zeros(3, 512, 512, dtype=torch.uint8)
        return ({"image": image} for _ in range(32 * 40))


def hand_over():
    def main_process():
        return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])

    def read(loader):
        """A copy to a GPU would touch each page too."""
        return drain(int(batch["image"].view(-1)[::4096].sum()) for batch in loader)

    theirs = torch.utils.data.DataLoader(Ready(), batch_size=32, num_workers=1, persistent_workers=True)
    ours = ws.WebLoader(wds.DataPipeline(Ready(), ws.batched(32)), num_workers=1, persistent_workers=True)
    base, own = race(partial(read, theirs), partial(read, ours), rounds=3, clock=main_process)
    show("the main process's CPU for 32×3×512²: torch's over ours", base / own, least=4, note=f"{own / 40e-3:.1f} ms")


def in_a_worker(urls, side):
    if side:
        stage = ws.bucket_batched(inputs.buckets_of(side), batch_size=32, transform=ws.fit_image(output="tensor"))
    else:
        options = {"transform": ws.load_audio(), "collate": ws.dict_collate_and_pad("audio")}
        stage = ws.bucket_batched(ws.LengthBuckets(), budget=200, **options)
    return partial(drain, ws.WebLoader(ws.IndexedShards(urls).compose(stage), num_workers=1, persistent_workers=False))


def workers_cpu(data, scratch, photos):
    flacs = inputs.speech(data, inputs.table(data, "speech_librispeech100").length[:400], "FLAC")
    speech = inputs.write(scratch / "speech", ({"flac": each} for each in flacs), 100)
    copies = {"photos": own_copy(photos), "speech": own_copy(speech)}
    with both_versions() as versus:
        for name, urls, side in (
            ("photos to 256²", photos, 256),
            ("photos to 512²", photos, 512),
            ("speech", speech, 0),
        ):
            now, before = versus(in_a_worker, urls, side, released_arguments=(copies[name[:6]], side), rounds=3)
            show(f"CPU with one worker, {name}: the release's over today's", before / now, least=1.3)


def costly(sample, shape, rng):
    return {"pixels": shape.height * shape.width}


def idle(urls):
    """Workers sleep for a time that goes by a batch's samples, and the trainer for a fixed time."""
    tiers = ws.AspectBuckets([(64, 64), (128, 128), (192, 192)], tiers=[0, 1, 2], pick="random")
    stages = {
        "multi-scale": partial(ws.multiscale_batched, ws.MultiScale(160, 8)),
        "tiers": partial(ws.bucket_batched, tiers, budget=4 * 192 * 192),
        "multigrid": partial(ws.multigrid_batched, ws.Multigrid(ws.Shape(224, 224), 2, milestones=[0, 4000, 5000])),
    }
    step, steps = 0.01, 300
    for name, stage in stages.items():
        sizes = list(ws.WebLoader(ws.IndexedShards(urls).compose(stage(collate=len)), steps=steps))
        for workers in (3, 6):
            each = 0.8 * workers * step / np.mean(sizes)
            dataset = ws.IndexedShards(urls).compose(stage(collate=lambda s, each=each: time.sleep(each * len(s)) or 0))
            batches, waited = iter(ws.WebLoader(dataset, num_workers=workers, steps=steps)), []
            for _ in range(steps):
                began = time.perf_counter()
                next(batches)
                waited.append(time.perf_counter() - began)
                time.sleep(step)
            share = sum(waited[20:]) / (sum(waited[20:]) + step * (steps - 20))
            show(f"the trainer idles, {name}, {workers} workers that are 80% busy", share, ".1%", most=0.06)


def later_epochs(folder):
    """An epoch's start is its first 64 batches, counted from the last batch of the epoch before."""
    rng = np.random.default_rng(0)
    names = [Path(url).name for url in inputs.write(folder, ({"bin": rng.bytes(10_000)} for _ in range(40_000)), 2000)]
    len(ws.IndexedShards(folder))
    *_, sent, delay = meters = [multiprocessing.RawValue("d") for _ in range(3)]
    with remote.over_http(folder, meters) as root:
        delay.value = 0.03
        for cache in (False, True):
            dataset = ws.IndexedShards([f"{root}/{name}" for name in names], cache=cache).compose(ws.batched(64))
            steps, waited, last = len(loader := ws.WebLoader(dataset, num_workers=2)), [], time.perf_counter()
            for _ in range(2):
                sent.value = 0
                for _ in loader:
                    waited.append(time.perf_counter() - last)
                    time.sleep(0.02)
                    last = time.perf_counter()
            first, later = sum(waited[:64]), sum(waited[steps : steps + 64])
            if cache:
                show("bytes fetched in a later epoch, with cache=True", int(sent.value), ",d", most=0)
            else:
                note = f"{later:.2f} s, from {first:.2f} s"
                show("the wait at a later epoch's start, over the first's", later / first, most=0.2, note=note)


def run(data, scratch):
    os.environ["no_proxy"] = "127.0.0.1"
    warnings.filterwarnings("ignore", "This DataLoader will create")
    files = random.Random(0).sample(inputs.photos(data) * 6, 1440)
    photos = inputs.write(folder := scratch / "photos", ({"jpg": each, "txt": "a"} for each in files), 180)
    len(our_photos(folder, 0))
    if why := mount.why_not():
        print(f"the mounts are skipped: {why}")
    parts = os.environ.get("WAITING", "trainer mounts reads hand-over workers idle epochs").split()
    if "trainer" in parts:
        inputs.write(scratch / "many", ({"jpg": each, "txt": "a"} for each in files * 5), 450)
        trainer(scratch / "many")
    if "mounts" in parts and not why:
        few = inputs.write(scratch / "few", ({"jpg": each, "txt": "a"} for each in files[:240]), 60)
        len(our_photos(few, 0))
        mounts("photos", (folder, scratch / "few"), our_photos, stock_photos, 0.001, 1.3)
        mounts("photos", (folder, scratch / "few"), our_photos, stock_photos, 0.01, 3)
        len(our_tokens(tokens.shards(data, scratch / "tokens"), 0))
        mounts("tokens", [scratch / "tokens"] * 2, our_tokens, stock_tokens, 0.001, 2.5)
    jobs = {
        "reads": partial(read_calls, scratch),
        "hand-over": hand_over,
        "workers": partial(workers_cpu, data, scratch, photos),
        "idle": partial(idle, 20 * photos),
        "epochs": partial(later_epochs, scratch / "long"),
    }
    for name in filter(jobs.__contains__, parts):
        jobs[name]()
