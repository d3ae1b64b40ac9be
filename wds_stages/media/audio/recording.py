"""What every reader of sound provides."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.errors import Problem
from ...core.limits import limit, past
from ...core.shape import Array

# Durations in metadata are rounded, and decoders differ by a frame. A difference this small is trimmed or padded.
SLACK_SECONDS = 0.1
# See `runs`. The warm-up is what a decoder is given before a run, and whose output is thrown away.
RUN_SECONDS, WARM_UP_SECONDS = 30, 2
# Only silence packs more samples into a byte. A header that claims to is checked, since memory is set aside by it.
SAMPLES_A_BYTE = 128


class Recording:
    """`count` samples in each channel, at `rate` a second. Planning and decoding both take the length from here."""

    rate: int
    count: int
    origin = 0.0  # when the first sample plays, in seconds on the clock of the file's other streams

    def read(self, start: int, stop: int) -> Array:
        """Float32 samples × channels, equal to that part of `read(0, count)`. Needs 0 <= start < stop <= count."""
        raise NotImplementedError

    def byte_range(self, start: int, stop: int) -> range | None:
        """What `read` is expected to need of the file beside its header; None for all of it."""
        return None


def runs(start: int, stop: int, count: int, run: int) -> Iterator[tuple[int, int]]:
    """The (start, stop) of each fixed run that a part touches, the last cut off where the part stops.

    An AAC or Opus decoder that starts in mid-file never quite agrees with one that started earlier. So every read,
    the whole too, starts a decoder afresh at the same places. The last run takes the remainder.

    >>> list(runs(15, 42, count=45, run=10))
    [(10, 20), (20, 30), (30, 42)]
    """
    last = max(0, count // run - 1)
    for number in range(min(start // run, last), min((stop - 1) // run, last) + 1):
        yield number * run, stop if number == last else min(stop, (number + 1) * run)


def check_decoded(samples: int) -> None:
    """Refuses to decode more samples than a member may have bytes for."""
    if samples > 1 << 20 and 4 * samples > limit("member_bytes"):
        raise Problem(f"has audio that decodes to {4 * samples:,} bytes or more, {past('member_bytes')}")


def cut_short(stated: float) -> Problem:
    return Problem(
        f"has audio that is damaged or ends before the {round(stated, 3)} s that its header claims; replace it"
    )
