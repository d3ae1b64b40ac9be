"""The names that a pattern such as "shards/train-%06d.tar" gives to shards, and which files are those."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path


class Pattern:
    def __init__(self, text: str | os.PathLike[str]) -> None:
        self.path = Path(text := os.path.expanduser(text))
        parts = re.fullmatch(r"([^%]*)%(?:0(\d+))?d([^%]*\.tar)", self.path.name)
        if parts is None or "%" in str(self.path.parent) or "://" in text:
            raise ValueError(f"the pattern must be a local path like 'shards/train-%06d.tar', not {text!r}")
        self.folder, self._width = self.path.parent, int(parts[2] or 0)
        self._numbered = re.compile(re.escape(parts[1]) + "([0-9]+)" + re.escape(parts[3]))
        # With f"part-{rank}%05d.tar", only the number's width tells rank 1's shards from rank 11's.
        self._beside_digit = parts[1][-1:].isdigit() or parts[3][0].isdigit()
        if self._beside_digit and not self._width:
            raise self._ambiguous()

    def name(self, number: int) -> str:
        if self._beside_digit and number >= 10**self._width:
            raise self._ambiguous()
        return self.path.name % number

    def number(self, name: str) -> int:
        return int(self._numbered.sub(r"\1", name))

    def fits(self, name: str) -> bool:
        """Whether a write with this pattern may have made a shard of this name."""
        found = self._numbered.fullmatch(name)
        return bool(found and (len(found[1]) == self._width or not self._beside_digit))

    def existing(self) -> list[str]:
        """Its shards that are there. Raises for a name that may be its own or another's."""
        names = set(filter(self.fits, os.listdir(self.folder)))
        run = set(itertools.takewhile(names.__contains__, (self.path.name % number for number in itertools.count())))
        for name in sorted(names - run):
            digits = self._numbered.sub(r"\1", name)
            if len(digits) != (self._width or len(str(int(digits)))):
                raise FileExistsError(
                    f"{self.folder / name} is not numbered as {self.path.name} says, but would be read with those "
                    "shards; remove it, or use another name"
                )
        return sorted(names)

    def _ambiguous(self) -> ValueError:
        return ValueError(
            f"the pattern {self.path.name} has a digit next to its number, so its shards cannot be told from another "
            "pattern's; put a dash between them, as in f'part-{rank}-%06d.tar'"
        )
