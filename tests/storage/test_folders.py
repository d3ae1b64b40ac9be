"""Which shards a folder stands for, and which server a URL leads to."""

import json
import re

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.utils import infer_storage_options

import wds_stages as ws
from tests.helpers import read_streamed, tar_bytes


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(tar_bytes([("k.txt", name.encode())]))


def read(urls):
    return sorted(sample["txt"].decode() for sample in ws.IndexedShards(urls))


def choices(folder):
    """The shards that each pattern in the error stands for."""
    with pytest.raises(ws.ShardError, match="pass one of") as error:
        ws.IndexedShards(folder)
    return {name: read(pattern) for pattern, name in re.findall(r"(\S+\.tar) \((.*?)\)", str(error.value))}


@pytest.mark.parametrize(
    "splits",
    [
        {"test": ["ds-test-0.tar"], "train": ["ds-train-0.tar", "ds-train-1.tar"]},
        {"train": ["data/Train_00.tar"], "validation": ["data/dev-clean-0.tar", "data/dev-other-0.tar"]},
        {"the rest": ["cc3m-0.tar", "cc3m-1.tar"], "validation": ["cc3m-val-0.tar"]},
        {"features": ["features.000000.tar"], "recording": ["recording.000000.tar", "recording.000001.tar"]},
    ],
    ids=["names", "below the root", "one unnamed", "shar"],
)
def test_a_folder_of_several_splits_or_fields_is_refused(tmp_path_factory, splits):
    fill(folder := tmp_path_factory.mktemp("d"), names := sorted(name for own in splits.values() for name in own))
    assert choices(folder) == splits
    assert read(f"{folder}/**/*.tar") == names


@pytest.mark.parametrize(
    "names",
    [
        ["art-0.tar", "rank1-0.tar", "train-0.tar"],
        ["contest-0.tar", "devices-0.tar", "interval-0.tar"],
        ["test-a-0.tar", "test-b-0.tar"],
        ["recording.000000.tar", "recording.000001.tar"],
    ],
)
def test_other_folders_are_one_dataset(tmp_path, names):
    fill(tmp_path, names)
    assert read(tmp_path) == names


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_energons_list_of_splits_is_heeded(tmp_path, form):
    def listed(**parts):
        text = json.dumps({"exclude": parts.pop("exclude", []), "split_parts": parts})
        yaml = pytest.importorskip("yaml")
        (tmp_path / f".nv-meta/split.{form}").write_text(yaml.dump(json.loads(text)) if form == "yaml" else text)

    fill(tmp_path, names := [f"parts/s-{n:02d}.tar" for n in range(7)])
    (tmp_path / ".nv-meta").mkdir()
    listed(train=["parts/s-{00..06}.tar"], val=[], test=[])
    assert read(tmp_path) == names
    listed(train=["parts/s-{00..04}.tar"], val=names[5:], exclude=[names[2], f"{names[6]}/k"])
    expected = {"train": names[:2] + names[3:5], "excluded": [names[2]], "val": [names[5]]}
    assert choices(tmp_path) == choices(tmp_path / "parts") == expected | {"with excluded samples": [names[6]]}


class Cluster(DirFileSystem):
    """Like hdfs, it takes its server from the URL, and else uses a default one. Each server is a local folder."""

    protocol, cachable, root = "cluster", False, None

    def __init__(self, host="default"):
        super().__init__(str(self.root / host), fsspec.filesystem("file"))

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"].lstrip("/") if "://" in path else path

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": host} if (host := infer_storage_options(path).get("host")) else {}


def test_a_url_keeps_its_host(tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "root", tmp_path)
    fsspec.register_implementation("cluster", Cluster, clobber=True)
    fill(tmp_path, [f"{host}/{name}" for host in ("default", "one", "two") for name in ("d/0.tar", "ds/train-0.tar")])
    both = ["cluster://one/d/0.tar", "cluster://two/d/0.tar"]
    assert read(both) == [sample["txt"].decode() for sample in read_streamed(both)] == ["one/d/0.tar", "two/d/0.tar"]
    assert read("cluster://two/d/*.tar") == read("cluster://two/d") == ["two/d/0.tar"]
    assert read("cluster:///d/0.tar") == ["default/d/0.tar"]
    fill(tmp_path, ["one/ds/test-0.tar", "two/ds/train-1.tar"])
    assert choices("cluster://one/ds") == {"test": ["one/ds/test-0.tar"], "train": ["one/ds/train-0.tar"]}
    (tmp_path / "two/ds/.nv-meta").mkdir()
    (tmp_path / "two/ds/.nv-meta/split.yaml").write_text("split_parts: {train: [train-0.tar], val: [train-1.tar]}")
    assert choices("cluster://two/ds") == {"train": ["two/ds/train-0.tar"], "val": ["two/ds/train-1.tar"]}
