"""The files that hold arrays, numbers or text, by their ending.

A file's outline is what webdataset's `.decode()` makes of it, with a `LazyArray` for each array. So a stored
field and a decoded one are measured by the same code, and only headers are read.
"""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
from webdataset import autodecode, tenbin

from ...core.errors import NOT_THE_SAMPLE, Problem, unreadable
from ...core.file_slice import Encoded, FileSlice, as_file
from ...core.limits import limit, past
from ..kind import extension
from .archive import Archive
from .lazy import LazyArray, shared_tensor
from .npy import is_npy, npy_outline, npz_outline
from .pth import pth_outline
from .safetensors import safetensors_outline


def _ten(data: Encoded) -> list[LazyArray]:
    arrays = tenbin.decode_buffer(memoryview(data[:]))
    return [LazyArray(array.shape, partial(shared_tensor, np.asarray(array))) for array in arrays]


def _pickle(data: Encoded) -> NoReturn:
    raise Problem(
        "has its size in a pickle, which is never opened to measure, as that could run code; pass size= as a "
        'path into JSON ("json.length") or as a function'
    )


def _as_webdataset(ending: str) -> Callable[[Encoded], Any]:
    return lambda data: autodecode.decoders[ending](data[:])


OUTLINES: dict[str, Callable[[Encoded], Any]] = {
    "npy": npy_outline,
    "npz": npz_outline,
    "safetensors": safetensors_outline,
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
_HEAD_BYTES = 1 << 14  # more than the header of any .npy file
PICKLE_ENDINGS = frozenset(ending for ending, read in OUTLINES.items() if read is _pickle)


def worth_opening(name: Any, value: Any) -> bool:
    starts = _ONE_ARRAY.get(extension(name))
    return starts is not None and (not isinstance(value, (bytes, FileSlice)) or value[:1] in starts)


def outline(name: Any, value: Any) -> Any:
    """A field's outline. Any other value, such as an encoded picture or what is decoded already, stays as it is."""
    if not isinstance(value, (bytes, FileSlice)):
        return value
    if is_npy(value):
        return npy_outline(value)
    ending = extension(name)
    if ending == "gz":  # `.decode()` unpacks it, and leaves the name
        return _gz_outline(name[:-3], value) if value[:2] == b"\x1f\x8b" else outline(name[:-3], value)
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
    return _loaded(outline(name, value)) if isinstance(value, (bytes, FileSlice)) else value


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
