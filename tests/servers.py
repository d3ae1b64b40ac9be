"""An HTTP server and an S3 server on loopback, for tests and benchmarks."""

import contextlib
import functools
import http.client
import itertools
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}


class _Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, self.server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        server.asked.append((self.path, self.headers))
        fault = server.fault(next(server.numbers))
        if fault == "hang up":
            self.close_connection = True
        elif answer := server.answer(self):
            self.reply(*answer)
        elif fault == "503" or not path.is_file():
            self.reply(503 if fault else 404)
        else:
            self.send_file(path, cut=fault == "cut")

    def send_file(self, path, cut=False):
        status, asked = path.stat(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop, code, headers = 0, status.st_size, 200, self.server.version(status)
        if self.headers.get("If-Match", headers.get("ETag")) != headers.get("ETag"):
            return self.reply(412)
        if asked and self.server.ranges:
            start, stop, code = int(asked[1]), min(stop, int(asked[2]) + 1), 206
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        self.server.sent.append(stop - start)
        self.reply(code, {"Content-Length": stop - start, **headers})
        self.close_connection = cut
        with contextlib.suppress(ConnectionError), open(path, "rb") as file:
            if count := (stop - start) // (2 if cut else 1):
                self.connection.sendfile(file, start, count)

    def reply(self, code, headers=None, body=b""):
        self.send_response(code)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def http_server(folder, ranges=True):
    """Set `server.fault` to a function from a request's number to None, "503", "cut" or "hang up".

    `server.answer` may give a request another answer, as (code, headers, body). `server.asked` lists the requests'
    targets and headers, and `server.sent` the sizes of the files and ranges sent.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Files, bind_and_activate=False)
    server.request_queue_size = 128
    server.server_bind()
    server.server_activate()
    server.folder, server.ranges, server.numbers, server.sent = Path(folder), ranges, itertools.count(), []
    server.fault, server.handle_error = lambda number: None, lambda *_: None
    server.asked, server.answer = [], lambda request: None
    server.version = lambda status: {"ETag": f'"{status.st_mtime_ns}"'}
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def served(server, urls):
    return [f"{server.url}/{Path(url).name}" for url in urls]


def find_weed():
    return shutil.which("weed", path=f"{Path(__file__).parent.parent}/.tools/bin{os.pathsep}{os.environ['PATH']}")


@contextlib.contextmanager
def s3_server(folder):
    """Starts SeaweedFS and gives its endpoint, once it takes writes to the bucket "data"."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = [probe.getsockname()[1] for probe in probes]
    parts = itertools.product(("s3", "master", "volume", "filer"), ("port", "port.grpc"))
    flags = [f"-{part}.{kind}={port}" for (part, kind), port in zip(parts, ports)]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0", "-master.telemetry=false"]
    flags += ["-master.volumeSizeLimitMB=1024", "-volume.max=32", "-volume.minFreeSpace=0", f"-dir={folder}"]
    with open(Path(folder) / "log", "w") as log:
        process = subprocess.Popen(
            [find_weed(), "server", *flags], stdout=log, stderr=log, env=os.environ | CREDENTIALS
        )
    try:
        endpoint, deadline = f"http://127.0.0.1:{ports[0]}", time.monotonic() + 90
        while not _takes_writes(ports[0], endpoint):
            if time.monotonic() > deadline or process.poll() is not None:
                raise RuntimeError(f"SeaweedFS did not start:\n{(Path(folder) / 'log').read_text()[-2000:]}")
            time.sleep(0.3)
        yield endpoint
    finally:
        process.kill()
        process.wait()


# Kept, since a client that a forked worker collects prints errors as it closes its parent's connections.
@functools.cache
def s3_client(endpoint):
    import s3fs

    return s3fs.S3FileSystem(endpoint_url=endpoint, key="test", secret="test")


def _takes_writes(port, endpoint):
    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=2)) as connection:
            connection.request("GET", "/status")
            connection.getresponse()
        s3_client(endpoint).mkdirs("data", exist_ok=True)
        s3_client(endpoint).pipe("data/ready", b"1" * 5000)
    except OSError:
        return False
    return True
