"""Turns what users write for a set of shards into a list of them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote, urlparse

from braceexpand import braceexpand

from ..core.errors import OutageError, ShardError
from ..core.naming import shown
from .remote import RemoteFile, file_system, forget_listings, located, matching, retrying, with_start_of
from .splits import Groups, energon_splits, refuse_several
from .swap import INDEX_SUFFIX as INDEX_SUFFIX
from .swap import refuse_unfinished

Urls: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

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
    refuse_unfinished(filter(None, map(local_path, found)), {})
    return found


def _listed(url: str, options: Mapping[str, Any]) -> list[str]:
    location, path = located(url), local_path(url)
    if path is not None:
        path = os.path.expanduser(path)
        if os.path.isdir(path):
            names = _in_folder(url, lambda pattern: glob.glob(os.path.join(glob.escape(path), pattern)), options)
        elif not os.path.exists(path) and re.search(r"[*?\[]", path):
            names = glob.glob(path, recursive=True)
        else:
            return [url if url.startswith("file:") or location != url else path]
    elif location.startswith("pipe:"):
        return [url]
    elif "*" in (location.partition("?")[0] if location.startswith("http") else location):
        names = matching(location, options)
    elif location.endswith("/") or _is_folder(location, options):
        names = _in_folder(url, lambda pattern: matching(f"{location.rstrip('/')}/{pattern}", options), options)
    else:
        return [url]
    names = sorted(_as_typed(name, url, location) for name in names if not name.endswith(INDEX_SUFFIX))
    if not names:
        raise ShardError(f"no shards match {shown(url)}; check the path, or write some with `wds-stages write`")
    return names


def _in_folder(url: str, matches: Callable[[str], list[str]], options: Mapping[str, Any]) -> list[str]:
    """A folder's own shards or, for a dataset's root, those of the one folder under it that has any."""
    for pattern in ("*", "*/*", "*/*/*"):
        listed = sorted(matches(pattern))
        names = [name for name in listed if _SHARD_NAME.match(name.rpartition("/")[2])]
        folders = sorted({"/".join(name.split("/")[-1 - pattern.count("/") : -1]) for name in names})
        if len(folders) > 1:  # they may be train/ and test/
            root = shown(url).rstrip("/")
            raise ShardError(
                f"no shards match {root}, but {len(folders)} folders in it have some ({', '.join(folders[:5])}); "
                f"name one, as in {root}/{'train' if 'train' in folders else folders[0]}, or all, "
                f"as in {root}/{pattern}.tar"
            )
        if names:
            inside = ["/".join(name.split("/")[-1 - pattern.count("/") :]) for name in names]
            beside = [name.rpartition("/")[2] for name in listed]
            energon = _energon(names[0].removesuffix(f"/{inside[0]}"), inside, options)
            refuse_several(shown(url).rstrip("/"), inside, beside, energon)
            break
    return names


def _energon(root: str, shards: list[str], options: Mapping[str, Any]) -> Groups | None:
    """Its list of splits lies in a dataset's root, which may be above a local folder of shards."""
    read, own = partial(_contents, options=options), local_path(root)
    for top in [] if own is None else [path := Path(own).absolute(), *path.parents[:2]]:
        below = [(path / shard).relative_to(top).as_posix() for shard in shards]
        if (groups := energon_splits(str(top), below, read)) is not None:
            back = dict(zip(below, shards))
            return {name: [back[shard] for shard in group] for name, group in groups.items()}
    return energon_splits(root, shards, read) if own is None else None


def _contents(url: str, options: Mapping[str, Any]) -> bytes | None:
    try:
        return RemoteFile(url, options).whole() if (path := local_path(url)) is None else Path(path).read_bytes()
    except OutageError:
        raise
    except (ShardError, OSError):
        return None


def _as_typed(name: str, url: str, location: str) -> str:
    """Takes GOPEN_REWRITE back out of a listed name, since it is applied again when the shard is opened."""
    typed = with_start_of(url, location, name)
    return typed if url != location and located(typed) == name else name


def _is_folder(url: str, options: Mapping[str, Any]) -> bool:
    if url.startswith("http") or _SHARD_NAME.match(url.rpartition("/")[2]):
        return False
    return bool(retrying(url, lambda: file_system(url, options).isdir(url)))
