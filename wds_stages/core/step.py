"""The shape and size of one batch."""

from __future__ import annotations

from typing import NamedTuple

from .shape import Shape


class Step(NamedTuple):
    """What a schedule asks of one step, on every rank."""

    shape: Shape
    batch_size: int
    lr_scale: float = 1.0
    batch_multiple: int = 1
