"""Runs the code in the README, the manual and the docstrings, and checks what they say of the API."""

import doctest
import importlib
import inspect
import json
import pkgutil
import re
import shlex
import shutil
import time

import pytest
import torch

import wds_stages as ws
from examples.drawings import drawings
from tests.helpers import ROOT, finish, free_port, kill, start_torchrun, write_samples
from tests.media.test_media import clip, sound
from wds_stages.cli.main import main
from wds_stages.core.limits import DEFAULTS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS_FIRST = ["scale.md"]  # whose code reads what their commands write


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """What the pages speak of: the folders photos and kohya, and the shards in shards, speech and clips."""
    data = tmp_path_factory.mktemp("manual")
    for number, (label, image) in enumerate(drawings(240)):
        (data / "photos" / label).mkdir(parents=True, exist_ok=True)
        image.save(data / "photos" / label / f"{number}.jpg")
    ws.write_shards(data / "photos", data / "shards/train-%06d.tar")
    for name, label in zip(("10_dog", "1_person"), sorted((data / "photos").iterdir())):
        (data / "kohya" / name).mkdir(parents=True)
        for photo in sorted(label.iterdir())[:3]:
            shutil.copy(photo, data / "kohya" / name)
    for name, suffix, make in (("speech", "wav", sound), ("clips", "mp4", clip)):
        (files := tmp_path_factory.mktemp(name)).joinpath(f"a.{suffix}").write_bytes(make(12))
        (files / f"b.{suffix}").write_bytes(make(20))
        for key, lang in zip("ab", ("en", "fr")):
            (files / f"{key}.json").write_text(json.dumps({"lang": lang}))
        ws.write_shards(files, data / name / "%d.tar")
    return data


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_runs(page, data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data, tmp_path / "work"))
    if page.name == "README.md":  # as `make demo` leaves them
        ws.write_shards("photos", "shards/demo-%06d.tar")
    names = {"__name__": "manual"}
    for language in ("sh", "python") if page.name in COMMANDS_FIRST else ("python", "sh"):
        for block in blocks(page, language):
            if language == "python":
                exec(compile(block, page.name, "exec"), names)
            for line in block.splitlines() if language == "sh" else ():
                assert not line.startswith("wds-stages") or main(shlex.split(line)[1:]) == 0


@pytest.mark.xdist_group("s3")
def test_the_multi_node_example_is_killed_and_resumes_exactly(s3, data, tmp_path):
    s3.mkdirs("my-bucket", exist_ok=True)
    photos = sorted(data.glob("photos/*/*.jpg"))[::3]
    samples = [{"jpg": path.read_bytes(), "cls": b"%d" % len(path.parent.name)} for path in photos]
    ws.IndexedShards(write_samples(tmp_path / "shards", samples, 2)).sizes()
    for path in (tmp_path / "shards").iterdir():
        s3.put(str(path), f"my-bucket/shards/{path.name}")
    shutil.copy(ROOT / "examples/train_on_nodes.py", tmp_path / "train.py")

    def launch(name):
        (tmp_path / name).mkdir(exist_ok=True)
        place = {"nodes": 2, "port": free_port(), "cwd": tmp_path / name}
        return [start_torchrun(1, "../train.py", node=node, **place) for node in (0, 1)]

    def checkpoint(name):
        return torch.load(tmp_path / name / "checkpoint.pt")

    nodes = launch("killed")
    try:
        while not (tmp_path / "killed/checkpoint.pt").exists() or not checkpoint("killed")["loader"]["steps"]:
            assert all(node.poll() is None for node in nodes), [kill(node) for node in nodes]
            time.sleep(0.01)
    finally:
        for node in nodes:
            kill(node)
    assert checkpoint("killed")["loader"]["epoch"] < 9
    for name in ("killed", "whole"):
        for node in launch(name):
            finish(node)
    assert checkpoint("killed")["loader"]["epoch"] == 10
    torch.testing.assert_close(checkpoint("killed")["model"], checkpoint("whole")["model"], rtol=0, atol=0)


def test_docstring_examples():
    modules = [importlib.import_module(module.name) for module in pkgutil.walk_packages(ws.__path__, "wds_stages.")]
    runner, public = doctest.DocTestRunner(), [getattr(ws, name) for name in ws.__all__]
    for module in modules:
        # Public names have the package as their `__module__`, so the finder would pass over them.
        source = inspect.getsource(module)
        own = [each for each in public if re.search(rf"^(def|class) {each.__name__}\b", source, re.MULTILINE)]
        for thing in (module, *own):
            for test in doctest.DocTestFinder().find(thing, globs=dict(vars(module))):
                runner.run(test)
    assert runner.failures == 0 and runner.tries > 80


def test_the_api_page_lists_every_public_name_with_its_parameters():
    page = (ROOT / "docs/api.md").read_text()
    for name in ws.__all__:
        value = getattr(ws, name)
        assert value.__doc__, name
        if f"`{name}`" not in page:
            listed = re.search(rf"`{name}\((.*?)\)`", page)[1]
            assert re.findall(r"\w+", listed) == list(inspect.signature(value).parameters), name


def test_the_limits_are_stated():
    page = (ROOT / "docs/formats.md").read_text()
    assert all(f"| `{name}` | {value:,} |" in page for name, value in DEFAULTS.items())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists(), path
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / path).read_text().lower(), anchor
