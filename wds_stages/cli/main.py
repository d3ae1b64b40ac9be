"""`wds-stages write | index | plan | preview`."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from . import index, plan, preview, write


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="wds-stages", description="Write, index and look at webdataset shards.")
    parser.add_argument("--version", action="version", version=version("wds-stages"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("write", write), ("index", index), ("plan", plan), ("preview", preview)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return int(arguments.run(arguments))
    except (ValueError, OSError, ImportError, LookupError) as error:
        print(f"wds-stages: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("wds-stages: interrupted; nothing half-written was kept", file=sys.stderr)
        return 130
