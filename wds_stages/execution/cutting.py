"""Gives a transform its span of a long sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..core.problem import Problem
from ..media.spans import cut
from ..rules.overlong import Piece


class _Watched(Piece):
    """A span that notes being read, since a transform that ignores it would give the whole sample for each piece."""

    read = False

    def __getattribute__(self, name: str) -> Any:
        if name in Piece._fields:
            self.read = True
        return super().__getattribute__(name)

    def __getitem__(self, index: Any) -> Any:
        self.read = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[float]:
        self.read = True
        return super().__iter__()


def transform_span(sample: Any, whole: float, span: Piece, axis: int, transform: Callable[[Any], Any] | None) -> Any:
    """Cuts the arrays of length `whole` before the transform, or else after it. Seconds are left to the transform."""

    def cut_along(sample: Any, axis: int) -> Any:
        return cut(sample, whole, slice(*span), axis) if isinstance(whole, int) else sample

    def transformed(sample: Any, span: Piece) -> Any:
        sample = {**sample, "__span__": span} if isinstance(sample, Mapping) else sample
        return transform(sample) if transform else sample

    if span.stop - span.start >= whole:
        return transformed(sample, span)
    if (piece := cut_along(sample, axis)) is not sample:
        return transformed(piece, span)
    made = transformed(sample, watched := _Watched(*span))
    if isinstance(made, dict) and made.get("__span__") is watched:
        made["__span__"] = span
    read = watched.read
    if (piece := cut_along(made, axis)) is not made or read:
        return piece
    if (piece := cut_along(made, -1)) is not made:  # features with their frames last, under any collate
        return piece
    raise Problem(
        f"is over the limit at {whole:.10g}, but has no array of that length for overlong to cut; correct size=, "
        "or keep it a dict and pass a transform that reads its __span__, as load_audio does"
    )
