"""`.safetensors` files. Their own library loads the values, but gives no shape without reading all of them."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Mapping

import safetensors.torch
import torch

from ...core.errors import Problem
from ...core.file_slice import Encoded
from .lazy import LazyArray, part


def safetensors_bytes(tensors: Mapping[str, torch.Tensor]) -> bytes:
    data: bytes = safetensors.torch.save({name: each.contiguous() for name, each in tensors.items()})
    return data


def safetensors_tensors(data: Encoded) -> dict[str, torch.Tensor]:
    try:
        return dict(safetensors.torch.load(data[:]))
    except safetensors.SafetensorError as error:
        raise Problem(f"has a .safetensors file that is damaged or cut short ({error}); write it again") from None


def safetensors_outline(data: Encoded) -> dict[str, LazyArray]:
    """The file begins with the length of a JSON header, and that header."""
    entries = json.loads(bytes(part(data, 8, *struct.unpack("<Q", data[:8]))))
    entries.pop("__metadata__", None)
    tensors: dict[str, torch.Tensor] = {}

    def load(name: str) -> torch.Tensor:
        if not tensors:
            tensors.update(safetensors_tensors(data))
        return tensors[name]

    return {
        name: LazyArray(tuple(map(int, entry["shape"])), functools.partial(load, name), is_tensor=True)
        for name, entry in entries.items()
    }
