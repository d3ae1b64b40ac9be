"""An index's sizes are those that a stream would measure, whichever short cut the field names allow."""

import io
import itertools

import numpy as np
import pytest

from tests.helpers import image_samples, tar_bytes
from wds_stages.catalog.tar.index import scan
from wds_stages.catalog.tar.measuring import StoredSamples
from wds_stages.core.errors import explain
from wds_stages.sizing.measure import Measure


@pytest.mark.parametrize(
    "measure",
    [
        Measure(measures="picture"),
        Measure(measures="length"),
        Measure("png", "picture"),
        Measure("json.n", "length"),
        Measure(None, "picture", prefer="npy"),
        Measure(None, "picture", skip=("png",)),
    ],
    ids=lambda measure: measure.id,
)
def test_every_set_of_fields_is_measured_as_in_a_stream(tmp_path, measure):
    def streamed(sample):
        try:
            return measure(sample)
        except ValueError as error:
            return explain(error, "cannot be measured")

    np.save(array := io.BytesIO(), np.zeros((5, 7), np.uint8))
    small, other, hidden = (sample["jpg"] for sample in image_samples(3))
    files = {"jpg": small, "png": other.ljust(20_000), "bin": hidden, "webp": b"", "cls": b"3", "json": b'{"n": 4}'}
    files["npy"] = array.getvalue()
    samples = [dict(some) for count in (1, 2, 3) for some in itertools.permutations(files.items(), count)]
    members = [(f"{key}.{name}", data) for key, sample in enumerate(samples) for name, data in sample.items()]
    (path := tmp_path / "s.tar").write_bytes(tar_bytes(members))
    with path.open("rb") as file:
        made = StoredSamples(scan(file, "s"), file.fileno(), "s").made(measure)
    found = [made.problems.get(row, size) for row, size in enumerate(made.values)]
    assert found == list(map(streamed, samples))
