"""The samples in a folder of media files."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.errors import NOT_THE_SAMPLE, Problem, explain
from ..core.limits import limit, past
from ..media.kinds import BY_ENDING, NAMED, extension, probe
from ..storage.text import decode_text
from .layouts import METADATA, Listed, Reading, composed, listed_samples, readings
from .rows import as_json, caption_in, field_name
from .tars import Encoded, Written

_SIDECARS = {"txt": "txt", "caption": "txt", "json": "json"}


def key_for(name: str) -> str:
    """18 digits that follow from a sample's name alone, and so hold as files come and go. This must never change.

    They fit 64 bits and never begin with a zero, so a key survives a table that takes it for a number.

    >>> key_for("cats/1.jpg")
    '669481053745912928'
    """
    digest = hashlib.blake2b(composed(name).encode("utf-8", "surrogateescape"), digest_size=16).digest()
    return str(10**17 + int.from_bytes(digest, "little") % (9 * 10**17))


@dataclass(slots=True)
class SampleFiles:
    """A sample's files: those stored as they are, by field, and the caption and JSON that lie beside them."""

    name: str  # its media's path in the folder, or its arrays' stem, with what else tells it from other samples
    path: Path  # its media, or else its first array
    label: str | None  # the first subfolder
    files: dict[str, Path]
    sidecars: dict[str, Path]
    row: dict[str, Any] | None = None  # from a table of metadata

    def caption(self, encoding: str | None) -> str | None:
        path = self.sidecars.get("txt")
        return caption_in(self.row or {}) if path is None else decode_text(path.read_bytes(), path, encoding).strip()

    def metadata(self, encoding: str | None) -> dict[str, Any]:
        if (path := self.sidecars.get("json")) is None:
            return self.row or {}
        try:
            given = json.loads(decode_text(path.read_bytes(), path, encoding))
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not valid JSON ({error}); fix or remove it") from None
        return (self.row or {}) | (given if isinstance(given, dict) else {"data": given})


class Folder:
    """Its `sources`, in sorted order. Files that end in one of `fields` belong to the sample of their stem.

    Arrays belong to the media beside them. In a folder with no media at all, they are the samples.
    """

    most_in_shard = 5000

    def __init__(
        self, root: Path, fields: Collection[str], classes: Sequence[str] | None, encoding: str | None, written: Written
    ) -> None:
        self._root, self._encoding, self._written = root, encoding, written
        asked = {name.lower().lstrip(".") for name in fields} - set(_SIDECARS)
        self._fields = sorted(asked, key=lambda name: (-len(name), name))
        self.sources: list[SampleFiles] = []
        folders = list(walk(root))
        has_media = any(self._is_media(name) for _, names in folders for name in names)
        for parent, names in folders:
            self._add(parent, names, has_media)
        if has_media:
            self._add_metadata(
                [parent / name for parent, names in folders for name in names if name.lower() in METADATA]
            )
        labels = {source.label for source in self.sources if source.label is not None}
        if classes is None:
            # An empty folder has a number too, so that those of train/ and val/ agree.
            written.classes = sorted(parent.name for parent, _ in folders[1:] if labels and parent.parent == root)
        else:
            written.classes = list(classes)
        self._numbers = {composed(label): number for number, label in enumerate(written.classes)}
        if classes is not None and (twice := [name for name, count in Counter(classes).items() if count > 1]):
            raise ValueError(f"the classes name {twice[0]!r} twice; list each once")
        if unknown := sorted(label for label in labels if composed(label) not in self._numbers):
            raise ValueError(f"{root / unknown[0]} is not among the classes that were given; add it, or move it away")
        if classes is not None and not labels:
            raise ValueError(f"{root} has no samples in subfolders, which the classes would number; leave those out")

    @contextlib.contextmanager
    def ready(self, scratch: Path) -> Iterator[int]:
        """Gives the number of samples."""
        if not self.sources:
            raise ValueError(
                f"{self._root} holds no images, audio or video, and no arrays, JSON Lines or Parquet; "
                f"the known endings are {', '.join(NAMED)}"
            )
        for name in self._fields:
            if not any(name in source.files for source in self.sources):
                raise ValueError(f"no sample in {self._root} has a file NAME.{name} beside it; correct --fields")
        owners: dict[str, SampleFiles] = {}
        for source in self.sources:
            if (other := owners.setdefault(key_for(source.name), source)) is not source:
                raise ValueError(f"{other.path} and {source.path} would have one key; rename one of them")
        yield len(self.sources)

    def sample(self, number: int) -> Encoded | None:
        """None for one that cannot be read, which is noted."""
        source, fields = self.sources[number], {}
        size: dict[str, float] = {}
        try:
            for name, path in source.files.items():
                fields[name] = read_file(path)
                if path == source.path and name in BY_ENDING:
                    size = BY_ENDING[name].metadata(probe(name, fields[name], "any"))
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            self._written.skipped.append(f"{path} {explain(error, 'cannot be read')}")
            return None
        ours = {"source": source.path.relative_to(self._root).as_posix()}
        ours |= {"label": source.label} if source.label else {}
        fields["json"] = as_json(ours | source.metadata(self._encoding) | size)
        if (caption := source.caption(self._encoding)) is not None:
            fields["txt"] = caption.encode()
        if source.label is not None:
            fields["cls"] = str(self._numbers[composed(source.label)]).encode()
        return key_for(source.name), fields

    def _asked(self, name: str) -> str | None:
        """The one of `fields` that this file is."""
        return next((field for field in self._fields if name.lower().endswith(f".{field}")), None)

    def _is_media(self, name: str) -> bool:
        return "." in name and extension(name) in BY_ENDING and not self._readings(name)

    def _readings(self, name: str) -> list[Reading]:
        return [Reading(composed(name[: -len(asked) - 1]), asked)] if (asked := self._asked(name)) else readings(name)

    def _add(self, parent: Path, names: list[str], has_media: bool) -> None:
        """Adds the samples of one folder."""
        inside = parent.relative_to(self._root)
        label, media = next(iter(inside.parts), None), [name for name in names if self._is_media(name)]
        # Both photo.txt and photo.jpg.txt are in use; the second is the more exact.
        owners = {stem for name in media for stem in (_stem(name), composed(name))}
        files: dict[str, dict[str, dict[str, str]]] = {}  # by stem, window and field
        sidecars: dict[str, dict[str, str]] = {}
        for name in names:
            if found := self._readings(name):
                stem, field, window = next((reading for reading in found if reading.stem in owners), found[-1])
                if (other := files.setdefault(stem, {}).setdefault(window, {}).setdefault(field, name)) != name:
                    raise ValueError(f"{parent / other} and {name} would both be the field {field}; remove one")
            elif "." in name and extension(name) in _SIDECARS:
                sidecars.setdefault(_stem(name), {})[_SIDECARS[extension(name)]] = name  # .txt sorts after .caption

        def samples(name: str, stems: tuple[str, ...], own: dict[str, Path]) -> Iterator[SampleFiles]:
            """One for each window that was cached, if any was."""
            beside = {field: parent / name for stem in stems for field, name in sidecars.get(stem, {}).items()}
            for window in sorted({window for stem in stems for window in files.get(stem, {}) if window}) or [""]:
                tables = [files.get(stem, {}).get(each, {}) for each in (window, "") for stem in stems]
                paths = own | {field: parent / name for table in tables for field, name in table.items()}
                path = next(iter(paths.values()))
                yield SampleFiles(posixpath.join(*inside.parts, name, window).rstrip("/"), path, label, paths, beside)

        added: list[SampleFiles] = []
        for name in media:
            added += samples(name, (_stem(name), composed(name)), {extension(name): parent / name})
            if _stem(_stem(name)) in owners:
                self._written.like_fields.append(parent / name)
        for stem, windows in () if has_media else files.items():
            if any(extension(field) not in BY_ENDING or field in self._fields for w in windows.values() for field in w):
                added += samples(stem, (stem,), {})
        used = {path.name for source in added for path in (*source.files.values(), *source.sidecars.values())}
        self.sources += added
        self._written.shared_stems += len(media) - len(set(map(_stem, media)))
        self._written.unused += [parent / name for name in names if name not in used]

    def _add_metadata(self, tables: Sequence[Path]) -> None:
        """Each row is a sample, in place of the files that it names."""
        by_path: dict[str, list[SampleFiles]] = {}
        for source in self.sources if tables else ():
            by_path.setdefault(composed(source.path.relative_to(self._root).as_posix()), []).append(source)
        named, added, counts = set[str](), list[SampleFiles](), Counter[str]()
        for table in tables:
            rows, folder = list(listed_samples(table, self._encoding)), table.parent.relative_to(self._root).as_posix()
            found, skipped = len(added), len(self._written.skipped)
            for row in rows:
                paths = [composed(posixpath.normpath(posixpath.join(folder, path))) for _, path in row.files]
                if lacking := [repr(path) for path in paths if path not in by_path] or ["no file"] * (not paths):
                    self._written.skipped.append(f"{row.place} names {lacking[0]}, and {self._root} has no such media")
                    continue
                named.update(paths)
                for source in _of_row(row, paths, by_path):
                    counts[source.name] += 1  # an image may have several captions
                    added.append(
                        replace(source, name=source.name + f"//{counts[source.name]}" * (counts[source.name] > 1))
                    )
            if rows and len(added) == found:
                raise ValueError(f"{self._written.skipped[skipped]}; give each row its file's path from {table.parent}")
            if rows:
                self._written.unused.remove(table)
        if added:
            self.sources = added + [source for path, own in by_path.items() if path not in named for source in own]
            self._written.unlisted = [source.path for source in self.sources[len(added) :]]


def _of_row(row: Listed, paths: Sequence[str], by_path: Mapping[str, list[SampleFiles]]) -> Iterator[SampleFiles]:
    others = {
        f"{field_name(name)}.{extension(path)}": by_path[path][0].path
        for (name, _), path in zip(row.files[1:], paths[1:])
    }
    for first in by_path[paths[0]]:
        yield replace(first, name="//".join([first.name, *paths[1:]]), files=first.files | others, row=row.values)


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder and its files, sorted. Links are followed, and hidden files and folders are passed over."""
    visited = set()

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        yield Path(parent), sorted(name for name in names if name[0] != ".")


def _stem(name: str) -> str:
    return composed(name.rpartition(".")[0])


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise Problem("is a broken link, or no regular file")
    if path.stat().st_size > limit("member_bytes"):
        raise Problem(f"has a size in bytes {past('member_bytes')}")
    return path.read_bytes()
