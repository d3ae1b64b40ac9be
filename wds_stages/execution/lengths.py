"""What a stage of lengths learns from its transform and its collate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..core.checks import one_of, positive
from ..media.collated import reads_of
from ..media.fields import FieldSpec
from ..media.measure import Measure
from ..rules.overlong import CHOICES, Overlong
from ..rules.padding import Padding


def overlong_of(argument: str, most: float | None, choice: str, transform: Any) -> Overlong | None:
    if one_of("overlong", choice, CHOICES) != "error":
        if most is None:
            raise ValueError(f"overlong={choice!r} needs {argument}, the length to cut at")
        if hasattr(transform, "stride"):
            raise ValueError('overlong does not cut video; use VideoBuckets, with fit_video(window="random")')
    return None if most is None else Overlong(positive(argument, most), choice, argument)


def measuring_collated(
    measure: Measure, transform: Any, collate: Any, *, bounded: bool, limited: bool = False
) -> Measure:
    """Among several arrays it measures the collate's.

    It goes along the padded axis where a batch is `bounded` by a budget, or a sample `limited` by a max_length.
    """
    keys, axis, *_ = reads_of(collate)
    if measure.measures != "length" or measure.axes:
        return measure
    if measure.spec is None:
        names = (f"{key}{ending}" for key in keys or ["input_ids"] for ending in ("", ".npy"))
        measure = replace(measure, collated=tuple(names))
    # A transform may turn the axes. Under a budget alone, what it gives is checked instead; but a limit needs the
    # length first, so then turning them is refused.
    along = (limited or bounded) if transform is None else limited and not hasattr(transform, "sizing")
    along = along and bool(axis) and not _names_another(measure, keys)
    return replace(measure, axis=axis) if along else measure


def padding_of(measure: Measure, transform: Any, collate: Any) -> Padding | None:
    """The collate's, if it may be of what is measured."""
    keys, _, exactly, multiple, _ = reads_of(collate)
    if (not exactly and multiple == 1) or measure.other_unit:
        return None
    if hasattr(transform, "sizing"):  # one of ours, which puts what was measured under its key
        if transform.key not in keys:
            return None
        return Padding(exactly or 0, multiple, getattr(transform, "sample_rate", None))
    return None if _names_another(measure, keys) else Padding(exactly or 0, multiple)


def gives_sides(measure: Measure) -> bool:
    """Whether `size=` may give a height and width of its own accord, as opposed to those of the media."""
    return callable(measure.spec) or (isinstance(measure.spec, Mapping) and len(measure.spec) > 1)


def _names_another(measure: Measure, keys: tuple[FieldSpec, ...]) -> bool:
    """Whether `size=` names a file or a field that the collate does not read."""
    spec = measure.spec
    if not isinstance(spec, str) or "json." in spec:
        return isinstance(spec, int) and spec not in keys
    return not any(name in keys or name.removesuffix(".npy") in keys for name in spec.split(";"))
