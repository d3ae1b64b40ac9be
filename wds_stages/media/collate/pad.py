"""Collates sequences of different lengths."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike

from ...core.checks import one_of, whole
from ...core.factory import Made, factory
from ...core.shape import Array
from ..fields import FieldSpec, fields_of
from ..needs import Needs
from . import as_tensor, empty_batch, promoted
from .sequences import (
    Sequential,
    Vectors,
    bad_sample,
    check_fits,
    collate_error,
    collate_rest,
    integer_range,
    path_to,
    sequence,
    stored_vectors,
    value_at,
)

AnyType: TypeAlias = torch.dtype | DTypeLike


@dataclass(frozen=True)
class PadCollate(Made):
    keys: tuple[FieldSpec, ...]
    max_length: int | None
    truncate: bool
    pad_multiple: int
    axis: int
    value: float | Mapping[FieldSpec, float]
    left: bool = False
    dtype: torch.dtype | Mapping[FieldSpec, torch.dtype] | None = None

    def __call__(self, samples: Sequence[Any]) -> Any:
        batch = collate_rest(samples, self.keys)
        for key in self.keys:
            padded = self._padded(samples, key)
            *outer, inner = path_to(fields_of(samples[0]), key) or (key,)
            holder, name = (value_at(batch, tuple(outer)), inner) if outer else (batch, key)
            holder[name], holder[f"{name}_mask"], holder[f"{name}_length"] = padded
        return batch if isinstance(samples[0], Mapping) else tuple(batch.values())

    @functools.cached_property
    def needs(self) -> Needs:
        return Needs(rows=False, padded=self.keys, axis=self.axis, exactly=self.max_length, multiple=self.pad_multiple)

    def _padded(self, samples: Sequence[Any], key: FieldSpec) -> tuple[torch.Tensor, ...]:
        if self.axis in (0, -1) and (stored := stored_vectors(samples, key)) and (quick := self._at_once(stored, key)):
            return quick
        rows = self._rows(samples, key)
        lengths = np.array([len(row) for row in rows])
        length = self.needs.padded_length(int(lengths.max()))
        shape = [length, *rows[0].shape[1:]]
        shape.insert(axis := self.axis % len(shape), shape.pop(0))
        fill = _for_key(self.value, key) or 0
        batch = empty_batch((len(rows), *shape), self._type(rows, samples, key, fill))
        places: Any = batch.movedim(axis + 1, 1) if axis else batch
        if batch.dtype != torch.bfloat16 and all(type(row) is np.ndarray for row in rows):
            places = places.numpy()  # several times quicker than torch on small slices
        else:
            rows = [as_tensor(row) for row in rows]
        places[:] = fill
        if self.left:
            for at, row in enumerate(rows):
                places[at, length - len(row) :] = row
        else:
            for at, row in enumerate(rows):
                places[at, : len(row)] = row
        return batch, torch.from_numpy(self._mask(lengths, length)), torch.from_numpy(lengths)

    def _at_once(self, stored: Vectors, key: FieldSpec) -> tuple[torch.Tensor, ...] | None:
        """The same, unless a sample must be cut, or its values checked against a narrower type."""
        own, fill, longest = _torch_type(stored.dtype), _for_key(self.value, key) or 0, max(stored.lengths)
        kind, length = _for_key(self.dtype, key) or _holding(own, fill), self.needs.padded_length(longest)
        if longest > length or kind == torch.bfloat16 or promoted([own, kind]) != kind:
            return None
        batch, lengths = empty_batch((len(stored.files), length), kind), np.array(stored.lengths)
        places, mask = batch.numpy(), self._mask(lengths, length)
        places[:] = fill
        places[mask] = stored.joined()
        return batch, torch.from_numpy(mask), torch.from_numpy(lengths)

    def _mask(self, lengths: Array, length: int) -> Array:
        """Samples × length: True where there is data."""
        narrow = np.min_scalar_type(length)  # which compares several times quicker
        places = np.arange(length, dtype=narrow)[:: -1 if self.left else 1]
        mask: Array = places < lengths.astype(narrow)[:, None]
        return mask

    def _rows(self, samples: Sequence[Any], key: FieldSpec) -> list[Sequential]:
        """The samples' sequences, with the padded axis first."""
        rows = [sequence(sample, key, "keys") for sample in samples]
        if self.max_length is None and self.axis in (0, -1) and all(row.ndim == 1 for row in rows):
            return rows
        for at, (sample, row) in enumerate(zip(samples, rows)):
            if not -row.ndim <= self.axis < row.ndim:
                raise bad_sample(sample, f"has a {key!r} that is no array with an axis {self.axis}; decode it first")
            if self.axis:
                row = row.movedim(self.axis, 0) if isinstance(row, torch.Tensor) else np.moveaxis(row, self.axis, 0)
            if self.max_length is not None and len(row) > self.max_length and not self.truncate:
                problem = f"has a {key!r} of length {len(row)}, over max_length={self.max_length}"
                raise bad_sample(sample, f"{problem}; raise it, or pass truncate=True")
            rows[at] = row[: self.max_length]
            if row.shape[1:] != rows[0].shape[1:]:
                problem = f"has a {key!r} that differs from its batch's off the padded axis"
                raise collate_error(sample, f"{problem}; correct axis=")
        return rows

    def _type(self, rows: list[Sequential], samples: Sequence[Any], key: FieldSpec, fill: float) -> torch.dtype:
        own = promoted(map(_torch_type, {row.dtype for row in rows if len(row)} or {rows[0].dtype}))
        asked: torch.dtype | None = _for_key(self.dtype, key)
        if asked is None:
            return _holding(own, fill)
        if promoted([own, asked]) != asked:
            check_fits(rows, samples, key, asked)
        return asked


def _for_key(setting: Any, key: FieldSpec) -> Any:
    return setting.get(key) if isinstance(setting, Mapping) else setting


@functools.cache
def _torch_type(kind: AnyType) -> torch.dtype:
    return kind if isinstance(kind, torch.dtype) else as_tensor(np.empty(0, kind)).dtype


def _holding(own: torch.dtype, fill: float) -> torch.dtype:
    """Tokens are often stored in the narrowest type, which may not hold the padding value."""
    return own if _holds(own, fill) else torch.int64 if _holds(torch.int64, fill) else torch.float64


def _holds(kind: torch.dtype, fill: float) -> bool:
    if kind.is_floating_point or kind.is_complex:
        return True
    low, high = integer_range(kind)
    return low <= fill <= high and fill % 1 == 0


@factory
def dict_collate_and_pad(
    keys: FieldSpec | Iterable[FieldSpec],
    *,
    max_length: int | None = None,
    truncate: bool = False,
    pad_multiple: int = 1,
    axis: int = 0,
    value: float | Mapping[FieldSpec, float] = 0,
    padding_side: str = "right",
    dtype: AnyType | Mapping[FieldSpec, AnyType] | None = None,
) -> PadCollate:
    """A collate that pads `keys` along `axis` and adds `<key>_mask` (True for data) and `<key>_length`.

    It pads to the longest, raised to `pad_multiple`, or to exactly `max_length`; a longer sample is an
    error unless `truncate` is set. `padding_side="left"` suits generation. `value` and `dtype` (by default,
    the stored one) may differ by key. Lists, arrays, tensors and `.npy` bytes are taken: the key "ids" also
    finds the field "ids.npy", and "npz.text" reaches inside a dict. Tuple samples give a tuple with each key's
    mask and length at its end.

    >>> dict_collate_and_pad("ids")([{"ids": [7, 8]}, {"ids": [9]}])["ids"].tolist()
    [[7, 8], [9, 0]]
    """
    names = (keys,) if isinstance(keys, (str, int)) else tuple(keys)
    if not names or not all(isinstance(name, (str, int)) for name in names):
        raise TypeError('keys must name the fields to pad, as in collate=dict_collate_and_pad(["tokens"])')
    if truncate and max_length is None:
        raise ValueError("truncate=True needs max_length")
    for argument, setting in (("value", value), ("dtype", dtype)):
        if isinstance(setting, Mapping) and (stray := [name for name in setting if name not in names]):
            raise ValueError(f"{argument} has an entry for {stray[0]!r}, which is not among the keys {list(names)}")
    kinds = {name: _torch_type(kind) for name in names if (kind := _for_key(dtype, name)) is not None}
    for name, kind in kinds.items():
        if not _holds(kind, fill := _for_key(value, name) or 0):
            raise ValueError(f"the dtype of {name!r}, {kind}, cannot hold the padding value {fill}; pass a wider one")
    most = None if max_length is None else whole("max_length", max_length)
    left = one_of("padding_side", padding_side, ("right", "left")) == "left"
    return PadCollate(
        names, most, truncate, whole("pad_multiple", pad_multiple), whole("axis", axis, -64), value, left, kinds
    )
