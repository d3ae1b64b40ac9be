"""A run that is interrupted or killed ends at once, and leaves nothing."""

import os
import signal
import threading

import pytest

import wds_stages as ws
from tests.helpers import kill, start, write_samples
from tests.servers import served

SCRIPT = """
import os, signal, sys, wds_stages as ws, webdataset as wds

# A job in a shell's background inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

def planned(urls):
    return ws.IndexedShards(urls, index_dir=os.environ["INDEXES"])

def streamed(urls):
    return wds.DataPipeline(wds.SimpleShardList(urls), ws.tar_samples())

source, workers, *urls = sys.argv[1:]
for sample in ws.WebLoader(globals()[source](urls), num_workers=int(workers)):
    pass
"""


@pytest.fixture
def stalled(server, tmp_path):
    """Starts a run, and gives it once the server has stalled on a range of the second shard."""
    paths = write_samples(tmp_path, [{"bin": bytes(50_000)}] * 40, 2)
    reached, released, processes = threading.Event(), threading.Event(), []
    (temporary := tmp_path / "temporary").mkdir()

    def answer(request):
        start, _, stop = request.headers.get("Range", "bytes=0-0")[6:].partition("-")
        if "001" in request.path and int(stop) - int(start) > 20_000:
            reached.set()
            released.wait()

    def begin(source, workers):
        places = {"TMPDIR": str(temporary), "INDEXES": str(tmp_path / "indexes")}
        processes.append(start("-c", SCRIPT, source, workers, *served(server, paths), **places))
        assert reached.wait(120)
        return processes[0], temporary

    len(ws.IndexedShards(paths))
    server.answer = answer
    yield begin
    released.set()
    if processes[0].poll() is None:
        kill(processes[0])


@pytest.mark.parametrize(("source", "workers"), [("planned", 2), ("streamed", 0)])
def test_ctrl_c_does_not_wait_for_a_stalled_server(stalled, source, workers):
    process, _ = stalled(source, workers)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=50)[0]  # the server's silence is given 60
    assert "KeyboardInterrupt" in output


@pytest.mark.parametrize("workers", [0, 2])
def test_sigterm_leaves_no_files(stalled, workers):
    process, temporary = stalled("planned", workers)
    assert any(temporary.rglob("wds-stages-*/*"))
    os.killpg(process.pid, signal.SIGTERM)
    process.communicate(timeout=50)
    assert (process.returncode, list(temporary.glob("wds-stages-*"))) == (-signal.SIGTERM, [])
