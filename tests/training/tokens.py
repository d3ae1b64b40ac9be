"""Tiny token data for the trainers' tests, and a way to run many jobs in one launch."""

import json
import os
import sys
import traceback
from pathlib import Path

import numpy as np

import wds_stages as ws
from tests.helpers import npy, write_samples

VOCABULARY = 64


def tokens(row):
    """From 3 to 12 tokens, of which the first is the sample's number."""
    rng = np.random.default_rng(row)
    return np.array([row, *rng.integers(1, VOCABULARY, rng.integers(2, 12))])


def token_shards(folder, count):
    write_samples(folder, [{"npy": npy(tokens(row))} for row in range(count)], 3)
    return str(folder)


def _with_labels(sample, shape, rng):
    return {"input_ids": sample["npy"], "labels": sample["npy"]}


def token_stage(batch_size=None, **options):
    collate = ws.dict_collate_and_pad(["input_ids", "labels"], value={"labels": -100})
    options = {"transform": _with_labels, "collate": collate, **options}
    return ws.bucket_batched(ws.LengthBuckets(), batch_size=batch_size, **options)


def token_data(folder, batch_size=None, **options):
    return ws.IndexedShards(folder).decode().compose(token_stage(batch_size, **options))


def run_jobs(jobs, rank=None):
    """In `script.py SHARD_FOLDER OUTPUT_FOLDER`, runs each job on this rank and writes down what it gave."""
    folder, out, results = sys.argv[1], Path(sys.argv[2]), {}
    for job in jobs:
        (out / job.__name__).mkdir(exist_ok=True)
        try:
            results[job.__name__] = job(folder, out / job.__name__)
        except Exception:
            traceback.print_exc()
            os._exit(1)  # the other rank would wait in a collective
    (out / f"rank-{rank or os.environ['RANK']}.json").write_text(json.dumps(results))


def job_results(out):
    """For each job, what each rank gave."""
    ranks = [json.loads(path.read_text()) for path in sorted(out.glob("rank-*.json"))]
    return {job: [rank[job] for rank in ranks] for job in ranks[0]}
