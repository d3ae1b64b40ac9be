"""Every rule on every source keeps the five guarantees, and every rule also runs on a stream."""

import contextlib
import pickle
import zlib
from collections import Counter

import pytest
import torch
import webdataset as wds

import wds_stages as ws
from tests.conformance import guarantees
from tests.conformance.guarantees import Pipeline, essence, real
from tests.conformance.tables import RULES, SOURCES
from tests.helpers import streamed

pytestmark = pytest.mark.filterwarnings("ignore:.*(never seen|repeats)")
REMAINDERS = ("partial", "pad", "drop")
FINITE = [name for name, line in RULES.items() if line.streams and not line.endless]
# Each line once, for the checks that take too long to make on every pair.
EACH_LINE = [(rule, "plain") for rule in RULES] + [("length edges", source) for source in list(SOURCES)[1:]]


@pytest.mark.parametrize("source", list(SOURCES)[1:])
@pytest.mark.parametrize("rule", RULES)
def test_every_pair(rule, source, small):
    remainder = REMAINDERS[zlib.crc32(f"{rule} {source}".encode()) % 2]
    refused = RULES[rule].endless and SOURCES[source].phased
    with pytest.raises(ValueError, match="a phase is an epoch") if refused else contextlib.nullcontext():
        guarantees.check_all(Pipeline(small, RULES[rule], SOURCES[source], {"remainder": remainder}))


@pytest.mark.parametrize("remainder", REMAINDERS)
@pytest.mark.parametrize("rule", RULES)
def test_every_remainder(rule, remainder, small):
    guarantees.check_all(Pipeline(small, RULES[rule], SOURCES["plain"], {"remainder": remainder}))


@pytest.mark.parametrize(("rule", "source"), EACH_LINE)
def test_workers_change_nothing(rule, source, small):
    pipeline = Pipeline(small, RULES[rule], SOURCES[source])
    (batches,), states = guarantees.run_epoch([pipeline.loader(1, 2)])
    with_workers = pipeline.loader(1, 2, workers=3)
    guarantees.check_same_batches(with_workers, states[0], batches[1:])
    assert with_workers.state_dict() == states[-1]


@pytest.mark.parametrize(("rule", "source"), EACH_LINE)
def test_ranks_do_like_work_on_their_own_shards(rule, source, large):
    pipeline = Pipeline(large, RULES[rule], SOURCES[source])
    ranks = [list(loader) for loader in pipeline.loaders(2)]
    guarantees.check_counts(pipeline, ranks[0] + ranks[1])
    assert guarantees.imbalance(pipeline, ranks) <= pipeline.rule.balance
    assert guarantees.share_at_home(ranks) >= min(pipeline.source.at_home, pipeline.rule.at_home)


def uses(rule, data):
    return Counter({row.key: RULES[rule].uses(row) for row in data.rows if row.part == "a"})


@pytest.mark.parametrize(("remainder", "workers"), [("partial", 2), ("pad", 0), ("drop", 0)])
@pytest.mark.parametrize("rule", FINITE)
def test_a_stream_gives_each_sample_once_in_labelled_batches(rule, remainder, workers, small):
    loader = ws.WebLoader(
        streamed(small.a).decode().compose(RULES[rule].make(remainder=remainder)), num_workers=workers
    )
    batches, asked = list(loader), uses(rule, small)
    seen, total = Counter(real(batches)), sum(len(batch["__key__"]) for batch in batches)
    assert seen <= asked if remainder == "drop" else seen == asked
    counts = {"emitted": seen.total(), "repeated": total - seen.total(), "dropped": (asked - seen).total()}
    assert loader.stats() == {"batches": len(batches), "skipped": 0, **counts}
    guarantees.check_budget(Pipeline(small, RULES[rule], None), batches)
    check_fields(batches)


@pytest.mark.parametrize("rule", RULES)
def test_decoded_fields_stay_with_their_samples(rule, small):
    check_fields(ws.WebLoader(ws.IndexedShards(small.a).decode().compose(RULES[rule].make(remainder="pad"))))


def check_fields(batches):
    for batch in batches:
        count = len(batch["__key__"])
        assert (batch["__real__"].dtype, type(batch["__shape__"])) == (torch.bool, ws.Shape)
        assert len(batch["json"]["score"]) == count
        assert batch["cls"].tolist() == [int(key[1:]) % 3 for key in batch["__key__"]]
        assert "image" not in batch or batch["image"].shape == (count, 3, *batch["__shape__"].hw)


@pytest.mark.parametrize("rule", FINITE)
def test_a_stage_pickles_keeps_no_progress_and_runs_anywhere(rule, small):
    stage, samples = RULES[rule].make(), list(streamed(small.a))
    expected = [essence(batch) for batch in stage(samples)]
    for again in (
        stage(samples),
        pickle.loads(pickle.dumps(stage))(iter(samples)),
        wds.DataPipeline([samples], stage),
        wds.WebLoader(streamed(small.a).compose(stage), batch_size=None, num_workers=1),
    ):
        assert [essence(batch) for batch in again] == expected
