"""Lets `wds.WebDataset` open s3://, for which webdataset has no opener, so this only turns an error into data."""

from __future__ import annotations

from typing import Any, BinaryIO

from webdataset.gopen import gopen_schemes


def open_remote(url: str, mode: str = "rb", *_: Any, **__: Any) -> BinaryIO:
    from .remote import RemoteFile
    from .shard import block_reader

    if mode != "rb":
        raise ValueError(f"cannot write to {url}; write locally and upload, or use a pipe: URL")
    return block_reader(RemoteFile(url, {}).blocks())


def teach_webdataset() -> None:
    gopen_schemes.setdefault("s3", open_remote)
