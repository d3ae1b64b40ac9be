"""The size of one field's value, encoded or decoded."""

from __future__ import annotations

from typing import Any

from ..core.shape import Measures, Shape
from ..core.span import Span
from .kind import Wanted
from .kinds import ARRAY, IMAGE, kind_of, opened


def probe(name: Any, value: Any, wanted: Wanted | Measures) -> Shape:
    """The size as a viewer shows it. Encoded media are measured from their headers."""
    value = opened(name, value)
    wanted = Wanted(wanted) if isinstance(wanted, str) else wanted
    # Some of Pillow's formats have no magic. Text and numbers are measured as arrays are.
    unknown = IMAGE if wanted.measures == "picture" and isinstance(value, (bytes, Span)) else ARRAY
    return (kind_of(name, value) or unknown).size(name, value, wanted)
