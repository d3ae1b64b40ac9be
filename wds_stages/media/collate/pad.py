"""Collates sequences of different lengths."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike
from PIL import Image

from ...core.checks import one_of, whole
from ...core.factory import Made, factory
from ...core.shape import Array
from ..fields import FieldSpec, fields_of
from ..needs import IGNORED, LOSS_MASKS, Needs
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
Axes: TypeAlias = int | Sequence[int]
# From this length on, it pays to write each row's data and padding apart, and each place once.
_LONG = 1 << 14


@dataclass(frozen=True)
class PadCollate(Made):
    keys: tuple[FieldSpec, ...]
    max_length: int | None
    truncate: bool
    pad_multiple: int
    axes: Mapping[FieldSpec, tuple[int, ...]]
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
        """A field that is padded along several axes has no one length."""
        if not (single := tuple(key for key in self.keys if len(self.axes[key]) == 1)):
            return Needs(rows=False)
        (axis,) = self.axes[single[0]]
        return Needs(rows=False, padded=single, axis=axis, exactly=self.max_length, multiple=self.pad_multiple)

    def _length(self, longest: int) -> int:
        return self.max_length or longest + -longest % self.pad_multiple

    def _padded(self, samples: Sequence[Any], key: FieldSpec) -> tuple[torch.Tensor, ...]:
        axes, fill = self.axes[key], _for_key(self.value, key) or 0
        plain = axes in ((0,), (-1,))
        if plain and (stored := stored_vectors(samples, key)) and (quick := self._at_once(stored, key)):
            return quick
        rows = [sequence(sample, key, "keys") for sample in samples]
        if not (plain and self.max_length is None and all(row.ndim == 1 for row in rows)):
            rows = self._axes_first(rows, samples, key)
        count, axes = len(axes), tuple(axis % rows[0].ndim for axis in axes)
        lengths = np.array([list(map(len, rows)), *([row.shape[at] for row in rows] for at in range(1, count))])
        sides, shape = list(map(self._length, lengths.max(1).tolist())), list(rows[0].shape[count:])
        for axis, side in sorted(zip(axes, sides)):
            shape.insert(axis, side)
        batch = empty_batch((len(rows), *shape), self._type(rows, samples, key, fill))
        self._copy(
            batch.movedim([a + 1 for a in axes], [*range(1, count + 1)]) if any(axes) else batch, rows, count, fill
        )
        mask = self._mask(lengths[0], sides[0])
        for own, side in zip(lengths[1:], sides[1:]):
            mask = mask[..., None] & np.expand_dims(self._mask(own, side), tuple(range(1, mask.ndim)))
        return batch, torch.from_numpy(mask), torch.from_numpy(lengths.T.copy() if count > 1 else lengths[0])

    def _copy(self, places: Any, rows: list[Sequential], axes: int, fill: float) -> None:
        """Fills a batch, whose padded `axes` come first, as they do in the rows."""
        sides = places.shape[1 : axes + 1]
        # NumPy is several times faster than torch on small slices.
        if places.dtype != torch.bfloat16 and all(type(row) is np.ndarray for row in rows):
            places = places.numpy()
        else:
            rows = list(map(as_tensor, rows))
        if axes > 1:
            places[:] = fill
            for at, row in enumerate(rows):
                own = zip(sides, row.shape)
                places[(at, *(slice(side - n, None) if self.left else slice(n) for side, n in own))] = row
        elif self.left:
            places[:] = fill
            for at, row in enumerate(rows):
                places[at, sides[0] - len(row) :] = row
        elif sides[0] < _LONG:
            places[:] = fill
            for at, row in enumerate(rows):
                places[at, : len(row)] = row
        else:
            for at, row in enumerate(rows):
                places[at, : row.shape[0]], places[at, row.shape[0] :] = row, fill

    def _at_once(self, stored: Vectors, key: FieldSpec) -> tuple[torch.Tensor, ...] | None:
        """The same, unless a sample must be cut, or its values checked against a narrower type."""
        own, fill, longest = _torch_type(stored.dtype), _for_key(self.value, key) or 0, max(stored.lengths)
        kind, length = _for_key(self.dtype, key) or _holding(own, fill), self._length(longest)
        if longest > length or kind == torch.bfloat16 or promoted([own, kind]) != kind:
            return None
        batch, lengths = empty_batch((len(stored.files), length), kind), np.array(stored.lengths)
        places, mask = batch.numpy(), self._mask(lengths, length)
        places[:] = fill
        places[mask] = stored.joined()
        return batch, torch.from_numpy(mask), torch.from_numpy(lengths)

    def _mask(self, lengths: Array, length: int) -> Array:
        """Samples × length: True where there is data."""
        if length >= _LONG:
            long = np.empty((len(lengths), length), bool)
            for row, own in zip(long[:, :: -1 if self.left else 1], lengths.tolist()):
                row[:own], row[own:] = True, False
            return long
        narrow = np.min_scalar_type(length)  # which compares several times faster
        places = np.arange(length, dtype=narrow)[:: -1 if self.left else 1]
        mask: Array = places < lengths.astype(narrow)[:, None]
        return mask

    def _axes_first(self, rows: list[Sequential], samples: Sequence[Any], key: FieldSpec) -> list[Sequential]:
        """The samples' arrays, with the padded axes first, and cut to `max_length`."""
        axes, first = self.axes[key], tuple(range(len(self.axes[key])))
        # An empty list, as an image with no boxes has, does not say what its other axes would be.
        known = [at for at, row in enumerate(rows) if row.shape != (0,)]
        for at in known:
            sample, row = samples[at], rows[at]
            if not all(-row.ndim <= axis < row.ndim for axis in axes) or len({a % row.ndim for a in axes}) < len(axes):
                named = f"an axis {axes[0]}" if len(axes) == 1 else f"the axes {axes}"
                raise bad_sample(sample, f"has a {key!r} that is no array with {named}; decode it, or correct axis=")
            if len(axes) > 1 and axes != (0, 1) and isinstance(fields_of(sample).get(key), Image.Image):
                problem = f"has a PIL image in {key!r}, whose height and width are the axes (0, 1)"
                raise bad_sample(sample, f'{problem}; make it a tensor, as fit_image(output="tensor") does')
            if axes != first:
                row = row.movedim(axes, first) if isinstance(row, torch.Tensor) else np.moveaxis(row, axes, first)
            if self.max_length is not None and (longest := max(row.shape[: len(axes)])) > self.max_length:
                if not self.truncate:
                    problem = f"has a {key!r} of length {longest}, over max_length={self.max_length}"
                    raise bad_sample(sample, f"{problem}; raise it, or pass truncate=True")
                row = row[(slice(self.max_length),) * len(axes)]
                name = str(key).removesuffix(".npy")
                if (name == "labels" and (row[1:] == IGNORED).all()) or (name in LOSS_MASKS and not row[1:].any()):
                    raise bad_sample(sample, f"has no label left once it is cut to {self.max_length}; raise max_length")
            rows[at] = row
            if (own := tuple(row.shape[len(axes) :])) != (others := tuple(rows[known[0]].shape[len(axes) :])):
                problem = f"has a {key!r} whose axes that are not padded are {own}, while its batch's are {others}"
                raise collate_error(sample, f"{problem}; correct axis=, which may name several")
        rest = rows[known[0]].shape[len(axes) :] if known else ()
        if not known:  # the fewest axes that have the padded ones
            rest = (0,) * (max(axis + 1 if axis >= 0 else -axis for axis in axes) - len(axes))
        return [row.reshape(*[0] * len(axes), *rest) if row.shape == (0,) else row for row in rows]

    def _type(self, rows: list[Sequential], samples: Sequence[Any], key: FieldSpec, fill: float) -> torch.dtype:
        own = promoted(map(_torch_type, {row.dtype for row in rows if len(row)} or {row.dtype for row in rows}))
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
    axis: Axes | Mapping[FieldSpec, Axes] = 0,
    value: float | Mapping[FieldSpec, float] = 0,
    padding_side: str = "right",
    dtype: AnyType | Mapping[FieldSpec, AnyType] | None = None,
) -> PadCollate:
    """A collate that pads `keys` along `axis` and adds `<key>_mask` (True for data) and `<key>_length`.

    It pads to the longest, raised to `pad_multiple`, or to exactly `max_length`; a longer sample is an
    error unless `truncate` is set. `padding_side="left"` suits generation. `axis=(1, 2)` pads images to the
    largest height and width, with a mask of (N, H, W). `axis`, `value` and `dtype` (by default, the stored one)
    may differ by key. Lists, arrays, tensors and `.npy` bytes are taken: the key "ids" also finds the field
    "ids.npy", and "npz.text" reaches inside a dict. Tuple samples give a tuple with each key's mask and length
    at its end.

    >>> dict_collate_and_pad("ids")([{"ids": [7, 8]}, {"ids": [9]}])["ids"].tolist()
    [[7, 8], [9, 0]]
    """
    names = (keys,) if isinstance(keys, (str, int)) else tuple(keys)
    if not names or not all(isinstance(name, (str, int)) for name in names):
        raise TypeError('keys must name the fields to pad, as in collate=dict_collate_and_pad(["tokens"])')
    if truncate and max_length is None:
        raise ValueError("truncate=True needs max_length")
    for argument, setting in (("axis", axis), ("value", value), ("dtype", dtype)):
        if isinstance(setting, Mapping) and (stray := [name for name in setting if name not in names]):
            raise ValueError(f"{argument} has an entry for {stray[0]!r}, which is not among the keys {list(names)}")
    kinds = {name: _torch_type(kind) for name in names if (kind := _for_key(dtype, name)) is not None}
    for name, kind in kinds.items():
        if not _holds(kind, fill := _for_key(value, name) or 0):
            raise ValueError(f"the dtype of {name!r}, {kind}, cannot hold the padding value {fill}; pass a wider one")
    most = None if max_length is None else whole("max_length", max_length)
    left = one_of("padding_side", padding_side, ("right", "left")) == "left"
    axes = {name: _axes(axis.get(name, 0) if isinstance(axis, Mapping) else axis) for name in names}
    if len({each for each in axes.values() if len(each) == 1}) > 1:
        raise ValueError(f"keys that are padded along one axis must have the same, such as -1, not those of {axis}")
    return PadCollate(names, most, truncate, whole("pad_multiple", pad_multiple), axes, value, left, kinds)


def _axes(axis: Any) -> tuple[int, ...]:
    axes = tuple(whole("axis", each, -64, 64) for each in (axis if isinstance(axis, (tuple, list)) else [axis]))
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis must be a number, or different numbers such as (1, 2), not {axis!r}")
    return axes
