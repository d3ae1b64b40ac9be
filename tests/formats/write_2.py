"""Writes the fixtures of version 2: `python -m tests.formats.write_2`.

It adds what is missing, and must run on the code of release 0.2.
"""

import functools
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

from tests.formats import pinned, pinned_2, pinned_steps

OUT = Path(__file__).parent / "version-2"


def pin(case, data):
    state, pins = None, []
    for leg, (ranks, steps) in enumerate(case.legs):
        _, state = pinned.take(case.loaders(data, leg, ranks), state, steps)
        rest, _ = pinned.take(case.loaders(data, leg, ranks), state)
        assert state["steps"] and rest[0], f"the state must lie within its epoch: {case}"
        pins.append({"state": state, "rest": pinned.outcome(rest)})
    return pins


def add(path, things, make):
    records = json.loads(path.read_text()) if path.exists() else {}
    pinned.write_lines(path, {name: records.get(name) or make(thing) for name, thing in things.items()})


def main(folder):
    OUT.mkdir(exist_ok=True)
    data = functools.cache(functools.partial(pinned.write_data, folder))
    add(OUT / "states.json", pinned_2.cases(), lambda case: pin(case, data))
    add(OUT / "objects.json", pinned_2.objects(), pinned_2.behaviour)
    for name, thing in pinned_2.objects().items():
        if not (path := OUT / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(thing))
    for name, buckets in pinned_2.buckets().items():
        if not (path := OUT / f"buckets-{name}.json").exists():
            buckets.save(path)
    if not (path := OUT / "steps.pickle").exists():
        path.write_bytes(pickle.dumps(pinned_steps.pickled()))
    add(OUT / "steps.json", {name: (name, step) for name, step in pinned_steps.pickled().items()}, _behaviour)
    add(OUT / "counts.json", pinned_2.counted(), lambda make: len(make(data("small"), folder / "kept")))
    for file in (folder / "kept/counts").glob("*"):
        if file.is_file():
            (OUT / "counts").mkdir(exist_ok=True)
            shutil.copy(file, OUT / "counts")


def _behaviour(named):
    return pinned_steps.behaviour(*named)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["WDS_STAGES_CACHE"] = scratch
        main(Path(scratch))
