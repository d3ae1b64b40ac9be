"""How far a run has got in each part of a mix, and the text in which a state keeps that."""

from __future__ import annotations

import base64
import functools
import json
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field

import numpy as np

from ...core.checks import whole
from ...core.shape import Array
from .line import Line, nearest

_MOST_BYTES = 1 << 28


@dataclass(frozen=True)
class Place:
    """All before `start` has been seen, and some of the `span` positions from there on."""

    name: str  # the part's
    stored: str | None  # a digest of its shards' bytes, if that is known
    measured: int  # a checksum of its sizes, on which the order of its line depends
    blocks: int
    start: int = 0
    span: int = 0
    seen: str = ""  # a bit for each of those, in the order of `Line.as_stored`, in hexadecimal
    # For samples that come in pieces: the rule that made those, and a 0 or 1 for each piece, by position from `start`.
    pieces_of: str = ""
    pieces: Mapping[str, str] = field(default_factory=dict)


def written(places: Mapping[str, Place]) -> str:
    text = json.dumps({key: astuple(place) for key, place in sorted(places.items())}, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()


@functools.lru_cache(2)
def parsed(text: str) -> Mapping[str, Place]:
    try:
        listed = json.loads(zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES))
        places = {key: Place(*values) for key, values in listed.items()}
        for place in places.values():
            whole("blocks", place.blocks), whole("start", place.start, 0)
            if len(place.seen) != -(-whole("span", place.span, 0) // 8) * 2:
                raise ValueError("its bits do not cover its span")
    except (AttributeError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(f"the loader state is damaged (its places: {error}); use another checkpoint") from None
    return places


class Unseen:
    """What a line has left, from a place on."""

    def __init__(self, line: Line, place: Place) -> None:
        self.line, self.start, self.stop, self._place = line, place.start, place.start + place.span, place
        # Another rule cuts other pieces, none of which has been seen.
        same = place.pieces_of == line.request.kind
        self.pieces = {self.start + int(at): bits for at, bits in place.pieces.items()} if same else {}
        self._amounts: dict[int, Array] = {}

    @functools.cached_property
    def _seen(self) -> Array:
        seen, bits = np.zeros(self._place.span, bool), np.frombuffer(bytes.fromhex(self._place.seen), np.uint8)
        seen[self.line.as_stored(self.start, self.stop)] = np.unpackbits(bits, count=len(seen))
        return seen

    def seen(self, start: int, stop: int) -> Array:
        """Whether each position of a stretch has been seen."""
        known = self._seen[start - self.start : stop - self.start] if start < self.stop else np.empty(0, bool)
        return np.pad(known, (0, stop - start - len(known)))

    def reach(self, amount: float, unit: int) -> int:
        """The position before which so much is unseen."""
        if not amount:
            return self.start
        left = self._left(unit)
        if amount <= (total := left.sum()):
            return self.start + nearest(left, amount)
        return max(self.stop, self.line.reach(self.line.before(self.stop, unit) + amount - total, unit))

    def used(self, unit: int) -> float:
        """The amount that has been seen."""
        return self.line.before(self.stop, unit) - float(self._left(unit).sum())

    def _left(self, unit: int) -> Array:
        """The unseen amount at each position of the span. A sample counts as one until all its pieces have come."""
        if unit not in self._amounts:
            left = self._amounts[unit] = self.line.amounts(self.start, self.stop, unit) * ~self._seen
            for position, bits in self.pieces.items() if unit else ():
                left[position - self.start] *= bits.count("0") / len(bits)
        return self._amounts[unit]

    def moved(self, start: int, seen: Array | None = None, pieces: Mapping[int, str] | None = None) -> Place:
        """The place once all before `start` has been seen, and of the positions from there on, those in `seen`."""
        now = np.empty(0, bool) if seen is None else seen
        taken = self.seen(start, max(self.stop, start + len(now)))
        taken[: len(now)] |= now
        begun = {at: bits for at, bits in {**self.pieces, **(pieces or {})}.items() if at >= start}
        begun = {at: bits for at, bits in sorted(begun.items()) if not taken[at - start]}
        first = len(taken) if taken.all() else int(taken.argmin())
        marked = [*np.flatnonzero(taken)[-1:] + 1, *(at - start + 1 for at in begun)]
        taken, start = taken[first : max([first, *marked])], start + first
        bits = np.packbits(taken[self.line.as_stored(start, start + len(taken))]).tobytes().hex()
        known = self._place.name, self._place.stored, self.line.measured, self.line.blocks
        by_offset = {str(at - start): own for at, own in begun.items()}
        return Place(*known, start, len(taken), bits, self.line.request.kind if begun else "", by_offset)
