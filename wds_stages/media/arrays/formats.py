"""The files that hold arrays, numbers or text, by their ending. A new format is one entry of `FORMATS`.

A file's outline is what webdataset's `.decode()` makes of it, with a `LazyArray` for each array. So a stored
field and a decoded one are measured by the same code, and only headers are read.
"""

from __future__ import annotations

import gzip
import io
import pickle
import zlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from webdataset import autodecode, tenbin, writer

from ...core.errors import NOT_THE_SAMPLE, Problem, unreadable
from ...core.file_slice import Encoded, FileSlice, as_file
from ...core.limits import limit, past
from ..kind import extension
from .archive import Archive
from .lazy import LazyArray, shared_tensor
from .npy import is_npy, npy_outline, npy_view, npz_outline
from .pth import pth_outline, refuse_objects
from .safetensors import safetensors_bytes, safetensors_outline, safetensors_tensors


class Format(NamedTuple):
    outline: Callable[[Encoded], Any]
    # These give and take the whole content, so that an array in it can be cut. Without them it is taken for JSON.
    read: Callable[[bytes], Any] | None = None
    write: Callable[[Any], bytes] | None = None
    arrays: bool = False  # it is made for arrays, so a sample's latents are looked for in it
    lone: bytes = b""  # the first bytes with which it may be one array, and so a sample's media
    listed: bool = False  # it keeps even one array in a list
    loads: bool = True  # its values load whatever it holds, so that a failure means damage


def _ten(data: Encoded) -> list[LazyArray]:
    arrays = tenbin.decode_buffer(memoryview(data[:]))
    return [LazyArray(array.shape, partial(shared_tensor, np.asarray(array))) for array in arrays]


def _pickle(data: Encoded) -> NoReturn:
    raise Problem(
        "has its size in a pickle, which is never opened to measure, as that could run code; pass size= as a "
        'path into JSON ("json.length") or as a function'
    )


def _saved(save: Callable[[io.BytesIO], Any]) -> bytes:
    save(file := io.BytesIO())
    return file.getvalue()


def _tensors(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        refuse_objects()


def _as_webdataset(ending: str, lone: bytes = b"") -> Format:
    read = autodecode.decoders[ending]
    return Format(lambda data: read(data[:]), read, writer.default_handlers[ending], lone=lone)


_BY_ENDINGS = {
    "npy": Format(npy_outline, npy_view, lambda array: _saved(lambda file: np.save(file, array)), arrays=True),
    "npz": Format(
        npz_outline,
        lambda data: dict(np.load(io.BytesIO(data))),
        lambda arrays: _saved(lambda file: np.savez(file, **arrays)),
        arrays=True,
    ),
    "safetensors": Format(safetensors_outline, safetensors_tensors, safetensors_bytes, arrays=True),
    "pth pt": Format(
        pth_outline, _tensors, lambda value: _saved(partial(torch.save, value)), arrays=True, lone=b"P\x80", loads=False
    ),
    "ten tb": _as_webdataset("ten", b"~")._replace(outline=_ten, arrays=True, listed=True),
    "mp msg": _as_webdataset("mp", bytes([*range(0x91, 0xA0), 0xDC, 0xDD])),
    "cbor": _as_webdataset("cbor", bytes(range(0x81, 0xA0))),
    "json jsn": _as_webdataset("json"),
    "cls cls2 index inx id": Format(lambda data: autodecode.decoders["cls"](data[:])),
    "txt text transcript": Format(lambda data: data[:].decode("utf-8-sig")),
    "pyd pkl pickle": Format(_pickle),
}
FORMATS = {ending: form for endings, form in _BY_ENDINGS.items() for ending in endings.split()}
ARRAY_ENDINGS = tuple(ending for ending, form in FORMATS.items() if form.arrays)
PICKLE_ENDINGS = frozenset(ending for ending, form in FORMATS.items() if form.outline is _pickle)
_HEAD_BYTES = 1 << 14  # more than the header of any .npy file


def format_of(name: Any) -> Format | None:
    """By a field's name, also where it is compressed."""
    return FORMATS.get(extension(name.removesuffix(".gz") if isinstance(name, str) else name))


def worth_opening(name: Any, value: Any) -> bool:
    """In search of a sample's media."""
    ending = extension(name)
    starts = b"\x1f" if ending == "gz" else FORMATS[ending].lone if ending in FORMATS else b""
    return bool(starts) and (not isinstance(value, (bytes, FileSlice)) or value[:1] in starts)


def outline(name: Any, value: Any) -> Any:
    """A field's outline. Any other value, such as an encoded image or what is decoded already, stays as it is."""
    if not isinstance(value, (bytes, FileSlice)):
        return value
    if is_npy(value):
        return npy_outline(value)
    ending = extension(name)
    if ending == "gz":  # `.decode()` unpacks it, and leaves the name
        return _gz_outline(name[:-3], value) if value[:2] == b"\x1f\x8b" else outline(name[:-3], value)
    if ending not in FORMATS:
        return value
    try:
        return FORMATS[ending].outline(value)
    except (*NOT_THE_SAMPLE, Problem):
        raise
    except RecursionError:
        raise Problem(f"has a field {name!r} that is nested too deeply to read; flatten or remove it") from None
    except Exception as error:  # zipfile, pickle and the rest raise many kinds on damaged files
        raise unreadable(f".{ending} file", value[:16]) from error


def load_arrays(name: Any, value: Any) -> Any:
    """A field's tensor, or its dict or list of them, with the types as stored.

    The tensors may lie in the memory of the encoded bytes: copy them, as a collate does, before changing them.
    """
    return _loaded(outline(name, value)) if isinstance(value, (bytes, FileSlice)) else value


def check_arrays(name: Any, data: bytes) -> None:
    """Raises for a damaged file. What only unpickling could tell is left alone."""
    form = format_of(name)
    if form and form.outline is _pickle:
        return
    content = outline(name, data)
    if form is None or (form.arrays and form.loads):
        _loaded(content)
    # Loading views a zip's members in place, and leaves their checksums alone.
    if form and form.arrays and data[:4] == b"PK\3\4" and (member := Archive(data).zip.testzip()) is not None:
        raise Problem(f"has a damaged array, {member!r} in {name!r}; write it again or remove it")


def _loaded(value: Any) -> Any:
    if isinstance(value, LazyArray):
        return value.load()
    if isinstance(value, dict):
        return {name: _loaded(each) for name, each in value.items()}
    return type(value)(map(_loaded, value)) if type(value) in (list, tuple) else value


def unpacked(data: Encoded, most: int | None = None) -> bytes:
    """A `.gz` field's content, within the limit on a member's size; or only its first `most` bytes."""
    room, parts = most or limit("member_bytes") + 1, []
    try:
        with gzip.GzipFile(fileobj=as_file(data)) as file:
            while room and (part := file.read(min(room, 1 << 20))):
                parts.append(part)
                room -= len(part)
    except EOFError:
        raise Problem("has a .gz field that is cut short; write it again or remove it") from None
    except (gzip.BadGzipFile, zlib.error):
        raise unreadable(".gz file", data[:16]) from None
    if not (room or most):
        raise Problem(f"has a .gz field whose unpacked size in bytes is {past('member_bytes')}")
    return b"".join(parts)


def _gz_outline(name: str, data: Encoded) -> Any:
    """The formats whose header comes first are unpacked no further until their values are loaded."""
    whole = cache(lambda: outline(name, unpacked(data)))
    head = unpacked(data, _HEAD_BYTES)
    if is_npy(head):
        return LazyArray(npy_outline(head).shape, lambda: whole().load())
    if extension(name) == "safetensors" and (size := 8 + int.from_bytes(head[:8], "little")) < limit("header_bytes"):
        arrays = outline(name, unpacked(data, size)).items()
        return {key: LazyArray(each.shape, partial(_load, whole, key), is_tensor=True) for key, each in arrays}
    return whole()


def _load(arrays: Callable[[], Any], key: str) -> Any:
    return arrays()[key].load()
