"""Adds the missing fixtures of version 3: `python -m tests.formats.write_3`."""

import functools
import os
import pickle
import tempfile
from pathlib import Path

from tests.formats import pinned, pinned_3
from tests.formats.write_2 import add, pin

OUT = Path(__file__).parent / "version-3"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["WDS_STAGES_CACHE"] = scratch
        OUT.mkdir(exist_ok=True)
        data = functools.cache(functools.partial(pinned.write_data, scratch))
        add(OUT / "states.json", pinned_3.cases(), lambda case: pin(case, data))
        stages = {name: stage for name, (stage, _) in pinned_3.stages().items()}
        add(OUT / "stages.json", {name: name for name in stages}, lambda name: pinned_3.behaviour(name, stages[name]))
        if not (path := OUT / "stages.pickle").exists():
            arranged = {name: pinned_3.cases()[name].stages[0] for name in ("same", "groups", "quota")}
            path.write_bytes(pickle.dumps(stages | arranged))
