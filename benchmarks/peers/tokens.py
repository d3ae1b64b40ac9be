"""A shuffled epoch of tokens with Dolly's lengths, to tensors, on one thread. Run this file to print the times.

Each library reads its own format, and opens it afresh in each round.
"""

import json
import sys
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
import webdataset as wds
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache
from torch.nn.utils.rnn import pad_sequence

from .. import inputs
from ..measure import drain, race
from ..tokens import CAPACITY, ROWS, dataset, epoch, shards


def padded(rows):
    return pad_sequence(rows, batch_first=True)


def same_epoch(planned):
    planned.set_epoch(0)  # whose plan it keeps
    return drain(planned)


def hugging_face(folder, batch_size, form):
    dataset = datasets.load_from_disk(folder).shuffle(seed=0, keep_in_memory=True).with_format(form)
    if form == "arrow":  # a column's values lie in chunks, which are viewed where they are
        columns = ([row.values.to_numpy() for row in batch["ids"]] for batch in dataset.iter(batch_size))
    else:
        columns = (batch["ids"] for batch in dataset.iter(batch_size))
    return drain(padded([torch.as_tensor(row) for row in rows]) for rows in columns)


def litdata_samples(folder, batch_size):
    return drain(StreamingDataLoader(StreamingDataset(folder, shuffle=True), batch_size=batch_size, collate_fn=padded))


def litdata_blocks(folder):
    """Its fastest way: samples are joined when they are written, and cut into blocks wherever the ends fall."""
    dataset = StreamingDataset(folder, item_loader=TokensLoader(block_size=CAPACITY), shuffle=True)
    return drain(StreamingDataLoader(dataset, batch_size=ROWS))


def write_litdata(folder, rows, **options):
    cache = Cache(folder, chunk_bytes="64MB", **options)
    for number, row in enumerate(rows):
        cache[number] = torch.from_numpy(row)
    cache.done()
    cache.merge()


def main(data, folder):
    torch.set_num_threads(1)
    urls = shards(Path(data), Path(folder))
    rows = [sample["npy"] for sample in inputs.stock_samples(urls).compose(wds.decode())]
    datasets.Dataset.from_dict({"ids": rows}).save_to_disk(f"{folder}/arrow")
    write_litdata(f"{folder}/samples", rows)
    write_litdata(f"{folder}/blocks", rows, item_loader=TokensLoader())
    batch_size = round(CAPACITY * ROWS / np.mean([len(row) for row in rows]))  # as many real tokens as ours have
    jobs = {
        "padded": [epoch(urls, planned=True, packed=False)],
        "packed": [epoch(urls, planned=True, packed=True)],
        "packed, once open and planned": [partial(same_epoch, dataset(urls, planned=True, packed=True))],
        "Hugging Face datasets, padded": [
            partial(hugging_face, f"{folder}/arrow", batch_size, form) for form in ("numpy", "arrow")
        ],
        "LitData, padded": [partial(litdata_samples, f"{folder}/samples", batch_size)],
        "LitData, in blocks": [partial(litdata_blocks, f"{folder}/blocks")],
    }
    spent = iter(race(*(job for ways in jobs.values() for job in ways), rounds=3))
    print(json.dumps({name: min(next(spent) for _ in ways) for name, ways in jobs.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
