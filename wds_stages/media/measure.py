"""The `size=` argument of a stage: where a sample's size is."""

from __future__ import annotations

import contextlib
import json
import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, get_args

from ..core.problem import Problem
from ..core.shape import Measures, Shape
from ..core.span import Span
from .audio.load import SLACK_SECONDS, longer_than_stated
from .fields import FieldSpec, check_spec, fields_of, find_field, named_field
from .kinds import KINDS, kind_of
from .probe import probe

SizeSpec: TypeAlias = FieldSpec | Mapping[str, str] | Callable[[Any], Any] | None

_LOOKED_FOR = {m: [kind.name for kind in KINDS if m in kind.measures] for m in get_args(Measures)}
# A length in JSON has no unit but its name. These say when it can be compared with the media's own.
_SECONDS = re.compile(r"dur|sec", re.IGNORECASE)
_COUNTS = re.compile(r"len|token|frame", re.IGNORECASE)


@dataclass(frozen=True)
class Measure:
    """Gives a sample's Shape, or raises. `prefer` is the transform's field, tried when `spec` is None."""

    spec: SizeSpec = None
    measures: Measures = "any"
    prefer: FieldSpec | None = None
    skip: tuple[FieldSpec, ...] = ()
    size_id: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.spec, Mapping):
            needed = {"picture": {"height", "width"}, "length": {"length"}, "any": set()}[self.measures]
            paths = all(isinstance(path, str) for path in self.spec.values())
            if not (self.spec and paths and needed <= set(self.spec) <= set(Shape._fields)):
                raise ValueError(
                    f"size must map {' and '.join(sorted(needed)) or 'height, width or length'} to paths, "
                    f'as in {{"height": "json.h", "width": "json.w"}}, not {self.spec!r}'
                )
        elif not callable(self.spec):
            check_spec("size", self.spec)
        if self.size_id is not None and not callable(self.spec):
            raise ValueError("size_id names a function given as size=; other sizes are kept without one")

    @property
    def column(self) -> str | None:
        """The name under which an index keeps these sizes; None if it must not."""
        if callable(self.spec):
            return None if self.size_id is None else f"size function {self.size_id}"
        spec = dict(self.spec) if isinstance(self.spec, Mapping) else self.spec
        return "size " + json.dumps([self.measures, spec, self.prefer, self.skip], sort_keys=True)

    def __call__(self, sample: Any) -> Shape:
        if callable(self.spec):
            given = self.spec(sample)
            if self.measures == "picture" and isinstance(given, numbers.Real):
                raise Problem(f"was given the size {given!r}; make size= return a Shape with height and width")
            return self._checked(_as_size(given))
        fields = fields_of(sample)
        paths = self._paths(fields)
        return self._checked(self._from_media(fields) if paths is None else self._from_json(fields, paths))

    def verify(self, sample: Any, shape: Shape) -> None:
        """Raises if JSON understated this sample's length, so that it would overfill a batch of `shape`."""
        if self.measures != "length" or not isinstance(self.spec, (str, Mapping)):
            return
        fields = fields_of(sample)
        path = (self._paths(fields) or {}).get("length", "").partition(".")[2]
        if _SECONDS.search(path) or _COUNTS.search(path):
            try:
                length = self._in_place_of(fields, path).length
            except (Problem, ImportError):
                return  # there is no media to compare with
            if isinstance(length, float) == bool(_SECONDS.search(path)) and length > shape.length + SLACK_SECONDS:
                raise longer_than_stated(length, shape)

    def _paths(self, fields: Mapping[Any, Any]) -> Mapping[str, str] | None:
        if isinstance(self.spec, Mapping):
            return self.spec
        if not isinstance(self.spec, str) or "." not in self.spec or named_field(fields, self.spec) is not None:
            return None
        return {"length": self.spec} if "json." in self.spec or self.spec.partition(".")[0] in fields else None

    def _from_media(self, fields: Mapping[Any, Any], *, named: bool = True) -> Shape:
        spec = self.spec if named and isinstance(self.spec, (str, int)) else None
        if spec is None and self.prefer is not None:
            spec = named_field(fields, self.prefer)
        name = find_field(fields, spec, _LOOKED_FOR[self.measures], "size", self.skip)
        return probe(name, fields[name], self.measures)

    def _from_json(self, fields: Mapping[Any, Any], paths: Mapping[str, str]) -> Shape:
        if self.measures == "picture" and "height" not in paths:
            raise Problem('needs two paths for its size; pass size={"height": "json.h", "width": "json.w"}')
        parsed: dict[str, Any] = {}
        values = {axis: json_value(fields, path, parsed) for axis, path in paths.items()}
        values = {axis: len(v) if isinstance(v, list) and axis == "length" else v for axis, v in values.items()}
        path = paths.get("length", "").partition(".")[2]
        if not all(map(_usable, values.values())):
            try:
                return self._in_place_of(fields, path)
            except Problem as problem:
                with contextlib.suppress(ValueError):  # with no media to ask, digits in a string will do
                    values = {axis: json.loads(v) if isinstance(v, str) else v for axis, v in values.items()}
                if not all(map(_usable, values.values())):
                    raise Problem(f"has no size at {', '.join(paths.values())}, and {problem.text}") from None
        size = _as_size(values)
        return size._replace(length=float(size.length)) if _SECONDS.search(path) else size

    def _in_place_of(self, fields: Mapping[Any, Any], path: str) -> Shape:
        """The media's own size, in the unit that a JSON path names."""
        size = self._from_media(fields, named=False)
        if _SECONDS.search(path) and not isinstance(size.length, float):
            played = (kind.seconds(value) for name, value in fields.items() if (kind := kind_of(name, value)))
            if (seconds := next(filter(None, played), None)) is None:
                raise Problem("has no audio or video to take seconds from; mend its JSON")
            return size._replace(length=seconds)
        return size

    def _checked(self, size: Shape) -> Shape:
        if not all(0 < value < math.inf for value in size) or max(size.hw) >= 2**31:
            raise Problem(f"has the size {tuple(size)}, in which a value is not above zero; remove it")
        return size


def json_value(fields: Mapping[Any, Any], path: str, parsed: dict[str, Any]) -> Any:
    """The value at a path such as "json.image.width", or None. `parsed` keeps documents between calls."""
    parts = path.split(".")
    for cut in range(len(parts), 0, -1):
        if (name := ".".join(parts[:cut])) in fields:
            if name not in parsed:
                parsed[name] = _document(fields[name])
            value = parsed[name]
            for part in parts[cut:]:
                if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
                    value = value[int(part)]
                else:
                    value = value.get(part) if isinstance(value, (dict, Mapping)) else None
            return value
    return None


def _document(value: Any) -> Any:
    if not isinstance(value, (bytes, Span)):
        return value
    try:
        return json.loads(value[:])
    except (ValueError, RecursionError):
        return None


def _usable(value: Any) -> bool:
    return isinstance(value, (int, float, numbers.Real)) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _as_size(value: Any) -> Shape:
    """A Shape of Python numbers, from a Shape, a mapping, a (height, width) pair or a length."""
    if isinstance(value, Mapping):
        value = Shape(**value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, numbers.Real):
        value = (1, 1, value)
    if not isinstance(value, (tuple, list)) or len(value) not in (2, 3):
        raise Problem(f"was given the size {value!r}; make size= return a Shape, or a number for a length")
    height, width, length = (v.item() if hasattr(v, "item") else v for v in Shape(*value))
    return Shape(round(height), round(width), length)
