import ast
import sys

import pytest

from tests.helpers import ROOT, run

LAYERS = ["rules", "data", "execution", "training", "cli"]


def imports(layer):
    for path in (ROOT / "wds_stages" / layer).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, 0, alias.name.partition(".")[0]) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path.name, node.level, (node.module or "").partition(".")[0]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    below = LAYERS[: LAYERS.index(layer)]
    upward = [(file, name) for file, level, name in imports(layer) if level == 2 and name not in below]
    assert upward == []
    assert "wds_stages" not in {name for *_, name in imports(layer)}


def test_the_rules_need_numpy_alone():
    outside = {name for _, level, name in imports("rules") if level == 0} - sys.stdlib_module_names
    assert outside == {"numpy"}


def test_extras_are_imported_only_on_use():
    extras = "av soundfile soxr s3fs aiohttp matplotlib lightning"
    script = f"""
import sys
sys.modules.update(dict.fromkeys({extras!r}.split()))
import wds_stages.cli.main, wds_stages as ws
ws.load_audio()
"""
    assert "'audio' extra of wds-stages" in run("-c", script, succeeds=False)
