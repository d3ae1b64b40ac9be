"""Tar shards to batches in the main process, beside other loaders, on two cores."""

import json
import os
import statistics
import subprocess
from pathlib import Path

import numpy as np
import soundfile

import wds_stages as ws

from .. import inputs
from ..measure import show

ROOT = Path(__file__).parent.parent.parent
PYTHON = ROOT / ".venv-peers/bin/python"
ROUNDS = 3


def contest(title, module, names, *arguments):
    """Each loader runs in a process of its own, in turns. The first is ours, and the last the floor."""
    runs = {name: [] for name in names}
    for _ in range(ROUNDS):
        for name in names:
            command = [PYTHON, "-m", "benchmarks.peers.epoch", module, name, *map(str, arguments)]
            libraries = {"LD_LIBRARY_PATH": str(ROOT / ".venv-peers/ffmpeg/lib")} if name == "spdl" else {}
            environment = os.environ | libraries
            done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
            if done.returncode:
                raise RuntimeError(f"{name} failed:\n{done.stderr}")
            runs[name].append(json.loads(done.stdout.splitlines()[-1]))
    medians = {name: {key: statistics.median(r[key] for r in each) for key in each[0]} for name, each in runs.items()}
    if len({m["samples"] for m in medians.values()}) > 1:
        raise RuntimeError(f"the loaders did not give the same number of samples: {medians}")
    print(f"{title:<34}{'samples/s':>10}{'CPU ms each':>13}{'peak MB':>9}")
    for name, m in medians.items():
        print(f"  {name:<32}{m['samples'] / m['wall']:>10,.0f}{1000 * m['cpu'] / m['samples']:>13.2f}{m['peak']:>9.0f}")
    ours = medians[names[0]]
    for name in names[2:-1]:
        note = f"CPU {medians[name]['cpu'] / ours['cpu']:.2f}x"
        show(f"{title}: our rate over {name}", medians[name]["wall"] / ours["wall"], least=1, note=note)


def speech_shards(data, folder):
    """Real read speech, cut to the real lengths of LibriSpeech, as FLAC."""
    voice, rate = soundfile.read(data / "media/librispeech_1088-134315-0000.wav", dtype="int16")
    (folder / "files").mkdir(parents=True)
    for number, seconds in enumerate(inputs.table(data, "speech_librispeech100").length[:1200]):
        soundfile.write(folder / f"files/{number}.flac", np.resize(voice, int(seconds * rate)), rate)
    ws.write_shards(folder / "files", folder / "%04d.tar", max_count=150)


def run(data, scratch):
    if not PYTHON.exists():
        return print("skipped: needs the other loaders; run `make peers`")
    names = ["ours_planned", "ours_streamed", "webdataset_by_hand", "energon", "spdl", "floor"]
    for title, files, side in (
        ("photos to 256²", inputs.photos(data) * 8, 256),
        ("large photos to 512²", inputs.large_photos(data) * 16, 512),
    ):
        urls = inputs.write(
            folder := scratch / str(side), ({"jpg": data, "txt": "a"} for data in files), len(files) // 8
        )
        ws.IndexedShards(urls).compose(ws.bucket_batched(inputs.buckets_of(side), batch_size=8)).sizes()
        prepare = [PYTHON.with_name("energon"), "prepare", folder, "--non-interactive", "--split-ratio=1,0,0"]
        subprocess.run([*prepare, "--sample-type=CrudeWebdataset", "--num-workers=2"], check=True, capture_output=True)
        contest(title, "images", names, folder, side)
    speech_shards(data, scratch / "speech")
    subprocess.run([PYTHON, "-m", "benchmarks.peers.speech", scratch / "speech"], cwd=ROOT, check=True)
    contest("speech, 200 s a batch", "speech", ["ours_planned", "ours_streamed", "lhotse", "floor"], scratch / "speech")
