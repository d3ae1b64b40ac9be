"""States of the second planner, and the buckets and schedules that came with it. `write_2.py` wrote the fixtures."""

import json
import pickle
from pathlib import Path

import pytest

import wds_stages as ws
from tests.formats import pinned, pinned_2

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
