"""The JSON form of buckets."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, ClassVar

from ..overrides import overrides

FORMAT = "wds-stages buckets"
VERSION = 1
_KINDS: dict[str, type[Saveable]] = {}


class Saveable:
    """Buckets that are wholly described by their constructor's arguments."""

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that make these buckets again, as plain values."""
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write these buckets as JSON, for `load_buckets`."""
        if overrides(self, _KINDS[self.kind], "assign"):
            raise ValueError(
                f"{path} would load as {_KINDS[self.kind].__name__}, without the assign of {type(self).__name__}; "
                'give the subclass a name of its own, as in kind = "mine", and import it before load_buckets'
            )
        record = {"format": FORMAT, "version": VERSION, "kind": self.kind, **self.arguments()}
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.arguments() == self.arguments()

    def __hash__(self) -> int:
        return hash(self.kind)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in self.arguments().items())})"


def load_buckets(path: str | os.PathLike[str]) -> Any:
    """The buckets that `buckets.save(path)` wrote: `bucket_batched(load_buckets("buckets.json"), ...)`."""
    try:
        record = json.loads(Path(path).read_bytes(), object_pairs_hook=_no_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); fix it, or save the buckets again") from None
    if not isinstance(record, dict) or record.pop("format", None) != FORMAT:
        raise ValueError(f"{path} does not hold saved buckets; write it with buckets.save(path)")
    version, kind = record.pop("version", None), str(record.pop("kind", None))
    if version != VERSION:
        raise ValueError(f"{path} has format version {version!r}, not {VERSION}; upgrade wds-stages")
    if kind not in _KINDS:
        raise ValueError(f"{path} holds buckets of the kind {kind!r}; the kinds are {sorted(_KINDS)}")
    try:
        return _KINDS[kind](**record)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} holds invalid buckets: {error}") from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key is given twice")
    return record
