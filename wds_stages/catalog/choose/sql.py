"""One SQL expression over a sample's columns, run by DuckDB."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...core.extras import need
from ...core.shape import Array
from ..values import is_json, pyarrow

_SEALED = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,  # so that it has none of its own, which a fork would leave behind
    "lock_configuration": True,
}
_REFUSED = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "a *",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's position",
}
_CLOCK = re.compile(r"now|today|ago|(get_)?current_\w+|transaction_timestamp|pg_\w+")
_EXAMPLE = """write it as in "width >= 512 AND lang = 'en'", with a name such as "end" or "my score" in double quotes"""
# By process. None is ever dropped, since a forked worker must not close its parent's.
_DATABASES: dict[int, Any] = {}


class Expression:
    """The text is parsed and checked at once. What runs is written anew from the parsed tree.

    >>> Expression("width >= 512 AND meta.lang IN ('en', 'de')").names
    ('width', 'meta.lang')
    """

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            tree = self._parsed(f"SELECT {text}")
        except RecursionError:
            raise self._error("is nested too deep", "use IN (...) or a joined table for a long list") from None
        query, bare = tree["statements"][0]["node"], self._parsed("SELECT 1")["statements"][0]["node"]
        listed = query.get("select_list", [])
        rest = [{name: part for name, part in each.items() if name != "select_list"} for each in (query, bare)]
        if len(tree["statements"]) > 1 or len(listed) != 1 or listed[0].get("alias") or rest[0] != rest[1]:
            raise self._error("is not one expression", "write only what would follow WHERE, as in 'width >= 512'")
        for node in _nodes(listed[0]):
            if node.get("class") in _REFUSED:
                raise self._error(f"holds {_REFUSED[node['class']]}", "it may use only a sample's own columns")
            if (name := node.get("function_name")) and not node.get("is_operator") and _changes(name.lower()):
                raise self._error(f"calls {name}(), which may differ among ranks", "for a random part, use split()")
        self._tree = json.dumps(tree)
        with _cursor() as cursor:
            self.query = _written(cursor, self._tree)  # the same however the text is spaced
        self.names = tuple(dict.fromkeys(".".join(node["column_names"]) for node in _columns(listed[0])))

    def __str__(self) -> str:
        return f"where({self.text[:200] + ' ...' * (len(self.text) > 200)!r})"

    def true_for(self, arrays: Mapping[str, Any], count: int, *, unknown: bool = False) -> Array:
        """The rows for which it is true (with `unknown`, NULL), in order, given an Arrow array for each name."""
        tree = json.loads(self._tree)
        null = self._parsed("SELECT NULL")["statements"][0]["node"]["select_list"][0]
        labels = {name: f"column {number}" for number, name in enumerate(self.names)}
        for node in list(_columns(tree)):
            name = ".".join(node["column_names"])
            node["column_names"] = [labels[name]]
            if arrays[name].type == pyarrow().null():  # it has no type, and must compare with any
                node.clear()
                node.update(null)
        table = pyarrow().table({"row": np.arange(count), **{labels[n]: _comparable(arrays[n]) for n in self.names}})
        with _cursor() as cursor:
            try:
                query = _written(cursor, json.dumps(tree))
                condition = f"({query.removeprefix('SELECT ')})" + " IS NULL" * unknown
                cursor.register("samples", table)
                found = cursor.execute(f'SELECT "row" FROM samples WHERE {condition}').fetchnumpy()
            except need("duckdb", "tables").Error as error:
                cause = str(error).partition("\nLINE ")[0].strip()
                for name, label in reversed(labels.items()):
                    cause = cause.replace(label, name)
                types = ", ".join(f"{n} is {'mixed' if is_json(a.type) else a.type}" for n, a in arrays.items())
                hint = "; where text and numbers are mixed, write TRY_CAST(name AS DOUBLE)"
                hint *= any(is_json(array.type) or "string" in str(array.type) for array in arrays.values())
                raise self._error(f"failed ({cause})", f"{types or 'it names no column'}{hint}") from None
        return np.sort(found["row"])

    def _parsed(self, query: str) -> Any:
        with _cursor() as cursor:
            tree = json.loads(cursor.execute("SELECT json_serialize_sql(?::VARCHAR)", [query]).fetchall()[0][0])
        if tree["error"]:
            raise self._error(f"is not one SQL expression ({tree['error_message']})", _EXAMPLE)
        return tree

    def _error(self, cause: str, fix: str) -> ValueError:
        return ValueError(f"{self} {cause}; {fix}")


def _cursor() -> Any:
    if os.getpid() not in _DATABASES:
        _DATABASES[os.getpid()] = need("duckdb", "tables").connect(config=_SEALED)
    return _DATABASES[os.getpid()].cursor()


def _written(cursor: Any, tree: str) -> str:
    return str(cursor.execute("SELECT json_deserialize_sql(?::JSON)", [tree]).fetchall()[0][0])


def _changes(function: str) -> bool:
    return bool(_CLOCK.fullmatch(function)) or function in _volatile()


@functools.cache
def _volatile() -> frozenset[str]:
    with _cursor() as cursor:
        query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
        return frozenset(name for (name,) in cursor.execute(query).fetchall())


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    """Every node, in the order of the text."""
    todo = [tree]
    while todo:
        node = todo.pop()
        if isinstance(node, dict):
            yield node
            node = list(node.values())
        todo += [part for part in reversed(node) if isinstance(part, (dict, list))]


def _columns(tree: Any) -> Iterator[dict[str, Any]]:
    """The nodes that name a column, and not a lambda's parameter."""
    parameters: set[int] = set()
    for node in _nodes(tree):
        if node.get("class") == "LAMBDA":
            left, right = ([*filter(_is_name, _nodes(node[side]))] for side in ("lhs", "expr"))
            names = {each["column_names"][0] for each in left}
            used = [each for each in right if each["column_names"][0] in names]
            if used or node.get("syntax_type") == "LAMBDA_KEYWORD":  # else the arrow is JSON's: meta->'width'
                parameters.update(map(id, left + used))
        elif _is_name(node) and id(node) not in parameters:
            yield node


def _is_name(node: dict[str, Any]) -> bool:
    return node.get("class") == "COLUMN_REF"


def _comparable(array: Any) -> Any:
    pa, compute = pyarrow(), pyarrow("compute")
    if pa.types.is_floating(array.type):
        # DuckDB takes NaN to be above every number, so `score > 5` would keep the samples with no score.
        array = array.cast(pa.float32()) if array.type == pa.float16() else array
        unknown = compute.is_nan(array)
        return compute.if_else(unknown, None, array) if compute.any(unknown).as_py() else array
    if is_json(array.type):
        # As JSON, 5.4 would be rounded to compare it with 5. As text, it needs a cast.
        texts = [json.loads(text) if text and text[0] == '"' else text for text in array.to_pylist()]
        return pa.array([text and text.encode(errors="replace") for text in texts], pa.large_string())
    return pa.chunked_array(array).cast(pa.int64()) if array.type == pa.int32() else array  # or an area could overflow
