"""The size of one field's value, encoded or decoded."""

from __future__ import annotations

from typing import Any

from ..core.shape import Measures, Shape
from .kind import Wanted
from .kinds import ARRAY, kind_of, opened


def probe(name: Any, value: Any, wanted: Wanted | Measures) -> Shape:
    """The size as a viewer shows it. Encoded media are measured from their headers."""
    value = opened(name, value)
    return (kind_of(name, value) or ARRAY).size(name, value, Wanted(wanted) if isinstance(wanted, str) else wanted)
