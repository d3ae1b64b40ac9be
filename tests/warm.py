"""Runs Python programs in forks of a process that has done the slow imports, which saves seconds a launch.

Each program is a real process, with its own arguments, environment, folder, session and random state. Unlike a
fresh interpreter it finds torch imported, and all share one seed for `hash`.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

ALWAYS = ["tests.loopback", "torch.distributed.run", "tests.helpers", "wds_stages.api"]
# What to import first, when a program's text or the name of a variable of its environment holds one of these words.
WHEN_NAMED = {
    "AWS_ENDPOINT_URL": "s3fs",
    "optim": "torch._dynamo",
    "DistributedDataParallel": "torch._dynamo",
    "lightning": "wds_stages.lightning",
    "accelerate": "accelerate",
    "import trl": "trl.trainer.sft_trainer",
    "transformers": "wds_stages.huggingface",
    "huggingface": "wds_stages.huggingface",
    "Llama": "transformers.models.llama.modeling_llama",
}


class Process:
    """The part of `subprocess.Popen` that the tests use. Its output, with its errors, comes from `communicate`."""

    def __init__(self, arguments, cwd, environment):
        connection, scratch = _server(environment["PYTHONPATH"])
        if environment.get("TMPDIR") == os.environ.get("TMPDIR"):
            environment = environment | {"TMPDIR": scratch}  # what a killed program leaves goes with the server
        files = [Path(cwd, each) for each in arguments if each.endswith(".py") and each != __file__]
        text = " ".join([*arguments, *environment, *(file.read_text() for file in files if file.exists())])
        modules = ALWAYS + [module for word, module in WHEN_NAMED.items() if word in text]
        self.args, self.returncode = arguments, None
        self._output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        ours, theirs = os.pipe()
        request = json.dumps([modules, arguments, str(cwd), environment]).encode()
        socket.send_fds(connection, [request], [self._output.fileno(), theirs])
        os.close(theirs)
        self._news = open(ours, "rb", buffering=0)  # noqa: SIM115
        self.pid = int(self._news.readline())

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._news)
            if not waiting.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._news:
                self.returncode = int(self._news.readline())
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        self._output.seek(0)
        return self._output.read(), None

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


@functools.cache
def _server(path):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with theirs:
        environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        server = subprocess.Popen([sys.executable, __file__], stdin=theirs, env=environment, start_new_session=True)
    atexit.register(lambda: (server.kill(), server.wait(), scratch.cleanup()))
    return ours, scratch.name


def _serve():
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    del sys.path[0]
    while True:
        request, files, _, _ = socket.recv_fds(connection, 1 << 20, 2)
        if not request:
            return
        modules, *program = json.loads(request)
        for module in modules:
            with contextlib.suppress(Exception):  # the program meets the same error, where the test shows it
                importlib.import_module(module)
        gc.freeze()  # or each program's collections walk, and so copy, all that was imported
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not os.fork():
            connection.close()
            _watch(*files, *program)
        for file in files:
            os.close(file)


def _watch(output, news, arguments, cwd, environment):
    """Forks the program, and tells the test its process id and then its exit code."""
    if not (pid := os.fork()):
        os.close(news)
        os.setsid()
        for stream in (1, 2):
            os.dup2(output, stream)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        os._exit(_execute(arguments))
    with contextlib.suppress(BrokenPipeError):
        os.write(news, b"%d\n" % pid)
        os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _execute(arguments):
    """Does what `python ARGUMENTS` does, and gives the exit code."""
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    first, code = arguments[0], 0
    sys.argv = arguments[1:] if first in ("-c", "-m") else arguments
    sys.path.insert(0, os.getcwd() if first in ("-c", "-m") else str(Path(first).resolve().parent))
    try:
        if first == "-c":
            exec(arguments[1], {"__name__": "__main__"})
        elif first == "-m":
            sys.modules.pop(arguments[1], None)
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(first, run_name="__main__")
    except SystemExit as stop:
        if not isinstance(code := stop.code or 0, int):
            code = print(code, file=sys.stderr) or 1
    except BaseException:
        code = traceback.print_exc() or 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return code


if __name__ == "__main__":
    if not sys.argv[1:]:
        _serve()
    elif failure := _execute(sys.argv[1:]):  # a rank that torchrun forked
        os._exit(failure)
