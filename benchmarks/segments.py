"""AMI's segments over recordings of their real lengths, beside shards cut beforehand and lhotse (CPU time).

Four meetings' worth of real read speech at 16 kHz, in batches of 200 s. Bytes are counted at an HTTP server.
"""

import io
import json
import multiprocessing
import os
from functools import partial

import numpy as np
import pyarrow
import soundfile
import webdataset as wds

import wds_stages as ws

from . import inputs, peers, remote
from .measure import drain, race, show

MEETINGS = 4


def loader(dataset):
    options = {"transform": ws.load_audio(), "collate": ws.dict_collate_and_pad("audio")}
    return ws.WebLoader(dataset.compose(ws.bucket_batched(ws.LengthBuckets(), budget=200, **options)))


def table_of(rows):
    return pyarrow.table({"key": [f"{n:08.0f}" for n in rows[:, 0]], "start": rows[:, 2], "duration": rows[:, 3]})


def reading(data, folder, rows, form):
    ending, lengths = form.lower(), [rows[rows[:, 0] == n][0, 1] for n in range(MEETINGS)]
    files, pieces = inputs.speech(data, lengths, form), []
    for number, file in enumerate(files):
        whole = soundfile.read(io.BytesIO(file), dtype="int16")[0]
        for start, duration in rows[rows[:, 0] == number][:, 2:4]:
            soundfile.write(
                out := io.BytesIO(), whole[round(start * 16000) :][: round(duration * 16000)], 16000, format=form
            )
            pieces.append(out.getvalue())
    long = inputs.write(folder / "long", ({ending: file} for file in files), 2)
    cut = inputs.write(folder / "cut", ({ending: piece} for piece in pieces), 500)
    loaders = loader(ws.IndexedShards(long).segments(table_of(rows))), loader(ws.IndexedShards(cut))
    own, beforehand = race(*(partial(drain, each) for each in loaders), rounds=3)
    note = f"{len(rows):,} segments in {own:.2f} s"
    show(f"{form}: rate over shards cut beforehand", beforehand / own, least=0.7, note=note)
    if peers.PYTHON.exists():
        for number, file in enumerate(files):
            (folder / f"{number}.{ending}").write_bytes(file)
        (folder / "rows.json").write_text(json.dumps(rows.tolist()))
        show(f"{form}: rate over lhotse", peers.answer(peers.PYTHON, "segments", folder, ending) / own, least=1)

    requests, sent, _ = meters = [multiprocessing.RawValue("d") for _ in range(3)]
    with remote.over_http(folder / "long", meters) as root:
        len(far := loader(ws.IndexedShards(f"{root}/{{0000..0001}}.tar").segments(table_of(rows))))
        drain(far)
        note = f"{requests.value / len(rows):.1f} requests a segment"
        show(f"{form}: bytes fetched over the segments' own", sent.value / sum(map(len, pieces)), most=2, note=note)


def mixing(folder, rows):
    """Silence at a low rate stands for all 136 meetings, a few of whose segments lie past the end."""

    def silence(seconds):
        soundfile.write(out := io.BytesIO(), np.zeros(int(10 * seconds) + 1), 10, format="WAV")
        return {"wav": out.getvalue()}

    lengths = dict(zip(rows[:, 0], rows[:, 1]))
    urls = inputs.write(folder, (silence(lengths[n]) for n in range(len(lengths))), 8)
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=200, collate=lambda _: {})
    for ranks in (1, 8):
        dataset = (
            ws.IndexedShards(urls, rank=0, world_size=ranks, handler=wds.ignore_and_continue)
            .segments(table_of(rows))
            .compose(stage)
        )
        batches, rng = [[key[:8] for key in batch["__key__"]] for batch in dataset], np.random.default_rng(0)
        by_chance = sum(len(set(rng.choice(rows[:, 0], len(batch), replace=False))) for batch in batches)
        own = sum(len(set(batch)) for batch in batches)
        show(f"recordings in a batch on {ranks} rank(s), over a random batch's", own / by_chance, least=0.8)


def run(data, scratch):
    os.environ["no_proxy"] = "127.0.0.1"
    rows = np.loadtxt(data / "sizes/segments_speech_ami.csv.gz", delimiter=",", skiprows=1)
    for form in ("WAV", "FLAC"):
        reading(data, scratch / form, rows[rows[:, 0] < MEETINGS], form)
    mixing(scratch / "all", rows)
