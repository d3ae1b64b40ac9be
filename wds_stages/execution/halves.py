"""Finds the samples of a stream whose fields are not adjacent in their tar, which webdataset reads as two."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..core.errors import Problem, ShardError
from ..media.fields import sample_fields
from ..storage.shard import Shard
from ..storage.tar import split_name, walk
from .items import Item, Skips

_FIX = "read the shard with ws.IndexedShards, which joins them, or pack it again with `tar --sort=name`"
_APART = f"comes in parts, as its fields are not adjacent in the tar; {_FIX}"
# For a sample that lacks a field. The rest of it may be yet to come, so a stream cannot be sure.
HINT = f". If it has that field further off in the tar, its fields are not adjacent: {_FIX}"
# So many of the first keys are remembered, and up to so many of the latest.
_REMEMBERED = 2048
# Fields may well be optional, so it stops reading the headers of shards once so many have proved sound.
_SOUND_SHARDS = 4

_Form: TypeAlias = tuple[tuple[Any, ...], Any, Any]  # a sample's fields, and its shard's URL and name


class Halves:
    """A part shows when its key comes back with other fields, but the first part may have left by then.

    So where a sample has fewer fields than another, it reads the headers of that shard, if it is a local file.
    """

    def __init__(self) -> None:
        self.known: set[tuple[Any, Any]] = set()  # by shard and key
        self._first: dict[str, _Form] = {}
        self._latest: dict[str, _Form] = {}
        self._form: _Form = ((), None, None)  # of the last sample
        self._alike = True  # all samples so far have had the same fields
        self._read: set[Any] = set()

    def note(self, sample: Mapping[Any, Any], key: str, url: Any, name: Any) -> None:
        """`name` is the shard's, as an Item has it."""
        if (form := (tuple(sample), url, name)) != self._form:
            self._compare(form, self._form)
            self._form = form
        earlier = None if self._alike else self._first.get(key) or self._latest.get(key)
        if earlier and earlier[2] == name and earlier != form and set(sample_fields(earlier[0])).isdisjoint(sample):
            self.known.add((name, key))
        elif len(self._first) < _REMEMBERED:
            self._first[key] = self._form
        else:
            if len(self._latest) == _REMEMBERED:
                self._latest = {}
            self._latest[key] = self._form

    def _compare(self, form: _Form, before: _Form) -> None:
        if self.known:
            self._scan(*form[1:])
        if not before[0] or form[0] == before[0]:
            return
        self._alike = False
        if self.known or len(self._read) < _SOUND_SHARDS:
            for one, other in ((form, before), (before, form)):
                if not set(one[0]).issuperset(sample_fields(other[0])):
                    self._scan(*one[1:])

    def check(self, item: Item) -> None:
        if type(item.key) is str and (item.url, item.key) in self.known:
            raise Problem(_APART)

    def without(self, items: list[Item], skips: Skips) -> list[Item | None]:
        """With None for each that was found to be a part while it waited for its batch."""
        kept: list[Item | None] = list(items)
        for at, item in enumerate(items):
            try:
                self.check(item)
            except Problem as problem:
                kept[at] = None
                skips.fail(item, problem.text)
        return kept

    def _scan(self, url: Any, name: Any) -> None:
        if name in self._read:
            return
        self._read.add(name)
        with contextlib.suppress(OSError, ShardError):  # whatever reads the shard for its samples will say so
            if (shard := Shard(str(url), {})).is_plain_file():
                with shard.open_file(512) as file:
                    members = walk(file, name, file_size=os.path.getsize(str(shard.path)))
                    self.known.update((name, key) for key in _apart(split_name(member[0]) for member in members))


def _apart(names: Iterable[tuple[str, str] | None]) -> set[str]:
    """The keys that come back with a new field. One that brings a field a second time is another sample."""
    fields: dict[str, list[str]] = {}
    found, last = set(), None
    for key, field in filter(None, names):
        if field in (had := fields.setdefault(key, [])):
            had.clear()
        elif had and key != last:
            found.add(key)
        had.append(field)
        last = key
    return found
