"""A planned epoch from a real S3 server on loopback: 16 shards of 1,000 images of 100 KB."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import socket
import time
from functools import partial

import wds_stages as ws
from tests.servers import CREDENTIALS, find_weed, s3_client, s3_server

from . import inputs
from .measure import race, show

SHARDS, PER_SHARD, RANKS = 16, 1000, 8
BUCKETS = inputs.buckets_of(256)


def relay(listener, port, requests, received, delay):
    """Passes connections on to the server, counting requests and bytes, and holding each request back."""

    async def pump(source, sink, outward):
        with contextlib.suppress(ConnectionError), contextlib.closing(sink):
            while data := await source.read(1 << 20):
                if not outward:
                    received.value += len(data)
                elif data.startswith((b"GET ", b"HEAD ")):
                    requests.value += 1
                    await asyncio.sleep(delay.value)
                sink.write(data)
                await sink.drain()

    async def connect(reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        await asyncio.gather(pump(reader, to_server, True), pump(from_server, writer, False))

    async def serve():
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(serve())


def epoch(urls, rank, ranks, workers, buckets=BUCKETS, **options):
    stage = ws.bucket_batched(buckets, batch_size=16, **options)
    loader = ws.WebLoader(ws.IndexedShards(urls, rank=rank, world_size=ranks).compose(stage), num_workers=workers)
    return sum(int(batch["__real__"].sum()) for batch in loader)


def run(data, scratch):
    if find_weed() is None:
        return print("skipped: needs SeaweedFS; run `make tools`")
    # Real photos, so that buckets and decoding are real, filled out to 100 KB after their end.
    photos = [photo.ljust(100_000, b"\0") for photo in inputs.photos(data) if len(photo) <= 100_000]
    (folder := scratch / "photos").mkdir()
    for number, photo in enumerate(itertools.islice(itertools.cycle(photos), SHARDS * PER_SHARD)):
        (folder / f"{number}.jpg").write_bytes(photo)
    written = ws.write_shards(folder, scratch / "shards/%02d.tar", max_count=PER_SHARD)
    (scratch / "s3").mkdir()
    with s3_server(scratch / "s3") as endpoint, socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        for path in (scratch / "shards").iterdir():
            s3_client(endpoint).put(str(path), f"data/{path.name}")
        os.sync()
        requests, received, delay = (multiprocessing.RawValue("d") for _ in range(3))
        arguments = listener, int(endpoint.rpartition(":")[2]), requests, received, delay
        (between := multiprocessing.get_context("fork").Process(target=relay, args=arguments, daemon=True)).start()
        os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{listener.getsockname()[1]}")
        remote = f"s3://data/{{00..{SHARDS - 1}}}.tar"

        # The first pass also fetches the indexes. With 40 buckets, many batches are of rare ones.
        for buckets in (BUCKETS, ws.AspectBuckets.sdxl()):
            requests.value = received.value = 0
            seen = sum(epoch(remote, rank, RANKS, 2, buckets, collate=lambda _: {}) for rank in range(RANKS))
            assert seen == written.samples
            name = f"{RANKS} ranks of 2 workers, {len(buckets.shapes)} buckets"
            show(f"{name}: bytes fetched over the data's", received.value / written.size, most=1.3)
            show(f"{name}: samples a request", seen / requests.value, ".1f", least=20)

        # One worker, so that the server, the relay and the fetching threads have the machine's other core.
        delay.value, fit = 0.03, ws.fit_image(output="tensor")
        for ranks in (RANKS, 2):
            jobs = (partial(epoch, urls, 1, ranks, 1, transform=fit) for urls in (written.shards, remote))
            local, far = race(*jobs, rounds=3, clock=time.perf_counter)
            name = f"with 30 ms a request: rate over local, {seen // ranks:,} samples a rank"
            show(name, local / far, ".0%", least=0.7, note=f"local {local:.1f} s, remote {far:.1f} s")
        between.kill()
