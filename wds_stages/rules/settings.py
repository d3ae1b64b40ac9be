"""A rule's settings as plain values, from which an earlier plan can be made again."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..core.checks import MOST_IN_BATCH, whole
from ..core.cost import Capacity
from ..core.shape import as_shape
from ..core.step import Step
from .buckets.saved import Saveable
from .rule import BucketRule, Rule
from .schedules.multigrid import Multigrid
from .schedules.multiscale import MultiScale


def settings_of(rule: Rule) -> dict[str, Any]:
    """`kind` stands for all that cannot be rebuilt from the rest, and so must not change within an epoch."""
    if isinstance(rule, BucketRule):
        buckets, size = rule.buckets, rule.capacity.batch_size
        whole_story = buckets.arguments() if isinstance(buckets, Saveable) else list(getattr(buckets, "shapes", ()))
        return {
            "kind": f"{type(buckets).__name__} {zlib.crc32(repr(whole_story).encode()):08x}",
            "batch_size": [[*shape, n] for shape, n in sorted(size.items())] if isinstance(size, Mapping) else size,
            "budget": rule.capacity.budget,
            "batch_multiple": rule.capacity.multiple,
            "sync": rule.sync,
            "remainder": rule.remainder,
        }
    schedule = rule.schedule
    kind = type(schedule).__name__ + (" without breaks" if rule.continuous else "")
    settings = {"kind": kind, "stage_seed": int(rule.seed), "remainder": rule.remainder}
    if type(schedule) is MultiScale:
        settings["choices"] = [[*choice.shape, choice.batch_size] for choice in schedule.choices]
    elif type(schedule) is Multigrid:
        settings |= {name: getattr(schedule, name) for name in ("batch_size", "variant")}
        settings |= {"base": list(schedule.base), "milestones": list(schedule.milestones)}
    return settings


def with_settings(rule: Rule, settings: Mapping[str, Any]) -> Rule:
    """The rule as it was when `settings_of` gave these."""
    kind = settings_of(rule)["kind"]
    if settings.get("kind") != kind:
        raise ValueError(f"its buckets or schedule were {settings.get('kind')}, and are now {kind}")
    try:
        if isinstance(rule, BucketRule):
            size = settings["batch_size"]
            size = {tuple(row[:3]): row[3] for row in size} if isinstance(size, list) else size
            capacity = Capacity.checked(size, settings["budget"], settings["batch_multiple"], rule.capacity.cost)
            return BucketRule(rule.buckets, capacity, settings["sync"], settings["remainder"])
        schedule = rule.schedule
        if type(schedule) is MultiScale:
            choices = [
                Step(as_shape("a shape", row[:3]), whole("a size", row[3], 1, MOST_IN_BATCH))
                for row in settings["choices"]
            ]
            schedule = MultiScale.of(choices, choices[0])
        elif type(schedule) is Multigrid:
            schedule = Multigrid(**{name: settings[name] for name in ("base", "batch_size", "milestones", "variant")})
        return replace(rule, schedule=schedule, seed=settings["stage_seed"], remainder=settings["remainder"])
    except (LookupError, TypeError) as error:
        raise ValueError(f"its settings are damaged ({error!r})") from None
