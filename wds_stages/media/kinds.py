"""The kinds of media, and which of them a field holds."""

from __future__ import annotations

from typing import Any

from ..core.span import Span
from .array.kind import Arrays
from .audio.kind import Audio
from .image.kind import Images
from .kind import Kind
from .video.kind import Video

IMAGE, AUDIO, VIDEO, ARRAY = Images(), Audio(), Video(), Arrays()
# The first whose magic matches wins: AVIF pictures, M4A sound and MP4 clips share a container.
KINDS: tuple[Kind, ...] = (IMAGE, AUDIO, VIDEO, ARRAY)
# An array's ending does not tell: the file may hold one number, or a picture, or no array at all.
BY_ENDING = {ending: kind for kind in KINDS if kind.measures for ending in kind.endings}
REVISION = max([1, *(revision for kind in KINDS for revision in kind.revised.values())])
_NOT_MEDIA = frozenset({"txt", "text", "cls", "caption"})


def extension(name: Any) -> str:
    return name.rpartition(".")[2].lower() if isinstance(name, str) else ""


def kind_of(name: Any, value: Any) -> Kind | None:
    """By the field's name, else by its value."""
    suffix = extension(name)
    if suffix in BY_ENDING:
        return None if value is None else BY_ENDING[suffix]
    if isinstance(value, (bytes, Span)):
        head = b"" if suffix in _NOT_MEDIA else value[:16]
        return next((kind for kind in KINDS if kind.magic.match(head)), None)
    return next((kind for kind in KINDS if kind.holds(value)), None)
