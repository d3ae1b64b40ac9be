"""The pipelines and objects behind the fixtures of version 3, on the data of `pinned.py`.

Nothing here may change: the fixtures describe exactly these inputs. Add to it instead.
"""

import functools
from pathlib import Path

import pyarrow

import wds_stages as ws
from tests.formats import pinned, pinned_2, pinned_steps
from tests.formats.pinned import aspect, bands, edges
from tests.formats.pinned_2 import case, mixed, packs, shards

TWO = {"seconds": ws.Seconds("json.duration", fields=[]), "tokens": ws.Count("json.tokens", fields=[])}
# These of version 2 are planned differently now.
AGAIN = ("nested mix", "mix by length", "no stage on a mix", "packs on a weighted mix", "other rows", "split packs")


def segmented(data, **options):
    path = Path(data("small")[0]).with_name("recordings.tar")
    if not path.exists():
        pinned.write_tar(path, [(f"{n}.wav", pinned_steps._wav(3000)) for n in range(5)])
    rows = [{"key": str(n % 5), "start": n / 5, "duration": 0.5 + n * 7 % 30 / 10} for n in range(120)]
    return ws.IndexedShards(path, **options).segments(pyarrow.Table.from_pylist(rows))


@functools.cache
def cases():
    small, fractions = shards(), {"repeats": {"small": 0.4, "twelve": 1.5}}
    return {name: pinned_2.cases()[name] for name in AGAIN} | {
        "fractions in blocks": case(mixed(block_size=70, **fractions), edges(), legs=((2, 7), (3, 3))),
        "phases": case(mixed(phases=[(150, [3, 1]), (250, [1, 2])]), aspect()),
        "dropped": case(small, aspect(remainder="drop")),
        "two lengths": case(small, bands({"seconds": 100, "tokens": 1500}, TWO)),
        "packs on two axes": case(small, packs({"seconds": 60, "tokens": 1200}, TWO)),
        "same": case(small, ws.batched(6, arrange=ws.Same("score"))),
        "groups": case(small, ws.batched(6, arrange=ws.Groups("score", 2))),
        "quota": case(mixed(weights=[1, 1]), ws.batched(6, arrange=ws.Quota({"small": 3, "twelve": 3}))),
        "segments": case(segmented, bands(12, None)),
    }


def stages():
    """Each with the kind of samples that it is tried on."""
    pad, count = ws.dict_collate_and_pad(["input_ids", "targets"]), ws.Count("json.n", fields=["input_ids", "targets"])
    named = {"source": ws.Count("input_ids"), "target": ws.Count("targets")}
    fit = ws.chain(ws.fit_image("ppm", output="tensor", shape=(8, 8), together={"mask": "nearest"}))
    clips = ws.fit_video("clip", shape=(8, 8), frames=4, window="uniform")
    return {
        "declared": (bands(16, count, max_length=8, overlong="truncate", collate=pad), "tokens"),
        "named axes": (bands(40, named, collate=pad), "tokens"),
        "named packs": (ws.pack_batched(20, size=named, collate=ws.pack_collate(per_token=["targets"])), "tokens"),
        "chain": (ws.batched(3, transform=fit), "images"),
        "uniform clips": (ws.batched(3, transform=clips), "clips"),
    }


def behaviour(name, stage):
    batches = [pinned_steps._plain(batch) for batch in stage(pinned_steps.SAMPLES[stages()[name][1]]())]
    return {key: pinned.digest([batch[key] for batch in batches]) for key in batches[0]}
