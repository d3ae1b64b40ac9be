"""Finds the samples in a folder of media files."""

from __future__ import annotations

import json
import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..media.kinds import BY_ENDING, extension
from ..storage.text import decode_text

_SIDECARS = {"txt": "txt", "caption": "txt", "json": "json"}


@dataclass(slots=True)
class Source:
    """A media file, with the caption and JSON that lie beside it."""

    path: Path
    label: str | None  # the first subfolder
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


@dataclass
class Listing:
    sources: list[Source] = field(default_factory=list)
    unused: list[Path] = field(default_factory=list)
    shared_stems: int = 0  # files whose stem an earlier one has too, such as a.jpg and a.png


def list_folder(folder: Path) -> Listing:
    """In sorted order. Links are followed, and hidden files and folders are passed over."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; pass the one that holds your images, audio or video")
    listing, visited = Listing(), set()

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        label = next(iter(Path(parent).relative_to(folder).parts), None)
        _add_files(listing, Path(parent), sorted(name for name in names if name[0] != "."), label)
    return listing


def _add_files(listing: Listing, parent: Path, names: list[str], label: str | None) -> None:
    def stem(name: str) -> str:
        # macOS stores accents decomposed, and other tools composed.
        return unicodedata.normalize("NFC", name.rpartition(".")[0])

    sidecars: dict[str, dict[str, str]] = {}
    for name in names:
        if "." in name and extension(name) in _SIDECARS:
            sidecars.setdefault(stem(name), {})[_SIDECARS[extension(name)]] = name  # .txt sorts after .caption
    used, stems = set(), set()
    for name in names:
        if "." in name and extension(name) in BY_ENDING:
            # Both photo.txt and photo.jpg.txt are in use; the second is the more exact.
            beside = sidecars.get(stem(name), {}) | sidecars.get(stem(name + "."), {})
            listing.sources.append(Source(parent / name, label, {k: parent / n for k, n in beside.items()}))
            listing.shared_stems += stem(name) in stems
            stems.add(stem(name))
            used.update([name, *beside.values()])
    listing.unused += [parent / name for name in names if name not in used]
