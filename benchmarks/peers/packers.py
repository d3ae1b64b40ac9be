"""Prints the rows that TRL and Grain need for the lengths in a .npz file, whose names end with the capacity."""

import json
import sys

import datasets
import grain
import numpy as np
import pyarrow as pa

GRAIN_OPEN_ROWS = 128


def trl_rows(lengths, capacity):
    sys.modules["torchvision"] = None  # transformers would import it, and its usual build fails beside a CPU torch
    from trl import pack_dataset

    tokens = pa.ListArray.from_arrays(
        np.append(0, np.cumsum(lengths)).astype(np.int32), np.ones(lengths.sum(), np.int8)
    )
    return len(pack_dataset(datasets.Dataset(pa.table({"input_ids": tokens})), capacity, strategy="bfd"))


def grain_rows(lengths, capacity):
    samples = grain.MapDataset.source(lengths.tolist()).map(lambda length: {"ids": np.ones(length, np.int8)})
    rows = grain.experimental.FirstFitPackIterDataset(
        samples.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct={"ids": capacity},
        num_packing_bins=GRAIN_OPEN_ROWS,
    )
    return sum(1 for _ in rows)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    tables = np.load(sys.argv[1])
    counts = {name: [rows(tables[name], int(name.split()[-1])) for rows in (trl_rows, grain_rows)] for name in tables}
    print(json.dumps(counts))
