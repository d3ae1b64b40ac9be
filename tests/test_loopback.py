"""The guard that keeps the tests on this machine. Nothing here opens a socket to any other."""

import socket
import sys

import pytest

from tests import loopback
from tests.helpers import run


@pytest.mark.parametrize(
    "event", [("socket.getaddrinfo", "name.invalid", 443), ("socket.connect", None, ("192.0.2.1", 80))]
)
def test_another_host_is_stopped(event):
    with pytest.raises(loopback.LeftLoopback, match=r"name\.invalid|192\.0\.2\.1"):
        sys.audit(*event)
    loopback.STOPPED.pop()
    assert "about to go to" in run("-c", f"import sys; sys.audit(*{event})", warm=True, succeeds=False)


def test_real_sockets_meet_the_guard(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        socket.create_connection(("localhost", server.getsockname()[1])).close()
        monkeypatch.setattr(loopback, "is_local", lambda host: False)
        with pytest.raises(loopback.LeftLoopback):
            client.connect(server.getsockname())
    assert loopback.STOPPED.pop() == "127.0.0.1"
    monkeypatch.chdir(tmp_path)
    with socket.create_server("unix", family=socket.AF_UNIX), socket.socket(socket.AF_UNIX) as client:
        client.connect("unix")
