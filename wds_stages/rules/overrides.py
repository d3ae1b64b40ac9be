"""Whether a subclass has changed a method that one of its parent's shortcuts stands for."""

from __future__ import annotations

from typing import Any


def _depth(thing: object, name: str) -> int:
    """How far up `name` is defined: 0 on the object itself, 1 in its class, 2 in that one's parent."""
    places = [getattr(thing, "__dict__", {}), *map(vars, type(thing).__mro__)]
    return next((depth for depth, place in enumerate(places) if name in place), 0)


def shortcut(thing: object, name: str, method: str) -> Any:
    """The member `name`, which does the work of `method` in bulk; None if `method` was overridden without it."""
    return getattr(thing, name, None) if _depth(thing, name) <= _depth(thing, method) else None


def overrides(thing: object, base: type, method: str) -> bool:
    """Whether `thing` is a `base` with another `method`."""
    return isinstance(thing, base) and getattr(getattr(thing, method), "__func__", None) is not getattr(base, method)


def redefined(thing: object, method: str, *, beside: str) -> bool:
    """Whether `method` overrides a parent's, in a class that does not define `beside` again.

    `beside` may be set in a constructor, so its own depth tells nothing.
    """
    classes = [vars(each) for each in type(thing).__mro__ if not getattr(each, "_is_protocol", False)]
    homes = [each for each in classes if method in each and not getattr(each[method], "__isabstractmethod__", False)]
    return method in getattr(thing, "__dict__", {}) or (len(homes) > 1 and beside not in homes[0])
