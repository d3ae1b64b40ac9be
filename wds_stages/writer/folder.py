"""The samples in a folder of media files."""

from __future__ import annotations

import contextlib
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import NOT_THE_SAMPLE, Problem, explain
from ..core.limits import limit, past
from ..media.kinds import ARRAY, BY_ENDING, extension, probe
from ..storage.text import decode_text
from .tars import Encoded, Written

_SIDECARS = {"txt": "txt", "caption": "txt", "json": "json"}
_ARRAYS = ARRAY.endings
_ARRAY = rf"(?:{'|'.join(_ARRAYS)})"
# The ways to read an array's name as a stem and a field. kohya's sd-scripts caches a.png as
# a_0640x0480_sdxl.npz, and its caption as a_te_outputs.npz or a_flux_te.npz.
_ARRAY_NAMES = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        rf"(.+)\.({_ARRAY})",
        r"(.+)_\d{4,}x\d{4,}_([a-z]\w*\.npz)",
        r"(.+)_((?:te_outputs|[a-z0-9]+_te)\.npz)",
        rf"(.+)\.([a-z]\w*\.{_ARRAY})",
    )
]


@dataclass(slots=True)
class SampleFiles:
    """A sample's files: those stored as they are, by field, and the caption and JSON that lie beside them."""

    path: Path  # its media, or else its first array
    label: str | None  # the first subfolder
    files: dict[str, Path]
    sidecars: dict[str, Path]

    def caption(self, encoding: str | None) -> str | None:
        path = self.sidecars.get("txt")
        return None if path is None else decode_text(path.read_bytes(), path, encoding).strip()

    def metadata(self, encoding: str | None) -> dict[str, Any]:
        if (path := self.sidecars.get("json")) is None:
            return {}
        try:
            given = json.loads(decode_text(path.read_bytes(), path, encoding))
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not valid JSON ({error}); mend or remove it") from None
        return given if isinstance(given, dict) else {"data": given}


class Folder:
    """Its `sources`, in sorted order. Files that end in one of `fields` belong to the sample of their stem.

    Arrays belong to the media beside them. In a folder with no media at all, they are the samples.
    """

    most_in_shard = 5000

    def __init__(self, root: Path, fields: Collection[str], encoding: str | None, written: Written) -> None:
        self._root, self._encoding, self._written = root, encoding, written
        asked = {name.lower().lstrip(".") for name in fields} - set(_SIDECARS)
        self._fields = sorted(asked, key=lambda name: (-len(name), name))
        self.sources: list[SampleFiles] = []
        folders = list(walk(root))
        has_media = any(self._is_media(name) for _, names in folders for name in names)
        for parent, names in folders:
            self._add(parent, names, has_media)
        written.classes = sorted({source.label for source in self.sources if source.label is not None})
        self._numbers = {label: number for number, label in enumerate(written.classes)}

    @contextlib.contextmanager
    def ready(self, scratch: Path) -> Iterator[int]:
        """Gives the number of samples."""
        if not self.sources:
            raise ValueError(
                f"{self._root} holds no images, audio or video, and no arrays, JSON Lines or Parquet; "
                f"the known endings are {', '.join([*BY_ENDING, *_ARRAYS])}"
            )
        for name in self._fields:
            if not any(name in source.files for source in self.sources):
                raise ValueError(f"no sample in {self._root} has a file NAME.{name} beside it; correct --fields")
        yield len(self.sources)

    def sample(self, number: int) -> Encoded | None:
        """None for one that cannot be read, which is noted."""
        source, fields = self.sources[number], {}
        size: dict[str, float] = {}
        try:
            for name, path in source.files.items():
                fields[name] = _read(path)
                if path == source.path and name in BY_ENDING:
                    size = BY_ENDING[name].metadata(probe(name, fields[name], "any"))
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            self._written.skipped.append(f"{path} {explain(error, 'cannot be read')}")
            return None
        ours = {"source": source.path.relative_to(self._root).as_posix()}
        ours |= {"label": source.label} if source.label else {}
        fields["json"] = json.dumps(ours | source.metadata(self._encoding) | size).encode()
        if (caption := source.caption(self._encoding)) is not None:
            fields["txt"] = caption.encode()
        if source.label is not None:
            fields["cls"] = str(self._numbers[source.label]).encode()
        return None, fields

    def _asked(self, name: str) -> str | None:
        """The one of `fields` that this file is."""
        return next((field for field in self._fields if name.lower().endswith(f".{field}")), None)

    def _is_media(self, name: str) -> bool:
        return "." in name and extension(name) in BY_ENDING and self._asked(name) is None

    def _readings(self, name: str) -> list[tuple[str, str]]:
        """Each (stem, field) that a file beside media may be, the most exact first."""
        if asked := self._asked(name):
            return [(_composed(name[: -len(asked) - 1]), asked)]
        found = (pattern.fullmatch(name) for pattern in _ARRAY_NAMES)
        return [(_composed(match[1]), match[2].lower()) for match in found if match]

    def _add(self, parent: Path, names: list[str], has_media: bool) -> None:
        """Adds the samples of one folder."""
        label = next(iter(parent.relative_to(self._root).parts), None)
        media = [name for name in names if self._is_media(name)]
        # Both photo.txt and photo.jpg.txt are in use; the second is the more exact.
        owners = {stem for name in media for stem in (_stem(name), _composed(name))}
        files: dict[str, dict[str, str]] = {}
        sidecars: dict[str, dict[str, str]] = {}
        for name in names:
            if readings := self._readings(name):
                stem, field = next((reading for reading in readings if reading[0] in owners), readings[-1])
                if (other := files.setdefault(stem, {}).setdefault(field, name)) != name:
                    raise ValueError(f"{parent / other} and {name} would both be the field {field}; remove one")
            elif "." in name and extension(name) in _SIDECARS:
                sidecars.setdefault(_stem(name), {})[_SIDECARS[extension(name)]] = name  # .txt sorts after .caption

        def beside(table: dict[str, dict[str, str]], stems: tuple[str, ...]) -> dict[str, Path]:
            return {field: parent / name for stem in stems for field, name in table.get(stem, {}).items()}

        found = []
        for name in media:
            stems = _stem(name), _composed(name)
            own = {extension(name): parent / name}
            found.append(SampleFiles(parent / name, label, own | beside(files, stems), beside(sidecars, stems)))
            if _stem(_stem(name)) in owners:
                self._written.like_fields.append(parent / name)
        for stem in () if has_media else files:
            arrays = beside(files, (stem,))
            found.append(SampleFiles(next(iter(arrays.values())), label, arrays, beside(sidecars, (stem,))))
        used = {path.name for source in found for path in (*source.files.values(), *source.sidecars.values())}
        self.sources += found
        self._written.shared_stems += len(media) - len(set(map(_stem, media)))
        self._written.unused += [parent / name for name in names if name not in used]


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


def _composed(name: str) -> str:
    # macOS stores accents decomposed, and other tools composed.
    return unicodedata.normalize("NFC", name)


def _stem(name: str) -> str:
    return _composed(name.rpartition(".")[0])


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise Problem("is a broken link, or no regular file")
    if path.stat().st_size > limit("member_bytes"):
        raise Problem(f"has a size in bytes {past('member_bytes')}")
    return path.read_bytes()
