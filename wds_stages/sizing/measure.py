"""Reads a sample's size from where `size=` says that it is."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ..core.errors import Problem
from ..core.file_slice import Encoded, FileSlice
from ..core.shape import Measures, Shape, Span, checked_axes, size_along
from ..media.arrays.formats import PICKLE_ENDINGS
from ..media.arrays.kind import arrays_in, by_axes
from ..media.arrays.lazy import LazyArray
from ..media.arrays.npy import is_npy, npy_shape
from ..media.fields import FieldSpec, check_spec, fields_of, find_field, named_field, sample_fields, stands_for
from ..media.kind import Wanted
from ..media.kinds import BY_ENDING, KINDS, NAMED, NOT_MEDIA, REVISION, excerpts, extension, opened, probe
from ..media.paths import split_path, value_at
from .fields import Field, length_at, segment_of

SizeSpec: TypeAlias = FieldSpec | Mapping[str, str] | Callable[[Any], Any] | None
Unit: TypeAlias = Literal["count", "seconds"]

NO_COUNT = "has a length that is no whole number, though it is a count; if it is in seconds, use size=Seconds(...)"
_LOOKED_FOR = {m: tuple(kind.name for kind in KINDS if m in kind.measures) for m in get_args(Measures)}
# Fields whose reading has never changed: a sample of these alone that failed once would fail again.
_SETTLED = NOT_MEDIA | {"jpg", "jpeg", "json", "npy"}
_OF_ARRAYS = frozenset(ending for ending, kind in NAMED.items() if kind.holds_arrays)
_NO_FILM = _SETTLED | {ending for ending, kind in BY_ENDING.items() if len(kind.units) < 2}


@dataclass(frozen=True)
class Measure:
    """The `Column` of sizes: it gives a sample's Shape, or raises.

    When `spec` is None, the transform's field `prefer` is tried first, and its companions `skip` never. With
    `axes`, as in "CHW", the size is an array's. It and the rest are those of `Wanted`.
    """

    spec: SizeSpec = None
    measures: Measures = "any"
    prefer: FieldSpec | None = None
    skip: tuple[FieldSpec, ...] = ()
    size_id: str | None = None
    axes: str | None = None
    fps: float | None = None
    stride: int | None = None
    sound: bool = False
    axis: int | None = None
    collated: tuple[str, ...] = ()  # the names of the array to take where a sample has several
    longest: bool = False  # take the longest of those, and of the field that `spec` names
    seconds: bool = False
    # A count comes as an int and seconds as a float, however they were stored. An index keeps the stored numbers.
    unit: Unit | None = None
    empty: bool = False  # the length may be 0, as it is where a sample lacks the field of media or the array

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
        if self.axes is not None:
            checked_axes(self.axes)
        if self.size_id is not None and not callable(self.spec):
            raise ValueError("size_id names a function given as size=; other sizes are kept without one")

    @property
    def id(self) -> str | None:
        """The name under which an index keeps these sizes; None if it must not."""
        if callable(self.spec):
            return None if self.size_id is None else f"size function {self.size_id}" + " or 0" * self.empty
        spec = dict(self.spec) if isinstance(self.spec, Mapping) else self.spec
        unusual = {name: value for name, value in self.wanted._asdict().items() if name != "measures" and value}
        unusual |= {"collated": self.collated} if self.collated else {}
        unusual |= {"longest": True} if self.longest else {}
        unusual |= {"empty": True} if self.empty else {}
        parts = [self.measures, spec, self.prefer, self.skip, *([unusual] if unusual else [])]
        return "size " + json.dumps(parts, sort_keys=True)

    @property
    def gives(self) -> Literal["sizes"]:
        return "sizes"

    @property
    def part(self) -> None:
        return None

    @property
    def is_function(self) -> bool:
        return callable(self.spec)

    @property
    def description(self) -> dict[str, Any]:
        return {"size": self.spec, "measures": self.measures}

    @property
    def named(self) -> list[str]:
        """The fields and paths that it names."""
        spec = self.prefer if self.spec is None else self.spec
        return [*spec.values()] if isinstance(spec, Mapping) else spec.split(";") if isinstance(spec, str) else []

    @functools.cached_property
    def wanted(self) -> Wanted:
        return Wanted(self.measures, self.axes, self.fps, self.stride, self.sound, self.axis, self.seconds)

    def stands_for(self, fields: Collection[str]) -> Measure:
        """The simplest Measure that gives the same sizes to samples whose fields have these names.

        An index often holds the default sizes already, but those may be of another field than the transform's.

        >>> Measure(None, "picture", prefer="jpg").stands_for(["jpg", "txt"]).prefer is None
        True
        >>> Measure(None, "picture", prefer="npy").stands_for(["npy", "thumb.jpg"]).prefer
        'npy'
        """
        if self.unit:
            return replace(self, unit=None).stands_for(fields)
        if self.collated and not self.longest and sum(extension(name) in _OF_ARRAYS for name in fields) < 2:
            return replace(self, collated=()).stands_for(fields)
        if (self.sound or self.seconds) and all(extension(name) in _NO_FILM for name in fields):
            return replace(self, sound=False, seconds=False).stands_for(fields)
        if self.spec is not None or any(_among(name, fields) for name in self.skip):
            return self
        preferred = _among(self.prefer, fields)
        rivals = self._named(fields) or [name for name in fields if extension(name) not in NOT_MEDIA]
        alone = len(rivals) == 1 and rivals == preferred and self.axes is None
        return replace(self, prefer=None, skip=()) if alone or not preferred else self

    def plainest(self, fields: Collection[str], always: Collection[str] = ()) -> Measure:
        """As `stands_for`, where a field that `size=` names and one that a transform takes are also one and the same.

        `always` are the fields that no sample lacks.

        >>> Measure("jpg;png", "picture").plainest(["jpg", "json"]) == Measure(None, "picture")
        True
        >>> Measure(None, "picture", prefer="jpg").plainest(["jpg", "mask.png"], always=["jpg"]).spec
        'jpg'
        """
        measure = self.stands_for(fields)
        spec = measure.prefer if measure.spec is None else measure.spec
        named = _among(spec, fields) if isinstance(spec, str) else []
        if len(named) != 1 or measure.axes is not None or measure.empty:
            return measure
        alone = all(name in named or extension(name) in (*NOT_MEDIA, "json") for name in fields)
        if not (alone or named[0] in always):
            return measure
        kind, taken = BY_ENDING.get(extension(named[0])), replace(measure, spec=None, prefer=named[0], skip=())
        if kind and measure.measures in kind.measures and (default := taken.stands_for(fields)).prefer is None:
            return default
        if alone and named[0] in always and extension(named[0]) == "npy" and measure.measures == "length":
            return replace(taken, prefer=None)
        return replace(taken, spec=named[0], prefer=None)

    def accepts(self, kept: Mapping[str, Any], fields: Collection[str]) -> bool:
        """Not sizes from a probe that has since been corrected."""
        return bool(kept.get("revision", 0) >= self.revision(fields, failed=bool(kept["problems"])))

    def revision(self, fields: Collection[str], *, failed: bool = False) -> int:
        """The least revision of the probes whose sizes hold, in a shard with these fields.

        `failed` says that some samples could not be measured then.
        """
        if callable(self.spec):
            return 0
        least = int(failed and any(extension(name) not in _SETTLED for name in fields))
        if self._paths(dict.fromkeys(fields, b"")) is not None:
            return least
        read = _among(self.spec, fields) or _among(self.prefer, fields) or self._named(fields) or fields
        for ending in {extension(name) for name in read if name not in self.skip} - _SETTLED:
            if ending in BY_ENDING:
                least = max(least, BY_ENDING[ending].revised.get(ending, 0))
            elif ending not in _OF_ARRAYS:  # it could hold anything
                least = REVISION
        return least

    def by_names(self, names: Collection[str]) -> tuple[str, Callable[[Encoded], Shape]] | str | None:
        """For stored samples with these fields: the one that is measured and what measures it, or why none can be.

        None where that depends on the bytes.
        """
        fields = dict.fromkeys(names, b"")
        if (
            callable(self.spec)
            or self.axes
            or self.stride
            or self.longest
            or self.empty
            or self._paths(fields) is not None
        ):
            return None
        told = all(extension(name) in BY_ENDING or extension(name) in NOT_MEDIA for name in names)
        if not (told or self._named([name for name in names if name not in self.skip])):
            return None
        try:
            name, wanted = self._field(fields), self.wanted
        except Problem as problem:
            return problem.text
        return name, lambda data: self._checked(probe(name, data, wanted))

    def __call__(self, sample: Any) -> Shape:
        if callable(self.spec):
            size = self._checked(given_size(self.spec(sample), self.measures))
        elif span := segment_of(sample):
            if isinstance(size := self.of_spans(sample, [span])[0], Problem):
                raise size
        else:
            size = self._whole(fields_of(sample))
        return self._in_unit(size)

    def _whole(self, fields: Mapping[Any, Any]) -> Shape:
        size = self._checked(self._stored_size(fields))
        return size._replace(length=math.ceil(size.length / self.stride)) if self.stride else size

    def of_spans(self, sample: Any, spans: Sequence[Span]) -> list[Any]:
        """The size of each of a recording's segments, or a Problem. What its JSON states is of the whole."""
        fields = fields_of(sample)
        paths = self._paths(fields) or {}
        stated = "length" in paths and paths["length"] not in fields and self.unit != "count"
        if (
            (paths and not stated)
            or self.axes
            or self.longest
            or (self.empty and named_field(fields, str(self.spec)) is None)
        ):
            return [self._whole(fields)] * len(spans)
        name = self._field(fields, named=not stated)
        if (
            (kind := BY_ENDING.get(extension(name))) is None
            or "seconds" not in kind.units
            or self.measures not in kind.measures
        ):
            return [self._whole(fields)] * len(spans)
        found = excerpts(name, fields[name], spans, self.wanted)
        return [each if isinstance(each, Problem) else each[0] for each in found]

    def _in_unit(self, size: Shape) -> Shape:
        if self.unit is None or type(size.length) is (int if self.unit == "count" else float):
            return size
        if self.unit == "count" and size.length % 1:
            raise Problem(NO_COUNT)
        return size._replace(length=int(size.length) if self.unit == "count" else float(size.length))

    def _stored_size(self, fields: Mapping[Any, Any]) -> Shape:
        others = [length_at(fields, Field(name, self.axis or 0)) for name in self.collated] if self.longest else []
        if self.spec is None and any(others):
            return Shape(length=max(others))
        paths = self._paths(fields)
        if self.empty and self.names_file and fields.get(named_field(fields, str(self.spec))) is None:
            return Shape(length=0)
        size = self._from_media(fields) if paths is None else self._at_paths(fields, paths)
        return size._replace(length=max(size.length, *others)) if others else size

    @property
    def names_file(self) -> bool:
        """Whether `size=` is the name of a field of media or of an array."""
        return isinstance(self.spec, str) and "json." not in self.spec and extension(self.spec) in NAMED

    def is_stated(self, sample: Any) -> bool:
        """Whether this sample's size is a number that someone stored or computes, as opposed to its media's own."""
        if callable(self.spec):
            return True
        fields = fields_of(sample)
        path = (self._paths(fields) or {}).get("length")
        return path is not None and not length_at(fields, Field(path))

    def reads_bytes(self, samples: Iterable[dict[Any, Any]]) -> bool:
        """Whether the sizes of these stored samples are those of their own files, as opposed to being stated."""
        spec = self.spec
        return spec is None or (isinstance(spec, str) and {type(sample.get(spec)) for sample in samples} == {bytes})

    def _paths(self, fields: Mapping[Any, Any]) -> Mapping[str, str] | None:
        if not isinstance(self.spec, str):
            return None if self.spec is None or not isinstance(self.spec, Mapping) else self.spec
        if type(fields.get(self.spec)) in (int, float):  # as a joined column is
            return {"length": self.spec}
        if "." not in self.spec or named_field(fields, self.spec) is not None:
            return None
        return {"length": self.spec} if "json." in self.spec or split_path(fields, self.spec) else None

    def _named(self, fields: Collection[str]) -> list[str]:
        """Those whose names say that they are media of a kind that is looked for."""
        return [n for n in fields if (kind := BY_ENDING.get(extension(n))) and self.measures in kind.measures]

    def _field(self, fields: Mapping[Any, Any], *, named: bool = True) -> Any:
        spec = self.spec if named and isinstance(self.spec, (str, int)) else None
        if spec is None and self.prefer is not None:
            spec = named_field(fields, self.prefer)
        elif isinstance(spec, str) and spec not in fields and f"{spec}.npy" in fields:  # as the collates find it
            return f"{spec}.npy"
        try:
            return find_field(fields, spec, _LOOKED_FOR[self.measures], "size", self.skip)
        except Problem:
            if spec is not None or self._named(fields) or not (found := [n for n in self.collated if n in fields]):
                raise
            return found[0]

    def _from_media(self, fields: Mapping[Any, Any], *, named: bool = True) -> Shape:
        if self.axes is not None and not (named and self.spec is not None) and not _among(self.prefer, fields):
            return size_of_arrays(fields, self.axes, self.skip)
        name = self._field(fields, named=named)
        return probe(name, fields[name], self.wanted)

    def _at_paths(self, fields: Mapping[Any, Any], paths: Mapping[str, str]) -> Shape:
        parsed: dict[str, Any] = {}
        values = {axis: value_at(fields, path, parsed) for axis, path in paths.items()}
        if self.empty and type(values["length"]) in (int, float, list) and not values["length"]:
            return Shape(length=0)
        if not (self._paths_suffice and all(type(v) in (int, float) and 0 < v < math.inf for v in values.values())):
            if (size := self._array_at(values, parsed)) is not None:
                return size
            if not self._paths_suffice:
                raise Problem('needs two paths for its size; pass size={"height": "json.h", "width": "json.w"}')
            values = {axis: _plain(value, axis) for axis, value in values.items()}
            if not all(map(_usable, values.values())):
                try:
                    return self._from_media(fields, named=False)
                except Problem as problem:
                    with contextlib.suppress(ValueError, RecursionError):  # with no media, digits in a string will do
                        values = {axis: json.loads(v) if isinstance(v, str) else v for axis, v in values.items()}
                    if not all(map(_usable, values.values())):
                        where = ", ".join(paths.values())
                        raise type(problem)(f"has no size at {where}, and {problem.text}") from None
        height, width, length = values.get("height", 1), values.get("width", 1), values.get("length", 1)
        if self.fps and "length" in values:  # a stored count is at the clip's own rate, which only the clip can tell
            with contextlib.suppress(Problem):
                return Shape(round(height), round(width), self._from_media(fields, named=False).length)
        return Shape(round(height), round(width), length)

    @property
    def _paths_suffice(self) -> bool:
        return self.measures != "picture" or not isinstance(self.spec, str)

    def _array_at(self, values: Mapping[str, Any], parsed: Mapping[str, Any]) -> Shape | None:
        """The size of the array at which a lone path ends, if it does."""
        if not isinstance(self.spec, str):
            return None
        if getattr(values["length"], "ndim", 0):
            return probe(self.spec, values["length"], self.wanted)
        files = [name for name in parsed if extension(name) in _OF_ARRAYS and values["length"] is None]
        if inside := [path for name in files for path, _ in arrays_in(name, parsed[name])]:
            raise Problem(f"has no array {self.spec!r}, only {inside}; correct size=")
        return None

    def _checked(self, size: Shape) -> Shape:
        height, width, length = size
        if not (0 < height < 2**31 and 0 < width < 2**31 and (0 < length < math.inf or (self.empty and not length))):
            raise Problem(f"has the size {tuple(size)}, in which a value is not above zero; remove it")
        return size


def _among(spec: Any, fields: Collection[Any]) -> list[Any]:
    """Those of a field's alternatives that are among these names."""
    present = dict.fromkeys(fields, True)
    found = (named_field(present, each) for each in (spec.split(";") if isinstance(spec, str) else [spec]))
    return [name for each in found if each is not None for name in stands_for(each)]


def _plain(value: Any, axis: str) -> Any:
    """A number for an array of no axes, and a sequence's length for a length."""
    if getattr(value, "ndim", None) == 0:
        return (value.load() if isinstance(value, LazyArray) else value).item()
    if axis == "length" and (isinstance(value, list) or hasattr(value, "shape")):
        return len(value) if isinstance(value, list) else value.shape[0]
    return value


def _usable(value: Any) -> bool:
    return isinstance(value, (int, float, numbers.Real)) and not isinstance(value, bool) and 0 < float(value) < math.inf


def given_size(given: Any, measures: Measures) -> Shape:
    """Raises unless it holds what the buckets measure."""
    if measures == "picture" and isinstance(given, numbers.Real):
        raise Problem(f"was given the size {given!r}; make size= return a Shape with height and width")
    size = _as_size(given)
    if measures == "length" and _lacks_length(given, size):
        raise Problem(
            f"was given the size {given!r}, which has no length; make size= return a number, or Shape(length=...)"
        )
    return size


def _lacks_length(given: Any, size: Shape) -> bool:
    """A pair, or `Shape(n)`, whose n is a height. An image of one frame has a width too."""
    if size.length != 1:
        return False
    if isinstance(given, Mapping):
        return "length" not in given
    if isinstance(given, Shape):
        return size.height > 1 and (size.width, size.length) == (1, 1) and not isinstance(size.length, float)
    return bool(np.shape(given) == (2,))


def _as_size(value: Any) -> Shape:
    """A Shape of Python numbers, from a Shape, a mapping, a (height, width) pair or a length."""
    if type(value) is int:
        return Shape(1, 1, value)
    if isinstance(value, Mapping):
        value = Shape(**value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, numbers.Real):
        value = (1, 1, value)
    if not isinstance(value, (tuple, list)) or len(value) not in (2, 3):
        raise Problem(f"was given the size {value!r}; make size= return a Shape, or a number for a length")
    height, width, length = (v.item() if hasattr(v, "item") else v for v in Shape(*value))
    return Shape(round(height), round(width), length)


def size_of_arrays(fields: Mapping[Any, Any], axes: str, skip: tuple[Any, ...]) -> Shape:
    """The size of the arrays that have these axes, in any field but those to `skip`."""
    names = _candidates(tuple(fields), skip)
    if len(names) == 1 and is_npy(lone := fields[names[0]]) and (size := size_along(axes, npy_shape(lone))):
        return size
    worth = [name for name in names if _may_hold_arrays(name, fields[name])]
    if found := {path: array for name in worth for path, array in arrays_in(name, opened(name, fields[name]))}:
        return by_axes(found, axes)
    if pickled := [name for name in names if extension(name) in PICKLE_ENDINGS]:
        raise Problem(
            f"has no array but in {pickled[0]!r}, a pickle, which is not opened, as that could run code; "
            "pass size= as a function, or store it as .npy"
        )
    raise Problem(f"has no array, only {sample_fields(fields, skip)}; name one with size=")


@functools.lru_cache(maxsize=256)
def _candidates(names: tuple[Any, ...], skip: tuple[Any, ...]) -> list[Any]:
    endings = {name: extension(name) for name in sample_fields(names, skip)}
    return [name for name, ending in endings.items() if ending not in BY_ENDING and ending not in NOT_MEDIA]


def _may_hold_arrays(name: Any, value: Any) -> bool:
    return extension(name) in (*_OF_ARRAYS, "gz") or not isinstance(value, (bytes, FileSlice)) or is_npy(value)
