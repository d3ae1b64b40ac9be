"""Limits on what a shard may ask of the machine."""

from __future__ import annotations

import multiprocessing
import os
from typing import Any

from .checks import one_of, whole

DEFAULTS = {
    "image_pixels": 1 << 28,
    "member_bytes": 16 << 30,
    "header_bytes": 16 << 20,
    "padding_bytes": 4 << 20,
    "unpacked_bytes": 256 << 30,
    "cache_bytes": 64 << 30,
    "nesting": 200,
    "failures_in_a_row": 10_000,
    "request_attempts": 7,
}


def _variable(name: str) -> str:
    return f"WDS_STAGES_MAX_{name.upper()}"


def limit(name: str) -> int:
    text = os.environ.get(_variable(name))
    if text is None:
        return DEFAULTS[name]
    try:
        return whole(name, float(text))
    except ValueError:
        raise ValueError(f"{_variable(name)} must be a whole number above zero, not {text!r}") from None


def set_limits(**limits: int) -> dict[str, int]:
    """Change limits by name, for this process and the workers it starts later; returns the earlier values.

    They are kept in the environment, so WDS_STAGES_MAX_IMAGE_PIXELS and the like set them too.

    >>> before = set_limits(image_pixels=500_000_000)
    >>> set_limits(**before)["image_pixels"]
    500000000
    """
    checked = {one_of("a limit", name, DEFAULTS): whole(name, value) for name, value in limits.items()}
    before = {name: limit(name) for name in DEFAULTS}
    # multiprocessing pickles this dict for each process that it starts without a fork.
    multiprocessing.current_process()._config["wds_stages_limits"] = _adopt(checked)  # type: ignore[attr-defined]
    return before


class _Handover:
    """Is pickled as the limits of that moment. A fork server's children get only the environment that it began with."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, ({name: limit(name) for name in DEFAULTS},)


def _adopt(limits: dict[str, int]) -> _Handover:
    os.environ.update({_variable(name): str(value) for name, value in limits.items()})
    return _Handover()


def past(name: str) -> str:
    """The end of a refusal."""
    return f"over the limit of {limit(name):,}; if that is right, raise it with ws.set_limits({name}=...)"
