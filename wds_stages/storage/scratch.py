"""A temporary folder that a process shares with its workers."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
import uuid
import weakref
from pathlib import Path

from .files import digest


class Scratch:
    """Removed when its maker drops it or exits. What a killed process left is removed by the next."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir()) / f"{_prefix()}{os.getpid()}-{uuid.uuid4().hex[:12]}"
        weakref.finalize(self, _remove, self._path, os.getpid())

    def folder(self) -> Path:
        if not self._path.is_dir():
            _sweep(self._path.parent)
            self._path.mkdir(mode=0o700, exist_ok=True)
        return self._path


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
