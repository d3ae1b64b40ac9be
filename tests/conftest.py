import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import wds_stages as ws
from tests.helpers import image_samples, shared, write_samples

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def own_environment(tmp_path_factory):
    """Each test has its own cache, and its limits end with it."""
    before = dict(os.environ)
    os.environ["WDS_STAGES_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """86 small images in 6 shards."""
    return write_samples(tmp_path_factory.mktemp("images"), image_samples(86), 6)


@pytest.fixture(scope="session")
def photo_shards(tmp_path_factory):
    """The 240 real photos."""
    pattern = tmp_path_factory.mktemp("photos") / "train-%06d.tar"
    return [str(path) for path in ws.write_shards(shared("data/photos"), pattern).shards]
