"""Runs under torchrun that are killed on 2 ranks, between two checkpoints, and finished on 3."""

import csv
import io
import json
import pickle
import shutil
from collections import Counter
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from PIL import Image

import wds_stages as ws
from tests.conformance import guarantees
from tests.conformance.data import Data, Row
from tests.conformance.guarantees import Pipeline, real
from tests.conformance.tables import RULES, SourceLine
from tests.helpers import (
    ROOT,
    all_keys,
    image_samples,
    image_stage,
    npy,
    read_streamed,
    shared,
    size_table,
    tar_bytes,
    torchrun,
    write_samples,
)
from wds_stages.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(never seen|repeats)")
SCRIPT = ROOT / "tests/scripts/killed.py"


def logged(folder, world_size):
    """The (step, batch) of all ranks."""
    for rank in range(world_size):
        with open(folder / f"log-{world_size}-{rank}", "rb") as log:
            while log.peek():
                yield pickle.load(log)


def killed_and_finished(folder, dataset, goes_on_at=9):
    """The batches that the final model has learnt from, and the checkpoint. `dataset()` is called on each rank."""
    (folder / "dataset.pickle").write_bytes(cloudpickle.dumps(dataset))
    output = torchrun(2, SCRIPT, folder, 10, succeeds=False)
    assert (folder / "killed").exists(), output
    state, before = json.loads((folder / "checkpoint.json").read_text()), list(logged(folder, 2))
    assert state["steps"] == 8 and max(step for step, _ in before) >= 10
    torchrun(3, SCRIPT, folder)
    after = list(logged(folder, 3))
    assert min(step for step, _ in after) == goes_on_at
    return [batch for step, batch in before if step <= 8] + [batch for _, batch in after], state


@pytest.mark.xdist_group("s3")
def test_many_small_blocks_from_a_manifest_on_s3(s3, tmp_path):
    for url in write_samples(tmp_path / "shards", image_samples(240), 24):
        s3.put(url, f"data/blocks/{Path(url).name}")
    manifest = "s3://data/blocks/train.wsset"
    assert main(["index", "s3://data/blocks/", "--manifest", manifest]) == 0
    batches, state = killed_and_finished(
        tmp_path, lambda: ws.IndexedShards(manifest, block_size=30).compose(image_stage(3))
    )
    assert state["blocks"] >= 8 and state["block"] > 0 and state["legs"][0]["steps"] > 0
    assert sorted(real(batches)) == all_keys(240)
    assert real(batches, "cls") == [b"%d" % (int(key) % 3) for key in real(batches)]


@pytest.fixture(scope="module")
def pictures(photo_shards, tmp_path_factory):
    """Three real datasets: photos of flowers, views under each EXIF orientation, and digits as they were published."""
    folder, views = tmp_path_factory.mktemp("pictures"), sorted(shared("data/public/exif").glob("*.jpg"))
    answers = json.loads(shared("data/public/answers.json").read_text())
    members = [(path.name, path.read_bytes()) for path in views] + [(f"{path.stem}.txt", b"old") for path in views]
    (folder / "views.tar").write_bytes(tar_bytes(sorted(members)))
    with open(folder / "captions.csv", "w", newline="") as file:
        csv.writer(file).writerows([("key", "txt"), *((path.stem, f"a view, {path.stem}") for path in views)])
    digits = shutil.copy(shared("data/public/webdataset/sample.tgz"), folder)

    sizes = {("views", p.stem): [answers[f"exif/{p.name}"][side] for side in ("width", "height")] for p in views}
    for part, urls, field in (("flowers", photo_shards, "jpg"), ("digits", [digits], "png")):
        sizes |= {(part, each["__key__"]): Image.open(io.BytesIO(each[field])).size for each in read_streamed(urls)}
    rows = [Row(key, part, height, width, 1, 0, "", False) for (part, key), (width, height) in sizes.items()]
    return Data(folder, photo_shards, [digits], rows, [])


def three_datasets(data, **options):
    parts = {
        "flowers": ws.IndexedShards(data.a).where("width >= 500 AND height > 300"),
        "views": ws.IndexedShards(data.folder / "views.tar").join(data.folder / "captions.csv"),
        "digits": ws.IndexedShards(data.b),
    }
    return ws.mix(parts, repeats={"views": 1.5, "digits": 0.25}, **options)


THREE_DATASETS = SourceLine(
    three_datasets,
    lambda row: {"flowers": row.width >= 500 and row.height > 300, "views": 1.5, "digits": 0.25}[row.part],
)


@pytest.mark.parametrize("rule", ["batched", "tiers by shape", "random tiers", "video", "multiscale", "multigrid"])
def test_a_mix_of_three_real_datasets_keeps_the_guarantees(rule, pictures):
    guarantees.check_all(Pipeline(pictures, RULES[rule], THREE_DATASETS))


def test_a_mix_of_three_real_datasets(pictures, tmp_path):
    make = RULES["aspect"].make
    batches, _ = killed_and_finished(tmp_path, lambda: three_datasets(pictures).compose(make()))
    guarantees.check_counts(Pipeline(pictures, RULES["aspect"], THREE_DATASETS), batches)
    unbroken = list(three_datasets(pictures).compose(make()))

    def copies(batches):
        """Each copy of a sample has a crop of its own."""
        return Counter(zip(real(batches, "__source__"), real(batches), map(tuple, real(batches, "crop_box"))))

    assert copies(batches) == copies(unbroken)
    assert Counter(real(batches, "__source__"))["views"] == 27
    views = [batch for batch in batches if "views" in batch["__source__"]]
    for part, key, caption in zip(real(views, "__source__"), real(views), real(views, "txt")):
        assert caption == (f"a view, {key}" if part == "views" else None)


def texts(tmp_path, names):
    """The lengths are real, and no two tokens are the same."""
    urls, documents, first = {}, [], 1
    for name in names:
        lengths = size_table(f"text_{name}").columns()[2][:200].astype(int)
        own = np.split(np.arange(first, first + lengths.sum()), np.cumsum(lengths)[:-1])
        urls[name] = write_samples(tmp_path / name, [{"input_ids.npy": npy(tokens)} for tokens in own], 4)
        documents, first = documents + own, first + lengths.sum()
    assert max(map(len, documents)) > 512
    return urls, documents, first


def real_tokens(batches):
    return torch.cat([b["input_ids"][(b["seq_idx"] >= 0) & b["__real__"][b["seq_idx"]]] for b in batches]).tolist()


def test_a_packed_mix_goes_on_with_a_third_part_and_new_weights(tmp_path):
    urls, *_ = texts(tmp_path, ("gsm8k", "dolly", "wikipedia_bert"))

    def dataset():
        weights = {"gsm8k": 1, "dolly": 1} if torch.distributed.get_world_size() == 2 else dict(zip(urls, (1, 2, 2)))
        parts = {name: ws.IndexedShards(urls[name]) for name in weights}
        stage = ws.pack_batched(512, rows=2, overlong="split")
        return ws.mix(parts, weights=weights, by="length", total=45_000).compose(stage)

    batches, _ = killed_and_finished(tmp_path, dataset, goes_on_at=1)
    before, after = batches[:16], batches[16:]
    assert len(given := real_tokens(batches)) == len(set(given))
    lengths = Counter()
    for part, (start, stop) in zip(real(after, "__source__"), real(after, "__span__")):
        lengths[part] += stop - start
    assert lengths == pytest.approx({"gsm8k": 9000, "dolly": 18_000, "wikipedia_bert": 18_000}, abs=450)
    assert set(real(before, "__source__")) == {"gsm8k", "dolly"}


def test_a_packed_mix_of_two_text_datasets(tmp_path):
    urls, documents, first = texts(tmp_path, ("gsm8k", "dolly"))

    def dataset():
        stage = ws.pack_batched(512, rows=2, overlong="split", collate=ws.pack_collate())
        return ws.mix({name: ws.IndexedShards(shards) for name, shards in urls.items()}).compose(stage)

    batches, _ = killed_and_finished(tmp_path, dataset)
    assert sorted(real_tokens(batches)) == list(range(1, first))
    targets = torch.cat([batch["labels"][batch["labels"] != -100] for batch in batches])
    starts = {token for tokens in documents for token in tokens[::512].tolist()}
    assert sorted(targets.tolist()) == [token for token in range(1, first) if token not in starts]
