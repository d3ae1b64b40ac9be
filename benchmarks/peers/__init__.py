"""Beside other loaders: photos and speech on two cores by the clock, tokens and clips in CPU time, and mixing.

`PEERS="tokens clips"` in the environment picks some. Each module here has its method.
"""

import json
import os
import statistics
import subprocess
from pathlib import Path

import wds_stages as ws

from .. import inputs
from ..measure import show

ROOT = Path(__file__).parent.parent.parent
PYTHON = ROOT / ".venv-peers/bin/python"
# PyPI's torchcodec needs CUDA's libraries, so the clips run on conda-forge's build, with its own torch.
CLIPS_PYTHON = ROOT / ".venv-peers/clips/bin/python"
OFFLINE = {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}
ROUNDS = 3


def answer(python, module, *arguments, **environment):
    """The JSON that a module of this package prints last."""
    command, environment = (
        [python, "-m", f"{__name__}.{module}", *map(str, arguments)],
        os.environ | OFFLINE | environment,
    )
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(f"{module} {arguments} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def contest(title, module, names, *arguments):
    """Each loader runs in a process of its own, in turns. The first is ours, and the last the floor."""
    runs = {name: [] for name in names}
    for _ in range(ROUNDS):
        for name in names:
            libraries = {"LD_LIBRARY_PATH": str(ROOT / ".venv-peers/ffmpeg/lib")} if name == "spdl" else {}
            runs[name].append(answer(PYTHON, "epoch", module, name, *arguments, **libraries))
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


def prepare_for_energon(folder):
    prepare = [PYTHON.with_name("energon"), "prepare", folder, "--non-interactive", "--split-ratio=1,0,0"]
    subprocess.run([*prepare, "--sample-type=CrudeWebdataset", "--num-workers=2"], check=True, capture_output=True)


def photos(data, scratch):
    names = ["ours_planned", "ours_streamed", "webdataset_by_hand", "energon", "spdl", "dali", "floor"]
    for title, files, side in (
        ("photos to 256²", inputs.photos(data) * 8, 256),
        ("large photos to 512²", inputs.large_photos(data) * 16, 512),
    ):
        urls = inputs.write(
            folder := scratch / str(side), ({"jpg": data, "txt": "a"} for data in files), len(files) // 8
        )
        ws.IndexedShards(urls).compose(ws.bucket_batched(inputs.buckets_of(side), batch_size=8)).sizes()
        prepare_for_energon(folder)
        contest(title, "images", names, folder, side)


def speech(data, scratch):
    (files := scratch / "speech/files").mkdir(parents=True)
    for number, flac in enumerate(
        inputs.speech(data, inputs.table(data, "speech_librispeech100").length[:1200], "FLAC")
    ):
        (files / f"{number}.flac").write_bytes(flac)
    ws.write_shards(files, files.parent / "%04d.tar", max_count=150)
    subprocess.run([PYTHON, "-m", "benchmarks.peers.speech", files.parent], cwd=ROOT, check=True)
    contest("speech, 200 s a batch", "speech", ["ours_planned", "ours_streamed", "lhotse", "floor"], files.parent)


def tokens(data, scratch):
    spent = answer(PYTHON, "tokens", data, scratch / "tokens")
    for ours, theirs, target in (
        ("padded", "Hugging Face datasets, padded", 1.3),
        ("packed", "Hugging Face datasets, padded", 2.5),
        ("padded", "LitData, padded", 0.7),
        ("packed, once open and planned", "LitData, in blocks", 0.7),
    ):
        note = f"CPU ms an epoch: {1000 * spent[ours]:.0f} and {1000 * spent[theirs]:.0f}"
        show(f"tokens, {ours}: our rate over {theirs}", spent[theirs] / spent[ours], least=target, note=note)


def clips(data, scratch):
    ratios = []
    for case, spent in answer(CLIPS_PYTHON, "clips", data).items():
        ratios.append(min(spent["torchcodec"], spent["decord"]) / spent["ours"])
        show(case, ratios[-1], note="CPU ms: " + ", ".join(f"{name} {1000 * each:.0f}" for name, each in spent.items()))
    show("clips: our rate over the faster decoder, geometric mean", statistics.geometric_mean(ratios), least=1.1)


def blends(data, scratch):
    results = answer(PYTHON, "blends", data, scratch / "blends")
    heads = f"{'shares, %':>20}{'tenth':>7}{'rank':>6}{'missed':>8}{'repeated':>10}"
    print(f"{'mixing, asked 20 / 50 / 30%':<32}{heads}  steps")
    for name, r in results.items():
        shares = " / ".join(f"{100 * share:.1f}" for share in r["shares"])
        errors = f"{100 * r['tenth']:>7.1f}{100 * r['rank']:>6.1f}"
        print(f"  {name:<30}{shares:>20}{errors}{r['missed']:>8}{r['repeated']:>10}  {r['steps']}")
    print("  (tenth and rank: the worst share's error in a tenth of the epoch and on a rank, in points)")
    ours = [r for name, r in results.items() if name.startswith("ours")]
    show("mixing: our worst share's error over the epoch", max(r["epoch"] for r in ours), ".2%", most=0.01)
    show("mixing: our samples missed or repeated", sum(r["missed"] + r["repeated"] for r in ours), "d", most=0)
    show("mixing: our ranks' difference in steps", max(max(r["steps"]) - min(r["steps"]) for r in ours), "d", most=0)


def run(data, scratch):
    if not PYTHON.exists():
        return print("skipped: needs the other loaders; run `make peers`")
    parts = {part.__name__: part for part in (photos, speech, tokens, clips, blends)}
    for name in os.environ.get("PEERS", " ".join(parts)).split():
        parts[name](data, scratch)
