"""Collates sequences of different lengths."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core.checks import whole
from ..core.errors import SampleError, sample_error
from .arrays import as_array
from .collate import as_tensor, common_type, dict_collate, empty_batch, is_numeric
from .fields import FieldSpec, fields_of, key_and_url


@dataclass(frozen=True)
class _Pad:
    keys: tuple[FieldSpec, ...]
    max_length: int | None
    truncate: bool
    pad_multiple: int
    axis: int
    value: float | Mapping[FieldSpec, float]

    def __call__(self, samples: Sequence[Any]) -> Any:
        rest = [{k: None if k in self.keys else v for k, v in fields_of(sample).items()} for sample in samples]
        batch = dict_collate(rest)
        for key in self.keys:
            batch[key], batch[f"{key}_mask"], batch[f"{key}_length"] = self._padded(samples, key)
        return batch if isinstance(samples[0], Mapping) else tuple(batch.values())

    def _padded(self, samples: Sequence[Any], key: FieldSpec) -> tuple[torch.Tensor, ...]:
        rows = [self._row(sample, key) for sample in samples]
        longest = max(len(row) for row in rows)
        length = self.max_length or longest + -longest % self.pad_multiple
        shape = [length, *rows[0].shape[1:]]
        shape.insert(axis := self.axis % len(shape), shape.pop(0))
        fill = self.value.get(key, 0) if isinstance(self.value, Mapping) else self.value
        batch = empty_batch((len(rows), *shape), _holding(fill, common_type(rows)))
        for sample, row, place in zip(samples, rows, batch.movedim(axis + 1, 1)):
            if row.shape[1:] != rows[0].shape[1:]:
                raise _error(sample, f"has a {key!r} that differs from its batch's off the padded axis; correct axis=")
            place[: len(row)] = row
            place[len(row) :] = fill
        lengths = torch.tensor([len(row) for row in rows])
        return batch, torch.arange(length) < lengths[:, None], lengths

    def _row(self, sample: Any, key: FieldSpec) -> torch.Tensor:
        """The sample's sequence, with the padded axis first."""
        value = fields_of(sample).get(key)
        if value is None:
            raise _error(sample, f"has no {key!r} to pad, only {list(fields_of(sample))}; correct keys")
        value = value if isinstance(value, torch.Tensor) else as_array(value)
        if not is_numeric(value) or not -value.ndim <= self.axis < value.ndim:
            raise _error(sample, f"has a {key!r} that is no array with an axis {self.axis}; decode it first")
        row = as_tensor(value).movedim(self.axis, 0)
        if self.max_length is not None and len(row) > self.max_length and not self.truncate:
            problem = f"has a {key!r} of length {len(row)}, over max_length={self.max_length}"
            raise _error(sample, f"{problem}; raise it, or pass truncate=True")
        return row[: self.max_length]


def _holding(fill: float, kind: torch.dtype) -> torch.dtype:
    """Tokens are often stored in the narrowest type, which may not hold the padding value."""
    if kind.is_floating_point or kind.is_complex:
        return kind
    low, high = (0, 1) if kind == torch.bool else (torch.iinfo(kind).min, torch.iinfo(kind).max)
    return kind if low <= fill <= high else torch.int64


def _error(sample: Any, problem: str) -> SampleError:
    return sample_error(*key_and_url(sample), problem, hint=False)


def dict_collate_and_pad(
    keys: FieldSpec | Iterable[FieldSpec],
    *,
    max_length: int | None = None,
    truncate: bool = False,
    pad_multiple: int = 1,
    axis: int = 0,
    value: float | Mapping[FieldSpec, float] = 0,
) -> _Pad:
    """A collate that pads `keys` along `axis` and adds `<key>_mask` (True for data) and `<key>_length`.

    It pads to the longest, raised to `pad_multiple`, or to exactly `max_length`; a longer sample is an
    error unless `truncate` is set. `value` may differ by key. Lists, arrays, tensors and `.npy` bytes are
    taken. Tuple samples give a tuple with each key's mask and length at its end.

    >>> dict_collate_and_pad("ids")([{"ids": [7, 8]}, {"ids": [9]}])["ids"].tolist()
    [[7, 8], [9, 0]]
    """
    names = (keys,) if isinstance(keys, (str, int)) else tuple(keys)
    if not names or not all(isinstance(name, (str, int)) for name in names):
        raise TypeError('keys must name the fields to pad, as in collate=dict_collate_and_pad(["tokens"])')
    if truncate and max_length is None:
        raise ValueError("truncate=True needs max_length")
    most = None if max_length is None else whole("max_length", max_length)
    return _Pad(names, most, truncate, whole("pad_multiple", pad_multiple), axis, value)
