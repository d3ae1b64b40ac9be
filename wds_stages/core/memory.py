"""Gives freed memory back to the system."""

from __future__ import annotations

import ctypes
import sys


def release_freed() -> None:
    """For after a plan. glibc would keep its arrays for good, once in each worker and thread that has made one."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
