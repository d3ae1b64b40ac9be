"""`wds-stages COMMAND`."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

# Each is a module with `add_arguments` and `run`. Only the one that is used is imported, since they import torch.
COMMANDS = {
    "write": "pack a folder of media, or a table, into shuffled, indexed shards",
    "index": "build the shards' indexes, and a manifest, ahead of a run",
    "check": "decode every sample, and list the bad ones",
    "plan": "show what buckets, a budget or packing will do to your data, without decoding it",
    "preview": "save real batches of images or video as a contact sheet",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="wds-stages", description="Write, index and look at webdataset shards.")
    parser.add_argument("--version", action="version", version=version("wds-stages"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in argv[:1]:
            module = import_module(f".{name}", __package__)
            command.description = module.__doc__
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
