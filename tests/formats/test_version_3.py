"""States of the third planner, and the stages that came with it. `write_3.py` wrote the fixtures."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from tests.formats import pinned, pinned_3

STORED = Path(__file__).parent / "version-3"
STATES = json.loads((STORED / "states.json").read_text())
pytestmark = pytest.mark.xdist_group("pins")


@pytest.mark.parametrize("name", pinned_3.cases())
def test_a_state_finishes_its_epoch_with_the_same_batches(name, pinned_data):
    case, pickled = pinned_3.cases()[name], pickle.loads((STORED / "stages.pickle").read_bytes())
    case = replace(case, stages=(pickled[name],)) if name in pickled else case
    for leg, pin in enumerate(STATES[name]):
        assert (pin["state"]["version"], pin["state"]["planner"]) == (3, 3)
        taken, _ = pinned.take(case.loaders(pinned_data, leg, case.legs[leg][0]), pin["state"])
        assert pinned.outcome(taken) == pin["rest"], f"leg {leg}"


@pytest.mark.parametrize("name", pinned_3.stages())
def test_a_pickled_stage_gives_the_same_batches(name):
    loaded, expected = pickle.loads((STORED / "stages.pickle").read_bytes()), (STORED / "stages.json").read_text()
    assert pinned_3.behaviour(name, loaded[name]).items() >= json.loads(expected)[name].items()
