"""Finds what is stored beside the samples' tokens under transformers' names: labels, masks and positions."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...core.file_slice import FileSlice
from ...core.shape import Array
from ..arrays import as_array
from .sequences import bad_sample, path_to, sequence, stored_vectors

# Parsing a sample's JSON takes longer than packing it, and most hold none of the names that matter.
_WORTH_PARSING = (b"label", b"_mask", b"_ids", b"seq_lengths")


def bare(name: Any) -> str:
    """The name by which a model knows a field.

    >>> bare("labels.npy"), bare("npz.labels")
    ('labels', 'labels')
    """
    return str(name).removesuffix(".npy").rpartition(".")[2]


def places_of(name: str, tokens: str) -> list[str]:
    """Where a field may be: by itself, in the dict that holds the tokens, or in the sample's JSON.

    >>> places_of("labels", "npz.input_ids")
    ['labels', 'npz.labels', 'json.labels']
    """
    holder = tokens.removesuffix(".npy").rpartition(".")[0]
    return list(dict.fromkeys([name, *(f"{each}.{name}" for each in (holder, "json") if each)]))


def numbers_in(value: Any) -> Mapping[str, Any]:
    """The numbers and lists of numbers in a sample's JSON, decoded or not. Tags such as ["news"] are left out."""
    if isinstance(value, (bytes, FileSlice)):
        try:
            value = json.loads(value[:])
        except (ValueError, RecursionError):
            return {}
    if not isinstance(value, Mapping):
        return {}
    return {name: each for name, each in value.items() if _is_number(each[0] if type(each) is list and each else each)}


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or hasattr(value, "shape")


class Beside:
    """The fields of some samples that go with their tokens, which are under `key` and have these `lengths`."""

    def __init__(self, samples: Sequence[Mapping[Any, Any]], key: str, lengths: list[int], *, parse: bool) -> None:
        """With `parse`, names other than the usual ones may be asked for."""
        self._samples, self._key, self._lengths = samples, key, lengths
        self._names = set().union(*samples)
        self._holder = key.removesuffix(".npy").rpartition(".")[0]
        files: list[Any] = [sample.get("json") for sample in samples] if "json" in self._names else []
        plain = set(map(type, files)) == {bytes} and not any(map(b"".join(files).__contains__, _WORTH_PARSING))
        self._json = [] if plain and not parse else list(map(numbers_in, files))
        self._in_json = set().union(*self._json)
        self.read: list[str] = []  # the keys under which something was found

    def each(self, name: str) -> list[Array | None] | None:
        """Each sample's array; None if no sample has one."""
        inside = "." in name or self._holder
        if not (inside or name in self._in_json or name in self._names or f"{name}.npy" in self._names):
            return None
        found = [self._one(at, name) for at in range(len(self._samples))]
        return None if all(array is None for array in found) else found

    def per_token(self, name: str, otherwise: Array | int, *, flat: bool = True, what: str = "") -> Array | None:
        """The samples' arrays end to end. One that has none gets its part of `otherwise`."""
        stored = stored_vectors(self._samples, name) if f"{name}.npy" in self._names else None
        if stored and stored.lengths == self._lengths:
            self.read.append(name)
            return stored.joined()
        if (arrays := self.each(name)) is None:
            return None
        like, parts, start = next(array for array in arrays if array is not None), [], 0
        for sample, array, length in zip(self._samples, arrays, self._lengths):
            shape = (length, *(() if flat else like.shape[1:]))
            if array is None:
                own = np.full(shape, otherwise, like.dtype) if isinstance(otherwise, int) else otherwise[start:]
                array = own[:length]
            elif array.shape != shape:
                count = len(array) if array.ndim == 1 else f"an array of shape {array.shape} as its"
                fix = f", or pass labels={self._key!r} to learn the tokens themselves" * (what == "labels")
                raise bad_sample(
                    sample, f"has {count} {what or name} for {length} tokens; give one for each token{fix}"
                )
            parts.append(array)
            start += length
        return np.concatenate([part for part in parts if len(part)] or parts)

    def _one(self, at: int, name: str) -> Array | None:
        sample = self._samples[at]
        for key in (name, f"{self._holder}.{name}") if self._holder else (name,):
            if path_to(sample, key):
                if key not in self.read:
                    self.read.append(key)
                return as_array(sequence(sample, key, "it"))
        value = self._json[at].get(name) if self._json else None
        return None if value is None or not np.ndim(value) else as_array(value)
