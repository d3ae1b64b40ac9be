"""The module names under which checkpoints hold our classes.

A pickle names a class by its module, and `torch.serialization.add_safe_globals` allows a class under its
`__module__` alone. So these classes keep the names that they were released with, wherever their code lies.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

from ..core import cost, errors, shape, step
from ..plans import share
from . import rule
from .buckets import aspect, length, video
from .schedules import multigrid, multiscale

_RELEASED = {
    "aspect": (aspect.AspectBuckets, aspect._Tier),
    "cost": (cost._Quadratic,),
    "length": (length.LengthBuckets,),
    "multigrid": (multigrid.Multigrid,),
    "multiscale": (multiscale.MultiScale,),
    "schedule": (step.Step,),
    "shape": (shape.Shape, shape.Sizes),
    "video": (video.VideoBuckets,),
}


def keep_released_names() -> None:
    for name, classes in _RELEASED.items():
        sys.modules[f"{__package__}.{name}"] = sys.modules[classes[0].__module__]
        for each in classes:
            each.__module__ = f"{__package__}.{name}"
    sys.modules.update({f"{__package__}.errors": errors, f"{__package__}.share": share})
    # A released stage is made again from its settings, so its rule need only hold them.
    vars(rule).update(BucketRule=SimpleNamespace, ScheduleRule=SimpleNamespace)
