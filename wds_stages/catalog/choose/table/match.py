"""How a table's row meets a sample: both are brought to one text, and the texts must be equal."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ....storage.urls import local_path
from ...values import Values, pyarrow, whole_array

KEY, SHARD = "key", "url"
_APART = "\0"
_HERE = r"^(\./)+"  # tar keeps this before a name, and tables seldom do


class Match(NamedTuple):
    """The table's columns `on` hold the values that the samples have in their columns `to`."""

    on: tuple[str, ...] = (KEY,)
    to: tuple[str, ...] = (KEY,)

    @classmethod
    def of(cls, on: str | Sequence[str], to: str | Sequence[str]) -> Match:
        sides = [tuple(side) if isinstance(side, (tuple, list)) else (side,) for side in (on, to)]
        names = [tuple(name for name in side if isinstance(name, str)) for side in sides]
        if names != sides or not all(names):
            raise TypeError(f"on and to must each be a column's name, or a tuple of names, not {on!r} and {to!r}")
        if len(names[0]) != len(names[1]):
            raise ValueError(
                f"on={on!r} and to={to!r} must name as many columns, as in on=('shard', 'key'), to=('url', 'key')"
            )
        return cls(names[0], tuple({"__key__": KEY, "__url__": SHARD}.get(name, name) for name in names[1]))


def table_values(texts: Any, to: str) -> Any:
    """A file's name stands for its key, which by webdataset's rule ends at the first dot after the last slash.

    >>> table_values(pyarrow().array(["./v1.0/a.seg.wav", "007"]), KEY).to_pylist()
    ['v1.0/a', '007']
    """
    compute = pyarrow("compute")
    if to not in (KEY, SHARD) or not compute.any(compute.match_substring(texts, ".")).as_py():
        return texts
    texts = compute.replace_substring_regex(texts, _HERE, "")
    return compute.replace_substring_regex(texts, r"^((?:.*/)?[^/.]+)\.[^/]*$", r"\1") if to == KEY else texts


def sample_values(values: Values, to: str, shards: Collection[str]) -> Any:
    """`sample_value` for a whole column, as an Arrow array."""
    pa, compute = pyarrow(), pyarrow("compute")
    array = whole_array(values.text().arrow() if to == KEY else values.arrow())
    if to == SHARD:
        urls = array.dictionary_encode()
        names = [shard_name(url, shards) for url in urls.dictionary.to_pylist()]
        return pa.array(names, pa.large_string()).take(urls.indices)
    if not (pa.types.is_integer(array.type) or array.type in (pa.string(), pa.large_string())):
        return pa.array([sample_value(value, to, shards) for value in values.tolist()], pa.large_string())
    if to == KEY and compute.any(compute.starts_with(array, "./")).as_py():
        array = compute.replace_substring_regex(array, _HERE, "")
    return array.cast(pa.large_string())


def sample_value(value: Any, to: str, shards: Collection[str]) -> str | None:
    """None for what is neither text nor a whole number, and so meets no row."""
    if to == SHARD:
        return shard_name(value, shards)
    if isinstance(value, str):
        return re.sub(_HERE, "", value) if to == KEY and value[:1] == "." else value
    return str(int(value)) if type(value) is int or (type(value) is float and value.is_integer()) else None


def shard_name(url: str, shards: Collection[str]) -> str:
    """What a table that names these shards calls this one: its URL or path, or the longest end of that.

    >>> shard_name("s3://data/art/0.tar", {"0.tar", "art/0.tar", "rt/0.tar"})
    'art/0.tar'
    """
    if (typed := re.sub(_HERE, "", url)) in shards:
        return typed
    parts = (url if (path := local_path(url)) is None else os.path.abspath(path)).split("/")
    return next((end for at in range(len(parts)) if (end := "/".join(parts[at:])) in shards), url)


def combined(arrays: Sequence[Any]) -> Any:
    """One text for each row from its values in several columns. It is empty if one of them is null."""
    apart = pyarrow().scalar(_APART, pyarrow().large_string())
    return (arrays[0] if len(arrays) == 1 else pyarrow("compute").binary_join_element_wise(*arrays, apart)).fill_null(
        ""
    )


def combined_values(values: Sequence[str | None]) -> str:
    """The same for one row."""
    return "" if None in values else _APART.join(map(str, values))


def readable(text: str) -> str:
    """A combined text, for a message."""
    return repr(tuple(text.split(_APART)) if _APART in text else text)
