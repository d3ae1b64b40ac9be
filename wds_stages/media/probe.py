"""The size of one field's value, encoded or decoded."""

from __future__ import annotations

from typing import Any

from ..core.shape import Measures, Shape
from .kind import Wanted
from .kinds import ARRAY, kind_of


def probe(name: Any, value: Any, measures: Measures) -> Shape:
    """The size as a viewer shows it. Encoded media are measured from their headers."""
    return (kind_of(name, value) or ARRAY).size(name, value, Wanted(measures))
