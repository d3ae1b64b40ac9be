"""How deeply lists and dicts lie within each other."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from .errors import Problem
from .limits import limit, past

_NESTING = frozenset({dict, list, tuple})


def deeper_than(value: Any, most: int) -> bool:
    """Goes level by level, since recursion is what such a value breaks.

    >>> deeper_than([{"a": [1]}], 2), deeper_than([{"a": [1]}], 3)
    (True, False)
    """
    level = [value] if type(value) in _NESTING else []
    for _ in range(most):
        contents = [each.values() if type(each) is dict else each for each in level]
        nested = [some for some in contents if not _NESTING.isdisjoint(map(type, some))]
        if not (level := [each for some in nested for each in some if type(each) in _NESTING]):
            return False
    return bool(level)


def are_flat(samples: Iterable[Any]) -> bool:
    """Whether all are dicts that hold no dict, list or tuple. For many samples it is faster than checking each."""
    try:
        return _NESTING.isdisjoint(map(type, itertools.chain.from_iterable(map(dict.values, samples))))
    except TypeError:
        return False


def check_nesting(sample: Any) -> None:
    """Collating a sample and sending it from a worker both recurse, and by then no handler can skip it."""
    if type(sample) is dict and _NESTING.isdisjoint(map(type, sample.values())):
        return
    # Few samples are more than a few levels deep, and looking the limit up takes longer than those.
    if deeper_than(sample, 8) and deeper_than(sample, limit("nesting")):
        raise Problem(f"has lists or dicts nested to a depth {past('nesting')}")
