"""What `torch.save` writes, read without importing or calling anything that the file names.

The file describes its tensors in a pickle. Every name in that pickle is answered from the table here, with a
stand-in that only records a shape; `torch.load` would take several times as long, and read the values.
"""

from __future__ import annotations

import collections
import io
import pickle
from typing import Any, BinaryIO, NamedTuple, NoReturn

import torch

from ...core.errors import Problem, unreadable
from ...core.file_slice import Encoded, as_file
from .archive import Archive
from .lazy import LazyArray, flat_tensor

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
_TYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
# Before torch 1.6 a file was no zip. It began with three pickles: a magic number, a version, and the machine.
_LEGACY_PREAMBLE = 3
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def refuse_objects() -> NoReturn:
    raise Problem(
        "has a .pth file that only unpickling can load, which could run code; if you trust the shards, put "
        '.decode(wds.handle_extension("pth", wds.torch_loads)) before the stage'
    )


class Unknown(LazyArray):
    """Stands for any other object. Of a pickled NumPy array it keeps the shape."""

    __slots__ = ()

    def __new__(cls, *_: Any) -> Unknown:
        self = super().__new__(cls)
        LazyArray.__init__(self, (), refuse_objects)
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple) and len(state) == 5 and isinstance(state[1], tuple):
            LazyArray.__init__(self, tuple(map(int, state[1])), refuse_objects)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, values: Any) -> None:
        pass


class _Storage(NamedTuple):
    archive: Archive | None
    member: str
    dtype: torch.dtype


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> LazyArray:
    dtype = next((value for value in rest if isinstance(value, torch.dtype)), storage.dtype)

    def load() -> torch.Tensor:
        if storage.archive is None:
            refuse_objects()
        return flat_tensor(storage.archive.content(storage.member), dtype).as_strided(shape, strides, offset)

    return LazyArray(tuple(map(int, shape)), load, is_tensor=True)


class _Reader(pickle.Unpickler):
    def __init__(self, file: BinaryIO, archive: Archive | None = None, folder: str = "") -> None:
        super().__init__(file)
        self._archive, self._folder = archive, folder

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so functions are made afresh.
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return lambda *arguments: _tensor(*arguments)
        if module == "torch._utils" and name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.storage") and (name in _STORAGES or name in _TYPES):
            return _STORAGES.get(name) or _TYPES[name]
        if (module, name) in (("collections", "OrderedDict"), ("torch", "Size")):
            return collections.OrderedDict if name == "OrderedDict" else tuple
        return type("Unknown", (Unknown,), {"__slots__": ()})

    def persistent_load(self, pid: Any) -> _Storage:
        return _Storage(self._archive, f"{self._folder}/data/{pid[2]}", pid[1])


def pth_outline(data: Encoded) -> Any:
    if data[:2] != b"PK":
        if _LEGACY_MAGIC not in data[:32]:
            raise unreadable(".pth file", data[:16])
        file = as_file(data)
        return [_Reader(file).load() for _ in range(_LEGACY_PREAMBLE + 1)][-1]
    archive = Archive(data)
    folder = next(iter(archive.members)).partition("/")[0]
    return _Reader(io.BytesIO(archive.content(f"{folder}/data.pkl")), archive, folder).load()
