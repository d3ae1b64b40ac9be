"""`Count` and `Seconds`, by which a user says what a size counts and which fields have that length."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core.checks import whole
from ..media.fields import FieldSpec, check_spec
from .measure import Unit


@dataclass(frozen=True, init=False)
class Length:
    source: FieldSpec | Callable[[Any], Any]
    fields: tuple[FieldSpec, ...] | None
    axis: int
    id: str | None

    unit: ClassVar[Unit]

    def _declare(self, source: Any, fields: FieldSpec | Iterable[FieldSpec] | None, axis: int, id: str | None) -> None:
        if source is None:
            raise TypeError(f'{type(self).__name__} needs a field, a path such as "json.n", or a function')
        if not callable(source):
            check_spec("source", source)
            if id is not None:
                raise ValueError("id names a function's lengths; those of a field are kept without one")
        names = None if fields is None else (fields,) if isinstance(fields, (str, int)) else tuple(fields)
        for name in names or ():
            check_spec("each of fields", name)
        vars(self).update(source=source, fields=names, axis=whole("axis", axis, -64), id=id)


class Count(Length):
    """For `size=`: a length in entries along an axis, such as tokens, frames or patches.

    Args:
        source: an array's field, a path such as "json.n", a column, or a function of the stored sample.
        fields: those that have this length. Only they are cut, and none may be longer after the transform. By
            default: the source, if it is an array, and the fields that the collate takes with it. Pass `[]` for
            a number that counts no field, such as words.
        axis: along which the source and the fields have that length.
        id: a name under which the index keeps a function's lengths. Change it when the function changes.

    >>> Count("json.n", fields=["input_ids", "labels"]).fields
    ('input_ids', 'labels')
    """

    unit = "count"

    def __init__(
        self,
        source: FieldSpec | Callable[[Any], Any],
        *,
        fields: Iterable[FieldSpec] | None = None,
        axis: int = 0,
        id: str | None = None,
    ) -> None:
        self._declare(source, fields, axis, id)


class Seconds(Length):
    """For `size=`: a length in seconds. The arguments are those of `Count`.

    `source` may be a field of sound or video. An array among `fields`, such as features, is cut in proportion.

        bucket_batched(LengthBuckets(), size=Seconds("json.duration"), budget=200, transform=load_audio())
    """

    unit = "seconds"

    def __init__(
        self,
        source: FieldSpec | Callable[[Any], Any],
        *,
        fields: Iterable[FieldSpec] | None = None,
        id: str | None = None,
    ) -> None:
        self._declare(source, fields, 0, id)
