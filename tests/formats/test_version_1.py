"""What the first release stored still opens, and means the same. `write_1.py` wrote the fixtures."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import wds_stages as ws
from tests.conformance.guarantees import essence
from tests.formats import pinned

STORED = Path(__file__).parent / "version-1"
STATES = json.loads((STORED / "states.json").read_text())
BEHAVIOUR = json.loads((STORED / "objects.json").read_text())
pytestmark = pytest.mark.xdist_group("pins")


def finished(name, leg, data):
    case = pinned.cases()[name]
    loaders = case.loaders(data(case.data), leg, case.legs[leg][0])
    return pinned.outcome(pinned.take(loaders, STATES[name]["legs"][leg]["state"])[0])


def expected(name, leg):
    return STATES[name]["legs"][leg]["rest"]


def test_every_case_has_its_states():
    assert list(STATES) == list(pinned.cases())


@pytest.mark.parametrize("name", STATES)
def test_a_state_finishes_its_epoch_with_the_same_batches(name, pinned_data):
    case = pinned.cases()[name]
    for leg in range(len(case.legs)):
        got, pin = finished(name, leg, pinned_data), expected(name, leg)
        compared = got if case.exact else ("count", "samples")
        assert {key: got[key] for key in compared} == {key: pin[key] for key in compared}, f"leg {leg}"


@pytest.mark.parametrize(
    "name",
    [
        "aspect shape pad",
        "video cost partial",
        "bands filtered",
        "skipped by the stage",
        "own buckets that draw",
        "multiscale partial",
        "own schedule partial",
        "subclass of buckets",
        "no stage",
    ],
)
def test_a_state_goes_on_through_new_states_on_other_ranks(name, pinned_data):
    case, pin = pinned.cases()[name], STATES[name]["legs"][1]
    state, keys, urls = pin["state"], [], pinned_data(case.data)
    for ranks, steps in [(4, 1), (2, 2), (3, None)]:
        taken, state = pinned.take(case.loaders(urls, 1, ranks), json.loads(json.dumps(state)), steps)
        keys += pinned.real_keys(taken)
    assert (len(keys), pinned.digest(sorted(keys))) == (pin["rest"]["count"], pin["rest"]["samples"])


@pytest.mark.parametrize("name", ["aspect cost partial", "bands cost pad", "multiscale partial", "no stage"])
def test_a_state_from_the_end_of_an_epoch_starts_the_next(name, pinned_data):
    case, end = pinned.cases()[name], STATES[name]["end"]
    taken, state = pinned.take(case.loaders(pinned_data(case.data), 1, 2), end)
    assert pinned.real_keys(taken) == [f"{row:05d}" for row in range(pinned.DATA[case.data][0])]
    assert (end["epoch"], state["epoch"]) == (2, 3)
    if end["first_step"] is not None:
        assert taken[0][0][3] == end["first_step"]


def test_a_run_without_breaks_goes_on_past_the_end_of_an_epoch(pinned_data):
    case = pinned.cases()["multigrid in epochs"]
    taken, _ = pinned.take(case.loaders(pinned_data(case.data), 1, 2), STATES["multigrid in epochs"]["end"])
    assert [batch[3] for batch in taken[0]] == list(range(24, 36))


@pytest.mark.parametrize(
    "load",
    [
        lambda: pickle.loads((STORED / "objects.pickle").read_bytes()),
        lambda: torch.load(STORED / "objects.pt", weights_only=False),
        lambda: pickle.loads(pickle.dumps(pickle.loads((STORED / "objects.pickle").read_bytes()))),
    ],
    ids=["pickle", "torch", "saved again"],
)
def test_pickles_load_and_behave_as_before(load):
    loaded, fresh = load(), pinned.objects()
    assert {name: pinned.behaviour(thing) for name, thing in loaded.items()} == BEHAVIOUR
    assert [type(thing) for thing in loaded.values()] == [type(thing) for thing in fresh.values()]
    assert all(loaded[name] == fresh[name] for name in ["shape", "step", "cost", *pinned.buckets()])


@pytest.mark.filterwarnings("ignore:.*starts at step 0")
def test_pickled_stages_transforms_and_collates_work_as_new_ones():
    loaded, fresh = pickle.loads((STORED / "steps.pickle").read_bytes()), pinned.steps()
    assert loaded.pop("others") == fresh["others"]
    assert repr(loaded.pop("error")) == repr(fresh["error"])
    samples = [{"__key__": str(n), "ppm": b"P6 3 5 255 " + bytes(range(45)), "ids": [n] * n} for n in range(1, 12)]
    for name, stage in loaded.items():
        assert (stage.rule.settings(), stage.own_handler) == (fresh[name].rule.settings(), fresh[name].own_handler)
        ours, theirs = ([essence(batch) for batch in each(samples)] for each in (stage, fresh[name]))
        assert ours and ours == theirs


def test_a_checkpoint_loads_with_weights_only(tmp_path):
    allowed = [ws.Shape, ws.Step, ws.MultiScale, ws.Multigrid, ws.LengthBuckets, type(ws.quadratic_cost(1))]
    with torch.serialization.safe_globals(allowed):
        loaded = torch.load(STORED / "weights-only.pt", weights_only=True)
        torch.save({name: pinned.objects()[name] for name in loaded}, tmp_path / "new.pt")
        new = torch.load(tmp_path / "new.pt", weights_only=True)
    assert len(loaded) == 7
    assert all(pinned.behaviour(loaded[name]) == pinned.behaviour(new[name]) == BEHAVIOUR[name] for name in loaded)


@pytest.mark.parametrize("name", pinned.buckets())
def test_saved_buckets_load(name):
    loaded = ws.load_buckets(STORED / f"buckets-{name}.json")
    assert loaded == pinned.buckets()[name]
    assert pinned.behaviour(loaded) == BEHAVIOUR[name]


def test_an_index_keeps_its_members_and_columns(tmp_path):
    shard = pinned.write_tar(tmp_path / "indexed.tar", pinned.INDEXED)
    os.utime(shard, ns=pinned.INDEXED_TIME)
    shutil.copy(STORED / "columns.wsidx", f"{shard}.wsidx")
    # Measured afresh, every length would be 99.
    assert pinned.from_the_index(shard, lambda sample: 99) == [["./a", 32, 29], ["b/é", 14, 23], ["c", 12, 23]]
