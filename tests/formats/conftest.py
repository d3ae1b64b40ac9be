import functools

import pytest

from tests.formats import pinned


@pytest.fixture(scope="session")
def pinned_data(tmp_path_factory):
    """The shards of a pinned dataset, by its name, written when first asked for."""
    return functools.cache(functools.partial(pinned.write_data, tmp_path_factory.mktemp("pinned")))
