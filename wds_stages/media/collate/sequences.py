"""Finds the sequences that a collate pads or packs, and collates what is left of the samples.

For short sequences, such as tokens, making an array of each takes longer than reading it from the shard. So where
every sample holds a plain `.npy` file with one axis, the whole batch is read at once.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import contains, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ...core.errors import MissingField, SampleError, explain, sample_error
from ...core.shape import Array
from ..arrays import as_array
from ..fields import FieldSpec, fields_of, key_and_url
from . import dict_collate

# A field's name, and the names inside it that lead to a value.
Path: TypeAlias = tuple[FieldSpec, ...]
Sequential: TypeAlias = Array | torch.Tensor
_NAMING = ("__key__", "__url__")


class BadSampleError(SampleError):
    """A collate cannot take this `sample`. A stage tells its handler, and collates the others."""

    sample: Any
    problem: str


def path_to(fields: Mapping[Any, Any], key: FieldSpec) -> Path | None:
    """Where `key` is: a field of that name, its `.npy` file, or an entry of a dict, as in "npz.text"."""
    if fields.get(key) is not None:
        return (key,)
    if not isinstance(key, str):
        return None
    if fields.get(stored := f"{key}.npy") is not None:
        return (stored,)
    outer, _, inner = key.rpartition(".")
    path = path_to(fields, outer) if outer else None
    holder = path and value_at(fields, path)
    return (*path, inner) if path and isinstance(holder, Mapping) and holder.get(inner) is not None else None


def value_at(fields: Any, path: Path) -> Any:
    for name in path:
        fields = fields[name]
    return fields


def sequence(sample: Any, key: FieldSpec, argument: str) -> Sequential:
    """A sample's numbers under `key`. Encoded ones are viewed in place, so the result may be read-only."""
    fields = fields_of(sample)
    if (value := fields.get(key)) is None:
        if (path := path_to(fields, key)) is None:
            missing = MissingField(f"has no {key!r} to collate, only {list(fields)}; correct {argument}")
            raise bad_sample(sample, missing.text) from missing
        value = value_at(fields, path)
    if type(value) is not bytes and isinstance(value, torch.Tensor):
        return value
    try:
        array = as_array(value)
    except ValueError as error:
        raise bad_sample(sample, explain(error, f"has a {key!r} that is no array")) from error
    if array.dtype.kind not in "biufc":
        raise bad_sample(sample, f"has a {key!r} that is no array of numbers; decode it first")
    return array


def collate_rest(samples: Sequence[Any], keys: Sequence[FieldSpec]) -> dict[Any, Any]:
    """The other fields, collated. A field named as one of `keys` is None, and keeps its place."""
    if set(map(type, samples)) == {dict} and (own := _own_fields(samples, names := set().union(*samples), keys)):
        batch: dict[Any, Any]
        if names - own.keys() == set(_NAMING) and type(samples[0].get("__key__")) is str:
            batch = {name: [sample.get(name) for sample in samples] for name in _NAMING} | own
        else:
            batch = dict_collate(samples, keep=own)
        return {name: None if name in own else value for name, value in batch.items() if own.get(name, name) == name}
    rest = [dict(fields_of(sample)) for sample in samples]
    for key in keys:
        stored = f"{key}.npy"
        for fields in rest:
            if fields.get(key) is not None:
                fields[key] = None
            elif fields.pop(stored, None) is None and (path := path_to(fields, key)):
                holder = fields
                for name in path[:-1]:
                    holder[name] = dict(holder[name])
                    holder = holder[name]
                holder[path[-1]] = None
    return dict(dict_collate(rest))


def _own_fields(samples: Sequence[Any], names: set[Any], keys: Sequence[FieldSpec]) -> dict[Any, FieldSpec] | None:
    """The key that each field stands for, where that is the same in all samples, so that none need be copied."""
    own = {}
    for key in keys:
        if len(found := names & {key, f"{key}.npy"}) != 1 or samples[0].get(name := found.pop()) is None:
            return None
        if "." in str(key) and str(key).partition(".")[0] in names:  # it may also lead inside a dict
            return None
        own[name] = key
    return own


def check_fits(values: Sequence[Sequential], samples: Sequence[Any], key: FieldSpec, kind: torch.dtype) -> None:
    """Refuses numbers that a type of integers would silently change."""
    if kind.is_floating_point or kind.is_complex:
        return
    low, high = integer_range(kind)
    for value, sample in zip(values, samples):
        array = as_array(value)
        if array.size and array.dtype.kind != "b":
            whole = array.dtype.kind in "iu" or bool(np.all(array % 1 == 0))
            if not (whole and low <= array.min().item() and array.max().item() <= high):
                raise bad_sample(sample, f"has numbers in {key!r} that {kind} cannot hold; pass a wider dtype")


def integer_range(kind: torch.dtype) -> tuple[int, int]:
    return (0, 1) if kind == torch.bool else (torch.iinfo(kind).min, torch.iinfo(kind).max)


def collate_error(sample: Any, problem: str) -> SampleError:
    """For a fault that may as well be that of another sample in the batch."""
    return sample_error(*key_and_url(sample), problem, hint=False)


def bad_sample(sample: Any, problem: str) -> BadSampleError:
    told = collate_error(sample, problem)
    error = BadSampleError(*told.args, key=told.key, url=told.url)
    error.sample, error.problem = sample, problem
    return error


# A header as NumPy writes it, up to the length. Any other is left to the reader of single files.
_OPENING = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '(<[iu][248]|<f[248]|\|[iu]1)', 'fortran_order': False, 'shape': \(", re.DOTALL
)


class Vectors(NamedTuple):
    field: FieldSpec
    files: list[bytes]
    lengths: list[int]
    dtype: np.dtype[Any]
    start: int  # of the values, in each file

    def joined(self) -> Array:
        """All the values end to end, read-only."""
        return np.frombuffer(b"".join(map(itemgetter(slice(self.start, None)), self.files)), self.dtype)


def stored_vectors(samples: Sequence[Any], key: FieldSpec) -> Vectors | None:
    """The files under `key`, or else `key`.npy; None unless all are whole, and differ only in their lengths.

    >>> import io
    >>> np.save(file := io.BytesIO(), np.array([5, 6], np.int16))
    >>> stored_vectors([{"ids.npy": file.getvalue()}] * 2, "ids").joined().tolist()
    [5, 6, 5, 6]
    """
    if set(map(type, samples)) != {dict}:
        return None
    field = key if any(map(contains, samples, repeat(key))) else f"{key}.npy"
    files = [sample.get(field) for sample in samples]
    if set(map(type, files)) != {bytes} or not (opening := _OPENING.match(files[0])):
        return None
    start, dtype = 10 + int.from_bytes(opening[1], "little"), np.dtype(opening[2].decode())
    sizes, width = list(map(len, files)), dtype.itemsize
    lengths, header = [(size - start) // width for size in sizes], opening[0].replace(b"%", b"%%") + b"%d,)"
    whole = min(lengths) >= 0 and sum(sizes) == start * len(files) + width * sum(lengths)
    if not (whole and all(map(bytes.startswith, files, map(header.__mod__, lengths)))):
        return None
    return Vectors(field, files, lengths, dtype, start)
