"""Fuzzes one parser with atheris: python -m tests.fuzz tar|headers|index|state -max_total_time=60"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["wds_stages"]):
    from .targets import TARGETS

warnings.simplefilter("ignore")
target, seeds = TARGETS[sys.argv[1]]
with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], corpus, "-timeout=10", *sys.argv[2:]], target)
    atheris.Fuzz()
