"""What every kind of media provides. The kinds themselves are listed in `kinds.py`."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from ..core.errors import Problem
from ..core.shape import Measures, Shape, Span


class Wanted(NamedTuple):
    """How a size is to be taken."""

    measures: Measures = "any"
    axes: str | None = None  # what each axis of an array is, as in "CHW"
    fps: float | None = None  # the rate at which a clip's frames are counted, if not its own
    stride: int | None = None  # only one in so many frames is taken; `Measure` applies it, whatever the kind
    sound: bool = False  # of a video, the seconds of its sound
    axis: int | None = None  # of an array, the one that is its length, if not the first
    seconds: bool = False  # of a video, how long it plays


class Numbered(str):
    """Fields that are the frames of one clip, as "000.jpg" and "001.jpg" are. As a name, it is the first one's."""

    pattern: str  # such as "*.jpg"
    names: tuple[str, ...]

    def __repr__(self) -> str:
        return repr(self.pattern)


class Excerpt(NamedTuple):
    """What a span of a recording comes to."""

    size: Shape
    bytes: range  # that decoding it is expected to read, beside the header


class Kind:
    """One kind of media: how a field of it is told, measured and decoded.

    A value is encoded (bytes, or a `FileSlice` that is read only where it is sliced), or what a decoder made of it.
    Methods raise `Problem` for a bad one.
    """

    name: str
    # The last part of the names of fields that hold it, in lower case.
    endings: tuple[str, ...] = ()
    # Those of them that give way when a sample also has a field with one of the others.
    rare: tuple[str, ...] = ()
    # Matches the first 16 bytes, for a field whose name says nothing.
    magic: re.Pattern[bytes]
    # The buckets that look for it when `size=` names no field.
    measures: tuple[Measures, ...] = ()
    # What its length can be given in. Sound has no count, and an image has no length at all.
    units: tuple[Literal["count", "seconds"], ...] = ()
    # Whether its files hold arrays, which a path may name and a stage may cut, as opposed to encoded media.
    holds_arrays = False
    # For an ending whose probe was corrected, the revision that did so. Sizes that an index kept under an earlier
    # one are measured again. A new correction takes the number after `kinds.REVISION`.
    revised: Mapping[str, int] = MappingProxyType({})

    def holds(self, value: Any) -> bool:
        """Whether a decoded value is of this kind, in a field whose name says nothing."""
        return False

    def size(self, name: Any, value: Any, wanted: Wanted) -> Shape:
        """The size as a viewer shows it or a player plays it: from the header alone, where that is right."""
        raise NotImplementedError

    def seconds(self, value: Any) -> float | None:
        """How long it plays, if it does."""
        return None

    def excerpts(self, value: Any, spans: Sequence[Span], wanted: Wanted, rate: int | None) -> list[Excerpt | Problem]:
        """See `kinds.excerpts`."""
        raise Problem(f"has {self.name} where a recording belongs; a span in seconds needs sound or video")

    def metadata(self, size: Shape) -> dict[str, float]:
        """A size, as the fields of a sample's JSON."""
        return {}

    def decode(self, data: bytes) -> Any:
        """The whole content."""
        raise NotImplementedError

    def check(self, data: bytes) -> None:
        """Raises unless all of it decodes."""
        self.decode(data)


@functools.lru_cache(maxsize=1 << 12)
def extension(name: Any) -> str:
    return name.rpartition(".")[2].lower() if isinstance(name, str) else ""


def no_size(name: Any) -> Problem:
    return Problem(f"has nothing in {name!r} whose size can be told; pass size= as another field or a function")


def bad_span(span: Span, seconds: float, slack: float) -> Problem | None:
    """Why a recording of so many seconds has no such span, if it has none."""
    if not 0 <= span.start < span.stop:
        return Problem(
            f"has a span from {span.start} s to {span.stop} s, which is empty or starts before 0; correct it"
        )
    if span.start >= seconds or span.stop > seconds + slack:
        return Problem(
            f"is {round(seconds, 3)} s long, but has a span from {span.start} s to {span.stop} s; correct it"
        )
    return None


def starts(*patterns: bytes) -> re.Pattern[bytes]:
    """A kind's magic: any of these regular expressions, in which "." is any byte."""
    return re.compile(b"|".join(patterns), re.DOTALL)
