"""Pickles that name only a public function and its arguments, so that our own classes stay free to change."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T", bound="Made")

_FACTORIES: list[Any] = []


class Made:
    """An object that is pickled as the call that made it."""

    def made_by(self: T, make: Callable[..., Any], *args: Any) -> T:
        vars(self)["_call"] = make, args
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return vars(self).get("_call") or super().__reduce_ex__(protocol)


def factory(make: Callable[P, T]) -> Callable[P, T]:
    """For a public function, whose results then pickle as a call of it."""

    @functools.wraps(make)
    def noting(*args: Any, **kwargs: Any) -> T:
        args, kwargs = tuple(map(_kept, args)), {name: _kept(value) for name, value in kwargs.items()}
        return make(*args, **kwargs).made_by(functools.partial(noting, **kwargs) if kwargs else noting, *args)

    _FACTORIES.append(noting)
    return noting


def is_factory(thing: Any) -> bool:
    return any(thing is each for each in _FACTORIES)


def _kept(argument: Any) -> Any:
    """A copy that the caller can neither change nor use up."""
    if type(argument) in (list, type({}.keys())) or isinstance(argument, Iterator):
        return list(argument)
    return dict(argument) if type(argument) is dict else argument
