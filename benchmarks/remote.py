"""A planned epoch from a real S3 server and an HTTP server on loopback: 16 shards of 1,000 images of 100 KB.

Bytes and requests are counted at the server, over all ranks of an epoch, with the indexes. The rate is one rank's,
with one worker that decodes to 256², in wall time from building the dataset to its last batch, so it needs an idle
machine. The server shares that machine's cores. The temporary folder needs about 5 GB.
"""

import asyncio
import contextlib
import multiprocessing
import os
import random
import socket
import time
from functools import partial
from pathlib import Path

import wds_stages as ws
from tests.servers import CREDENTIALS, find_weed, http_server, s3_client, s3_server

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


@contextlib.contextmanager
def process(job, *arguments):
    (running := multiprocessing.get_context("fork").Process(target=job, args=arguments, daemon=True)).start()
    try:
        yield
    finally:
        running.kill()


def serve(folder, ports, requests, sent, delay):
    """An HTTP server that counts and holds back its own requests, which costs less than a relay."""

    def held_back(request):
        time.sleep(delay.value)

    with http_server(folder) as server:
        server.answer = held_back
        ports.put(server.server_port)
        while True:
            time.sleep(0.02)
            for counter, listed, weigh in ((requests, server.asked, lambda _: 1), (sent, server.sent, int)):
                while listed:
                    counter.value += weigh(listed.pop())


@contextlib.contextmanager
def over_http(folder, meters):
    ports = multiprocessing.SimpleQueue()
    with process(serve, folder, ports, *meters):
        yield f"http://127.0.0.1:{ports.get()}"


@contextlib.contextmanager
def over_s3(folder, meters):
    (store := folder.parent / "s3").mkdir()
    with s3_server(store) as endpoint, socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        for path in filter(Path.is_file, folder.rglob("*")):
            s3_client(endpoint).put(str(path), f"data/{path.relative_to(folder)}")
        os.sync()
        relayed = f"http://127.0.0.1:{listener.getsockname()[1]}"
        os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=relayed, AWS_ENDPOINT_URL_S3=relayed)
        with process(relay, listener, int(endpoint.rpartition(":")[2]), *meters):
            yield "s3://data"


def run(data, scratch):
    os.environ["no_proxy"] = "127.0.0.1"
    # Real photos, so that buckets and decoding are real, filled out to 100 KB after their end.
    photos = [photo.ljust(100_000, b"\0") for photo in inputs.photos(data) if len(photo) <= 100_000]
    drawn = random.Random(0).choices(photos, k=SHARDS * PER_SHARD)
    written = ws.write_shards(({"jpg": photo} for photo in drawn), scratch / "shards/%02d.tar", max_count=PER_SHARD)
    requests, received, delay = meters = [multiprocessing.RawValue("d") for _ in range(3)]
    servers = {"HTTP": over_http, "S3": over_s3}
    if find_weed() is None:
        print("S3 is skipped: it needs SeaweedFS; run `make tools`")
        del servers["S3"]
    for kind, server in servers.items():
        with server(scratch / "shards", meters) as root:
            remote, delay.value = f"{root}/{{00..{SHARDS - 1}}}.tar", 0
            # The first pass also fetches the indexes. With 40 buckets, many batches are of rare ones.
            for buckets in (BUCKETS, ws.AspectBuckets.sdxl()):
                requests.value = received.value = 0
                seen = sum(epoch(remote, rank, RANKS, 2, buckets, collate=lambda _: {}) for rank in range(RANKS))
                assert seen == written.samples
                time.sleep(0.1)
                name = f"{kind}, {RANKS} ranks of 2 workers, {len(buckets.shapes)} buckets"
                show(f"{name}: bytes over the data's", received.value / written.size, most=1.1)
                show(f"{name}: samples a request", seen / requests.value, ".1f")

            # One worker, so that the server and the fetching threads have the machine's other core.
            delay.value, fit = 0.03, ws.fit_image(output="tensor")
            for ranks in (RANKS, 2):
                jobs = (partial(epoch, urls, 1, ranks, 1, transform=fit) for urls in (written.shards, remote))
                local, far = race(*jobs, rounds=3 if ranks == RANKS else 1, clock=time.perf_counter)
                name = f"{kind}, 30 ms a request: rate over local, {seen // ranks:,} samples a rank"
                show(name, local / far, ".0%", note=f"local {local:.1f} s, remote {far:.1f} s")
