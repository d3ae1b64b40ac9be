"""Encodes a program's samples, each value as the ending of its field's name says."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from webdataset.writer import default_handlers, encode_based_on_extension1

from ..catalog.columns import listed
from ..core.errors import NOT_THE_SAMPLE, Problem, explain, sample_error
from ..storage.tar import split_name
from .tars import Encoded


def _array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:
        raise Problem("has bfloat16, which NumPy's formats cannot hold; end the field's name in .safetensors or .pth")
    return value.numpy(force=True)


def _alone(value: Any) -> Any:
    """torch saves all the memory that a tensor is a view of: for one row, its whole batch."""
    if isinstance(value, Mapping):
        return {name: _alone(each) for name, each in value.items()}
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return torch.as_tensor(value).detach().to("cpu", copy=True).contiguous()
    return value


def _by_name(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Problem('has one array where a .npz or .safetensors field needs a dict; pass {"name": array}')
    return value


def _npz(value: Any) -> bytes:
    """webdataset compresses it, which saves little on latents and makes them several times slower to load."""
    arrays = {name: _array(each) for name, each in _by_name(value).items()}
    np.savez(out := io.BytesIO(), **arrays)
    return out.getvalue()


def _json(value: Any) -> bytes:
    return json.dumps(value, default=listed).encode()


ENCODERS = default_handlers | {
    "json": _json,
    "jsn": _json,
    "npy": lambda value: default_handlers["npy"](_array(value)),
    "npz": _npz,
    "pth": lambda value: default_handlers["pth"](_alone(value)),
    "safetensors": lambda value: safetensors.torch.save(_alone(_by_name(value))),
    "cls": lambda value: str(int(value)).encode(),
}


def encode_samples(samples: Iterable[Mapping[str, Any]]) -> Iterator[Encoded]:
    """Fields that are None, and those named like `__url__`, are left out."""
    before = None
    for number, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise TypeError(f'write_shards takes one path, or dicts such as {{"npy": array}}, not {sample!r:.80}')
        key = None if sample.get("__key__") is None else str(sample["__key__"])
        try:
            if key is not None and key == before:
                raise Problem("comes twice in a row, which a tar makes one sample; give each a __key__ of its own")
            fields = _fields(key or "0", sample)
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            problem = explain(error, "cannot be encoded")
            raise sample_error(key, None, problem, unnamed=f"number {number}", hint=False) from error
        before = key
        yield key, fields


def _fields(key: str, sample: Mapping[str, Any]) -> dict[str, bytes]:
    given = {name: value for name, value in sample.items() if value is not None and not re.fullmatch("__.*__", name)}
    if not given:
        raise Problem("has no fields; leave it out")
    for name in given:
        if split_name(f"{key}.{name}") != (key, name):
            raise Problem(
                f"would not read back from the file {key}.{name}; "
                "keep dots out of the key, and capitals and slashes out of a field's name"
            )
    return {name: encode_based_on_extension1(value, name, ENCODERS) for name, value in given.items()}
