"""The padding that a budget must leave room for."""

from __future__ import annotations

from typing import NamedTuple


class Padding(NamedTuple):
    """What the collate pads to, in tokens or frames; or with a `rate`, in samples of audio."""

    least: int
    multiple: int
    rate: int | None = None

    def of(self, length: float) -> float:
        """The same kind of length, padded. One in another unit stays as it is."""
        if isinstance(length, float) != bool(self.rate):
            return length
        count = int(length * self.rate + 1e-4) if self.rate else length
        padded = self.least or count + -count % self.multiple
        return max(length, padded / self.rate if self.rate else padded)
