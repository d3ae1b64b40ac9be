"""A state of torchdata's loader from release 0.2 names no planner, and finishes its epoch with the second."""

import itertools
import json

import pytest

from tests.formats import torchdata_1

PINS = json.loads(torchdata_1.STORED.read_text())
pytestmark = [pytest.mark.xdist_group("pins"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", torchdata_1.CASES)
def test_it_finishes_its_epoch_with_the_same_batches_also_through_a_new_state(name, pinned_data):
    first, second = (torchdata_1.loader(name, pinned_data("small")) for _ in range(2))
    first.load_state_dict(PINS[name]["state"])
    batches = list(itertools.islice(first, 3))
    assert '"planner": 2' in json.dumps(first.state_dict())
    second.load_state_dict(first.state_dict())
    assert torchdata_1.outcome([*batches, *second]) == PINS[name]["rest"]
