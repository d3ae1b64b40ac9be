"""Each loader gives uint8 batches of 8 in the same buckets, on two workers. These yield the batches' sizes."""

import io
from functools import partial
from pathlib import Path

import numpy as np
import torch
import webdataset as wds
from PIL import Image

import wds_stages as ws

from .. import by_hand, inputs
from ..images import floor as entropy_decode

WORKERS, BATCH = 2, 8


def urls_in(folder):
    return folder if isinstance(folder, list) else sorted(map(str, Path(folder).glob("*.tar")))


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


def dali(folder, side):
    """Its own tar reader, decoder and resize, all on the CPU, with the bucket chosen in the graph."""
    from nvidia.dali import fn, math, pipeline_def, types

    # A table of the bucket for each step of the log aspect ratio, from -2 to 2.
    steps, group = range(1024), 4 * BATCH
    table = [by_hand.nearest(shapes_of(side), 1, np.exp(step / 256 - 2)) for step in steps]

    @pipeline_def(batch_size=group, num_threads=WORKERS, device_id=None)
    def pictures():
        data = fn.readers.webdataset(paths=urls_in(folder), ext="jpg", name="reader")
        size = fn.peek_image_shape(data, dtype=types.FLOAT)[:2]
        step = fn.cast(256 * (math.log(size[1] / size[0]) + 2), dtype=types.INT32)
        shape = fn.stack(*(fn.lookup_table(step, keys=list(steps), values=sides) for sides in zip(*table)))
        kept = shape / fn.reductions.max(shape / size)
        image = fn.decoders.image(data, device="cpu", use_fast_idct=True)
        box = {"roi_start": (size - kept) / 2, "roi_end": (size + kept) / 2}
        return fn.resize(image, size=shape, interp_type=types.INTERP_CUBIC, **box)

    (pipeline := pictures()).build()
    groups = (pipeline.run()[0] for _ in range(pipeline.epoch_size("reader") // group))
    each = (torch.from_numpy(np.array(image)).permute(2, 0, 1) for images in groups for image in images)
    return sizes(batch["image"] for batch in by_hand.grouped(each, BATCH))


def floor(folder, side):
    """Reading and entropy decoding alone."""
    dataset = inputs.our_samples(urls_in(folder)).compose(lambda s: [sum(not entropy_decode([x["jpg"]]) for x in s)])
    return wds.WebLoader(dataset, batch_size=None, num_workers=WORKERS)
