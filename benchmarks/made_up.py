"""A manifest of any size, made in seconds.

25 real shards of 10,000 samples are listed again and again, under the names of links to them. Their rows are
one row group, which the footer names as often as it takes. So the footer is as long, and a block costs as much
to unpack, as in a manifest of so many different shards.
"""

import io
import json
import os
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wds_stages.catalog.columns import KEYS, JsonField
from wds_stages.catalog.manifest import writer
from wds_stages.catalog.manifest.build import build_manifest
from wds_stages.catalog.manifest.file import Manifest
from wds_stages.catalog.tar.index_store import IndexStore
from wds_stages.catalog.tar.source import block_draw
from wds_stages.sizing.measure import Measure

from .inputs import table

REAL_SHARDS, PER_SHARD = 25, 10_000
SIDES, SECONDS = {"height": "json.h", "width": "json.w"}, "json.duration"


def write_real(data, folder):
    """Samples of one JSON field each, with COCO's sizes and Common Voice's durations. Gives their manifest."""
    count, rng = REAL_SHARDS * PER_SHARD, np.random.default_rng(0)
    pictures, speech = table(data, "image_coco"), table(data, "speech_commonvoice_en")
    pictures = pictures.take(rng.integers(len(pictures), size=count))
    columns = {
        "h": pictures.height,
        "w": pictures.width,
        "duration": rng.choice(speech.length.clip(max=30), count),
        "score": rng.uniform(0, 10, count).round(3),
        "label": rng.integers(1000, size=count),
        "part": rng.integers(10, size=count),
    }
    rows = zip(*(column.tolist() for column in columns.values()))
    folder.mkdir(parents=True)
    urls = [str(folder / f"real-{number}.tar") for number in range(REAL_SHARDS)]
    for number, url in enumerate(urls):
        with open(url, "wb") as file:
            for key, row in zip(range(number * PER_SHARD, (number + 1) * PER_SHARD), rows):
                info, text = tarfile.TarInfo(f"{key:09d}.json"), json.dumps(dict(zip(columns, row))).encode()
                info.size = len(text)
                file.write(info.tobuf(tarfile.USTAR_FORMAT) + text.ljust(tarfile.BLOCKSIZE, b"\0"))
            file.write(bytes(2 * tarfile.BLOCKSIZE))
    kept = [KEYS, Measure(SIDES, "picture"), Measure(SECONDS, "length"), *map(JsonField, ("score", "label", "part"))]
    return build_manifest(urls, str(folder / "real.wsset"), IndexStore.at(None), kept).url


def write_large(real, shards):
    """A manifest beside `real` of so many shards, a multiple of its own number."""
    manifest, folder = Manifest(real, {}), os.path.dirname(real)
    stored = [manifest.listed(number) for number in manifest.stored_shards()]
    listed = [None] * shards
    os.mkdir(f"{folder}/{shards}")
    for place, number in enumerate(block_draw(shards).tolist()):
        shard, name = stored[place % len(stored)], f"{shards}/train-{number:06d}.tar"
        listed[number] = shard._replace(path=name)
        for ending in ("", ".wsidx"):
            os.link(f"{folder}/{shard.path}{ending}", f"{folder}/{name}{ending}")
    rows = pq.read_table(real).replace_schema_metadata()
    with writer.parquet_writer(file := io.BytesIO(), rows.schema) as parquet:
        parquet.write_table(rows, row_group_size=len(rows))
        parquet.add_key_value_metadata(writer.header(listed, manifest.described, manifest.fields, manifest.always, []))
    whole = file.getvalue()
    footer, group = (pq.read_metadata(pa.BufferReader(whole)) for _ in range(2))
    for _ in range(shards // len(stored) - 1):
        footer.append_row_groups(group)
    footer.write_metadata_file(ending := io.BytesIO())
    with open(path := f"{folder}/{shards}.wsset", "wb") as out:
        out.write(whole[: -8 - struct.unpack("<I", whole[-8:-4])[0]] + ending.getvalue().removeprefix(b"PAR1"))
    return path
