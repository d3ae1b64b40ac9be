"""What webdataset's steps do to the count of samples and to the names of their fields."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from webdataset import autodecode, filters

from ...core.errors import Problem, sample_error
from ...media.arrays.npy import is_npy, npy_view
from ...media.fields import FieldSpec
from ...media.kinds import NOT_MEDIA, extension
from ...sizing.measure import Measure

_BEFORE_STAGE = ("decode", "map", "map_dict", "rename", "to_tuple")
_PICKLES = ("pkl", "pickle", "pyd")
_KEEP_COUNT = [getattr(filters, name).f for name in (*_BEFORE_STAGE, "map_tuple")]


def step_name(step: Any) -> str:
    inner = getattr(step, "f", step)
    return str(getattr(inner, "__name__", type(inner).__name__)).lstrip("_")


def keeps_count(step: Any) -> bool:
    """Whether a step is one of webdataset's that give one item for each they take."""
    return any(getattr(step, "f", None) is known for known in _KEEP_COUNT)


class _StoredFields(autodecode.Decoder):  # type: ignore[misc]
    """webdataset's decoder refuses a field that is not bytes, which a joined column seldom is."""

    def decode(self, sample: dict[str, Any]) -> dict[str, Any]:
        stored = {name: value for name, value in sample.items() if isinstance(value, bytes) or name[:2] == "__"}
        try:
            decoded: dict[str, Any] = super().decode(stored)
        except autodecode.DecodingError as error:  # which has no message
            if not isinstance(problem := error.__cause__, Problem):
                raise
            raise sample_error(error.key, error.url, problem.text) from problem
        return decoded if len(stored) == len(sample) else sample | decoded

    def guarded(self) -> _StoredFields:
        """With `_stored_formats` just ahead of webdataset's own handlers, and so after those that the user gave."""
        stock = autodecode.basichandlers
        self.handlers: list[Any] = [
            f for each in self.handlers for f in ([_stored_formats, each] if each is stock else [each])
        ]
        return self


def _stored_formats(name: str, data: bytes) -> Any:
    """webdataset would run whatever code a pickle names, and evaluates the header of each `.npy` file as Python."""
    ending = name.rpartition(".")[2]
    if ending == "npy" and is_npy(data):
        return npy_view(data).copy("K")
    if ending == "pth":
        weights = _weights(data)
        return data if weights is None else weights  # None would pass the file on to webdataset
    return data if ending in _PICKLES else None


def _weights(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Problem(
            "has a .pth file that is damaged, or holds objects that only unpickling can load, which could run code; "
            'if you trust the shards, use .decode(wds.handle_extension("pth", wds.torch_loads))'
        ) from error


def for_stored_fields(step: Any) -> Any:
    """`.decode(...)` or `wds.decode(...)` in a form that runs no pickle and passes over joined columns.

    Any other step stays as it is.
    """
    kind = getattr(step, "f", None)
    if kind is filters.decode.f:
        options = {name: value for name, value in step.kw.items() if name != "handler"}
        handlers = [autodecode.imagehandler(each) if isinstance(each, str) else each for each in step.args]
        return filters.map(
            _StoredFields(handlers, **options).guarded(), step.kw.get("handler", filters.reraise_exception)
        )
    if kind is filters.map.f and step.args and type(step.args[0]) is autodecode.Decoder:
        decoder: Any = object.__new__(_StoredFields)
        decoder.__dict__ = dict(vars(step.args[0]))
        return filters.map(decoder.guarded(), *step.args[1:], **step.kw)
    return step


def maps_values(step: Any) -> bool:
    """Whether a step runs a function of the user's on the samples. `.decode()` is a map too."""
    if getattr(step, "f", None) is filters.map.f:
        return not isinstance(step.args[0] if step.args else None, autodecode.Decoder)
    return getattr(step, "f", None) is filters.map_dict.f


def is_decode(step: Any) -> bool:
    return getattr(step, "f", None) is filters.map.f and not maps_values(step)


def has_stock_handlers(decoder: Any) -> bool:
    """Whether a decoder runs only webdataset's own handlers, as `.decode()` and `.decode("pil")` do."""
    stock = (*autodecode.default_pre_handlers, *autodecode.default_post_handlers, _stored_formats)
    return all(type(each) is autodecode.ImageHandler or each in stock for each in decoder.handlers)


def may_draw(step: Any) -> bool:
    """Whether a step may run code of the user's, which may draw from the global generators."""
    return maps_values(step) or not keeps_count(step) or step.f is filters.map_tuple.f


def require_kept_count(steps: Iterable[Any], place: str) -> None:
    for step in steps:
        if not keeps_count(step):
            raise ValueError(
                f"{step_name(step)} cannot come {place}, since the plan must know every sample; only "
                f"{', '.join(_BEFORE_STAGE)} can. Filter with .where(fn); IndexedShards shuffles and splits by itself"
            )


def as_stored(measure: Measure, steps: Sequence[Any]) -> Measure:
    """The measure for samples that have not yet been through these steps."""
    for step in reversed(steps) if measure.spec is None else ():
        old_names, keeps_others = _renaming(step)
        prefer = measure.prefer
        if prefer is None and not keeps_others:
            media = [new for new, old in old_names.items() if new not in measure.skip and _may_be_media(old)]
            prefer = media[0] if len(media) == 1 else None
        skip = tuple(_before(name, old_names) for name in measure.skip)
        measure = replace(measure, prefer=None if prefer is None else _before(prefer, old_names), skip=skip)
    return measure


def _renaming(step: Any) -> tuple[dict[FieldSpec, str], bool]:
    """The old name of each field that a step names anew, and whether it keeps the other fields."""
    kind = getattr(step, "f", None)
    if kind is filters.rename.f:
        named = {new: _spec(old) for new, old in step.kw.items() if new not in ("handler", "keep")}
        return named, step.kw.get("keep", True)
    if kind is filters.to_tuple.f:
        return dict(enumerate(name for given in step.args for name in _spec(given).split())), False
    return {}, True


def _spec(names: str | Sequence[str]) -> str:
    return names if isinstance(names, str) else ";".join(map(str, names))


def _before(spec: FieldSpec, old_names: Mapping[FieldSpec, str]) -> FieldSpec:
    if isinstance(spec, int):
        return old_names.get(spec, spec)
    return ";".join(old_names.get(name, name) for name in spec.split(";"))


def _may_be_media(name: str) -> bool:
    return not name.startswith("__") and extension(name) not in {*NOT_MEDIA, "json"}
