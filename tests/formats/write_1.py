"""Writes the fixtures of version 1. Run it with the first release, commit e36439a, on the path:

mkdir released && git archive e36439a wds_stages | tar -x -C released
PYTHONPATH=released python tests/formats/write_1.py
"""

import os
import pickle
import shutil
import tempfile
from pathlib import Path

import pinned
import torch

import wds_stages as ws

OUT = Path(__file__).parent / "version-1"


def pin(case, urls):
    state, seen, pins = None, [], []
    for leg, (ranks, steps) in enumerate(case.legs):
        taken, state = pinned.take(case.loaders(urls, leg, ranks), state, steps)
        seen += pinned.real_keys(taken)
        rest, end = pinned.take(case.loaders(urls, leg, ranks), state)
        keys = seen + pinned.real_keys(rest)
        assert state["steps"] and rest[0], "the state must lie within its epoch"
        assert "without breaks" in str(state) or len(keys) == len(set(keys))
        pins.append({"state": state, "rest": pinned.outcome(rest)})
    return {"legs": pins, "end": end}


def main(folder):
    OUT.mkdir(exist_ok=True)
    data = {name: pinned.write_data(folder, name) for name in pinned.DATA}
    pinned.write_lines(OUT / "states.json", {name: pin(case, data[case.data]) for name, case in pinned.cases().items()})

    objects = pinned.objects()
    (OUT / "objects.pickle").write_bytes(pickle.dumps(objects))
    (OUT / "steps.pickle").write_bytes(pickle.dumps(pinned.steps()))
    torch.save(objects, OUT / "objects.pt")
    plain = ("shape", "step", "cost", "multiscale", "multigrid", "edges", "bands")  # the rest hold NumPy arrays
    torch.save({name: objects[name] for name in plain}, OUT / "weights-only.pt")
    pinned.write_lines(OUT / "objects.json", {name: pinned.behaviour(thing) for name, thing in objects.items()})
    for name, buckets in pinned.buckets().items():
        buckets.save(OUT / f"buckets-{name}.json")

    shard = pinned.write_tar(folder / "indexed.tar", pinned.INDEXED)
    os.utime(shard, ns=pinned.INDEXED_TIME)
    pinned.from_the_index(shard, lambda sample: len(sample["json"]))
    shutil.copy(f"{shard}.wsidx", OUT / "columns.wsidx")


if __name__ == "__main__":
    assert (Path(ws.__file__).parent / "data").is_dir(), f"{ws.__file__} is not the first release"
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["WDS_STAGES_CACHE"] = scratch
        main(Path(scratch))
