"""A change to any constant or seed label that shapes a stored plan fails the pins."""

import importlib

import pytest

from tests.formats import test_version_1, test_version_2
from wds_stages.core import seeds
from wds_stages.rules.schedules import multiscale

pytestmark = pytest.mark.xdist_group("pins")

# A module, the values to give it, and the case and leg whose state notices.
CONSTANTS_1 = [
    ("compat.planner_1", {"_CHUNK": 127}, "large multigrid", 0),
    ("compat.planner_1", {"_GROUP": 7}, "large multigrid", 1),
    ("compat.planner_1", {"_GROUP": 9}, "large multigrid", 1),
    ("plans.order", {"_WINDOW_BITS": 11, "WINDOW": 2048}, "large multigrid", 0),
    ("plans.order", {"_WINDOW_BITS": 13, "WINDOW": 8192}, "large multigrid", 0),
    ("compat.planner_1", {"_OWN_SHARDS": 3}, "twelve shards", 1),
    ("compat.planner_1", {"_OWN_SHARDS": 5}, "twelve shards", 0),
    ("rules.lengths", {"_BAND_STEPS": 3}, "large bands on many ranks", 0),
    ("rules.lengths", {"_BAND_BATCHES": 15}, "large bands", 0),
    ("rules.lengths", {"_BAND_WIDTH": 0.011}, "large dense bands", 0),
    ("rules.lengths", {"_OUTLIER_GAP": 0.24}, "outliers", 0),
    ("rules.lengths", {"_OUTLIER_GAP": 0.26}, "outliers", 0),
    ("rules.buckets.video", {"_GOLDEN": 0.62}, "video cost partial", 0),
]
LABELS_1 = [
    ("plan", "aspect cost partial"),
    ("plan", "multiscale partial"),
    ("run", "multigrid"),
    ("assign", "own buckets that draw"),
    ("scales", "multiscale without breaks"),
]
CONSTANTS_2 = [
    ("plans.lanes", {"_LEAST_LANE": 120}, "large aspect", 1),
    ("plans.lanes", {"_LEAST_LANES": 7}, "aspect", 0),
    ("plans.lanes", {"_WINDOW": 4000}, "large aspect", 0),
    ("plans.lanes", {"_OWN_SHARDS": 3}, "twelve shards", 1),
    ("plans.lanes", {"_OWN_SHARDS": 5}, "twelve shards", 0),
    ("plans.lanes", {"_COPY_PLAY": 0.45}, "no stage on a mix", 0),
    ("plans.pace", {"_ROUNDS": 1020}, "large multiscale", 0),
    ("plans.packing", {"_BITS": 8}, "seconds in packs", 0),
    ("plans.packing", {"FULL": 0.001}, "seconds in packs", 0),
    ("plans.packing", {"_TRIES": 8}, "seconds in packs", 0),
    ("plans.packing", {"_HELPINGS": 7}, "seconds in packs", 0),
    ("plans.packing", {"_DRAWS": 255}, "seconds in packs", 0),
    ("plans.packing_epoch", {"_THIN": 1}, "packs", 0),
    ("plans.packing_epoch", {"_REPACKS": 0}, "packs", 0),
    ("plans.packing_epoch", {"_STRETCH": 8}, "large packs", 0),
    ("plans.packing_epoch", {"_LEAST_STRETCH": 2048}, "large dense packs", 0),
    ("plans.packing_epoch", {"_PASSED": (0.2,)}, "many copies in packs", 0),
    ("plans.packing_spans", {"_MOST_SPANS": 11}, "many copies in packs", 0),
    ("plans.packing_spans", {"_SPAN_STEPS": 4}, "many copies in packs", 1),
    ("plans.copies", {"_FEW_STEPS": 15}, "many copies in bands", 0),
    ("plans.evenness", {"_TOLERANCE": 0.5}, "mix by length", 0),
    ("plans.evenness", {"_SLICES": 1}, "mix by length", 0),
    ("plans.evenness", {"_FARTHEST": 2}, "mix by length", 0),
    ("plans.evenness", {"_LIKE_COST": 0.95}, "mix by length", 0),
    ("plans.evenness", {"_GOLDEN": 0.6}, "mix by length", 0),
    ("rules.lengths", {"_GRAIN": 1 / 900}, "large dense bands in blocks", 0),
    ("rules.buckets.assign", {"_PROBES": 3}, "own buckets that draw", 0),
    ("compat.mix_2", {"_GROUP": 4}, "mix by length", 0),
]
LABELS_2 = [
    ("turns", "batched on a mix in blocks"),
    ("blocks", "aspect in blocks"),
    ("block order", "aspect in blocks"),
    ("patterns", "large dense packs"),
    ("steps", "unshuffled packs"),
    ("plan", "packs"),
    ("run", "batched in blocks"),
    ("assign", "own buckets that draw"),
    ("rounds", "multiscale in blocks"),
]
PINS = {1: test_version_1, 2: test_version_2}


def by_version(*tables):
    return [(version, *line) for version, table in enumerate(tables, 1) for line in table]


def holds(version, name, leg, pinned_data):
    try:
        return PINS[version].finished(name, leg, pinned_data) == PINS[version].expected(name, leg)
    except ValueError as error:
        assert "comes out differently" in str(error)
        return False


@pytest.mark.parametrize(("version", "module", "values", "name", "leg"), by_version(CONSTANTS_1, CONSTANTS_2), ids=str)
def test_another_constant_is_noticed(version, module, values, name, leg, pinned_data, monkeypatch):
    for constant, value in values.items():
        monkeypatch.setattr(importlib.import_module(f"wds_stages.{module}"), constant, value)
    assert not holds(version, name, leg, pinned_data)


@pytest.mark.parametrize(("version", "label", "name"), by_version(LABELS_1, LABELS_2))
def test_another_seed_label_is_noticed(version, label, name, pinned_data, monkeypatch):
    hashed = seeds._Hashed
    monkeypatch.setattr(seeds, "_Hashed", lambda text: hashed("new " * (text.partition("\0")[0] == label) + text))
    monkeypatch.setattr(multiscale, "_shuffled", multiscale._shuffled.__wrapped__)
    assert not holds(version, name, 0, pinned_data)
