"""A value of each sample's JSON, as an index keeps it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.nesting import deeper_than
from ..core.problem import Problem
from ..core.shape import Array
from ..media.kinds import BY_ENDING, extension
from ..media.paths import json_value
from .index import ShardIndex
from .problems import Problems
from .values import JsonValues

# Python's parser takes one of 1,000 stack frames a level, and must be able to read the column back from anywhere.
_DEEPEST = 700


@dataclass(frozen=True)
class JsonField:
    """A path such as "meta.score", looked for in the field "json" and then among the fields, as "cls" is.

    A field that is not JSON gives its text, and media gives True.
    """

    path: str
    in_json: bool = True  # False where a join has replaced the field "json"

    @property
    def column(self) -> str:
        return f"json {self.path}" if self.in_json else f"field {self.path}"

    def __call__(self, sample: dict[str, Any]) -> Any:
        parsed: dict[str, Any] = {}
        value = json_value(sample, f"json.{self.path}", parsed) if self.in_json else None
        if value is None and self.path in sample and extension(self.path) in BY_ENDING:
            return True
        if value is None:
            value = json_value(sample, self.path, parsed)
        if value is None:
            unread = [name for name, document in parsed.items() if document is None and sample[name][:5] != b"null"]
            if self.path in unread and extension(self.path) != "json":
                return sample[self.path][:].decode("utf-8", "replace")
            if damaged := [name for name in unread if extension(name) == "json"]:
                raise Problem(f"has a field {damaged[0]!r} that is not JSON, or is nested too deep; mend or remove it")
        if deeper_than(value, _DEEPEST):
            raise Problem(f"has JSON nested over {_DEEPEST} deep at {self.path!r}; mend or remove it")
        return value

    def add(self, index: ShardIndex, samples: Iterable[dict[str, Any]]) -> None:
        values, problems = [], {}
        for row, sample in enumerate(samples):
            try:
                values.append(self(sample))
            except Problem as problem:
                values.append(None)
                problems[str(row)] = problem.text
        index.meta["columns"][self.column] = {"problems": problems}
        index.arrays[self.column] = np.frombuffer(json.dumps(values).encode(), np.uint8)
        if (numbers := _as_numbers(values)) is not None:
            index.arrays[self._numbers] = numbers

    def read(self, index: ShardIndex) -> JsonValues:
        found = index.meta["columns"][self.column].get("problems", {})
        problems = Problems(np.array([*map(int, found)], np.int64), np.arange(len(found)), [*found.values()])
        numbers = index.arrays.get(self._numbers)
        numbers = numbers.copy() if numbers is not None and numbers.shape == (len(index),) else None
        return JsonValues(index.arrays[self.column].tobytes(), len(index), numbers, problems=problems)

    @property
    def _numbers(self) -> str:
        return f"numbers of {self.column}"


def _as_numbers(values: list[Any]) -> Array | None:
    """Whole numbers, or floats with NaN for None. Parsing them from the text would be most of a filter's time."""
    kinds = set(map(type, values))
    with contextlib.suppress(OverflowError):
        if kinds == {int}:
            return np.array(values, np.int64)
        if float in kinds and kinds <= {float, int, type(None)}:
            return np.array(values, np.float64)
    return None
