"""Lets `wds.WebDataset` open s3://, for which webdataset has no opener, so this only turns an error into data."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, BinaryIO

_GOPEN = "webdataset.gopen"


def open_remote(url: str, mode: str = "rb", *_: Any, **__: Any) -> BinaryIO:
    from .remote import RemoteFile
    from .shard import block_reader

    if mode != "rb":
        raise ValueError(f"cannot write to {url}; write locally and upload, or use a pipe: URL")
    return block_reader(RemoteFile(url, {}).blocks())


def teach_webdataset() -> None:
    """Now if it has been imported, and otherwise when it is: importing it here would import torch."""
    if _GOPEN in sys.modules:
        sys.modules[_GOPEN].gopen_schemes.setdefault("s3", open_remote)
    else:
        sys.meta_path.insert(0, _OnImport())


class _OnImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _GOPEN:
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        execute = spec.loader.exec_module

        def executed(module: ModuleType) -> None:
            execute(module)
            teach_webdataset()

        spec.loader.exec_module = executed
        return spec  # type: ignore[no-any-return]
