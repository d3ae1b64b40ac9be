"""The guard that keeps the tests on this machine. Nothing here opens a socket to any other."""

import select
import shutil
import socket
import subprocess
import sys

import pytest

import tests.loopback as loopback
from tests.helpers import run
from tests.servers import http_server


@pytest.mark.parametrize(
    "event", [("socket.getaddrinfo", "name.invalid", 443), ("socket.connect", None, ("192.0.2.1", 80))]
)
def test_another_host_is_stopped(event):
    with pytest.raises(loopback.LeftLoopback, match=r"name\.invalid|192\.0\.2\.1"):
        sys.audit(*event)
    assert "about to go to" in run("-c", f"import sys; sys.audit(*{event})", warm=True, succeeds=False)
    assert len(loopback.stopped()) == 2


ASKS = "import sys; sys.audit('socket.getaddrinfo', 'name.invalid', 443)"  # the event alone, with no socket
STARTS = {
    "plain": ASKS,
    "own environment": f"import subprocess, sys; subprocess.run([sys.executable, '-c', {ASKS!r}], env={{}})",
    "shell": f"import os, shlex, sys; os.system(shlex.join([sys.executable, '-c', {ASKS!r}]))",
    "spawn": f"import multiprocessing as m; m.get_context('spawn').Process(target=exec, args=[{ASKS!r}]).start()",
}


@pytest.mark.parametrize("way", STARTS)
def test_a_fresh_python_is_guarded_and_the_test_hears_of_it(way, tmp_path):
    subprocess.run([sys.executable, "-c", STARTS[way]], cwd=tmp_path, capture_output=True)
    assert loopback.stopped() == ["name.invalid"]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("curl"), reason="needs curl, and 127.0.0.2")
def test_curl_reaches_only_the_usual_loopback_address(tmp_path):
    with http_server(tmp_path) as near, socket.create_server(("127.0.0.2", 0)) as far:
        for url in (near.url, f"http://127.0.0.2:{far.getsockname()[1]}"):
            subprocess.run(["curl", "-s", "--max-time", "2", url])
        assert len(near.asked) == 1 and select.select([far], [], [], 0)[0] == []


def test_real_sockets_meet_the_guard(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        socket.create_connection(("localhost", server.getsockname()[1])).close()
        monkeypatch.setattr(loopback, "is_local", lambda host: False)
        with pytest.raises(loopback.LeftLoopback):
            client.connect(server.getsockname())
    assert loopback.stopped() == ["127.0.0.1"]
    monkeypatch.chdir(tmp_path)
    with socket.create_server("unix", family=socket.AF_UNIX), socket.socket(socket.AF_UNIX) as client:
        client.connect("unix")
