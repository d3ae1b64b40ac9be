"""Makes the stages, transforms and collates that releases 0.1 and 0.2 pickled, by calling today's factories."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from webdataset import reraise_exception

from .. import api as ws
from ..core.cost import product_cost
from ..media.collate.packed import PackCollate
from ..rules.packs import squared_length
from .names import PUBLIC


def _becoming(make: Callable[..., Any]) -> type:
    """A class whose objects turn into what `make` gives for their pickled attributes."""

    def become(self: Any, state: dict[str, Any]) -> None:
        made = make(**state)
        self.__class__ = type(made)
        vars(self).update(vars(made))

    return type("Old", (), {"__setstate__": become})


def _tuple(cls: type, *values: Any) -> tuple[Any, ...]:
    return values


def _crop_options(cropping: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(cropping).items() if name != "as_timm"}


def _fit_image(cropping: Any, crops: Any = None, **rest: Any) -> Any:
    labels = [name for name, method in rest["together"].items() if method == "nearest"]
    rest["fill"] = {rest["key"]: rest["fill"], **dict.fromkeys(labels, 0)}
    crops = crops and {
        name: {"count": count, "shape": shape, **_crop_options(own)} for name, (count, shape, own) in crops.items()
    }
    return ws.fit_image(**rest, **_crop_options(cropping), crops=crops)


def _fit_video(cropping: Any, **rest: Any) -> Any:
    return ws.fit_video(**rest, **{name: getattr(cropping, name) for name in ("crop", "flip", "scale", "ratio")})


def _pad(left: bool = False, **rest: Any) -> Any:
    return ws.dict_collate_and_pad(**rest, padding_side="left" if left else "right")


def _pack(key: str | None, prefer: str | None, **rest: Any) -> Any:
    return PackCollate(None, prefer=prefer) if key is None else ws.pack_collate(key, **rest)


class _ByEpochs(SimpleNamespace):
    continuous = False


class _BySteps(SimpleNamespace):
    continuous = True


class _Fixed(SimpleNamespace):
    pass


def _stage(rule: Any, measure: Any, buffer_bytes: int, **rest: Any) -> Any:
    handler = rest.pop("own_handler", None)
    if rest.get("handler", reraise_exception) is reraise_exception:  # in 0.1 that gave way to a source's handler
        rest["handler"] = handler
    rest["remainder"], old = rule.remainder, vars(rule)
    if isinstance(rule, _Fixed):
        return ws.batched(rule.schedule.base.batch_size, **rest)
    if "schedule" in old:
        return (ws.multigrid_batched if rule.continuous else ws.multiscale_batched)(rule.schedule, **rest)
    rest |= {"size": measure.spec, "size_id": measure.size_id, "buffer_bytes": buffer_bytes}
    overlong = old.get("overlong")
    if "rows" in old:
        if isinstance(rest["collate"], PackCollate) and rest["collate"].key is None:
            rest["collate"] = None
        rest |= {name: old[name] for name in ("rows", "max_samples", "grid")}
        cost = None if old["cost"] is squared_length else old["cost"]
        return ws.pack_batched(overlong.most, overlong=overlong.choice, cost=cost, **rest)
    limits = old["capacity"]
    rest |= {"batch_size": limits.batch_size, "budget": limits.budget, "batch_multiple": limits.multiple}
    rest |= {"max_length": overlong.most, "overlong": overlong.choice} if overlong else {}
    cost = None if limits.cost is product_cost else limits.cost
    return ws.bucket_batched(rule.buckets, sync=rule.sync, cost=cost, **rest)


_RECORDS = ("Capacity", "Cropping", "Measure", "EveryTierRule", "_AssignedLengthRule", "_Tier")
OLD_NAMES: dict[str, Any] = {
    **{name: getattr(ws, name) for names in PUBLIC.values() for name in names},
    **dict.fromkeys(_RECORDS, SimpleNamespace),
    **dict.fromkeys(("Padding", "_Crops"), type("OldTuple", (), {"__new__": _tuple})),
    "dict_collate": ws.dict_collate,
    "product_cost": product_cost,
    "_Quadratic": ws.quadratic_cost,
    "EpochScheduleRule": _ByEpochs,
    "StepScheduleRule": _BySteps,
    "FixedRule": _Fixed,
    "Stage": _becoming(_stage),
    "_FitImage": _becoming(_fit_image),
    "_FitVideo": _becoming(_fit_video),
    "_LoadAudio": _becoming(ws.load_audio),
    "_Pad": _becoming(_pad),
    "PackCollate": _becoming(_pack),
    "PatchCollate": _becoming(ws.patch_collate),
    "_TarSamples": _becoming(lambda handler, options: ws.tar_samples(handler, storage_options=options)),
    "_OnGrid": _becoming(lambda transform, **_: ws.chain(transform)),
}
