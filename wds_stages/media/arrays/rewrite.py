"""Changes what a file of arrays or lists holds, and writes it again in its own format."""

from __future__ import annotations

import gzip
from collections.abc import Callable
from typing import Any

from ..kind import extension
from .formats import FORMATS, unpacked
from .npy import is_npy


def rewritten(name: Any, data: bytes, change: Callable[[Any], Any]) -> bytes:
    """A file whose name and first bytes tell no other format is JSON.

    >>> rewritten("json", b"[1, 2, 3]", lambda values: values[1:])
    b'[2, 3]'
    """
    ending = "npy" if is_npy(data) else extension(name)
    if ending == "gz" and data[:2] == b"\x1f\x8b":
        return gzip.compress(rewritten(name[:-3], unpacked(data), change), compresslevel=0, mtime=0)
    if ending == "gz":  # `.decode()` unpacks it, and leaves the name
        return rewritten(name[:-3], data, change)
    form = FORMATS[ending if ending in FORMATS and FORMATS[ending].write else "json"]
    assert form.read and form.write
    return bytes(form.write(change(form.read(data))))
