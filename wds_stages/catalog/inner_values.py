"""Paths into a joined column that holds JSON or a struct, such as "json.score" and "meta.lang"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..media.paths import json_value, split_path
from .problems import Problems
from .values import Values


def path_into(joined: Sequence[str], name: str) -> tuple[str, str] | None:
    """The joined column that a name leads into, and the whole path. A joined "json" replaces the stored one.

    >>> path_into(["meta"], "meta.lang"), path_into(["json"], "score"), path_into(["score"], "json.score")
    (('meta', 'meta.lang'), ('json', 'json.score'), None)
    """
    if split := split_path(dict.fromkeys(joined), name):
        return split[0], name
    return ("json", f"json.{name}") if "json" in joined else None


@dataclass
class InnerValues(Values):
    values: list[Any]

    @classmethod
    def at(cls, documents: Values, column: str, path: str) -> InnerValues:
        values, problems = [], dict(documents.problems)
        for row, document in enumerate(documents.tolist()):
            document, parsed = document.encode() if isinstance(document, str) else document, dict[str, Any]()
            values.append(json_value({column: document}, path, parsed))
            if parsed[column] is None and document not in (None, b"", b"null"):
                problems[row] = f"has a joined {column!r} that is not JSON; mend its row"
        return cls(values, problems=Problems.of(problems))

    def __len__(self) -> int:
        return len(self.values)

    def tolist(self) -> list[Any]:
        return list(self.values)
