"""Turns what users write for a set of shards into a list of them."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote, urlparse

from braceexpand import braceexpand

from ..core.errors import ShardError
from ..core.naming import shown
from .remote import file_system, forget_listings, located, retrying

Urls: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

INDEX_SUFFIX = ".wsidx"
_SHARD_NAME = re.compile(r"[^.].*\.(tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


def local_path(url: str) -> str | None:
    """The path that a URL names on this machine, if it names one."""
    url = located(url)
    if url.startswith("file:"):
        return unquote(urlparse(url).path)
    return None if url.startswith("pipe:") or re.match(r"[a-z][a-z0-9+]*://", url) else url


def expand(urls: Urls, options: Mapping[str, Any]) -> list[str]:
    """Expands lists, `::`, `${NAME}` (from WDS_NAME, as webdataset does), braces, globs and folders."""
    found: list[str] = []
    forget_listings()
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
    location, path = located(url), local_path(url)
    if path is not None:
        path = os.path.expanduser(path)
        if os.path.isdir(path):
            names = _in_folder(url, lambda pattern: glob.glob(os.path.join(glob.escape(path), pattern), recursive=True))
        elif not os.path.exists(path) and re.search(r"[*?\[]", path):
            names = glob.glob(path, recursive=True)
        else:
            return [url if url.startswith("file:") or location != url else path]
    elif location.startswith("pipe:"):
        return [url]
    elif "*" in (location.partition("?")[0] if location.startswith("http") else location):
        names = _matches(location, options)
    elif location.endswith("/") or _is_folder(location, options):
        names = _in_folder(url, lambda pattern: _matches(f"{location.rstrip('/')}/{pattern}", options))
    else:
        return [url]
    names = sorted(_as_typed(name, url, location) for name in names if not name.endswith(INDEX_SUFFIX))
    if not names:
        raise ShardError(f"no shards match {shown(url)}; check the path, or write some with `wds-stages write`")
    return names


def _matches(pattern: str, options: Mapping[str, Any]) -> list[str]:
    system = file_system(pattern, options)
    system.invalidate_cache()
    return [system.unstrip_protocol(name) for name in retrying(pattern, lambda: system.glob(pattern))]


def _in_folder(url: str, matches: Callable[[str], list[str]]) -> list[str]:
    """A folder's own shards or, for a dataset's root, those of the one folder under it that has any."""
    for pattern in ("*", "*/*", "*/*/*"):
        names = [name for name in matches(pattern) if _SHARD_NAME.match(name.rpartition("/")[2])]
        folders = sorted({"/".join(name.split("/")[-1 - pattern.count("/") : -1]) for name in names})
        if len(folders) > 1:  # they may be train/ and test/
            root = shown(url).rstrip("/")
            raise ShardError(
                f"no shards match {root}, but {len(folders)} folders in it have some ({', '.join(folders[:5])}); "
                f"name one, as in {root}/{'train' if 'train' in folders else folders[0]}, or all, "
                f"as in {root}/{pattern}.tar"
            )
        if names:
            break
    return names


def _as_typed(name: str, url: str, location: str) -> str:
    """Takes GOPEN_REWRITE back out of a listed name, since it is applied again when the shard is opened."""
    same = len(list(itertools.takewhile(bool, map(str.__eq__, url[::-1], location[::-1]))))
    typed = url[: len(url) - same] + name.removeprefix(location[: len(location) - same])
    return typed if url != location and located(typed) == name else name


def _is_folder(url: str, options: Mapping[str, Any]) -> bool:
    if url.startswith("http") or _SHARD_NAME.match(url.rpartition("/")[2]):
        return False
    return bool(retrying(url, lambda: file_system(url, options).isdir(url)))
