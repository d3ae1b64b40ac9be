"""Turns every form of `size=` into an Axis, once, from what the transform and the collate need and a few samples."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

from ..core.errors import NOT_THE_SAMPLE, Problem, SetupError
from ..core.shape import Measures, Shape
from ..media.fields import FieldSpec, fields_of, named_field, sample_fields
from ..media.kinds import BY_ENDING, NAMED, NOT_MEDIA, extension, kind_of
from ..media.needs import PER_TOKEN, Decodes, FrameCount, Needs
from .axis import Axis
from .declared import Length
from .fields import Field, Path, arrays_of, length_at, seconds_of, shape_at
from .measure import Measure, SizeSpec, Unit

Size: TypeAlias = SizeSpec | Length | Mapping[str, Length]
LOOKED_AT, LOOKED_AT_BYTES = 16, 32 << 20


class Example(NamedTuple):
    """One of the first samples. The user's code runs on it only where the stage must know what to cut."""

    stored: Any
    length: float
    given: Callable[[], Any]  # as the stage gets it, after the steps before
    transformed: Callable[[], Any]


class Limit(Protocol):
    """On one sample's length."""

    @property
    def most(self) -> float: ...

    @property
    def cuts(self) -> bool: ...

    @property
    def choice(self) -> str: ...


# Gives the first samples that have a size in this column.
Look: TypeAlias = Callable[[Measure], Sequence[Example]]


@dataclass(frozen=True)
class Sizing:
    """What a stage's arguments say of its sizes."""

    column: Measure
    declared: Length | None
    decodes: Decodes | None  # of the measured field
    opaque: bool  # code of the user's comes between the stored sample and the collate
    collate: Needs
    bounded: bool  # by a budget or a capacity
    limit: float | None  # of one sample's length
    cuts: bool
    splits: bool = False
    # Where the size is several lengths, this is the first.
    name: str | None = None
    others: tuple[Sizing, ...] = ()

    @classmethod
    def of(
        cls,
        size: Size,
        size_id: str | None,
        measures: Measures,
        transform: Needs,
        collate: Needs,
        bounded: bool = False,
        overlong: Limit | None = None,
        **wanted: Any,
    ) -> Sizing:
        """`wanted` is how the buckets want sizes taken."""
        if (axes := named_axes(size)) is not None:
            return cls._of_axes(axes, size_id, transform, collate)
        declared, decodes = size if isinstance(size, Length) else None, _decoded(transform, measures)
        if isinstance(size, Length):
            _check_declared(size, measures, decodes)
            seconds = size.unit == "seconds" and not (decodes and decodes.kind == "sound")
            wanted |= {"unit": size.unit, "axis": size.axis or None, "seconds": seconds}
            size_id, size = size.id or size_id, size.source
        column = _taken_by(Measure(cast(SizeSpec, size), measures, size_id=size_id, **wanted), decodes)
        limit, cuts = (overlong.most, overlong.cuts) if overlong else (None, False)
        splits = overlong is not None and overlong.choice == "split"
        sizing = cls(column, declared, decodes, transform.opaque, collate, bounded, limit, cuts, splits)
        if measures != "length" or column.axes:
            return sizing
        if size is None:  # among several arrays, the collate's
            names = (f"{key}{ending}" for key in sizing.keys or ["input_ids"] for ending in ("", ".npy"))
            column = replace(column, collated=tuple(names))
        # A transform may turn the axes. Under a budget alone, what it gives is checked; a limit needs the length first.
        along = limit is not None or (bounded and not transform.opaque)
        if collate.axis and along and not (declared or decodes or sizing.names_another):
            column = replace(column, axis=collate.axis)
        return replace(sizing, column=column)

    @classmethod
    def _of_axes(cls, axes: Mapping[str, Length], size_id: str | None, transform: Needs, collate: Needs) -> Sizing:
        """The transform's sound is for the axes in seconds, and its frames and a pack's tokens are for the first."""
        if size_id is not None:
            raise ValueError("size_id cannot name several functions; give each axis its own, as in Count(fn, id='v1')")
        found: list[Sizing] = []
        for name, size in axes.items():
            kinds = ("sound",) if size.unit == "seconds" else () if found else ("frames",)
            own = replace(transform, decodes=tuple(each for each in transform.decodes if each.kind in kinds))
            sizing = cls.of(size, None, "length", own, replace(collate, tokens=None) if found else collate, True)
            found.append(replace(sizing, name=name, column=replace(sizing.column, empty=bool(found))))
        first = found[0]
        if any(each.kind == "frames" for each in transform.decodes):
            source = first.column.spec
            of_array = first.column.names_file and NAMED[extension(source)].holds_arrays
            if not first.decodes or (of_array and source != first.decodes.field):
                raise ValueError(
                    "fit_video takes as many frames as the first axis counts; put the frames first, or give it frames="
                )
        return replace(first, others=tuple(found[1:]))

    @property
    def columns(self) -> list[Measure]:
        return [each.column for each in (self, *self.others)]

    def behind_maps(self) -> Sizing:
        """For a plan, which measures samples before steps that may do all that a transform may."""
        turned = self.column.axis and self.limit is None and not self.declared
        return replace(self, opaque=True, column=replace(self.column, axis=None) if turned else self.column)

    @property
    def keys(self) -> tuple[FieldSpec, ...]:
        """The fields that the collate pads or packs."""
        return self.collate.padded or (() if self.collate.tokens is None else (self.collate.tokens,))

    @property
    def names_another(self) -> bool:
        """Whether `size=` names a field of its own that the collate does not read."""
        spec, keys = self.column.spec, self.keys
        if isinstance(spec, int):
            return spec not in keys
        stored = isinstance(spec, str) and extension(spec) in (*NAMED, *NOT_MEDIA)
        return stored and not any(name in keys or name.removesuffix(".npy") in keys for name in str(spec).split(";"))

    @property
    def is_padded(self) -> bool:
        """Whether the collate pads what is measured, so that the plan must leave room for that."""
        if self.decodes:
            return self.decodes.key in self.collate.padded
        if self.declared and self.declared.fields is not None:
            return any(
                str(name).removesuffix(".npy") in map(_bare, self.collate.padded) for name in self.declared.fields
            )
        return self.opaque or not self.names_another

    @property
    def gives_sides(self) -> bool:
        """Whether `size=` may give a height and width of its own accord, as opposed to those of the media."""
        spec = self.column.spec
        return not self.declared and (callable(spec) or (isinstance(spec, Mapping) and len(spec) > 1))

    @property
    def frame_count(self) -> FrameCount | None:
        """None where a function counts the frames, and so answers for their pace."""
        column = self.column
        return None if callable(column.spec) and not column.fps else FrameCount(column.fps, column.stride or 1)


def named_axes(size: Size) -> Mapping[str, Length] | None:
    """The axes of a size that is several lengths. A mapping of paths gives one sample's height, width and length."""
    if not isinstance(size, Mapping) or all(name in Shape._fields and type(own) is str for name, own in size.items()):
        return None
    for name, own in size.items():
        if not isinstance(own, Length):
            raise ValueError(
                f"size must map height, width or length to paths, or each of several axes to a Count or to Seconds, "
                f"but has {own!r} for {name!r}; write Count({own!r}) or Seconds({own!r})"
            )
    if len(size) < 2:
        raise ValueError(f"size has one axis, {next(iter(size))!r}; pass its Count or Seconds by itself")
    return cast(Mapping[str, Length], size)


def resolve(sizing: Sizing, look: Look) -> Axis:
    if sizing.name is None:
        return _lone_axis(sizing, look)
    first = replace(_lone_axis(sizing, look), name=sizing.name) if sizing.collate.rows else _named_axis(sizing, look)
    return replace(first, others=tuple(_named_axis(each, look) for each in sizing.others))


def _named_axis(sizing: Sizing, look: Look) -> Axis:
    """Beside other axes, a field has this length only if it is listed, is the source, or has it in every sample."""
    column, declared = sizing.column, sizing.declared
    assert declared is not None
    examples = [] if column.names_file else [each for each in look(column) if each.length]
    stated, counts = not column.names_file, column.unit == "count"
    names: Sequence[FieldSpec | Path] = declared.fields or ()
    if declared.fields is None and counts and not stated:
        names = [str(column.spec)]
    elif declared.fields is None and counts and len({each.length for each in examples}) > 2:
        found = _as_long(examples, [arrays_of(each.stored) for each in examples], (declared.axis,))
        names = [field.name for field, (matches, _) in found.items() if matches == len(examples)]
    return Axis(
        replace(column, seconds=not counts and not column.sound),
        tuple(Field(name, declared.axis) for name in names),
        strict=counts,
        plays=not counts and stated and declared.fields != () and any(seconds_of(each.stored) for each in examples),
        stated=stated,
        decodes=sizing.decodes,
        collate=sizing.collate,
        name=sizing.name,
    )


def _lone_axis(sizing: Sizing, look: Look) -> Axis:
    column, declared, collate = sizing.column, sizing.declared, sizing.collate
    axis = Axis(column, decodes=sizing.decodes, collate=collate, splits=sizing.splits)
    if column.axes:
        return replace(axis, budgeted=(Field(column.spec or 0),) * (sizing.bounded and sizing.opaque))  # type: ignore[arg-type]
    if column.measures != "length":
        return axis
    examples = look(column) if _needs_look(sizing) else ()
    _refuse_text(sizing, examples)
    stated = any(column.is_stated(each.stored) for each in examples)
    arrays = [arrays_of(each.stored) for each in examples]
    unit = column.unit or (_stated_unit(sizing, examples, arrays) if stated else _media_unit(sizing, examples))
    played = unit == "seconds" and any(seconds_of(each.stored) for each in examples)
    listed = None if declared is None else declared.fields
    axis = replace(axis, stated=stated, plays=played and listed != (), meant=listed is not None)
    if listed is not None:
        fields = tuple(Field(name, declared.axis if declared else 0) for name in listed)
    else:
        fields = () if unit == "seconds" else _found_fields(sizing, examples, arrays, stated=stated)
    if unit != "seconds":
        budgeted = _budgeted(sizing, fields, examples, stated=stated)
        axis = replace(axis, frames=not (sizing.cuts and fields) or _counts_frames(sizing, examples))
        axis = replace(axis, budgeted=budgeted, strict=bool(declared or column.axis))
        column = _longest(sizing, budgeted, examples) if budgeted and not stated and listed is None else column
        unit = unit if declared or fields or budgeted else None  # a number that counts no field stays as it is
    seconds = unit == "seconds" and not column.sound
    return replace(axis, fields=fields, column=replace(column, unit=unit, seconds=seconds))


def _decoded(transform: Needs, measures: Measures) -> Decodes | None:
    """What the transform takes of the field that these buckets measure."""
    kinds = {"picture": ("image", "frames"), "length": ("sound", "frames")}.get(measures, ())
    return next((each for each in transform.decodes if each.kind in kinds), next(iter(transform.decodes), None))


def _taken_by(column: Measure, decodes: Decodes | None) -> Measure:
    if decodes is None:
        return column
    if decodes.kind == "frames":
        if column.fps and (decodes.fps not in (None, column.fps) or decodes.stride > 1):
            own = f"fps={decodes.fps}" if decodes.fps else f"stride={decodes.stride}"
            raise ValueError(f"the buckets count frames at fps={column.fps}, but fit_video has {own}; leave that out")
        column = replace(column, fps=column.fps or decodes.fps, stride=decodes.stride if decodes.stride > 1 else None)
    column = replace(column, sound=decodes.kind == "sound" and column.measures == "length")
    return replace(column, prefer=decodes.field, skip=decodes.together) if column.spec is None else column


def _check_declared(size: Length, measures: Measures, decodes: Decodes | None) -> None:
    name, kind = type(size).__name__, NAMED.get(extension(size.source))
    if measures == "picture":
        raise ValueError(f"{name} gives a length, but these buckets go by height and width; use LengthBuckets")
    if size.unit == "count" and kind and kind.units == ("seconds",):
        raise ValueError(f"{size.source!r} is sound, whose length is in seconds; write Seconds({size.source!r})")
    if size.unit == "seconds" and kind and "seconds" not in kind.units:
        raise ValueError(f"{size.source!r} has no length in seconds; write Count({size.source!r})")
    if size.unit == "seconds" and decodes and decodes.kind == "frames":
        raise ValueError("fit_video takes as many frames as the size counts; write Count(...), or give it frames=")


def _needs_look(sizing: Sizing) -> bool:
    """A field of media or of one array tells its unit, and our own transforms and collates tell the rest."""
    spec, hidden = sizing.column.spec, sizing.opaque or sizing.collate.opaque
    told = spec is None or all(extension(name) in (*BY_ENDING, "npy") for name in str(spec).split(";"))
    told = told or (callable(spec) and not sizing.bounded and not sizing.decodes)  # then its unit decides nothing
    several = len(sizing.collate.padded) > 1 and (spec is not None or sizing.limit is not None)
    return sizing.cuts or not told or (sizing.bounded and not sizing.decodes and (hidden or several))


def _refuse_text(sizing: Sizing, examples: Sequence[Example]) -> None:
    spec = sizing.column.spec
    if sizing.collate.rows and not sizing.declared and isinstance(spec, str):
        samples = (fields_of(each.stored) for each in examples)
        if extension(spec) in NOT_MEDIA - {"cls"} or any(type(f.get(named_field(f, spec))) is str for f in samples):
            raise SetupError(
                f"size={spec!r} counts characters, so rows of tokens would be mostly empty. Count the tokens once, as "
                'in shards.compute(lambda sample: {"tokens": len(tokenize(sample))}, id="v1"), and pass '
                f'size=Count("tokens"); if each character is a token, write size=Count({spec!r})'
            )


def _media_unit(sizing: Sizing, examples: Sequence[Example]) -> Unit | None:
    """Each kind of media gives its lengths in its own unit: sound as floats. Only cutting needs a single one."""
    units: set[Unit] = {"seconds" if isinstance(each.length, float) else "count" for each in examples}
    if len(units) > 1 and sizing.cuts:
        raise SetupError(
            "some samples are measured in seconds and others in tokens or frames, so no one limit can cut both; give "
            "each kind a stage of its own, or name a length that all have with size=Count(...) or Seconds(...)"
        )
    if sizing.column.sound:
        return "seconds"
    return units.pop() if len(units) == 1 and (sizing.cuts or "seconds" in units) else None


def _stated_unit(sizing: Sizing, examples: Sequence[Example], arrays: Sequence[Mapping[Path, Any]]) -> Unit:
    """Seconds, if the numbers are those of the samples' sound, or are not whole."""
    if any(each.length % 1 for each in examples):
        return "seconds"
    if all(any(each.length in shape for shape in found.values()) for each, found in zip(examples, arrays)):
        return "count"
    played = [(each.length, seconds) for each in examples if (seconds := seconds_of(each.stored))]
    # Whole seconds are rounded either way. Every other unit is finer, and gives greater numbers.
    near = sum(length < seconds + 1 for length, seconds in played)
    if sizing.decodes and sizing.decodes.kind == "frames":
        return "count"
    if 0 < 2 * near <= len(played):
        raise _doubt(sizing, "may be the seconds of the sound, or a count of something else", "Count", "Seconds")
    return "seconds" if near else "count"


def _counts_frames(sizing: Sizing, examples: Sequence[Example]) -> bool:
    """Whether the samples' clips are as long as their sizes say, give or take the frames by which decoders differ."""
    if sizing.decodes and sizing.decodes.kind == "frames":
        return True
    near = []
    for each in examples:
        counts = []
        for name in (sizing.decodes and sizing.decodes.field, *sample_fields(fields_of(each.stored))):
            with contextlib.suppress(Problem):
                counts.append(Measure(name, "picture")(each.stored).length)
        if clips := [count for count in counts if count > 1]:
            near.append(any(abs(count - each.length) <= 2 for count in clips))
    return 2 * sum(near) > len(near)


def _found_fields(
    sizing: Sizing, examples: Sequence[Example], arrays: Sequence[Mapping[Path, Any]], *, stated: bool
) -> tuple[Field, ...]:
    """The source, the collate's tokens, and what else has the measured length in every sample looked at."""
    column, collate, declared = sizing.column, sizing.collate, sizing.declared
    first = declared.axis if declared else column.axis or 0
    fields = [] if collate.tokens is None else [Field(collate.tokens)]
    if declared and not stated and not callable(declared.source):
        fields.append(Field(declared.source, first))
    axes: Sequence[int] = (first, collate.axis, 0, -1) if stated or sizing.cuts else (first,)
    found = _as_long(examples, arrays, axes)
    if sizing.cuts:  # which happens after the steps before the stage, or for what the transform makes, after that
        found = _as_long(examples, [_tried(each.given) for each in examples], axes)
        found = found or _as_long(examples, [_tried(each.transformed) for each in examples], axes)
    if declared and (fields or sizing.keys):  # then only what the collate takes, or the convention names
        names = {*map(_bare, sizing.keys), *PER_TOKEN}
        found = {each: n for each, n in found.items() if {_bare(each.name[-1]), _joined(each.name)} & names}  # type: ignore[index,arg-type]
    for field, (matches, samples) in found.items():
        if matches == samples:
            fields.append(field)
        elif sizing.cuts and 2 * matches > samples:
            raise _doubt(sizing, f"is the length of {field} in most samples, but not in all", "Count", cutting=True)
    if sizing.cuts and column.spec is None and any(len({*_lengths(sizing, each)}) > 1 for each in examples):
        raise _doubt(sizing, f"may be that of any of {list(collate.padded)}", "Count", cutting=True)
    if stated and declared and not found:  # they are made later, or every count is stale
        fields += [Field(key, first or collate.axis) for key in collate.padded if sizing.is_padded]
    return tuple(dict.fromkeys(fields))


def _as_long(
    examples: Sequence[Example], arrays: Sequence[Mapping[Path, tuple[int, ...]]], axes: Sequence[int]
) -> dict[Field, tuple[int, int]]:
    """For each array that has its sample's length: in how many samples it does, and in how many it should.

    A sample in which no array has it says nothing. It is refused by itself if it is ever cut.
    """
    telling = [(each.length, found) for each, found in zip(examples, arrays)]
    telling = [(length, found) for length, found in telling if any(length in shape for shape in found.values())]
    result = {}
    for path in dict.fromkeys(path for _, found in telling for path in found):
        own = [(length, found[path]) for length, found in telling if path in found]
        matches = {a: sum(-len(shape) <= a < len(shape) and shape[a] == n for n, shape in own) for a in axes}
        if best := max(matches.values()):
            result[Field(path, max(matches, key=matches.__getitem__))] = best, len(own)
    return result


def _budgeted(
    sizing: Sizing, fields: tuple[Field, ...], examples: Sequence[Example], *, stated: bool
) -> tuple[Field, ...]:
    """What our collate pads or packs; under another collate, the fields themselves."""
    declared, collate = sizing.declared, sizing.collate
    listed = None if declared is None else declared.fields
    if not sizing.bounded or listed == () or (sizing.decodes and not sizing.is_padded):
        return ()
    axes = {field: _axes(examples, field.name) for field in fields}
    if not collate.padded:
        # Nothing says how a transform leaves the axes of an array that has several.
        own = tuple(field for field in fields if declared or not sizing.opaque or axes[field] <= {1})
        text = all(each <= {1} for each in axes.values()) and not any(_has_media(each.stored) for each in examples)
        return (*own, Field("input_ids")) if collate.opaque and text and listed is None else own
    keys: Sequence[FieldSpec] = [sizing.decodes.key] if sizing.decodes else collate.padded if sizing.is_padded else ()
    if listed is not None:
        keys = [key for key in keys if _bare(key) in map(_bare, listed)]
    elif sizing.column.spec is not None and (measured := set().union(*axes.values())):
        keys = [key for key in keys if _axes(examples, key) <= measured]  # tokens are not counted in frames of features
    elif stated and not declared and not sizing.decodes and examples:
        if all(_has_media(each.stored) for each in examples):
            return ()  # beside sound or video, it may count their samples, frames or milliseconds
        shorter = all(each.length < max(_lengths(sizing, each), default=0) for each in examples)
        if shorter and not sizing.opaque and len(examples) > 1:
            raise _doubt(sizing, f"is less than the length of {list(keys)}, which the collate pads", "Count", "Seconds")
    return tuple(Field(key, collate.axis) for key in keys)


def _axes(examples: Sequence[Example], name: FieldSpec | Path) -> set[int]:
    """How many axes the stored arrays of that name have."""
    return {len(shape_at(fields_of(each.stored), name)) for each in examples} - {0}


def _longest(sizing: Sizing, budgeted: Sequence[Field], examples: Sequence[Example]) -> Measure:
    """Where the collate pads several stored arrays under a budget, a sample is as long as its longest."""
    column, keys, axis = sizing.column, [field.name for field in budgeted], sizing.collate.axis
    if (
        len(keys) < 2
        or not sizing.collate.padded
        or sizing.decodes
        or sizing.limit is not None
        or axis != (column.axis or 0)
    ):
        return column
    if column.spec is not None and not any(n > each.length for each in examples for n in _lengths(sizing, each)):
        return column
    return replace(column, longest=True, collated=tuple(keys))  # type: ignore[arg-type]


def _doubt(sizing: Sizing, what: str, *kinds: str, cutting: bool = False) -> SetupError:
    spec, keys = sizing.column.spec, list(sizing.keys) or ["..."]
    source = repr(keys[0]) if spec is None else repr(spec) if isinstance(spec, (str, int)) else "..."
    if cutting:
        ways = f"list the fields to cut, as in size=Count({source}, fields=[{keys[0]!r}])"
    else:
        ways = f"write size=Count({source}, fields={keys!r}) if it counts those, or fields=[] if it counts no field"
    return SetupError(f"the size {what}; {ways}" + f", or size=Seconds({source})" * ("Seconds" in kinds))


def _tried(make: Callable[[], Any]) -> dict[Path, tuple[int, ...]]:
    """A sample that fails says nothing here. It goes to the handler when its batch is made."""
    try:
        return arrays_of(make())
    except NOT_THE_SAMPLE:
        raise
    except Exception:
        return {}


def _lengths(sizing: Sizing, example: Example) -> list[int]:
    """Of the stored arrays that the collate pads."""
    fields, collate = fields_of(example.stored), sizing.collate
    return [length for key in collate.padded if (length := length_at(fields, Field(key, collate.axis)))]


def _has_media(sample: Any) -> bool:
    return any((kind := kind_of(*field)) and "seconds" in kind.units for field in fields_of(sample).items())


def _bare(name: Any) -> str:
    return str(name).removesuffix(".npy")


def _joined(path: Path) -> str:
    return _bare(".".join(map(str, path)))
