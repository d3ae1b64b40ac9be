"""Samples whose fields are not adjacent in their tar, which webdataset's reader gives as several."""

from __future__ import annotations

import warnings
from typing import Any

from ...core.naming import sample_name
from ...media.fields import sample_fields

_FIX = "read the shard with ws.IndexedShards, which joins them, or pack it again with `tar --sort=name`"
# For a sample that lacks a field. The rest of it may be yet to come, so a stream cannot be sure.
HINT = f". If it has that field further off in the tar, its fields are not adjacent: {_FIX}"
_REMEMBERED = 2048


class Apart:
    """Warns, once, when one of a stream's first keys comes back from the same shard with none of its fields."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[Any, list[Any]]] = {}
        self._warned = False

    def check(self, sample: Any, key: str, url: Any) -> None:
        if (earlier := self._first.get(key)) is None:
            if len(self._first) < _REMEMBERED:
                self._first[key] = url, sample_fields(sample)
        elif not self._warned and earlier[0] == url and not any(name in sample for name in earlier[1]):
            self._warned = True
            warnings.warn(
                f"sample {sample_name(key, url)} came in two parts, {earlier[1]} and {sample_fields(sample)}, as its "
                f"fields are not adjacent; {_FIX}",
                stacklevel=2,
            )
