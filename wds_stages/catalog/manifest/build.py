"""Makes a manifest, from earlier ones where they still hold and from the shards' indexes elsewhere."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from ...core.errors import OutageError, ShardError
from ...core.naming import shown
from ...storage import arrayfile
from ...storage.files import cache_home, digest, written_whole
from ...storage.local import edge_sum
from ...storage.parallel import Background
from ...storage.remote import CONNECTIONS, RemoteFile, file_system
from ...storage.shard import Shard
from ...storage.urls import INDEX_SUFFIX, local_path
from ..columns import KEYS, Column, Computed, read_column
from ..tar.index import ShardIndex
from ..tar.index_store import IndexStore
from ..tar.indexing import Entry, Indexed, index_shards
from .file import Listed, Manifest
from .places import SUFFIX, is_manifest, relative
from .writer import Writer

_ROWS_AT_ONCE = 1 << 20


@dataclass
class Built:
    url: str
    shards: int = 0
    samples: int = 0
    reused: int = 0  # shards whose rows came from an earlier manifest
    errors: Sequence[str] = ()
    indexed: Sequence[Indexed] = ()  # the other shards


def build_manifest(
    urls: Sequence[str],
    target: str,
    store: IndexStore,
    columns: Sequence[Column],
    *,
    part: slice | None = None,
    workers: int | None = None,
) -> Built:
    """Lists `urls`, among which a manifest stands for its shards. Columns of earlier manifests are kept.

    With `part`, only those shards are listed, in a file beside `target`, which a later call without it merges.
    """
    target = os.path.expanduser(target)
    if not is_manifest(target) or target.startswith(("http://", "https://")):
        raise ValueError(f"a manifest is a path or a bucket's URL that ends in {SUFFIX}, not {shown(target)}")
    given = {url: Manifest(url, store.options) for url in urls if is_manifest(url)}
    urls, beside = _with_listed(urls, given, target), _existing(target, store.options)
    parts = [url for url in beside if url != target]
    earlier = [*given.values(), *_readable([target] * (target in beside), store.options)]
    if part is None:
        earlier += _readable(parts, store.options)
    else:
        urls, target = urls[part], f"{target}.part-{part.start}-of-{part.step}"
        if not urls:
            return Built(target)
    asked = [KEYS, *columns, *(column for manifest in earlier for column in manifest.columns)]
    first = {each.id: each for each in reversed(asked) if each.part is None}  # which has the function
    columns = [first[id] for id in dict.fromkeys(each.id for each in asked)]
    paths = [relative(url, target) for url in urls]
    todo = dict(zip(paths, urls))
    reusable = [(manifest, _take_unchanged(manifest, todo, target, columns)) for manifest in earlier]
    with Background(CONNECTIONS) as pool:
        versions = list(pool.map(lambda url: _version(Shard(url, store.options)), todo.values()))
    # The indexes are also what a stopped build goes on from.
    found = index_shards(list(todo.values()), store, columns, workers=workers, read=False)
    faults = {path: (indexed.entry, indexed.errors) for path, indexed in zip(todo, found)}
    columns = [each for column in columns for each in _with_parts(column, earlier, found)]
    folder = Path(local_path(target) or cache_home() / "manifest").absolute().parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as spill:
        writer, reused = Writer(columns, spill), sum(len(same) for _, same in reusable)
        for manifest, same in reusable:
            _copy(manifest, same, columns, writer)
        _gather(list(zip(todo, versions, found)), columns, writer)
        listed, errors = _listing(paths, writer, faults)
        if not listed:
            raise ShardError(f"none of the {len(paths)} shards can be read; the first: {errors[0][1]}")
        if part is None and (blank := writer.blank_fields()):
            warnings.warn(f"no sample has a value for {', '.join(blank)}; check the spelling", stacklevel=1)
        if local_path(target) is None and store.index_dir is None:
            _upload_indexes([entry for entry, _ in faults.values() if entry], store.options)
        with _stored_whole(target, folder, store.options) as file:
            samples = writer.write(file, listed, errors)
    for url in parts if part is None else ():
        _remove(url, store.options)
    return Built(target, len(listed), samples, reused, [text for _, text in errors], found)


def _with_listed(urls: Sequence[str], given: Mapping[str, Manifest], target: str) -> list[str]:
    """Each manifest's shards in its place, but for those that are named already, as by the glob "shards/*"."""
    named, found = {relative(url, target) for url in urls if url not in given}, []
    for url in urls:
        listed = given[url].shard_urls() if url in given else []
        found += [each for each in listed if relative(each, target) not in named] if url in given else [url]
        named.update(relative(each, target) for each in listed)
    return found


def _take_unchanged(manifest: Manifest, todo: dict[str, str], target: str, columns: Sequence[Column]) -> dict[int, str]:
    """Takes out of `todo` the shards that have not changed since `manifest` was made, and gives their paths."""
    if not all(map(manifest.holds, columns)):
        return {}
    paths = {number: relative(manifest.shard_url(number), target) for number in manifest.stored_shards().tolist()}
    wanted = [number for number, path in paths.items() if path in todo]
    with Background(CONNECTIONS) as pool:
        versions = list(pool.map(lambda number: _version(Shard(todo[paths[number]], manifest.options)), wanted))
    same = [number for number, version in zip(wanted, versions) if version == manifest.listed(number).version]
    return {number: paths[number] for number in same if todo.pop(paths[number], None)}


def _with_parts(column: Column, earlier: Sequence[Manifest], found: Sequence[Indexed]) -> list[Column]:
    """A computed column is listed for its problems, and then once for each name in its records."""
    if not isinstance(column, Computed):
        return [column]
    names = [name for manifest in earlier for name in manifest.names_in(column)]
    names += [name for indexed in found if indexed.entry for name in indexed.entry.records[column.id]]
    return [column, *(replace(column, part=name) for name in dict.fromkeys(names))]


def _copy(manifest: Manifest, paths: Mapping[int, str], columns: Sequence[Column], writer: Writer) -> None:
    if not len(same := np.array(list(paths), np.int64)):
        return
    writer.note_fields(manifest.fields, manifest.always)
    groups = np.split(same, np.flatnonzero(np.diff(manifest.counts[same].cumsum() // _ROWS_AT_ONCE)) + 1)
    for numbers in tqdm(groups, desc="copying", unit="M samples", delay=1):
        shards = [manifest.listed(number)._replace(path=paths[number]) for number in numbers.tolist()]
        writer.add(shards, manifest.read(numbers, columns))


def _version(shard: Shard) -> str | None:
    try:
        return digest(shard.stamp())
    except OutageError:
        raise
    except ShardError:
        return None


def _gather(shards: Sequence[tuple[str, str | None, Indexed]], columns: Sequence[Column], writer: Writer) -> None:
    """Adds shards from their indexes, given each one's path and version."""
    for path, version, indexed in tqdm(shards, desc="gathering", unit="shard", delay=1):
        if (entry := indexed.entry) is not None:
            index = ShardIndex(*arrayfile.load(entry.index_path, verify=False))
            version = "" if indexed.errors else version or ""  # a damaged shard is looked at again each time
            fields, members = index.meta["fields"], np.bincount(index.arrays["fields"])
            if entry.samples:
                writer.note_fields(fields, [name for name, count in zip(fields, members) if count == entry.samples])
            shard = Listed(path, entry.samples, entry.content, entry.fingerprint, entry.plain, version)
            writer.add([shard], [read_column(index, column) for column in columns])


def _listing(
    paths: Sequence[str], writer: Writer, faults: Mapping[str, tuple[Any, list[ShardError]]]
) -> tuple[list[str], list[tuple[int, str]]]:
    """The shards that could be read, and each error with the number of shards that are listed up to it."""
    listed, errors = [], []
    for path in paths:
        listed += [path] * (path in writer)
        errors += [(len(listed), str(error)) for error in faults.get(path, (None, []))[1]]
    return listed, errors


def _existing(target: str, options: Mapping[str, Any]) -> list[str]:
    """The target, if it is there, and its parts."""
    if (path := local_path(target)) is not None:
        names = glob.glob(glob.escape(path) + "*")
    else:
        system = file_system(target, options)
        system.invalidate_cache()
        names = system.glob(target + "*")
    own = re.escape(os.path.basename(path or target))
    found = (re.fullmatch(own + r"(|\.part-\d+-of-\d+)", os.path.basename(name)) for name in sorted(names))
    return [target + each[1] for each in found if each]


def _readable(urls: Sequence[str], options: Mapping[str, Any]) -> Iterator[Manifest]:
    for url in urls:
        try:
            yield Manifest(url, options)
        except OutageError:
            raise
        except ShardError as error:
            warnings.warn(f"its shards are read again, since {error}", stacklevel=1)


def _upload_indexes(entries: Sequence[Entry], options: Mapping[str, Any]) -> None:
    """Or each machine that trains would have to download a whole shard before it could read a part of it."""

    def upload(entry: Entry) -> None:
        index = ShardIndex(*arrayfile.load(entry.index_path, verify=False))
        # A version is one server's own. Another machine tells by the shard's ends that the index is for it.
        edges = edge_sum(RemoteFile(entry.url, options).read, entry.stamp["size"])
        with tempfile.TemporaryDirectory() as folder:
            meta = index.meta | {"stamp": entry.stamp | {"edges": edges}}
            ShardIndex(meta, index.arrays).save(copy := Path(folder) / "index")
            file_system(entry.url, options).put_file(str(copy), entry.url + INDEX_SUFFIX)

    try:
        with Background(CONNECTIONS) as pool:
            uploads = pool.map(upload, [entry for entry in entries if not entry.url.startswith("http")])
            list(tqdm(uploads, total=len(entries), desc="uploading", unit="index", delay=1))
    except OSError as error:
        warnings.warn(
            f"the indexes cannot be put beside their shards ({error}), so each machine will make its own; "
            "to spare that, pass --index-dir on a shared disk, and the same index_dir= when you train",
            stacklevel=1,
        )


@contextlib.contextmanager
def _stored_whole(url: str, folder: Path, options: Mapping[str, Any]) -> Iterator[BinaryIO]:
    if (path := local_path(url)) is not None:
        with written_whole(Path(path)) as file:
            yield file
        return
    with tempfile.NamedTemporaryFile(dir=folder) as copy:
        yield copy.file  # type: ignore[misc]
        copy.flush()
        file_system(url, options).put_file(copy.name, url)  # an object appears only once it is complete


def _remove(url: str, options: Mapping[str, Any]) -> None:
    with contextlib.suppress(OSError):
        if (path := local_path(url)) is not None:
            os.unlink(path)
        else:
            file_system(url, options).rm_file(url)
