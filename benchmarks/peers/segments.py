"""Prints lhotse's CPU time for an epoch of segments, cut from plain files: segments.py FOLDER ENDING."""

import json
import sys
from pathlib import Path

import torch
from lhotse import CutSet, Recording
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.collation import collate_audio

from ..measure import drain, race

if __name__ == "__main__":
    torch.set_num_threads(1)
    folder, ending = Path(sys.argv[1]), sys.argv[2]
    whole = {int(path.stem): Recording.from_file(path).to_cut() for path in folder.glob(f"*.{ending}")}
    rows = json.loads((folder / "rows.json").read_text())
    cuts = CutSet.from_cuts(whole[int(row[0])].truncate(offset=row[2], duration=row[3]) for row in rows)
    sampler = DynamicBucketingSampler(cuts, max_duration=200, num_buckets=30, shuffle=True)
    print(race(lambda: drain(map(collate_audio, sampler)), rounds=1)[0])
