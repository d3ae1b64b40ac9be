import pytest

from tests.servers import http_server
from wds_stages.storage.remote import transport


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(transport, "FIRST_PAUSE", 1e-9)


@pytest.fixture
def server(tmp_path):
    with http_server(tmp_path) as running:
        yield running
