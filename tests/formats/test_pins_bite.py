"""A change to any constant or seed label that shapes a stored plan fails the pins."""

import importlib

import pytest

from tests.formats import pinned
from tests.formats.test_version_1 import STATES
from wds_stages.core import seeds
from wds_stages.rules.schedules import multiscale

pytestmark = pytest.mark.xdist_group("pins")

# A module, the values to give it, and the case and leg whose state notices.
CONSTANTS = [
    ("plans.order", {"_CHUNK": 127}, "large multigrid", 0),
    ("plans.order", {"_GROUP": 7}, "large multigrid", 1),
    ("plans.order", {"_GROUP": 9}, "large multigrid", 1),
    ("plans.order", {"_WINDOW_BITS": 11, "WINDOW": 2048}, "large multigrid", 0),
    ("plans.order", {"_WINDOW_BITS": 13, "WINDOW": 8192}, "large multigrid", 0),
    ("plans.order", {"_OWN_SHARDS": 3}, "twelve shards", 1),
    ("plans.order", {"_OWN_SHARDS": 5}, "twelve shards", 0),
    ("rules.lengths", {"_BAND_STEPS": 3}, "large bands on many ranks", 0),
    ("rules.lengths", {"_BAND_BATCHES": 15}, "large bands", 0),
    ("rules.lengths", {"_BAND_WIDTH": 0.011}, "large dense bands", 0),
    ("rules.lengths", {"_OUTLIER_GAP": 0.24}, "outliers", 0),
    ("rules.lengths", {"_OUTLIER_GAP": 0.26}, "outliers", 0),
    ("rules.buckets.video", {"_GOLDEN": 0.62}, "video cost partial", 0),
]
LABELS = [
    ("plan", "aspect cost partial"),
    ("plan", "multiscale partial"),
    ("run", "multigrid"),
    ("assign", "own buckets that draw"),
    ("scales", "multiscale without breaks"),
]


def holds(name, leg, pinned_data):
    case, pin = pinned.cases()[name], STATES[name]["legs"][leg]
    loaders = case.loaders(pinned_data(case.data), leg, case.legs[leg][0])
    try:
        return pinned.outcome(pinned.take(loaders, pin["state"])[0]) == pin["rest"]
    except ValueError as error:
        assert "comes out differently" in str(error)
        return False


@pytest.mark.parametrize(("module", "values", "name", "leg"), CONSTANTS, ids=str)
def test_another_constant_is_noticed(module, values, name, leg, pinned_data, monkeypatch):
    for constant, value in values.items():
        monkeypatch.setattr(importlib.import_module(f"wds_stages.{module}"), constant, value)
    assert not holds(name, leg, pinned_data)


@pytest.mark.parametrize(("label", "name"), LABELS)
def test_another_seed_label_is_noticed(label, name, pinned_data, monkeypatch):
    hashed = seeds._Hashed
    monkeypatch.setattr(seeds, "_Hashed", lambda text: hashed("new " * (text.partition("\0")[0] == label) + text))
    monkeypatch.setattr(multiscale, "_shuffled", multiscale._shuffled.__wrapped__)
    assert not holds(name, 0, pinned_data)
