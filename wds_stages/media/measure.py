"""The `size=` argument of a stage: where a sample's size is."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, get_args

from ..core.axes import checked_axes
from ..core.problem import Problem
from ..core.shape import Measures, Shape
from ..core.span import Encoded
from .arrays.kind import arrays_in
from .arrays.search import size_of_arrays
from .arrays.stored import Stored
from .audio.load import longer_than_stated
from .audio.recording import SLACK_SECONDS
from .fields import FieldSpec, check_spec, fields_of, find_field, named_field
from .given import given_size
from .kind import Wanted
from .kinds import ARRAY, BY_ENDING, KINDS, NOT_MEDIA, REVISION, VIDEO, extension, kind_of, opened
from .paths import split_path, value_at
from .probe import probe

SizeSpec: TypeAlias = FieldSpec | Mapping[str, str] | Callable[[Any], Any] | None

_LOOKED_FOR = {m: tuple(kind.name for kind in KINDS if m in kind.measures) for m in get_args(Measures)}
# Fields whose reading has never changed: a sample of these alone that failed once would fail again.
_SETTLED = NOT_MEDIA | {"jpg", "jpeg", "json", "npy"}
_NO_FILM = _SETTLED | {ending for ending, kind in BY_ENDING.items() if kind is not VIDEO}
# A length in JSON has no unit but its name. These say when it can be compared with the media's own.
_SECONDS = re.compile(r"dur|sec", re.IGNORECASE)
_COUNTS = re.compile(r"len|token|frame", re.IGNORECASE)
_OTHER_UNITS = re.compile(r"(?<![a-z])(ms|s|msecs?|milli[a-z]*|(n|num)?(words?|chars?|characters?|bytes?))(?![a-z])")


@dataclass(frozen=True)
class Measure:
    """Gives a sample's Shape, or raises.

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
    def column(self) -> str | None:
        """The name under which an index keeps these sizes; None if it must not."""
        if callable(self.spec):
            return None if self.size_id is None else f"size function {self.size_id}"
        spec = dict(self.spec) if isinstance(self.spec, Mapping) else self.spec
        unusual = {name: value for name, value in self.wanted._asdict().items() if name != "measures" and value}
        unusual |= {"collated": self.collated} if self.collated else {}
        parts = [self.measures, spec, self.prefer, self.skip, *([unusual] if unusual else [])]
        return "size " + json.dumps(parts, sort_keys=True)

    @functools.cached_property
    def wanted(self) -> Wanted:
        return Wanted(self.measures, self.axes, self.fps, self.stride, self.sound, self.axis)

    def taken_by(self, transform: Any) -> Measure:
        """Measures what the transform will take: its `field`, without those `together`, as its `sizing` says."""
        sizing = getattr(transform, "sizing", lambda wanted: wanted)
        measure = replace(self, **sizing(self.wanted)._asdict())
        if self.spec is not None:
            return measure
        return replace(
            measure, prefer=getattr(transform, "field", None), skip=tuple(getattr(transform, "together", ()))
        )

    def stands_for(self, fields: Collection[str]) -> Measure:
        """The simplest Measure that gives the same sizes to samples whose fields have these names.

        An index often holds the default sizes already, but those may be of another field than the transform's.

        >>> Measure(None, "picture", prefer="jpg").stands_for(["jpg", "txt"]).prefer is None
        True
        >>> Measure(None, "picture", prefer="npy").stands_for(["npy", "thumb.jpg"]).prefer
        'npy'
        """
        if self.collated and sum(extension(name) in ARRAY.endings for name in fields) < 2:
            return replace(self, collated=()).stands_for(fields)
        if self.sound and all(extension(name) in _NO_FILM for name in fields):
            return replace(self, sound=False).stands_for(fields)
        if self.spec is not None or any(name in fields for name in self.skip):
            return self
        preferred = _among(self.prefer, fields)
        rivals = self._named(fields) or [name for name in fields if extension(name) not in NOT_MEDIA]
        alone = len(rivals) == 1 and rivals == preferred and self.axes is None
        return replace(self, prefer=None, skip=()) if alone or not preferred else self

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
            elif ending not in ARRAY.endings:  # it could hold anything
                least = REVISION
        return least

    def by_names(self, names: Collection[str]) -> tuple[str, Callable[[Encoded], Shape]] | str | None:
        """For stored samples with these fields: the one that is measured and what measures it, or why none can be.

        None where that depends on the bytes.
        """
        fields = dict.fromkeys(names, b"")
        if callable(self.spec) or self.axes is not None or self.stride or self._paths(fields) is not None:
            return None
        told = all(extension(name) in BY_ENDING or extension(name) in NOT_MEDIA for name in names)
        if not (told or self._named([name for name in names if name not in self.skip])):
            return None
        try:
            name, wanted = self._field(fields), self.wanted
        except Problem as problem:
            return problem.text
        return name, lambda data: self._checked(probe(name, data, wanted))

    def locate(self, sample: Any) -> tuple[Any, list[str]] | None:
        """The field that is measured, and the steps to an array inside it. None for a function, or two paths."""
        if callable(self.spec) or isinstance(self.spec, Mapping):
            return None
        fields = fields_of(sample)
        return split_path(fields, str(self.spec)) if self._paths(fields) else (self._field(fields), [])

    def __call__(self, sample: Any) -> Shape:
        if callable(self.spec):
            return self._checked(given_size(self.spec(sample), self.measures))
        fields = fields_of(sample)
        paths = self._paths(fields)
        size = self._checked(self._from_media(fields) if paths is None else self._at_paths(fields, paths))
        return size._replace(length=math.ceil(size.length / self.stride)) if self.stride else size

    def reads_bytes(self, samples: Iterable[dict[Any, Any]]) -> bool:
        """Whether the sizes of these stored samples are those of their own files, as opposed to being stated."""
        spec = self.spec
        return spec is None or (isinstance(spec, str) and {type(sample.get(spec)) for sample in samples} == {bytes})

    @functools.cached_property
    def stated_name(self) -> str:
        """The last part of the path or column that gives a length, in lower case."""
        path = self.spec.get("length") if isinstance(self.spec, Mapping) else self.spec
        return re.sub("(?<=[a-z])(?=[A-Z])", "_", path.rpartition(".")[2]).lower() if isinstance(path, str) else ""

    @property
    def other_unit(self) -> bool:
        """Whether that name says that it counts no entries of an array, as "length_ms" and "n_words" do."""
        return bool(_OTHER_UNITS.search(self.stated_name)) and "token" not in self.stated_name

    @functools.cached_property
    def verifies(self) -> bool:
        """Whether a length may come from metadata, under a name that tells its unit."""
        path = self.spec.get("length") if isinstance(self.spec, Mapping) else self.spec
        if self.measures != "length" or not isinstance(path, str) or (path is self.spec and "." not in path):
            return False
        return any(unit.search(path.split(".", 1)[-1]) for unit in (_SECONDS, _COUNTS))

    def verify(self, sample: Any, shape: Shape) -> None:
        """Raises if JSON understated this sample's length, so that it would overfill a batch of `shape`."""
        if not self.verifies:
            return
        fields = fields_of(sample)
        path = (self._paths(fields) or {}).get("length", "").split(".", 1)[-1]
        if _SECONDS.search(path) or _COUNTS.search(path):
            try:
                length = self._in_place_of(fields, path).length
            except (Problem, ImportError):
                return  # there is no media to compare with
            seconds = isinstance(length, float)
            longer = seconds == bool(_SECONDS.search(path)) and length > shape.length + SLACK_SECONDS
            if longer and (seconds or not (self.other_unit or self._counts_an_axis(fields))):
                raise longer_than_stated(length, shape)

    def _counts_an_axis(self, fields: Mapping[Any, Any]) -> bool:
        """Whether the stated length is right for some axis of the array, as for features with their frames last."""
        name = self._field(fields, named=False)
        return any(self(fields).length in array.shape for _, array in arrays_in(name, opened(name, fields[name])))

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
        path = paths.get("length", "").split(".", 1)[-1]
        if not (self._paths_suffice and all(type(v) in (int, float) and 0 < v < math.inf for v in values.values())):
            if (size := self._array_at(values, parsed)) is not None:
                return size
            if not self._paths_suffice:
                raise Problem('needs two paths for its size; pass size={"height": "json.h", "width": "json.w"}')
            values = {axis: _plain(value, axis) for axis, value in values.items()}
            if not all(map(_usable, values.values())):
                try:
                    return self._in_place_of(fields, path)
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
        return Shape(round(height), round(width), float(length) if _SECONDS.search(path) else length)

    @property
    def _paths_suffice(self) -> bool:
        return self.measures != "picture" or not isinstance(self.spec, str)

    def _array_at(self, values: Mapping[str, Any], parsed: Mapping[str, Any]) -> Shape | None:
        """The size of the array at which a lone path ends, if it does."""
        if not isinstance(self.spec, str):
            return None
        if getattr(values["length"], "ndim", 0):
            return ARRAY.size(self.spec, values["length"], self.wanted)
        files = [name for name in parsed if extension(name) in ARRAY.endings and values["length"] is None]
        if inside := [path for name in files for path, _ in arrays_in(name, parsed[name])]:
            raise Problem(f"has no array {self.spec!r}, only {inside}; correct size=")
        return None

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
        height, width, length = size
        if not (0 < height < 2**31 and 0 < width < 2**31 and 0 < length < math.inf):
            raise Problem(f"has the size {tuple(size)}, in which a value is not above zero; remove it")
        return size


def in_seconds(name: str) -> bool:
    """Whether a length of this name is in seconds even where it is a whole number."""
    return bool(_SECONDS.search(name))


def _among(spec: Any, fields: Collection[Any]) -> list[Any]:
    """Those of a field's alternatives that are among these names."""
    return [name for name in (spec.split(";") if isinstance(spec, str) else [spec]) if name in fields]


def _plain(value: Any, axis: str) -> Any:
    """A number for an array of no axes, and a sequence's length for a length."""
    if getattr(value, "ndim", None) == 0:
        return (value.load() if isinstance(value, Stored) else value).item()
    if axis == "length" and (isinstance(value, list) or hasattr(value, "shape")):
        return len(value) if isinstance(value, list) else value.shape[0]
    return value


def _usable(value: Any) -> bool:
    return isinstance(value, (int, float, numbers.Real)) and not isinstance(value, bool) and 0 < float(value) < math.inf
