"""The kinds of media, which of them a field holds, and its size."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..core.errors import Problem
from ..core.file_slice import FileSlice
from ..core.shape import Measures, Shape, Span
from .arrays.formats import check_arrays, format_of, outline
from .arrays.kind import Arrays
from .audio.kind import Audio
from .image.kind import Images
from .kind import Excerpt, Kind, Numbered, Wanted
from .kind import extension as extension
from .video.kind import Video

IMAGE, AUDIO, VIDEO, ARRAY = Images(), Audio(), Video(), Arrays()
# The first whose magic matches wins: AVIF images, M4A sound and MP4 clips share a container.
KINDS: tuple[Kind, ...] = (IMAGE, AUDIO, VIDEO, ARRAY)
# An array's ending does not tell: the file may hold one number, or an image, or no array at all.
BY_ENDING = {ending: kind for kind in KINDS if kind.measures for ending in kind.endings}
# The kind that a field's ending suggests, arrays included.
NAMED = {ending: kind for kind in KINDS for ending in kind.endings}
REVISION = max([1, *(revision for kind in KINDS for revision in kind.revised.values())])
NOT_MEDIA = frozenset({"txt", "text", "cls", "caption"})


def kind_of(name: Any, value: Any) -> Kind | None:
    """By the field's name, else by its value."""
    suffix = extension(name)
    if suffix in BY_ENDING:
        return None if value is None else VIDEO if type(name) is Numbered else BY_ENDING[suffix]
    if isinstance(value, (bytes, FileSlice)):
        return None if suffix in NOT_MEDIA else _by_magic(value[:16])
    for kind in KINDS:
        if kind.holds(value):
            return kind
    return None


@functools.lru_cache(maxsize=256)
def _by_magic(head: bytes) -> Kind | None:
    return next((kind for kind in KINDS if kind.magic.match(head)), None)


def opened(name: Any, value: Any) -> Any:
    """A field's outline, in which a `.ten` file of one array is that array."""
    value = outline(name, value)
    lone = type(value) is list and len(value) == 1 and hasattr(value[0], "shape")
    return value[0] if lone and (form := format_of(name)) and form.listed else value


def contents(name: Any, value: Any) -> Any:
    """The same, with a JSON list of numbers parsed too, whatever its field is called."""
    inside = opened(name, value)
    listed = isinstance(inside, (bytes, FileSlice)) and ARRAY.magic.match(inside[:16])
    return json.loads(inside[:]) if listed else inside


def check(name: Any, data: bytes) -> None:
    """Raises unless all of a stored field decodes. Pickles are left alone, since loading one runs its code."""
    if (kind := kind_of(name, data)) is None or kind.holds_arrays:
        check_arrays(name, data)
    else:
        kind.check(data)


def seconds_played(fields: Mapping[Any, Any], names: Iterable[Any]) -> float | None:
    """How long the first of these fields that plays does so. Sound comes before video."""
    kinds = {name: kind for name in names if (kind := kind_of(name, fields[name]))}
    played = (kinds[name].seconds(fields[name]) for name in sorted(kinds, key=lambda name: KINDS.index(kinds[name])))
    return next(filter(None, played), None)


def probe(name: Any, value: Any, wanted: Wanted | Measures) -> Shape:
    """The size as a viewer shows it. Encoded media are measured from their headers."""
    value = opened(name, value)
    wanted = Wanted(wanted) if isinstance(wanted, str) else wanted
    # Some of Pillow's formats have no magic. Text and numbers are measured as arrays are.
    unknown = IMAGE if wanted.measures == "picture" and isinstance(value, (bytes, FileSlice)) else ARRAY
    return (kind_of(name, value) or unknown).size(name, value, wanted)


def excerpts(
    name: Any, value: Any, spans: Sequence[Span], wanted: Wanted, sample_rate: int | None = None
) -> list[Excerpt | Problem]:
    """For each span in seconds of a recording: its size and the bytes that it is expected to need, or why it is bad.

    Of WAV, FLAC and MP4 only the header is read, once. A span of any other format needs all of the file.
    `sample_rate` is the one that the sound will be resampled to, which takes a little more on each side.
    """
    return (kind_of(name, value) or AUDIO).excerpts(value, spans, wanted, sample_rate)
