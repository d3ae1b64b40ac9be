"""How much memory a waiting sample holds."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from PIL import Image

_OVERHEAD_BYTES = 100


def weigh(sample: Any) -> int:
    """About so many bytes. It keeps a stack of its own, since JSON may be nested deeper than Python's allows."""
    total, left = 0, [sample]
    while left:
        value = left.pop()
        if isinstance(value, (bytes, str)):
            total += len(value) + _OVERHEAD_BYTES
        elif isinstance(value, (dict, Mapping)):
            total += _OVERHEAD_BYTES
            left += value.values()
        elif isinstance(value, (list, tuple)):
            if value and isinstance(value[0], (int, float)):
                total += 36 * len(value)
            else:
                left += value
        elif isinstance(value, Image.Image):
            total += 4 * value.width * value.height
        else:
            total += int(getattr(value, "nbytes", 0) or sys.getsizeof(value)) + _OVERHEAD_BYTES
    return total
