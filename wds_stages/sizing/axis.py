"""An axis: what a stage's size counts, and which fields have that length."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import Problem
from ..core.lengths import NamedShape
from ..core.shape import Shape
from ..media.audio.recording import SLACK_SECONDS
from ..media.audio.transform import longer_than_stated
from ..media.fields import fields_of
from ..media.needs import Decodes, Needs
from .fields import Field, arrays_of, length_at, lengths_at, locate, seconds_of, shape_at, stored_mask
from .measure import Measure


@dataclass(frozen=True)
class Axis:
    """`resolve` makes it, once. Its column has the unit, by which a count is an int and seconds are a float."""

    column: Measure
    fields: tuple[Field, ...] = ()  # they have this length, and only they are cut
    budgeted: tuple[Field, ...] = ()  # as they go to the collate, they must keep the batch within its budget
    strict: bool = False  # none of `fields` may be longer than was planned, even where the budget has room
    meant: bool = False  # the user listed the fields, so the others are meant to stay whole
    plays: bool = False  # it is the seconds of the sample's sound or video
    frames: bool = True  # where it cuts: a count is of the frames of the sample's clip, if it has one
    stated: bool = False  # the column is not read from the media itself
    decodes: Decodes | None = None  # what the transform makes of the measured field
    collate: Needs = Needs()  # noqa: RUF009
    splits: bool = False  # a long sample comes in all its pieces
    # Where the size is several lengths, this is the first.
    name: str | None = None
    others: tuple[Axis, ...] = ()

    @property
    def measure(self) -> Callable[[Any], Shape]:
        """Gives a stored sample's size, with all its lengths."""
        return self.column if self.name is None else self._named_size

    def _named_size(self, sample: Any) -> Shape:
        lengths = {}
        for axis in (self, *self.others):
            try:
                lengths[str(axis.name)] = axis.column(sample).length
            except Problem as problem:
                raise type(problem)(axis.named(problem.text)) from problem.__cause__
        return NamedShape.of(lengths)

    def named(self, problem: str) -> str:
        return problem if self.name is None else f"on the axis {self.name!r} {problem}"

    def longer(self, samples: Sequence[Any], planned: Sequence[float]) -> dict[int, float]:
        """For an axis after the first: by their places, the lengths of transformed samples that pass their plan's."""
        found = self.own_lengths(samples) if self.strict else list(map(self._seconds, samples))
        return {at: length for at, (length, most) in enumerate(zip(found, planned)) if length > most}

    def check_stored(self, sample: Any, seconds: float, *, cut: bool) -> None:
        """Raises if a stored sample plays for longer than was stated. `load_audio` does the same for a whole one."""
        if self.plays and (cut or (self.stated and self.decodes is None)):
            played = (
                seconds_of(sample, self.decodes and self.decodes.field) if self.stated or not self.decodes else seconds
            )
            if played is None and cut:
                raise Problem("has no sound to cut, unlike the first samples; keep such samples apart with where()")
            if (played or 0) > seconds + SLACK_SECONDS:
                raise longer_than_stated(played or 0, Shape(length=seconds))

    def own_lengths(self, samples: Sequence[Any]) -> list[int]:
        """Each transformed sample's longest among `fields`, or as much of it as the collate keeps."""
        lengths = [0] * len(samples)
        for field in self.fields:
            first = fields_of(samples[0])
            # The transform may have turned the axes, so the collate's counts for what it pads.
            padded = any(locate(first, key) == locate(first, field.name) for key in self.collate.padded)
            found = lengths_at(samples, field._replace(axis=self.collate.axis) if padded else field)
            most = self.collate.exactly if padded else None
            lengths = list(map(max, lengths, [min(most, each) for each in found] if most else found))
        return self._unpadded(samples, lengths)

    def _unpadded(self, samples: Sequence[Any], lengths: list[int]) -> list[int]:
        """A pack leaves out the padding that a sample was stored with."""
        if not isinstance(tokens := self.collate.tokens, str):
            return lengths
        names = set().union(*map(fields_of, samples))
        if "." not in tokens.removesuffix(".npy") and names.isdisjoint(["attention_mask", "attention_mask.npy"]):
            return lengths
        masks = (stored_mask(fields_of(sample), tokens) for sample in samples)
        return [n if mask is None or len(mask) != n else int(np.count_nonzero(mask)) for n, mask in zip(lengths, masks)]

    def collated_sizes(self, samples: Sequence[Any], planned: Shape) -> list[Shape]:
        """The size at which each transformed sample is collated, padding included."""
        if self.column.axes:
            return [self._array_size(sample) or planned for sample in samples]
        lengths: Sequence[float]
        if isinstance(planned.length, float):
            lengths = list(map(self._seconds, samples))
        else:
            columns = [lengths_at(samples, field) for field in self.budgeted]
            if self.budgeted and not self.collate.padded and not any(map(any, columns)):
                columns = [list(map(_only_sequence, samples))]  # the transform has given it another name
            longest = self._unpadded(samples, list(map(max, [0] * len(samples), [0] * len(samples), *columns)))
            lengths = [each and self.collate.padded_length(each) for each in longest]
        return [Shape(planned.height, planned.width, length) for length in lengths]

    def in_batch(self, batch: Any, count: int) -> int:
        """The length of the budgeted fields in a batch of `count` samples."""
        if not (self.budgeted and isinstance(batch, (Mapping, tuple))) or self.column.axes:
            return 0
        fields, length = fields_of(batch), 0
        for name, axis in self.budgeted:
            if isinstance(name, tuple) and len(name) == 1 and isinstance(name[0], str):
                name = name[0] if name[0] in fields else name[0].removesuffix(".npy")
            path = locate(fields, name) or ()
            stacked = not (len(path) == 1 and isinstance(fields[path[0]], list))
            if stacked and len(shape := shape_at(fields, name)) > 1 + max(0, axis) and shape[0] == count:
                length = max(length, length_at(fields, Field(name, axis + (axis >= 0))))
        return length

    def _array_size(self, sample: Any) -> Shape | None:
        """None where a function gave the size, or the transform has left no such array."""
        with contextlib.suppress(ValueError):
            return None if callable(self.column.spec) else self.column(sample)
        return None

    def _seconds(self, sample: Any) -> float:
        """Of the sound that `load_audio` gave, also from inside a function of the user's."""
        fields, key, collate = fields_of(sample), self.decodes.key if self.decodes else "audio", self.collate
        rate, shape = fields.get("sample_rate"), shape_at(fields, key)
        if not (shape and isinstance(rate, int) and rate > 0) or (collate.padded and key not in collate.padded):
            return 0.0
        count = length_at(fields, Field(key, collate.axis)) if collate.padded else max(shape)
        return max(0.0, collate.padded_length(count) / rate - SLACK_SECONDS)


def _only_sequence(sample: Any) -> int:
    shapes = list(arrays_of(sample).values())
    return shapes[0][0] if len(shapes) == len(shapes[0] if shapes else ()) == 1 else 0
