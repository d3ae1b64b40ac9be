import json
import os
import resource
import shutil
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import webdataset as wds

import wds_stages as ws
from tests.helpers import BUCKETS, encode, noise
from wds_stages.catalog.tar import index_store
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

    monkeypatch.setattr(folder.SampleFiles, "caption", caption)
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


def stored(sample):
    return {name: data for name, data in sample.items() if name[:2] != "__" and name != "json"}


def test_arrays_beside_a_picture_are_its_fields(write, capsys):
    image = encode(noise(4, 4), "PNG")
    files = {"a.png": image, "a.npz": b"1", "a.Text.NPY": b"2", "v1.x.png": image, "v1.x.safetensors": b"3"}
    files |= {"b_0001x0002.png": image, "b_0001x0002_0640x0480_sdxl.npz": b"4", "b_0001x0002_flux_te.npz": b"5"}
    files |= {"b_0001x0002_te_outputs.npz": b"6", "v1.x.png.pt": b"7", "stats.npy": b"8"}
    assert {name: stored(sample) for name, sample in write(files).items()} == {
        "a.png": {"png": image, "npz": b"1", "text.npy": b"2"},
        "v1.x.png": {"png": image, "safetensors": b"3", "pt": b"7"},
        "b_0001x0002.png": {"png": image, "sdxl.npz": b"4", "flux_te.npz": b"5", "te_outputs.npz": b"6"},
    }
    assert "1 files are neither media nor beside any" in capsys.readouterr().out


def test_a_folder_with_no_media_has_a_sample_for_each_stem_of_arrays(write):
    files = {"a.latent.npy": b"1", "a.text.npy": b"2", "a.txt": b"a cat", "x.001.npy": b"3", "x.002.npy": b"4"}
    assert {name: stored(sample) for name, sample in write(files | {"k_0640x0480_sd.npz": b"5"}).items()} == {
        "a.latent.npy": {"latent.npy": b"1", "text.npy": b"2", "txt": b"a cat"},
        "x.001.npy": {"npy": b"3"},
        "x.002.npy": {"npy": b"4"},
        "k_0640x0480_sd.npz": {"sd.npz": b"5"},
    }


def test_a_mask_is_a_field_when_asked_for(write, capsys):
    image, mask = encode(noise(4, 6)), encode(noise(2, 3), "PNG")
    assert set(write({"a.jpg": image, "a.MASK.png": mask, "b.jpg": image})) == {"a.jpg", "a.MASK.png", "b.jpg"}
    assert "pass --fields mask.png" in capsys.readouterr().out
    samples = write({}, "--overwrite", "--fields", "mask.png,json")
    assert {k: stored(v) for k, v in samples.items()} == {
        "a.jpg": {"jpg": image, "mask.png": mask},
        "b.jpg": {"jpg": image},
    }
    assert json.loads(samples["a.jpg"]["json"])["width"] == 6
    assert write({}, "--overwrite", "--fields", "maks.png", status=1) == samples
    assert "NAME.maks.png" in capsys.readouterr().err


def test_a_programs_samples_are_encoded_by_their_endings(tmp_path):
    batch = torch.arange(64 * 256.0).view(64, 256).bfloat16()
    samples = [
        {"__key__": f"k{n}", "__url__": "x", "pth": batch[n], "safetensors": {"z": batch[n]}, "txt": None}
        | {"half.npy": batch[n].half(), "npz": {"z": [n]}, "cls": torch.tensor(n), "json": {"n": n}}
        for n in range(3)
    ]
    written = ws.write_shards(iter(samples), tmp_path / "s-%d.tar", max_count=2)
    assert sorted(os.listdir(tmp_path)) == ["s-0.tar", "s-0.tar.wsidx", "s-1.tar", "s-1.tar.wsidx"]
    raw = list(wds.tarfile_to_samples()({"url": str(path)} for path in written.shards))
    for n, (sample, back) in enumerate(zip(raw, wds.decode()(raw), strict=True)):
        assert (back["__key__"], back["cls"], back["json"], back["npz"]["z"].tolist()) == (f"k{n}", n, {"n": n}, [n])
        assert back["half.npy"].dtype == "float16" and "txt" not in back
        assert torch.equal(back["pth"], batch[n]) and len(sample["pth"]) < 4000
        assert torch.equal(safetensors.torch.load(sample["safetensors"])["z"], batch[n])
    assert ws.write_shards([], tmp_path / "none-%d.tar").shards == []


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"__key__": "a.b", "txt": "x"}], r"sample a\.b .*dots"),
        ([{"__key__": "a", "txt": "x"}] * 2, "twice in a row"),
        ([{"txt": "x"}, {"npy": torch.zeros(1).bfloat16()}], r"number 1 .*\.safetensors"),
        ([{"latent": [1]}], "no handler found for latent"),
        ([{"npz": torch.zeros(1)}], "needs a dict"),
    ],
)
def test_a_sample_that_would_not_read_back_stops_the_write(tmp_path, samples, message):
    with pytest.raises(ws.SampleError, match=message):
        ws.write_shards(samples, tmp_path / "s-%d.tar")
    assert os.listdir(tmp_path) == []


def test_a_key_follows_from_the_files_path(write, tmp_path):
    def keys_and_validation(samples):
        keys = {name: sample["__key__"] for name, sample in samples.items()}
        return keys, {json.loads(s["json"])["source"] for s in ws.IndexedShards(tmp_path / "out").split(0.6, 0.4)[1]}

    keys, validation = keys_and_validation(write(pictures(30) | {"cats/1.jpg": encode(noise(4, 4))}))
    assert keys["cats/1.jpg"] == "669481053745912928"
    assert all(str(int(key)) == key and int(key) < 2**63 for key in keys.values()) and len(set(keys.values())) == 31
    (tmp_path / "in/a/02.jpg").unlink()
    del keys["a/02.jpg"]
    assert keys_and_validation(write({}, "--overwrite", "--seed=5")) == (keys, validation - {"a/02.jpg"})
    assert folder.key_for("café.jpg") == folder.key_for(unicodedata.normalize("NFD", "café.jpg"))


def test_two_files_with_one_key_are_refused(write, monkeypatch, capsys):
    monkeypatch.setattr(folder, "key_for", lambda name: "1")
    assert write(pictures(2), status=1) == {}
    assert "would have one key" in capsys.readouterr().err


def test_an_empty_class_keeps_its_number_and_classes_may_be_given(write, tmp_path, capsys):
    def numbers(*options, **status):
        return {name[0]: int(sample["cls"]) for name, sample in write(files, "--overwrite", *options, **status).items()}

    files = {"a/1.jpg": encode(noise(4, 4)), "c/deep/1.jpg": encode(noise(4, 4))}
    (tmp_path / "in/b").mkdir(parents=True)
    assert numbers() == {"a": 0, "c": 2}
    assert numbers("--classes", "z, c,y,a") == {"a": 3, "c": 1}
    (tmp_path / "classes.txt").write_bytes("c\r\nx, y\r\na\r\n".encode("utf-8-sig"))
    assert numbers("--classes", str(tmp_path / "classes.txt")) == {"a": 2, "c": 0}
    for classes, message in (("a,b", "c is not among the classes"), ("a,c,a", "'a' twice")):
        numbers("--classes", classes, status=1)
        assert message in capsys.readouterr().err


LISTED = [
    {"file_name": "b/01.jpg", "text": 'a "café", at night', "n": 1},
    {"file_name": "./a/00.jpg", "text": "1984", "n": 0},
]


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet"])
def test_an_imagefolder_keeps_its_metadata(write, tmp_path, capsys, name):
    pq.write_table(pa.Table.from_pylist(LISTED), tmp_path / "t.parquet")
    table = {
        "metadata.jsonl": "\n".join(map(json.dumps, LISTED)).encode(),
        "metadata.csv": 'File Name;Text;n\r\nb\\01.jpg;"a ""café"", at night";1\r\n./a/00.jpg;1984;0'.encode(
            "utf-8-sig"
        ),
        "metadata.parquet": (tmp_path / "t.parquet").read_bytes(),
    }[name]
    samples = write({f"train/{path}": data for path, data in (pictures(3) | {name: table}).items()})
    assert {path: (s.get("txt", b"").decode(), json.loads(s["json"]).get("n")) for path, s in samples.items()} == {
        "train/a/00.jpg": ("1984", 0),
        "train/b/01.jpg": ('a "café", at night', 1),
        "train/a/02.jpg": ("", None),
    }
    assert "1 samples have no row in the metadata" in (output := capsys.readouterr().out) and "neither" not in output


def test_each_row_of_metadata_is_a_sample_with_all_the_files_that_it_names(write, tmp_path, capsys):
    files, table = pictures(3), tmp_path / "in/metadata.jsonl"
    rows = [{"file_name": "a/00.jpg", "text": text} for text in ("one", "two")]
    rows += [{"edited_file_name": "a/02.jpg", "file_name": "b/01.jpg", "text": "pair"}, {"file_name": "../gone.jpg"}]
    write(files | {table.name: "\n".join(map(json.dumps, rows)).encode()})
    assert "line 4 of" in capsys.readouterr().err
    samples = list(ws.IndexedShards(tmp_path / "out"))
    assert sorted((s["txt"], s["jpg"], s.get("edited.jpg")) for s in samples) == [
        (b"one", files["a/00.jpg"], None),
        (b"pair", files["b/01.jpg"], files["a/02.jpg"]),
        (b"two", files["a/00.jpg"], None),
    ]
    assert len({sample["__key__"] for sample in samples}) == 3
    write({table.name: b'{"file_name": "00.jpg"}'}, "--overwrite", status=1)
    assert "give each row its file's path" in capsys.readouterr().err
    table.unlink()
    assert len(write({"metadata.csv": b'LJ001|"Not yet," he said\n'}, "--overwrite")) == 3


def test_onetrainers_masks_are_fields(write):
    image, mask = encode(noise(4, 6)), encode(noise(4, 6), "PNG")
    files = {"a.jpg": image, "a-masklabel.png": mask, "a-condlabel.png": mask, "b.jpg": image, "c-masklabel.png": mask}
    assert {name: stored(sample) for name, sample in write(files).items()} == {
        "a.jpg": {"jpg": image, "masklabel.png": mask, "condlabel.png": mask},
        "b.jpg": {"jpg": image},
    }


def test_musubi_tuners_caches_are_one_sample_for_each_image_or_window(write, tmp_path):
    files = {"v1.a_0064x0064_wan.safetensors": b"1", "v1.a_wan_te.safetensors": b"2", "clip_wan_te.safetensors": b"3"}
    files |= {f"clip_0000{n}-049_0640x0480_wan.safetensors": b"w%d" % n for n in (0, 9)}
    assert {name: stored(sample) for name, sample in write(files).items()} == {
        "v1.a_0064x0064_wan.safetensors": {"wan.safetensors": b"1", "wan_te.safetensors": b"2"},
        "clip_00000-049_0640x0480_wan.safetensors": {"wan.safetensors": b"w0", "wan_te.safetensors": b"3"},
        "clip_00009-049_0640x0480_wan.safetensors": {"wan.safetensors": b"w9", "wan_te.safetensors": b"3"},
    }
    shutil.rmtree(tmp_path / "in")
    latent = safetensors.torch.save({"latents_1x8x8_bfloat16": torch.ones(16, 1, 8, 8).bfloat16()})
    files = {"a.jpg": encode(noise(64, 64)), "a_0064x0064_wan.safetensors": latent}
    write(
        files | {"a_wan_te.safetensors": safetensors.torch.save({"varlen_t5_bfloat16": torch.ones(5, 3)})},
        "--overwrite",
    )
    stage = ws.bucket_batched(ws.ExactBuckets("CTHW"), batch_size=1)
    (batch,) = ws.IndexedShards(tmp_path / "out").compose(stage)
    assert batch["__shape__"] == (8, 8, 1) and batch["wan_te.safetensors"]["varlen_t5_bfloat16"].shape == (1, 5, 3)
