"""`.safetensors` files, whose own library reads no shape from bytes without copying all the values."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ...core.extras import need
from ...core.file_slice import Encoded
from .lazy import LazyArray, flat_tensor, part

_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def safetensors_bytes(tensors: Mapping[str, torch.Tensor]) -> bytes:
    data: bytes = need("safetensors.torch", "latents").save({name: each.contiguous() for name, each in tensors.items()})
    return data


def safetensors_outline(data: Encoded) -> dict[str, LazyArray]:
    """The length of a JSON header, the header, and the values."""
    (size,) = struct.unpack("<Q", data[:8])

    def load(entry: Mapping[str, Any]) -> torch.Tensor:
        start, stop = entry["data_offsets"]
        values = flat_tensor(part(data, 8 + size + start, stop - start), _TYPES[entry["dtype"]])
        return values.view(entry["shape"])

    entries = json.loads(bytes(part(data, 8, size)))
    entries.pop("__metadata__", None)
    return {
        name: LazyArray(tuple(map(int, entry["shape"])), partial(load, entry), is_tensor=True)
        for name, entry in entries.items()
    }
