"""Changes what a file of arrays or lists holds, and writes it again in its own format."""

from __future__ import annotations

import gzip
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from webdataset import autodecode, writer

from ...core.errors import Problem
from ..kind import extension
from .formats import load_arrays, unpacked
from .npy import is_npy, npy_view
from .safetensors import safetensors_bytes

_Format = tuple[Callable[[bytes], Any], Callable[[Any], bytes]]


def _saved(save: Callable[[io.BytesIO], Any]) -> bytes:
    save(file := io.BytesIO())
    return file.getvalue()


def _tensors(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise Problem("has a .pth file that holds other objects than tensors; put .decode() before the stage") from None


def _as_webdataset(ending: str) -> _Format:
    return autodecode.decoders[ending], writer.default_handlers[ending]


_FORMATS: dict[str, _Format] = {
    "npy": (npy_view, lambda array: _saved(lambda file: np.save(file, array))),
    "npz": (lambda data: dict(np.load(io.BytesIO(data))), lambda arrays: _saved(lambda file: np.savez(file, **arrays))),
    "safetensors": (lambda data: load_arrays("safetensors", data), safetensors_bytes),
    **dict.fromkeys(("pth", "pt"), (_tensors, lambda value: _saved(lambda file: torch.save(value, file)))),
    **dict.fromkeys(("ten", "tb"), _as_webdataset("ten")),
    **dict.fromkeys(("mp", "msg"), _as_webdataset("mp")),
    "cbor": _as_webdataset("cbor"),
}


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
    read, write = _FORMATS.get(ending) or _as_webdataset("json")
    return bytes(write(change(read(data))))
