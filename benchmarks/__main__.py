"""Runs the benchmarks, and exits with 1 if a target is missed."""

import argparse
import importlib
import os
import re
import tempfile
from pathlib import Path

import torch

from .measure import MISSED


def found():
    """The modules here that define `run`. They are not imported, since some need packages that may be absent."""
    here = Path(__file__).parent
    files = {path.stem: path for path in here.glob("*.py")}
    files |= {path.parent.name: path for path in here.glob("*/__init__.py")}
    names = [name for name, path in files.items() if re.search(r"^def run\(", path.read_text(), re.MULTILINE)]
    return sorted(names, key=lambda name: (name != "waiting", name == "peers", name))


def main():
    names = found()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(names)} (default: all)")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="see docs/benchmarks.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no benchmark is called {unknown.pop()}")
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder; docs/benchmarks.md says what --data must hold")
    torch.set_num_threads(1)
    for name in arguments.names or names:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n== {name}: {module.__doc__.splitlines()[0]}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["WDS_STAGES_CACHE"] = f"{scratch}/cache"
            module.run(arguments.data.absolute(), Path(scratch))
    print("\nmissed:" if MISSED else "\nevery target that ran holds", *MISSED, sep="\n  ")
    return bool(MISSED)


if __name__ == "__main__":
    raise SystemExit(main())
