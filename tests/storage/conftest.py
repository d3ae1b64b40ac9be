import socket

import pytest

from tests.servers import http_server
from wds_stages.storage.remote import transport


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(transport, "FIRST_PAUSE", 1e-9)


@pytest.fixture(autouse=True)
def one_address_only(monkeypatch):
    """A client that ignores the endpoint it was given must fail here, before it reaches its default host."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a request was about to go to {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def server(tmp_path):
    with http_server(tmp_path) as running:
        yield running
