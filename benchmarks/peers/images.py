"""Each loader gives uint8 batches of 8 in the same buckets, on two workers. These yield the batches' sizes."""

import io
from functools import partial
from pathlib import Path

import torch
import webdataset as wds
from PIL import Image

import wds_stages as ws

from .. import by_hand, inputs
from ..images import floor as entropy_decode

WORKERS, BATCH = 2, 8


def urls_in(folder):
    return sorted(map(str, Path(folder).glob("*.tar")))


def shapes_of(side):
    return [shape.hw for shape in inputs.buckets_of(int(side)).shapes]


def sizes(images):
    for batch in images:
        assert batch.dtype == torch.uint8 and batch.shape[1] == 3 and batch.shape[2] % 32 == batch.shape[3] % 32 == 0
        yield len(batch)


def ours(source, side):
    stage = ws.bucket_batched(inputs.buckets_of(int(side)), batch_size=BATCH, transform=ws.fit_image(output="tensor"))
    return sizes(batch["image"] for batch in ws.WebLoader(source.compose(stage), num_workers=WORKERS))


def ours_planned(folder, side):
    return ours(ws.IndexedShards(folder), side)


def ours_streamed(folder, side):
    return ours(inputs.our_samples(urls_in(folder)), side)


def webdataset_by_hand(folder, side):
    stage = partial(by_hand.bucketed, shapes=shapes_of(side), batch_size=BATCH)
    dataset = wds.WebDataset(urls_in(folder), shardshuffle=False).decode("pil").compose(stage)
    return sizes(batch["image"] for batch in wds.WebLoader(dataset, batch_size=None, num_workers=WORKERS))


def energon(folder, side):
    """Crude samples, a task encoder and its grouped batching. Pillow gets the help of `draft`."""
    from megatron import energon

    shapes = shapes_of(side)

    @energon.stateless
    def cook(sample):
        image = Image.open(io.BytesIO(sample["jpg"]))
        shape = by_hand.nearest(shapes, image.height, image.width)
        image.draft("RGB", by_hand.cover(shape, image.height, image.width)[1::-1])
        return energon.ImageSample(**energon.basic_sample_keys(sample), image=by_hand.fit(image.convert("RGB"), shape))

    class Encoder(energon.TaskEncoder):
        cookers, decoder = (energon.Cooker(cook),), None

        def batch_group_criterion(self, sample):
            return tuple(sample.image.shape), BATCH

        def batch(self, samples):
            return {"image": torch.stack([sample.image for sample in samples])}

    dataset = energon.get_train_dataset(
        folder,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=WORKERS),
        batch_size=None,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
        repeat=False,
    )
    return sizes(batch["image"] for batch in energon.get_loader(dataset))


def spdl(folder, side):
    """Its own tar reader, and FFmpeg on threads, with reduced decoding and the fastest filters of those tried."""
    import spdl.io as sio
    from spdl.pipeline import PipelineBuilder

    shapes = shapes_of(side)

    def files():
        for url in urls_in(folder):
            with open(url, "rb") as shard:
                yield from (data for name, data in sio.iter_tarfile(shard) if name.endswith(".jpg"))

    def decode(data):
        packets = sio.demux_image(data, demux_config=sio.demux_config(format="jpeg_pipe"))
        shape = by_hand.nearest(shapes, packets.height, packets.width)
        high, wide, top, left = by_hand.cover(shape, packets.height, packets.width)
        halvings = max(0, min(3, (packets.height // high).bit_length() - 1))
        config = sio.decode_config(decoder_options={"threads": "1", "lowres": str(halvings)})
        filters = (
            f"scale={wide}:{high}:flags=bicubic,format=yuvj420p,crop={shape[1]}:{shape[0]}:{left}:{top},format=rgb24"
        )
        frames = sio.decode_packets(packets, filter_desc=filters, decode_config=config)
        return sio.to_torch(sio.convert_frames(frames)).permute(2, 0, 1)

    builder = PipelineBuilder().add_source(files()).pipe(decode, concurrency=WORKERS + 1).aggregate(BATCH).add_sink(4)
    with (pipeline := builder.build(num_threads=WORKERS + 1)).auto_stop():
        pictures = (picture for group in pipeline for picture in group)
        yield from sizes(batch["image"] for batch in by_hand.grouped(pictures, BATCH))


def floor(folder, side):
    """Reading and entropy decoding alone."""
    dataset = inputs.our_samples(urls_in(folder)).compose(lambda s: [sum(not entropy_decode([x["jpg"]]) for x in s)])
    return wds.WebLoader(dataset, batch_size=None, num_workers=WORKERS)
