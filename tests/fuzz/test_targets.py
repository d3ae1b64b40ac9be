"""The fuzz targets on small changes to their seeds, which needs no atheris."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore")
EDITS = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255) | st.sampled_from(b"0189")), max_size=4)


@pytest.mark.parametrize("name", TARGETS)
def test_changed_bytes_raise_only_the_parsers_own_errors(name):
    target, seeds = TARGETS[name]

    @given(st.sampled_from(seeds()), EDITS, st.none() | st.integers(0, 3000))
    def check(seed, edits, cut):
        data = bytearray(seed)
        for place, value in edits:
            data[place % len(data)] = value
        target(bytes(data[:cut]))

    check()


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def test_any_value_in_any_place_of_a_state_is_taken_or_refused():
    target, seeds = TARGETS["state"]
    for state in map(json.loads, seeds()):
        for at in range(len(list(places(state)))):
            for odd in (None, -1, 10**15, 0.5, "x", [], {}):
                holder, key = list(places(changed := copy.deepcopy(state)))[at]
                holder[key] = odd
                target(json.dumps(changed).encode())
