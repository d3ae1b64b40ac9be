"""Errors that name the sample or shard at fault."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

# webdataset's convention: raise, return True to go on, or return False to stop.
Handler: TypeAlias = Callable[[Exception], bool]

SKIP_HINT = "or pass handler=wds.warn_and_continue to skip it"


class SampleError(ValueError):
    """One sample cannot be measured, decoded or placed. The message names its key and shard."""


class ShardError(ValueError):
    """A shard is missing, damaged or changed. The message names it."""


def sample_error(name: str, problem: str) -> SampleError:
    """`problem` goes on from the sample's name, and ends with a fix: "is empty; remove it"."""
    return SampleError(f"sample {name} {problem}, {SKIP_HINT}")
