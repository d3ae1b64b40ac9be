"""The shards and tables that the benchmarks run on."""

import io

import av
import numpy as np
import soundfile
import webdataset as wds
from PIL import Image

import wds_stages as ws


def photos(data):
    return [path.read_bytes() for path in sorted((data / "photos").rglob("*.jpg"))]


def large_photos(data, **options):
    files = []
    for path in sorted((data / "photos_large").glob("*.jpg")):
        Image.open(path).convert("RGB").save(out := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:0", **options)
        files.append(out.getvalue())
    return files


def speech(data, durations, form):
    """Real read speech, 16 bits at 16 kHz, repeated or cut to each of these lengths."""
    voice, rate = soundfile.read(data / "media/librispeech_1088-134315-0000.wav", dtype="int16")
    outs = [io.BytesIO() for _ in durations]
    for out, seconds in zip(outs, durations):
        soundfile.write(out, np.resize(voice, int(seconds * rate)), rate, format=form)
    return [out.getvalue() for out in outs]


def looped(path, times):
    """An MP4's image, played so many times over, by stream copy."""
    with av.open(out := io.BytesIO(), "w", format="mp4") as file:
        for turn in range(times):
            with av.open(path) as source:
                played = source.streams.video[0]
                stream = file.streams[0] if turn else file.add_stream_from_template(played)
                for packet in source.demux(played):
                    if packet.size:
                        packet.pts += turn * played.duration
                        packet.dts += turn * played.duration
                        packet.stream = stream
                        file.mux(packet)
    return out.getvalue()


def write(folder, samples, per_shard):
    folder.mkdir(parents=True)
    with wds.ShardWriter(f"{folder}/%04d.tar", maxcount=per_shard, verbose=0) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"{number:08d}", **sample})
    return sorted(map(str, folder.glob("*.tar")))


def buckets_of(side):
    return ws.AspectBuckets.for_area(side * side, min_side=side // 2, max_side=side * 2, step=32)


def table(data, name):
    rows = np.loadtxt(data / f"sizes/{name}.csv.gz", delimiter=",", skiprows=1)
    if rows.ndim == 1:
        return ws.Sizes(length=rows)
    columns = rows.astype(np.int32).T
    return ws.Sizes(columns[1], columns[0]) if len(columns) == 2 else ws.Sizes(columns[1], columns[2], columns[0])


def stock_samples(urls):
    return wds.DataPipeline(wds.SimpleShardList(urls), wds.split_by_worker, wds.tarfile_to_samples())


def our_samples(urls):
    return wds.DataPipeline(wds.SimpleShardList(urls), wds.split_by_worker, ws.tar_samples())
