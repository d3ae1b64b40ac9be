import gc
import multiprocessing
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

import tests.loopback as loopback
import wds_stages as ws
from tests.helpers import image_samples, read_streamed, shared, write_samples
from tests.servers import CREDENTIALS, find_weed, s3_client, s3_server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A loader that is collected with a traceback waits this long for each worker.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 1.0
# Workers of a fork server get their dataset by pickle and inherit nothing, as spawned ones do, but start at once.
multiprocessing.set_forkserver_preload(["tests.loopback", "tests.helpers", "wds_stages.api"])

# The tests make and remove thousands of folders, and a disk can take 50 ms over each.
_MEMORY = "/dev/shm"
if "TMPDIR" not in os.environ and os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > 4 << 30:
    os.environ["TMPDIR"] = tempfile.tempdir = _MEMORY
# A proxy on this machine would carry a request past the guard.
for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]
loopback.start_log()


def pytest_collection_finish():
    """A full collection would walk all of torch's objects, and make each forked worker copy them."""
    gc.freeze()


@pytest.fixture(autouse=True)
def loopback_only():
    """The guard's own error may end in a thread or another process, unseen."""
    yield
    hosts = loopback.stopped()
    assert not hosts, f"requests were about to go to {hosts}"


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    """Apart from pytest's own folders, which it lists to make each new one."""
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def own_environment(caches):
    """Each test has its own cache, and its limits end with it."""
    before = dict(os.environ)
    os.environ["WDS_STAGES_CACHE"] = tempfile.mkdtemp(dir=caches)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """86 small images in 6 shards."""
    return write_samples(tmp_path_factory.mktemp("images"), image_samples(86), 6)


@pytest.fixture(scope="session")
def photo_shards(tmp_path_factory):
    """The 240 real photos in 16 shards, under the keys 000000000 to 000000239."""
    pattern = tmp_path_factory.mktemp("photos") / "train-%06d.tar"
    samples = [
        sample | {"__key__": None} for sample in read_streamed(ws.write_shards(shared("data/photos"), pattern).shards)
    ]
    return [str(path) for path in ws.write_shards(samples, pattern, max_count=15, overwrite=True).shards]


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    if find_weed() is None:
        pytest.skip("needs SeaweedFS's `weed`; `make tools` installs it")
    with s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint, own_environment):
    """A client of a real S3 server, which s3:// URLs reach for the length of the test."""
    os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=s3_endpoint)
    return s3_client(s3_endpoint)
