"""Runs webdataset's `decode`, `rename` and `to_tuple` before a stage, without decoding what we read faster as stored.

`fit_image` decodes a JPEG at a reduced size, and our collates read a whole batch's `.npy` files at once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from webdataset import autodecode, filters

from ...core.errors import NOT_THE_SAMPLE, Handler
from ...media.collate.sequences import path_to
from ...media.fields import fields_of, find_field
from ...media.needs import needs_of
from ..stages import Stage
from .pipes import has_stock_handlers, is_decode

_JPEG, _NPY = b"\xff\xd8\xff", b"\x93NUMPY"
_MOST_LAYOUTS = 256


class StockSteps:
    """It reports no failure: the caller runs the steps themselves on any samples for which it gives None."""

    def __init__(self, steps: Sequence[Any], stage: Stage) -> None:
        self._transform, self._collate = needs_of(stage.transform), needs_of(stage.collate)
        self._decoder = steps[0].args[0] if is_decode(steps[0]) else None
        self._renames = [
            (step.f, step.args, step.kw | {"handler": filters.reraise_exception})
            for step in steps[is_decode(steps[0]) :]
        ]
        self._transforms = stage.transform is not None
        self._layouts: dict[tuple[str, ...], tuple[list[tuple[str, bytes]], bool]] = {}

    @classmethod
    def of(cls, steps: Sequence[Any], stage: Stage, handler: Handler) -> StockSteps | None:
        """None if any code of the user's could tell the difference.

        That includes a step's own handler, since a damaged file that is left as stored goes to the dataset's.
        """
        if not steps or needs_of(stage.transform).opaque:
            return None
        if decodes := is_decode(steps[0]):
            own = steps[0].args[1] if len(steps[0].args) > 1 else steps[0].kw.get("handler", handler)
            if own not in (filters.reraise_exception, handler) or not has_stock_handlers(steps[0].args[0]):
                return None
        renames = all(getattr(step, "f", None) in (filters.rename.f, filters.to_tuple.f) for step in steps[decodes:])
        return cls(steps, stage) if renames else None

    def __call__(self, samples: list[Any]) -> list[Any] | None:
        try:
            made = list(self._renamed(map(self._decoded, samples) if self._decoder else samples))
        except NOT_THE_SAMPLE:
            raise
        except Exception:
            return None
        return made if len(made) == len(samples) else None

    def _renamed(self, samples: Iterable[Any]) -> Iterator[Any]:
        for step, arguments, options in self._renames:
            samples = step(samples, *arguments, **options)
        return iter(samples)

    def _decoded(self, sample: dict[str, Any]) -> dict[str, Any]:
        spared, alone = self._layouts.get(names := tuple(sample)) or self._layout(names, sample)
        kept = {name: sample[name] for name, start in spared if sample[name].startswith(start)}
        if alone and len(kept) == len(spared):
            return sample
        assert self._decoder is not None
        return sample | self._decoder({name: value for name, value in sample.items() if name not in kept})  # type: ignore[no-any-return]

    def _layout(self, names: tuple[str, ...], sample: dict[str, Any]) -> tuple[list[tuple[str, bytes]], bool]:
        """The fields to leave as stored if they start with these bytes, and whether there are no others."""
        given, read = fields_of(next(self._renamed([sample]))), list[tuple[Any, bytes]]()
        handlers = self._decoder.handlers if self._decoder else ()
        if all(each.imagespec in ("pil", "pilrgb") for each in handlers if type(each) is autodecode.ImageHandler):
            for each in (each for each in self._transform.decodes if each.kind == "image"):
                with contextlib.suppress(ValueError):
                    read.append((given[find_field(given, each.field, ("image",), "field", each.together)], _JPEG))
        for key in () if self._transforms else (self._collate.tokens, *self._collate.padded):
            if key is not None and len(path := path_to(given, key) or ()) == 1:
                read.append((given[path[0]], _NPY))
        # One that is renamed twice is also handed on, and must then be decoded.
        spared = [
            (name, start)
            for value, start in read
            if type(value) is bytes and sum(each is value for each in given.values()) == 1
            for name in names
            if sample[name] is value and (start is _JPEG or name.endswith("npy"))
        ]
        layout = spared, {name for name, _ in spared} >= {name for name in names if type(sample[name]) is bytes}
        if len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[names] = layout
        return layout
