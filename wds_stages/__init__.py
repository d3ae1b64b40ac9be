"""Exact epochs of bucketed, packed and mixed batches, from webdataset tar shards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .compat.names import keep_old_names

keep_old_names()

if TYPE_CHECKING:
    from .api import *  # noqa: F403
else:
    # The public names are imported at first use, so that the command line's help need not wait for torch.
    def __getattr__(name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            api = import_module(".api", __name__)
            globals().update({each: getattr(api, each) for each in ["__all__", *api.__all__]})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
