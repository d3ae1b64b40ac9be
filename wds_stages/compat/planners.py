"""Gives a state from the middle of an epoch the rule and the sizes with which its release planned that epoch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from ..catalog.source import Source
from ..plans.population import PLANNER, Population
from ..rules.rule import Rule
from ..sizing.axis import Axis
from . import mix_2, planner_1, planner_2


def rule_of(rule: Rule, planner: int) -> Rule:
    if planner == PLANNER:
        return rule
    return planner_2.rule_of(planner_1.rule_of(rule) if planner == 1 else rule)


def source_of(source: Source, planner: int) -> Source:
    return source if planner == PLANNER else mix_2.source_of(source)


def population_of(population: Population) -> Population:
    return replace(population, reading_order=planner_1.reading_order) if population.recipe.planner == 1 else population


def axis_of(axis: Axis, planner: int) -> Axis:
    """Planners 1 and 2 measured only one of the padded fields, and told seconds by a stated length's name."""
    column = axis.column
    if planner == PLANNER:
        return axis
    if column.longest:
        names = [f"{key}{ending}" for key in column.collated for ending in ("", ".npy") if column.spec is None]
        return replace(axis, column=replace(column, longest=False, collated=tuple(names)), budgeted=())
    if not axis.stated or axis.strict or column.unit == "seconds":
        return axis
    path = column.spec.get("length") if isinstance(column.spec, Mapping) else column.spec
    if isinstance(path, str) and re.search("dur|sec", path.split(".", 1)[-1], re.IGNORECASE):
        return replace(axis, column=replace(column, unit="seconds"), fields=(), budgeted=())
    return replace(axis, column=replace(column, unit=None))
