"""States that torchdata's loader stored with release 0.2. To write them, run this file with that release installed.

Nothing here may change: the fixture describes exactly these inputs.
"""

import itertools
import json
import os
import tempfile
from pathlib import Path

from torchdata.stateful_dataloader import StatefulDataLoader

import wds_stages as ws
from tests.formats import pinned

STORED = Path(__file__).parent / "version-2/torchdata.json"
# Each with its stage, the options of its source, and its workers.
CASES = {
    "lengths": (ws.bucket_batched(ws.LengthBuckets(), budget=1200, size="json.tokens"), {}, 0),
    "dropped lengths": (
        ws.bucket_batched(ws.LengthBuckets(), budget=1200, size="json.tokens", remainder="drop"),
        {},
        0,
    ),
    "seconds": (ws.bucket_batched(ws.LengthBuckets(), budget=60, size="json.duration"), {}, 0),
    "buckets in blocks": (
        ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=5, size=pinned.PICTURE),
        {"block_size": 110},
        2,
    ),
}


def loader(name, urls):
    stage, options, workers = CASES[name]
    dataset = ws.IndexedShards(urls, rank=1, world_size=2, seed=4, **options).compose(stage)
    return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)


def outcome(batches):
    return pinned.outcome([[[b["__key__"], b["__real__"].tolist(), list(b["__shape__"])] for b in batches]])


def pin(name, urls):
    (stopped := loader(name, urls)).dataset.set_epoch(3)
    batches = iter(stopped)
    list(itertools.islice(batches, 7))
    return {"state": json.loads(json.dumps(stopped.state_dict())), "rest": outcome(batches)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["WDS_STAGES_CACHE"] = scratch
        shards = pinned.write_data(scratch, "small")
        pinned.write_lines(STORED, {name: pin(name, shards) for name in CASES})
