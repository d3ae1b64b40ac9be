"""Importing this keeps a process, and its forks, from reaching any other machine through Python's sockets.

A client that ignores the endpoint it was given so fails before it reaches its default host. Unix sockets pass.
Gloo opens its sockets outside Python, so it is told to use the loopback interface.
"""

import contextlib
import ipaddress
import os
import sys

STOPPED = []


class LeftLoopback(BaseException):
    """Not an Exception, which a client would catch and try again after."""


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host in (None, "", "localhost")


def _guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not is_local(host):
        STOPPED.append(host)
        raise LeftLoopback(f"a request was about to go to {host}")


sys.addaudithook(_guard)
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
