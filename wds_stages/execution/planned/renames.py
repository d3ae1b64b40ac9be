"""A plan measures stored samples, but a transform names its field as the steps before the stage leave it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from webdataset import filters

from ...media.fields import FieldSpec
from ...media.kinds import NOT_MEDIA, extension
from ...media.measure import Measure


def as_stored(measure: Measure, steps: Sequence[Any]) -> Measure:
    """The measure for samples that have not yet been through these steps."""
    for step in reversed(steps) if measure.spec is None else ():
        old_names, keeps_others = _renaming(step)
        prefer = measure.prefer
        if prefer is None and not keeps_others:
            media = [new for new, old in old_names.items() if new not in measure.skip and _may_be_media(old)]
            prefer = media[0] if len(media) == 1 else None
        skip = tuple(_before(name, old_names) for name in measure.skip)
        measure = replace(measure, prefer=None if prefer is None else _before(prefer, old_names), skip=skip)
    return measure


def _renaming(step: Any) -> tuple[dict[FieldSpec, str], bool]:
    """The old name of each field that a step names anew, and whether it keeps the other fields."""
    kind = getattr(step, "f", None)
    if kind is filters.rename.f:
        named = {new: _spec(old) for new, old in step.kw.items() if new not in ("handler", "keep")}
        return named, step.kw.get("keep", True)
    if kind is filters.to_tuple.f:
        return dict(enumerate(name for given in step.args for name in _spec(given).split())), False
    return {}, True


def _spec(names: str | Sequence[str]) -> str:
    return names if isinstance(names, str) else ";".join(map(str, names))


def _before(spec: FieldSpec, old_names: Mapping[FieldSpec, str]) -> FieldSpec:
    if isinstance(spec, int):
        return old_names.get(spec, spec)
    return ";".join(old_names.get(name, name) for name in spec.split(";"))


def _may_be_media(name: str) -> bool:
    return not name.startswith("__") and extension(name) not in {*NOT_MEDIA, "json"}
