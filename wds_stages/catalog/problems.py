"""Why some rows of a column have no value."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ..core.shape import Array

_NONE = np.empty(0, np.int64)


class Problems(Mapping[int, str]):
    """Row `rows[i]` has the problem `texts[codes[i]]`. Kept as arrays, since no picture has a length, say."""

    def __init__(self, rows: Array = _NONE, codes: Array = _NONE, texts: Sequence[str] = ()) -> None:
        self.rows, self.codes, self.texts = rows, codes, texts

    @classmethod
    def coded(cls, codes: Array, texts: Sequence[str]) -> Problems:
        """From a code for every row, which is -1 where there is no problem."""
        rows = np.flatnonzero(codes >= 0)
        return cls(rows, codes[rows], texts)

    @classmethod
    def join(cls, parts: Iterable[tuple[int, Problems]]) -> Problems:
        """From each part's number of rows and its problems."""
        rows, codes, start = [_NONE], [_NONE], 0
        texts: list[str] = []
        for count, part in parts:
            rows.append(part.rows + start)
            codes.append(part.codes + len(texts))
            texts += part.texts
            start += count
        return cls(np.concatenate(rows), np.concatenate(codes), texts)

    @classmethod
    def of(cls, problems: Mapping[int, str]) -> Problems:
        if isinstance(problems, Problems):
            return problems
        rows = sorted(problems)
        return cls(np.array(rows, np.int64), np.arange(len(rows)), [problems[row] for row in rows])

    def take(self, rows: Array) -> Problems:
        """Those of a column of just these rows, which are in rising order."""
        if not len(self):
            return self
        at = self.rows.searchsorted(rows).clip(max=len(self) - 1)
        own = np.flatnonzero(self.rows[at] == rows)
        used, codes = np.unique(self.codes[at[own]], return_inverse=True)
        return Problems(own, codes, [self.texts[code] for code in used.tolist()])

    def all_codes(self, count: int) -> Array:
        """The form that `coded` takes."""
        codes = np.full(count, -1, np.int32)
        codes[self.rows] = self.codes
        return codes

    def __getitem__(self, row: int) -> str:
        at = self.rows.searchsorted(row)
        if at == len(self.rows) or self.rows[at] != row:
            raise KeyError(row)
        return self.texts[int(self.codes[at])]

    def __iter__(self) -> Iterator[int]:
        rows: list[int] = self.rows.tolist()
        return iter(rows)

    def __len__(self) -> int:
        return len(self.rows)
