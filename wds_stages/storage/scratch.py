"""A temporary folder that a process shares with its workers."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
import weakref
from pathlib import Path

from .files import digest

# A signal handler would not do: Python's run only between bytecodes, so a rank stuck in a collective would outlive
# SIGTERM, and trainers have handlers of their own. This shell waits for its input to close, as it does when we end.
# Each folder is renamed first, so that workers which live a little longer cannot add to it.
_JANITOR = """trap '' HUP INT TERM; exec 3<&0
(read _ <&3; for folder in "$1"*; do mv "$folder" "$folder.gone" && rm -rf "$folder.gone"; done) 2>/dev/null &"""
_WATCHED: dict[Path, int] = {}  # the start of our folders' names, and the pipe to their janitor


class Scratch:
    """Removed when its maker drops it or ends, however it ends. What a crash of the machine left, the next removes."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir()) / f"{_prefix()}{os.getpid()}-{uuid.uuid4().hex[:12]}"
        weakref.finalize(self, _remove, self._path, os.getpid())
        _watch(self._path.with_name(f"{_prefix()}{os.getpid()}-"))

    def folder(self) -> Path:
        if not self._path.is_dir():
            _sweep(self._path.parent)
            self._path.mkdir(mode=0o700, exist_ok=True)
        return self._path


def _watch(start: Path) -> None:
    if start not in _WATCHED:
        theirs, _WATCHED[start] = os.pipe()
        with contextlib.suppress(OSError), open(theirs) as pipe:  # a container may have no shell
            subprocess.run(["/bin/sh", "-c", _JANITOR, "sh", start], stdin=pipe, cwd="/", start_new_session=True)


def _leave_to_parent() -> None:
    while _WATCHED:
        os.close(_WATCHED.popitem()[1])


os.register_at_fork(after_in_child=_leave_to_parent)


def _prefix() -> str:
    # Containers may share the folder without sharing process ids.
    return f"wds-stages-{digest(os.getuid(), socket.gethostname())[:8]}-"


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


def _sweep(parent: Path) -> None:
    for path in parent.glob(f"{_prefix()}*-*"):
        with contextlib.suppress(ValueError, PermissionError):
            try:
                os.kill(int(path.name.split("-")[-2]), 0)
            except ProcessLookupError:
                shutil.rmtree(path, ignore_errors=True)
