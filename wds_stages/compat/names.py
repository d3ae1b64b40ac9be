"""The modules and names that the pickles of releases 0.1 and 0.2 hold.

Names that are still where they were, such as `rules.packs.PackRule`, must stay there; `tests/formats/` checks that.
Those classes are only given their old attributes, from which `pickles.py` makes the object again.
"""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

from ..rules import rule

# Public classes, under the module that each was released in.
PUBLIC = {
    "rules.aspect": ["AspectBuckets"],
    "rules.buckets.exact": ["ExactBuckets"],
    "rules.errors": ["SampleError", "ShardError"],
    "rules.length": ["LengthBuckets"],
    "rules.multigrid": ["Multigrid"],
    "rules.multiscale": ["MultiScale"],
    "rules.patch_grid": ["PatchGrid"],
    "rules.schedule": ["Step"],
    "rules.schedules.progressive": ["Progressive"],
    "rules.shape": ["Shape", "Sizes"],
    "rules.video": ["VideoBuckets"],
}
# The modules that are gone. `pickles.OLD_NAMES` has what was in them.
_GONE = """
    data data.audio data.collate data.fit_image data.fit_video data.measure data.pad data.placement data.tar_samples
    execution.packs execution.stage media.audio.load media.image.fit media.measure media.packed media.pad media.patches
    media.video.fit rules.aspect rules.by_epochs rules.by_steps rules.cost rules.errors rules.every_tier rules.fixed
    rules.for_buckets rules.length rules.multigrid rules.multiscale rules.padding rules.schedule rules.shape
    rules.video storage.tar_samples
"""


class _Gone(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = import_module(".pickles", __package__).OLD_NAMES
        if name not in found:
            raise AttributeError(f"module {self.__name__!r} is kept only for old pickles, and has no {name!r}")
        return found[name]


def keep_old_names() -> None:
    for name in _GONE.split():
        module = sys.modules[f"wds_stages.{name}"] = _Gone(f"wds_stages.{name}")
        module.__path__ = []
    vars(rule).update(BucketRule=SimpleNamespace, ScheduleRule=SimpleNamespace)


def allow_old_names(public: dict[str, Any]) -> None:
    """`torch.load(weights_only=True)` goes by a class's present module, which is not the one in an old checkpoint."""
    import torch

    if torch.__version__ >= "2.6":
        old = [(public[name], f"wds_stages.{module}.{name}") for module, names in PUBLIC.items() for name in names]
        torch.serialization.add_safe_globals([*old, (public["quadratic_cost"], "wds_stages.rules.cost._Quadratic")])
