"""Optional dependencies, imported on use."""

from __future__ import annotations

import importlib
from typing import Any


def need(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, from the '{extra}' extra of wds-stages ({error}); "
            f"run: pip install {module.partition('.')[0]}"
        ) from error
