import pytest

from tests.conformance.data import write_data


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("small"), 48, 3)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """Enough shards and steps for locality and balance to show."""
    return write_data(tmp_path_factory.mktemp("large"), 384, 24)
