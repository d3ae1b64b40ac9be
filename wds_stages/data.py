"""For pickles alone: the first release kept its transforms and collates in modules under this name."""

from __future__ import annotations

import sys
from importlib import import_module

_MOVED = {
    "audio": "media.audio.load",
    "collate": "media.collate",
    "fit_image": "media.image.fit",
    "fit_video": "media.video.fit",
    "measure": "media.measure",
    "pad": "media.pad",
    "placement": "media.image.placement",
    "tar_samples": "storage.tar_samples",
}

sys.modules.update({f"{__name__}.{old}": import_module(f"{__package__}.{new}") for old, new in _MOVED.items()})
