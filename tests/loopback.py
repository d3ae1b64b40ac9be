"""Importing this keeps a process, and all that it starts, from reaching any other machine.

A client that ignores the endpoint it was given so fails before it reaches its default host. Python's sockets are
watched, and each Python that is started imports this too. Other programs, such as curl, are given a proxy that
refuses them. Gloo opens its sockets outside Python, so it is told to use the loopback interface. Unix sockets pass.
"""

import atexit
import contextlib
import inspect
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "guard")
_LOG, _PROXY = "LOOPBACK_GUARD_LOG", "LOOPBACK_GUARD_PROXY"
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


class LeftLoopback(BaseException):
    """Not an Exception, which a client would catch and try again after."""


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host in (None, "", "localhost")


def stopped():
    """The hosts that any of the processes was about to reach, since the last call."""
    with open(_SETTINGS[_LOG], "r+") as log:
        hosts = log.read().split()
        log.truncate(0)
    return hosts


def guarded(environment):
    """A new process's environment, with all that guards it."""
    paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", _STARTUP)]
    return {**environment, **_SETTINGS, "PYTHONPATH": os.pathsep.join([*paths, _STARTUP])}


def _guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not is_local(host):
        with contextlib.suppress(OSError), open(_SETTINGS[_LOG], "a") as log:
            print(host, file=log)
        raise LeftLoopback(f"a request was about to go to {host}")


def _popen(*arguments, _plain=subprocess.Popen.__init__, **options):
    """A test or a library may give a process an environment of its own."""
    call = inspect.signature(_plain).bind(*arguments, **options)
    given = call.arguments.get("env")
    environment = guarded(os.environ if given is None else given)
    if not any(name in environment for name in _PROXIES):
        environment |= dict.fromkeys(_PROXIES, _SETTINGS[_PROXY]) | {"no_proxy": "localhost,127.0.0.1,::1"}
    call.arguments["env"] = environment
    _plain(*call.args, **call.kwargs)


def start_log():
    """For the process that runs tests, so that it hears of its own processes and no others."""
    handle, _SETTINGS[_LOG] = tempfile.mkstemp(prefix="loopback-")
    os.close(handle)
    atexit.register(lambda owner, log: os.getpid() == owner and os.unlink(log), os.getpid(), _SETTINGS[_LOG])
    # A port that is held but not listened on refuses every connection.
    atexit.register((closed := socket.socket()).close)
    closed.bind(("127.0.0.1", 0))
    _SETTINGS[_PROXY] = f"http://127.0.0.1:{closed.getsockname()[1]}"
    os.environ.update(guarded(os.environ))


_SETTINGS = {name: os.environ.get(name, "") for name in (_LOG, _PROXY)}
_SETTINGS["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
if os.environ.get(_PROXIES[0]) == _SETTINGS[_PROXY]:  # it would hide the hosts of Python's requests from the guard
    for _name in (*_PROXIES, "no_proxy"):
        os.environ.pop(_name, None)
os.environ.update(guarded(os.environ))
subprocess.Popen.__init__ = _popen
sys.addaudithook(_guard)
