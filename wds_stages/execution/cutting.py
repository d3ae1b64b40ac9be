"""Gives a transform its span of a long sample."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..core.problem import Problem
from ..media.spans import cut

Span = tuple[float, float]


def transform_span(sample: Any, whole: float, span: Span, axis: int, transform: Callable[[Any], Any] | None) -> Any:
    """Cuts the arrays of length `whole` before the transform, or else after it. Seconds are left to the transform."""
    start, stop = span
    uncut = stop - start < whole
    if uncut and isinstance(whole, int):
        before, sample = sample, cut(sample, whole, slice(start, stop), axis)
        uncut = sample is before
    if uncut and (transform is None or (isinstance(whole, float) and not isinstance(sample, Mapping))):
        raise Problem(
            f"is over the limit at {whole:.10g}, but has no array of that length for overlong to cut; correct size=, "
            "or keep it a dict and pass a transform that reads its __span__, as load_audio does"
        )
    if isinstance(sample, Mapping):
        sample = {**sample, "__span__": span}
    if transform is None:
        return sample
    sample = transform(sample)
    return cut(sample, whole, slice(start, stop), axis) if uncut and isinstance(whole, int) else sample
