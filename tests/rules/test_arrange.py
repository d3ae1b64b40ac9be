"""`arrange=`. The conformance suite has the five guarantees; here is what each batch is made of."""

import json
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wds_stages as ws
from tests.conformance.guarantees import real
from tests.helpers import Collect, streamed, write_samples
from wds_stages.plans.layout import evenly
from wds_stages.plans.runs import value_runs

BUCKETS = ws.AspectBuckets([(16, 16), (16, 24), (24, 16)])
SIZE = {"height": "json.h", "width": "json.w"}
STAGES = {
    "batched": lambda **options: ws.batched(12, **options),
    "aspect": lambda **options: ws.bucket_batched(BUCKETS, batch_size=12, size=SIZE, **options),
    "by shape": lambda **options: ws.bucket_batched(BUCKETS, budget=5000, size=SIZE, sync="shape", **options),
    "bands": lambda **options: ws.bucket_batched(ws.LengthBuckets(), budget=500, size="json.n", **options),
}
each_stage = pytest.mark.parametrize("stage", STAGES)
each_remainder = pytest.mark.parametrize("remainder", ["partial", "pad", "drop"])
pytestmark = pytest.mark.filterwarnings("ignore:.*(never seen|repeats)")


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    rng, folder, found = np.random.default_rng(0), tmp_path_factory.mktemp("arranged"), {}
    for name, count in (("a", 500), ("b", 130)):
        samples = []
        for _ in range(count):
            (h, w, _), n, cls = BUCKETS.shapes[rng.integers(3)], int(rng.integers(1, 40)), int(rng.zipf(1.5)) % 17
            samples.append(
                {"json": json.dumps({"h": h, "w": w, "n": n, "tall": h > w, "tags": [1]}).encode(), "cls": b"%d" % cls}
            )
        found[name] = write_samples(folder / name, samples, 4)
    return found


def mixed(urls, rank=0, ranks=1, block_size=None, **amounts):
    parts = {name: ws.IndexedShards(own, block_size=block_size) for name, own in urls.items()}
    return ws.mix(parts, rank=rank, world_size=ranks, **amounts)


def resumed_epoch(urls, stage, block_size):
    """The steps of an epoch that begins on 2 ranks and ends on 3, in which each sample must have come at most once."""
    steps, state = [], None
    for ranks, taken in ((2, 5), (3, None)):
        loaders = [ws.WebLoader(mixed(urls, rank, ranks, block_size).compose(stage)) for rank in range(ranks)]
        for loader in loaders:
            loader.load_state_dict(state or loader.state_dict())
        steps += zip(*(list(islice(loader, taken)) for loader in loaders), strict=True)
        state = loaders[0].state_dict()
    batches = [batch for step in steps for batch in step]
    seen = Counter(zip(real(batches, "__source__"), real(batches)))
    assert set(seen.values()) == {1} and (len(seen) == 630 or stage.rule.remainder == "drop")
    assert stage.rule.remainder != "drop" or all(batch["__real__"].all() for batch in batches)
    return steps


@each_stage
@each_remainder
@pytest.mark.parametrize(("column", "block_size"), [("__source__", None), ("tall", 300)])
def test_a_step_has_one_value_on_all_ranks(urls, stage, remainder, column, block_size):
    steps = resumed_epoch(urls, STAGES[stage](arrange=ws.Same(column), remainder=remainder), block_size)

    def of(batch):
        return batch.get(column) or [json.loads(meta)[column] for meta in batch["json"]]

    values = [{value for batch in step for value in of(batch)} for step in steps]
    assert set(map(len, values)) == {1} and len(set.union(*values)) == 2


@each_stage
@each_remainder
@pytest.mark.parametrize("block_size", [None, 300])
def test_a_batch_is_runs_of_one_value_and_each_run_has_another(urls, stage, remainder, block_size):
    for step in resumed_epoch(urls, STAGES[stage](arrange=ws.Groups("cls", 3), remainder=remainder), block_size):
        for batch in step:
            runs, marks = np.reshape(batch["cls"], (-1, 3)), batch["__real__"].reshape(-1, 3).any(1).numpy()
            assert (runs == runs[:, :1]).all() and len(set(runs[marks, 0])) == marks.sum()
            assert remainder == "partial" or stage not in ("batched", "aspect") or runs.size == 12


@each_stage
@each_remainder
@pytest.mark.parametrize("block_size", [None, 300])
def test_a_batch_has_each_parts_quota_in_order(urls, stage, remainder, block_size):
    for step in resumed_epoch(urls, STAGES[stage](arrange=ws.Quota({"b": 1, "a": 2}), remainder=remainder), block_size):
        for batch in step:
            units = len(batch["__key__"]) // 3
            assert batch["__source__"] == ["b"] * units + ["a"] * 2 * units


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=12), st.integers(1, 4), st.integers(1, 8), st.integers(0, 3))
def test_runs_hold_every_sample_once_however_uneven_the_values_are(counts, size, most, spare):
    counts = np.array([1, *counts])
    runs, values = -(-counts // size), np.arange(len(counts)).repeat(counts)
    room = evenly(runs.sum(), max(runs.max(), -(-runs.sum() // most)) + spare)
    table, filler, sizes = value_runs(
        np.arange(counts.sum()), counts, size, room, np.random.default_rng(0), drops=False
    )
    assert sorted(table[~filler]) == list(range(counts.sum())) and sizes.max() <= most
    for batch in np.split(values[table], np.cumsum(sizes)[:-1]):
        assert (batch == batch[:, :1]).all() and len(set(batch[:, 0])) == len(batch)


def test_fractions_keep_the_length_and_the_runs(urls):
    loader = ws.WebLoader(mixed(urls, repeats=0.37).compose(STAGES["aspect"](arrange=ws.Groups("cls", 4))))
    epochs = [list(loader) for _ in range(6)]
    assert len(set(map(len, epochs))) == 1
    assert all((np.ptp(np.reshape(b["cls"], (-1, 4)).astype(int), axis=1) == 0).all() for b in chain(*epochs))
    assert epochs[0][0]["__key__"] != epochs[1][0]["__key__"]


def test_a_sample_that_fails_is_replaced_from_its_own_run(urls):
    def fail(sample, shape, rng):
        if sample["__key__"].endswith("07"):
            raise ValueError("damaged")
        return sample

    stage = ws.batched(8, arrange=ws.Quota({"a": 4, "b": 4}), transform=fail, handler=(errors := Collect()))
    batches = list(mixed(urls).compose(stage))
    assert all(batch["__source__"] == ["a"] * 4 + ["b"] * 4 for batch in batches)
    assert (len(real(batches)), len(errors)) == (623, 7)


def test_the_report_counts_repeats_that_complete_a_run(urls):
    stage = STAGES["aspect"](arrange=ws.Groups("cls", 4))
    report, batches = (
        ws.plan_report(ws.IndexedShards(urls["a"]), stage),
        list(ws.IndexedShards(urls["a"]).compose(stage)),
    )
    assert (report.steps, report.samples) == (len(batches), 500)
    assert report.repeated == pytest.approx(sum(len(batch["__key__"]) for batch in batches) / 500 - 1)


def test_what_cannot_be_arranged_is_refused_by_name(urls):
    shards, quota = ws.IndexedShards(urls["a"]), ws.Quota({"a": 1, "b": 1})
    squares = ws.mix({"a": shards, "b": ws.IndexedShards(urls["b"]).where("h = w")})
    for make, message in [
        (lambda: shards.compose(ws.batched(4, arrange=ws.Same("clss"))), "unknown column 'clss'; did you mean 'cls'"),
        (lambda: shards.compose(ws.batched(4, arrange=ws.Same("tags"))), "one value of 'tags' for each sample"),
        (lambda: shards.compose(ws.batched(4, arrange=quota)), "not one; use ws.mix"),
        (lambda: ws.batched(6, arrange=ws.Groups("cls", 4)), "multiple of 4, not 6"),
        (lambda: mixed(urls).compose(ws.batched(2, arrange=ws.Quota({"a": 1, "z": 1}))), "names the part 'z'"),
        (lambda: mixed(urls).compose(ws.batched(2, arrange=ws.Quota({"a": 1}))), "no count for the part 'b'"),
        (lambda: squares.compose(STAGES["aspect"](arrange=quota)), "bucket 16x24 has .* 'a' and none of 'b'"),
        (lambda: shards.compose(STAGES["bands"](arrange=ws.Groups("cls", 20))), r"holds 12 sample\(s\).* needs 20"),
        (lambda: list(streamed(urls["a"]).compose(ws.batched(4, arrange=ws.Same("cls")))), "a stream does not"),
        (lambda: ws.plan_epoch(9, ws.batched(4, arrange=ws.Same("cls"))), "sizes alone do not give"),
    ]:
        with pytest.raises(ValueError, match=message):
            len(make())
