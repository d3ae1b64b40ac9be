"""States of the second planner, and the buckets and schedules that came with it. `write_2.py` wrote the fixtures."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import wds_stages as ws
from tests.formats import pinned, pinned_2, pinned_steps
from wds_stages.plans.position import Position

STORED = Path(__file__).parent / "version-2"
STATES = json.loads((STORED / "states.json").read_text())
BEHAVIOUR = json.loads((STORED / "objects.json").read_text())
pytestmark = [pytest.mark.xdist_group("pins"), pytest.mark.filterwarnings("ignore:.*too rare")]


def finished(name, leg, data):
    case = pinned_2.cases()[name]
    return pinned.outcome(pinned.take(case.loaders(data, leg, case.legs[leg][0]), STATES[name][leg]["state"])[0])


def expected(name, leg):
    return STATES[name][leg]["rest"]


@pytest.mark.parametrize("name", pinned_2.cases())
def test_a_state_finishes_its_epoch_with_the_same_batches(name, pinned_data):
    for leg, pin in enumerate(STATES[name]):
        assert (pin["state"]["version"], pin["state"]["planner"]) == (2, 2)
        assert finished(name, leg, pinned_data) == expected(name, leg), f"leg {leg}"


@pytest.mark.parametrize("name", pinned_2.objects())
def test_pickles_load_and_behave_as_before(name):
    loaded = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    assert type(loaded) is type(pinned_2.objects()[name])
    assert pinned_2.behaviour(loaded) == BEHAVIOUR[name]


@pytest.mark.parametrize("name", pinned_2.buckets())
def test_saved_buckets_load(name):
    loaded = ws.load_buckets(STORED / f"buckets-{name}.json")
    assert loaded == pinned_2.buckets()[name]
    assert pinned_2.behaviour(loaded) == BEHAVIOUR[name]


@pytest.mark.filterwarnings("ignore:.*starts at step 0")
@pytest.mark.parametrize("saved_again", [False, True])
def test_pickled_stages_transforms_and_collates_give_the_same_batches(saved_again):
    loaded, expected = pickle.loads((STORED / "steps.pickle").read_bytes()), (STORED / "steps.json").read_text()
    loaded = pickle.loads(pickle.dumps(loaded)) if saved_again else loaded
    for name, digests in json.loads(expected).items():
        assert pinned_steps.behaviour(name, loaded[name]).items() >= digests.items(), name


@pytest.mark.parametrize("name", pinned_2.counted())
def test_kept_counts_give_the_length(name, pinned_data, tmp_path):
    kept = set(shutil.copytree(STORED / "counts", tmp_path / "counts").iterdir())
    dataset = pinned_2.counted()[name](pinned_data("small"), tmp_path)
    # A mix's serve the states of their own release, since a part's samples now take turns otherwise.
    start = Position(recipe=dataset.shares.blocks(planner=2).recipe) if name == "mix" else Position()
    assert dataset.prepare(start).stretch.length == json.loads((STORED / "counts.json").read_text())[name]
    assert set((tmp_path / "counts").iterdir()) == kept, "it counted again"
