import re

import pytest

from tests.helpers import ROOT, run
from wds_stages.core.extras import PACKAGES


def extras():
    """The packages of each extra in pyproject.toml."""
    listed = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = listed["optional-dependencies"]

    def packages(extra):
        for name, inner in (re.match(r"([\w-]+)(?:\[(.*)\])?", line).groups() for line in listed[extra]):
            if name == "wds-stages":
                yield from (package for each in inner.split(",") for package in packages(each))
            else:
                yield name

    return {extra: set(packages(extra)) for extra in listed if extra != "dev"}


def test_extras_are_imported_only_on_use():
    absent = [name.replace("-", "_") for name in {"aiohttp"}.union(*extras().values()) - {"fsspec"}]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent!r}))
import wds_stages.cli.main, wds_stages as ws
ws.load_audio()
"""
    output = run("-c", script, succeeds=False)
    assert "'audio' extra of wds-stages" in output
    assert "run: pip install av soundfile soxr" in output


def test_the_command_for_a_missing_extra_installs_all_of_it():
    for extra, packages in extras().items():
        assert len(packages) == 1 or packages <= set(PACKAGES.get(extra, "").split()), f"fix PACKAGES[{extra!r}]"
