import json
import os
import resource
import unicodedata

import pytest
import webdataset as wds

import wds_stages as ws
from tests.helpers import BUCKETS, encode, noise
from wds_stages.catalog import index_store
from wds_stages.cli.main import main
from wds_stages.writer import folder


@pytest.fixture
def write(tmp_path):
    """Makes these files and packs them; gives the samples by source, as stock webdataset reads them."""

    def write(files, *options, status=0):
        for name, data in files.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_bytes(data)
        assert main(["write", str(tmp_path / "in"), str(tmp_path / "out/s-%03d.tar"), *options]) == status
        urls = sorted(map(str, tmp_path.glob("out/*.tar")))
        return {json.loads(s["json"])["source"]: s for s in wds.tarfile_to_samples()({"url": url} for url in urls)}

    return write


def pictures(count):
    return {f"{'ab'[n % 2]}/{n:02d}.jpg": encode(noise(10 + n, 20, n)) for n in range(count)}


def test_a_folder_is_packed_shuffled_unchanged_and_indexed(write, tmp_path, capsys, monkeypatch):
    files = pictures(20)
    samples = write(
        files | {"a/00.json": b'{"score": 3, "width": 1}', "notes.md": b"", "a/.x.jpg": b""}, "--max-count=8"
    )
    assert {name: sample["jpg"] for name, sample in samples.items()} == files
    assert list(samples) != sorted(samples)
    assert json.loads(samples["a/00.jpg"]["json"]) == {
        "source": "a/00.jpg",
        "label": "a",
        "score": 3,
        "width": 20,
        "height": 10,
    }
    assert (samples["a/00.jpg"]["cls"], samples["b/01.jpg"]["cls"]) == (b"0", b"1")
    assert "20 samples to 3 shards" in capsys.readouterr().out
    monkeypatch.setattr(index_store, "add_column", None)
    stage = ws.bucket_batched(BUCKETS, batch_size=1, transform=ws.fit_image("jpg"))
    assert len(ws.IndexedShards(tmp_path / "out").compose(stage)) == 20


def test_shards_keep_to_max_bytes(write, tmp_path):
    write(pictures(20), "--max-count=99", "--max-bytes=12000")
    sizes = [path.stat().st_size for path in tmp_path.glob("out/*.tar")]
    assert len(sizes) > 4 and max(sizes) < 12000 + 4096


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_captions_become_plain_utf_8(write, encoding):
    files = {"a.jpg": encode(noise(4, 4)), "a.txt": "un café\r\nau lait\r\n".encode(encoding)}
    assert write(files, "--encoding=cp1252")["a.jpg"]["txt"] == "un café\nau lait".encode()


def test_one_stray_nul_does_not_make_a_caption_utf_16(write):
    assert write({"a.jpg": encode(noise(4, 4)), "a.txt": b"a red\0flower"})["a.jpg"]["txt"] == b"a red\0flower"


def test_a_caption_of_unknown_encoding_stops_the_write(write, capsys, tmp_path):
    assert write(pictures(5) | {"a/04.txt": "café".encode("cp1252")}, status=1) == {}
    assert "04.txt is not UTF-8" in capsys.readouterr().err
    assert os.listdir(tmp_path / "out") == []


def test_odd_names_and_shared_stems(write, capsys):
    image = encode(noise(4, 4))
    captions = {
        "v1.2 (a).JPG": "v1.2 (a).TXT",
        "café.png": unicodedata.normalize("NFD", "café.txt"),
        "x.jpg": "x.caption",
    }
    captions |= {"x.png": "x.png.txt", "x.jpeg": "x.caption", "bad\udce9.jpg": "bad\udce9.txt"}
    samples = write(dict.fromkeys(captions, image) | {name: ascii(name).encode() for name in captions.values()})
    assert {name: sample["txt"].decode() for name, sample in samples.items()} == {
        k: ascii(v) for k, v in captions.items()
    }
    assert samples["v1.2 (a).JPG"]["jpg"] == image
    assert "2 files share a stem" in capsys.readouterr().out


def test_unreadable_media_are_listed(write, capsys, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/link.jpg").symlink_to("nowhere")
    (tmp_path / "in/loop").symlink_to(".")
    assert len(write(pictures(2) | {"page.jpg": b"<html>"})) == 2
    errors = capsys.readouterr().err
    assert "page.jpg has a web page" in errors and "link.jpg is a broken link" in errors


def test_nothing_is_overwritten_unasked(write, capsys, tmp_path):
    first = write(pictures(6), "--max-count=1")
    assert write({}, "--seed=1", status=1) == first
    assert "--overwrite" in capsys.readouterr().err
    assert len(write({}, "--overwrite", "--max-count=6")) == 6
    assert sorted(os.listdir(tmp_path / "out")) == ["s-000.tar", "s-000.tar.wsidx"]


def test_an_interrupt_leaves_the_earlier_shards_and_nothing_else(write, monkeypatch, tmp_path):
    first, names = write(pictures(6)), sorted(os.listdir(tmp_path / "out"))
    answers = iter([None] * 4)

    def caption(*_):
        if next(answers, "none left"):
            raise KeyboardInterrupt

    monkeypatch.setattr(folder.Source, "caption", caption)
    assert write({}, "--overwrite", "--seed=1", status=130) == first
    assert sorted(os.listdir(tmp_path / "out")) == names


def test_a_full_disk_is_a_clear_error_and_leaves_nothing(write, tmp_path, capsys):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, before[1]))
        write(pictures(9), "--max-count=9", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "cannot write" in capsys.readouterr().err
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.parametrize("pattern", ["out.tar", "s-%s.tar", "s-%d.tar.gz", "s3://b/s-%d.tar"])
def test_bad_patterns(tmp_path, pattern):
    with pytest.raises(ValueError, match="train-%06d"):
        ws.write_shards(tmp_path, pattern)
