"""`.npy` tokens with Dolly's lengths to tensors, against the first release with length buckets (CPU time).

Lengths are cut to 2,048, and a batch holds 16,384 tokens. Nothing is decoded before the stage. Streams are read
with `tar_samples`. A figure is the median of 3 epochs, which the two versions run in turns.
"""

import json

import numpy as np

import wds_stages as ws

from . import inputs
from .measure import drain, race, show
from .regressions import own_copy
from .released import both_versions

CAPACITY, ROWS = 2048, 8


def shards(data, folder):
    rng, lengths = np.random.default_rng(0), np.minimum(inputs.table(data, "text_dolly").length, CAPACITY)
    return inputs.write(folder, ({"npy": rng.integers(50_000, size=int(n), dtype=np.int32)} for n in lengths), 2000)


def dataset(urls, planned, packed, decoded=False):
    if packed:
        stage = ws.pack_batched(CAPACITY, rows=ROWS, collate=ws.pack_collate("npy"))
    else:
        stage = ws.bucket_batched(ws.LengthBuckets(), budget=CAPACITY * ROWS, collate=ws.dict_collate_and_pad("npy"))
    source = ws.IndexedShards(urls) if planned else inputs.our_samples(urls)
    return (source.decode() if decoded else source).compose(stage)


def epoch(*arguments, **options):
    """Each round opens the shards afresh, so that loading the indexes and planning are counted."""
    return lambda: drain(dataset(*arguments, **options))


def writing(table, folder):
    return lambda: ws.write_shards(table, folder / "%06d.tar", overwrite=True)


def run(data, scratch):
    rng, lengths = np.random.default_rng(0), np.minimum(inputs.table(data, "text_dolly").length, CAPACITY)
    rows = ({"input_ids": rng.integers(50_000, size=int(n)).tolist()} for n in lengths)
    (table := scratch / "tokens.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with both_versions() as versus:
        now, before = versus(writing, table, scratch / "new", released_arguments=(table, scratch / "old"), rounds=3)
    show("write from JSON Lines, with indexes: rate over release 0.2", before / now, least=2)
    urls = shards(data, scratch / "tokens")
    copy, count = own_copy(urls), len(inputs.table(data, "text_dolly"))
    for packed in (False, True):
        plain, decoded = race(epoch(urls, True, packed), epoch(urls, True, packed, decoded=True))
        show(
            f"planned, {'packed' if packed else 'padded'}: rate with .decode() over without", plain / decoded, least=0.8
        )
    with both_versions("e36439a") as versus:
        for planned, least in ((True, 7), (False, 2.5)):
            for packed in (False, True):
                now, before = versus(epoch, urls, planned, packed, released_arguments=(copy, planned, False), rounds=3)
                name = f"{'planned' if planned else 'streamed'}, {'packed' if packed else 'padded'}"
                show(name, before / now, ".1f", least=least, note=f"{count / now:,.0f} samples a second")
