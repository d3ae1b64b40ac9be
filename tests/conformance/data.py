"""Two sets of shards that every rule can run on, and what is true of each sample."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.helpers import encode, npy, read_streamed, smooth, tar_bytes
from tests.media.encoders import voice, with_libsndfile

SIDES = [(24, 32), (32, 24), (24, 24), (12, 16), (48, 64), (48, 48)]
LATENTS = [(2, 4, 6), (2, 6, 4), (2, 5, 5)]
LONGEST = 40


class Row(NamedTuple):
    """A sample has `jpg`, `input_ids.npy` of `length` tokens, `latent.npy`, `cls` and `json` (score, lang).

    Where it is `broken`, the first three cannot be decoded.
    """

    key: str
    part: str
    height: int
    width: int
    length: int
    score: int
    lang: str
    broken: bool


@dataclass
class Data:
    """`a` and `b` are lists of shards, and `b` has half the samples. `folder` is for manifests and tables.

    `others` are shards in another order, with a `rating.cls` (the score, negated) for each of `a` whose score is not 0.
    """

    folder: Path
    a: list
    b: list
    rows: list
    others: list

    @cached_property
    def recordings(self):
        """The shards of `a`, with two seconds of sound in each sample."""
        (folder := self.folder / "recordings").mkdir()
        sound = with_libsndfile(voice(2, 1000), 1000, "WAV")
        for url in self.a:
            samples = [sample | {"wav": sound} for sample in read_streamed([url])]
            members = [(f"{s['__key__']}.{name}", s[name]) for s in samples for name in s if name[:2] != "__"]
            (folder / Path(url).name).write_bytes(tar_bytes(members))
        return sorted(map(str, folder.iterdir()))


def write_data(folder, count, shards, broken_every=0):
    rng, rows, urls = np.random.default_rng(0), [], {}
    pictures = [encode(smooth(*sides)) for sides in SIDES]
    for part, samples in (("a", count), ("b", count // 2)):
        for shard, numbers in enumerate(np.array_split(np.arange(samples), shards)):
            members = []
            for number in numbers:
                sides, length, score = rng.integers([0, 3, 0], [len(SIDES), LONGEST + 1, 10]).tolist()
                broken = bool(broken_every and number % broken_every == 1)
                row = Row(f"{part}{number:04d}", part, *SIDES[sides], length, score, "xyy"[number % 3], broken)
                rows.append(row)
                fields = {
                    "jpg": pictures[sides],
                    "input_ids.npy": npy(np.arange(1, length + 1, dtype=np.int32)),
                    "latent.npy": npy(np.zeros(LATENTS[sides % 3], np.float32)),
                    "cls": b"%d" % (number % 3),
                    "json": json.dumps({"score": score, "lang": row.lang}).encode(),
                }
                fields |= dict.fromkeys(list(fields)[:3] * broken, b"broken")
                members += [(f"{row.key}.{name}", value) for name, value in fields.items()]
            (path := folder / f"{part}-{shard:02d}.tar").write_bytes(tar_bytes(members))
            urls.setdefault(part, []).append(str(path))
    rated = [(f"{row.key}.rating.cls", b"%d" % -row.score) for row in rows[:count] if row.score][::-1]
    for shard in range(2):
        (folder / f"others-{shard}.tar").write_bytes(tar_bytes(rated[shard::2]))
    return Data(folder, urls["a"], urls["b"], rows, [str(folder / f"others-{shard}.tar") for shard in range(2)])
