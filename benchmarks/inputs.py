"""The shards and tables that the benchmarks run on."""

import io

import numpy as np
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
