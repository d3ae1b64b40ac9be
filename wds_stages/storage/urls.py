"""Turns what users write for a set of shards into a list of them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote, urlparse

from braceexpand import braceexpand

from ..core.errors import ShardError
from ..core.naming import shown
from .remote import file_system, retrying

Urls: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

INDEX_SUFFIX = ".wsidx"
_SHARD_NAME = re.compile(r"[^.].*\.(tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


def local_path(url: str) -> str | None:
    """The path that a URL names on this machine, if it names one."""
    if url.startswith("file:"):
        return unquote(urlparse(url).path)
    return None if url.startswith("pipe:") or re.match(r"[a-z][a-z0-9+]*://", url) else url


def expand(urls: Urls, options: Mapping[str, Any]) -> list[str]:
    """Expands lists, `::`, `${NAME}` (from WDS_NAME, as webdataset does), braces, globs and folders."""
    found: list[str] = []
    for item in [urls] if isinstance(urls, (str, os.PathLike)) else urls:
        if not isinstance(item, (str, os.PathLike)):
            raise TypeError(f"a shard is a path or URL, not {item!r}")
        text = os.fspath(item)
        if os.path.isfile(text):
            found.append(text)
            continue
        for part in re.split(r"::(?![^\[]*\])", text):
            part = re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(f"WDS_{name[1]}", name[0]), part)
            for url in braceexpand(part, escape=False):
                found += _listed(url, options)
    if not found:
        raise ShardError("no shards were given; pass a path, a brace pattern, a glob, a folder or a URL")
    return found


def _listed(url: str, options: Mapping[str, Any]) -> list[str]:
    path = local_path(url)
    if path is not None:
        path = os.path.expanduser(path)
        if os.path.isdir(path):
            names = [os.path.join(path, name) for name in os.listdir(path) if _SHARD_NAME.match(name)]
        elif not os.path.exists(path) and re.search(r"[*?\[]", path):
            names = glob.glob(path, recursive=True)
        else:
            return [url if url.startswith("file:") else path]
    elif url.startswith("pipe:"):
        return [url]
    elif "*" in shown(url) or url.endswith("/") or _is_folder(url, options):
        system, pattern = file_system(url, options), url if "*" in url else url.rstrip("/") + "/*"
        system.invalidate_cache()
        names = [system.unstrip_protocol(name) for name in retrying(url, lambda: system.glob(pattern))]
        names = [name for name in names if "*" in url or _SHARD_NAME.match(name.rpartition("/")[2])]
    else:
        return [url]
    names = sorted(name for name in names if not name.endswith(INDEX_SUFFIX))
    if not names:
        raise ShardError(f"no shards match {shown(url)}; check the path, or write some with `wds-stages write`")
    return names


def _is_folder(url: str, options: Mapping[str, Any]) -> bool:
    if url.startswith("http") or _SHARD_NAME.match(url.rpartition("/")[2]):
        return False
    return bool(retrying(url, lambda: file_system(url, options).isdir(url)))
