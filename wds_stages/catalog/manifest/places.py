"""Where a manifest lies, and its shards as seen from there."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from urllib.parse import quote

from ...core.naming import shown, unsigned
from ...storage.urls import local_path

SUFFIX = ".wsset"
_HOST = re.compile(r"[a-z][a-z0-9+]*://[^/]*")
# Some schemes are read through a shell, which a name in a file must not be able to command.
_PLAIN_URL = re.compile(r"[^'\"`$\\\n]*")


def is_manifest(url: str) -> bool:
    return not url.startswith("pipe:") and _split(url)[1].lower().endswith(SUFFIX)


def lone_manifest(urls: Sequence[str]) -> str | None:
    """The manifest, if that is what a user named in place of shards."""
    found = [url for url in urls if is_manifest(url)]
    if found and len(urls) > 1:
        raise ValueError(
            f"manifest {shown(found[0])} must stand alone, not among {len(urls) - 1} more files; make one of them all "
            "with `wds-stages index A.wsset B.wsset --manifest ALL.wsset`, or use ws.mix"
        )
    return found[0] if found else None


def relative(shard: str, manifest: str) -> str:
    """The name under which a manifest lists a shard: a relative path, or a URL if it lies on another host."""
    (host, path, query), (own_host, own_path, _) = _split(shard), _split(manifest)
    if shard.startswith("pipe:") or query or unsigned(shard) != shard:
        raise ValueError(
            f"a manifest holds no commands, passwords or queries, so it cannot list {shown(shard)}; "
            "name the shard by its path, or by a plain URL"
        )
    if host == own_host:
        name = posixpath.relpath(path, folder := posixpath.dirname(own_path))
        if not host and name.startswith("../"):  # which leads elsewhere from a link than from its target
            real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            name = posixpath.relpath(real, os.path.realpath(folder))
        return "./" * (":" in name) + name
    if not host:
        raise ValueError(f"{shown(manifest)} cannot list the local shard {shard}; write it beside them and upload both")
    return shard


def resolve(name: str, manifest: str) -> str:
    """The URL of a listed shard. A manifest's query, such as a token for its folder, goes to its shards too."""
    host, path, query = _split(manifest)
    if _HOST.match(name):
        if not _PLAIN_URL.fullmatch(name):
            raise ValueError(f"manifest {shown(manifest)} lists a URL with quotes or a $ in it, {name!r}; rename it")
        return name
    if host.startswith("http"):
        name = quote(name)
    folder = posixpath.dirname(path)
    folder = os.path.realpath(folder) if not host and name.startswith(("../", "./../")) else folder
    return host + posixpath.normpath(posixpath.join(folder, name)) + query


def origin(manifest: str, name: str) -> str:
    """What a manifest's shards are relative to, given one's name. For a link, that is the link if the shards lie
    beside it, as in the Hub's cache, and else its target."""
    if not os.path.islink(manifest) or os.path.exists(resolve(name, manifest)):
        return manifest
    return os.path.realpath(manifest)


def with_ending(url: str, ending: str) -> str:
    host, path, query = _split(url)
    return host + path + ending + query


def _split(url: str) -> tuple[str, str, str]:
    """The scheme with the host, the absolute path and the query. A local file has only the path."""
    found = _HOST.match(url)
    if found is None or local_path(url) is not None:
        return "", os.path.abspath(local_path(url) or url), ""
    path, mark, query = url[found.end() :].partition("?") if url.startswith("http") else (url[found.end() :], "", "")
    return found[0], path, mark + query
