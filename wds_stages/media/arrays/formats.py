"""The files that hold arrays, numbers or text, by their ending.

A file's outline is what webdataset's `.decode()` makes of it, with a `Stored` for each array. So a stored
field and a decoded one are measured by the same code, and only headers are read.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from webdataset import autodecode, tenbin

from ...core.limits import limit, past
from ...core.problem import NOT_THE_SAMPLE, Problem, unreadable
from ...core.span import Encoded, Span
from ..kind import extension
from .npy import MOST_HEADER_BYTES, is_npy, npy_shape, npy_tensor
from .pth import pth_outline
from .stored import Archive, Stored, flat_tensor, part, shared_tensor

_SAFETENSORS_TYPES = {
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


def _npy(data: Encoded) -> Stored:
    return Stored(npy_shape(data), lambda: npy_tensor(data[:]))


def _npz(data: Encoded) -> dict[str, Stored]:
    archive = Archive(data)

    def stored(name: str) -> Stored:
        head = archive.head(name, 512)  # enough for all but records with many fields
        shape = npy_shape(head if b"\n" in head[10:] else archive.head(name, MOST_HEADER_BYTES))
        return Stored(shape, lambda: npy_tensor(archive.content(name)))

    return {name.removesuffix(".npy"): stored(name) for name in archive.zip.namelist() if name.endswith(".npy")}


def _safetensors(data: Encoded) -> dict[str, Stored]:
    """The length of a JSON header, the header, and the values."""
    (size,) = struct.unpack("<Q", data[:8])

    def load(entry: Mapping[str, Any]) -> torch.Tensor:
        start, stop = entry["data_offsets"]
        values = flat_tensor(part(data, 8 + size + start, stop - start), _SAFETENSORS_TYPES[entry["dtype"]])
        return values.view(entry["shape"])

    entries = json.loads(bytes(part(data, 8, size)))
    entries.pop("__metadata__", None)
    return {
        name: Stored(tuple(map(int, entry["shape"])), partial(load, entry), is_tensor=True)
        for name, entry in entries.items()
    }


def _ten(data: Encoded) -> list[Stored]:
    arrays = tenbin.decode_buffer(memoryview(data[:]))
    return [Stored(array.shape, partial(shared_tensor, np.asarray(array))) for array in arrays]


def _pickle(data: Encoded) -> NoReturn:
    raise Problem(
        "has its size in a pickle, which is never opened to measure, as that could run code; pass size= as a "
        'path into JSON ("json.length") or as a function'
    )


def _as_webdataset(ending: str) -> Callable[[Encoded], Any]:
    return lambda data: autodecode.decoders[ending](data[:])


OUTLINES: dict[str, Callable[[Encoded], Any]] = {
    "npy": _npy,
    "npz": _npz,
    "safetensors": _safetensors,
    **dict.fromkeys(("pth", "pt"), pth_outline),
    **dict.fromkeys(("ten", "tb"), _ten),
    **dict.fromkeys(("pyd", "pkl", "pickle"), _pickle),
    **dict.fromkeys(("txt", "text", "transcript"), lambda data: data[:].decode("utf-8-sig")),
    **{end: _as_webdataset(end) for end in ("json", "jsn", "mp", "msg", "cbor", "cls", "cls2", "index", "inx", "id")},
}
# The first byte of a file that may be one array, and so is worth opening in search of a sample's media.
_ONE_ARRAY = {
    **dict.fromkeys(("pth", "pt"), b"P\x80"),
    **dict.fromkeys(("ten", "tb"), b"~"),
    **dict.fromkeys(("mp", "msg"), bytes([*range(0x91, 0xA0), 0xDC, 0xDD])),
    "cbor": bytes(range(0x81, 0xA0)),
    "gz": b"\x1f",
}
PICKLE_ENDINGS = frozenset(ending for ending, read in OUTLINES.items() if read is _pickle)


def worth_opening(name: Any, value: Any) -> bool:
    starts = _ONE_ARRAY.get(extension(name))
    return starts is not None and (not isinstance(value, (bytes, Span)) or value[:1] in starts)


def outline(name: Any, value: Any) -> Any:
    """A field's outline. Any other value, such as an encoded picture or what is decoded already, stays as it is."""
    if not isinstance(value, (bytes, Span)):
        return value
    ending = extension(name)
    if ending == "gz":  # `.decode()` unpacks it, and leaves the name
        return outline(name[:-3], _unpacked(value) if value[:2] == b"\x1f\x8b" else value)
    if is_npy(value):
        return _npy(value)
    if ending not in OUTLINES:
        return value
    try:
        return OUTLINES[ending](value)
    except (*NOT_THE_SAMPLE, Problem):
        raise
    except RecursionError:
        raise Problem(f"has a field {name!r} that is nested too deeply to read; flatten or remove it") from None
    except Exception as error:  # zipfile, pickle and the rest raise many kinds on damaged files
        raise unreadable(f".{ending} file", value[:16]) from error


def load_arrays(name: Any, value: Any) -> Any:
    """A field's tensor, or its dict or list of them, with the types as stored.

    The tensors lie in the memory of the encoded bytes: copy them, as a collate does, before changing them.
    """
    return _loaded(outline(name, value)) if isinstance(value, (bytes, Span)) else value


def check_arrays(name: Any, data: bytes) -> None:
    """Raises for a damaged file. What only unpickling could tell is left alone."""
    ending = extension(name)
    if ending in ("npy", "npz", "safetensors", "ten", "tb", "gz"):
        load_arrays(name, data)
    elif ending == "pth":
        outline(name, data)
    # Loading views a zip's members in place, and leaves their checksums alone.
    if ending in ("npz", "pth") and data[:2] == b"PK" and (member := Archive(data).zip.testzip()) is not None:
        raise Problem(f"has a damaged array, {member!r} in {name!r}; write it again or remove it")


def _loaded(value: Any) -> Any:
    if isinstance(value, Stored):
        return value.load()
    if isinstance(value, dict):
        return {name: _loaded(each) for name, each in value.items()}
    return type(value)(map(_loaded, value)) if type(value) in (list, tuple) else value


def _unpacked(data: Encoded) -> bytes:
    parts, rest, room = [], data[:], limit("member_bytes")
    while rest.strip(b"\0"):  # gzip files can be joined, and padded
        stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
        try:
            parts.append(stream.decompress(rest, room + 1))
        except zlib.error:
            raise unreadable(".gz file", data[:16]) from None
        if (room := room - len(parts[-1])) < 0:
            raise Problem(f"has a .gz field whose unpacked size in bytes is {past('member_bytes')}")
        if not stream.eof:
            raise Problem("has a .gz field that is cut short; write it again or remove it")
        rest = stream.unused_data
    return b"".join(parts)
