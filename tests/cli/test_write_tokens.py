import datetime
import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset as wds

import wds_stages as ws
from tests.helpers import encode, image_stage, noise, real_keys
from wds_stages.cli.main import main

ROWS = [
    {"id": f"{n:03d}", "input_ids": [70_000 + n] * (n + 2), "labels": [-100] * (n + 1) + [n], "span": [n]}
    for n in range(20)
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(path, *options, status=0):
    """The samples by key, decoded by stock webdataset."""
    out = path.parent / "out"
    assert main(["write", str(path), str(out / "s-%03d.tar"), "--max-count=8", *options]) == status
    samples = wds.decode()(wds.tarfile_to_samples()({"url": str(url)} for url in sorted(out.glob("*.tar"))))
    return {
        int(s["__key__"]): s.get("json", {}) | {k[:-4]: v.tolist() for k, v in s.items() if k.endswith(".npy")}
        for s in samples
    }


SAVERS = {
    "rows.jsonl": lambda path: path.write_text(lines(ROWS)),
    "rows.JSONL.gz": lambda path: path.write_bytes(gzip.compress(lines(ROWS).encode())),
    "windows.json": lambda path: path.write_bytes(lines(ROWS).replace("\n", "\r\n\r\n").encode("utf-16")),
    "rows.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=7),
}


@pytest.mark.parametrize("name", SAVERS)
def test_rows_are_shuffled_under_their_numbers(tmp_path, name):
    SAVERS[name](tmp_path / name)
    samples = write(tmp_path / name)
    assert samples == dict(enumerate(ROWS))
    assert list(samples) != sorted(samples)
    assert len(os.listdir(tmp_path / "out")) == 6


@pytest.mark.parametrize("given", ["rows", "rows*/../rows/*"])
def test_several_files_are_one_table_that_trains(tmp_path, given):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a.jsonl").write_text(lines(ROWS[:5]))
    pq.write_table(pa.Table.from_pylist(ROWS[5:]), tmp_path / "rows/b.parquet")
    ws.write_shards(tmp_path / given, tmp_path / "out/s-%d.tar", fields=[], max_count=10)
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=60, collate=ws.dict_collate_and_pad("input_ids.npy"))
    seen = {
        int(key): ids[mask].tolist()
        for batch in ws.IndexedShards(tmp_path / "out").compose(stage)
        for key, ids, mask in zip(batch["__key__"], batch["input_ids.npy"], batch["input_ids.npy_mask"])
    }
    assert seen == {n: row["input_ids"] for n, row in enumerate(ROWS)}


def test_empty_rows_are_listed_and_columns_are_chosen(tmp_path, capsys):
    rows = [{"a": [], "b": [1], "day": None, "blob": b""}, {"a": [5, 6], "b": [7], "day": datetime.date(2020, 1, 2)}]
    pq.write_table(pa.Table.from_pylist([rows[0], rows[1] | {"blob": b"x"}]), path := tmp_path / "t.parquet")
    assert write(path, "--column=a", "--fields=b,dya", status=1) == {}
    assert "no column 'dya'" in capsys.readouterr().err
    assert write(path, "--column=a", "--fields=b,day") == {1: {"a": [5, 6], "b": [7], "day": "2020-01-02"}}
    assert f"skipped row 1 of {path} has no tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"a": [1]}\n\n{"a": [1.5]}', "line 3 of"),
        (b'{"a": [1]}\n{"a": [4294967296]}', "32-bit whole numbers"),
        (b'{"a": [1]}\n{"a": [[1], [2, 3]]}', "32-bit whole numbers"),
        (b'{"input_ids": ["5", "6"]}', "32-bit whole numbers"),
        (b'{"ids": [1]}\n{"b": [1]}', "has no column 'ids'"),
        (b'{"ids": [1], "labels": [2, 3]}\n{"ids": [1], "labels": [2, null]}', "line 2 of"),
        (b'{"__key__": "a"}\n{"__key__": "a"}', "a key of its own"),
        (b'{"a": [1]}\n{"a": [1', "is not valid JSON"),
        (b'[{"a": [1]}]', "is no object"),
        (b'{"a": [1], "b": "caf\xe9"}', "--encoding cp1252"),
        (gzip.compress(lines(ROWS).encode())[:-20], "cut short"),
        (b"PAR1 and no more", "cut short"),
        (b"", "has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_named_and_nothing_is_written(tmp_path, capsys, data, message):
    (tmp_path / "t.jsonl").write_bytes(data)
    write(tmp_path / "t.jsonl", status=1)
    assert message in (errors := capsys.readouterr().err) and "t.jsonl" in errors
    assert os.listdir(tmp_path / "out") == []


def test_labels_written_as_floats_are_tokens_or_an_error(tmp_path):
    (table := tmp_path / "rows.jsonl").write_text('{"input_ids": [5.0, 6.0], "labels": [-100.0, 6.0]}\n')
    (sample,) = ws.IndexedShards(ws.write_shards(table, tmp_path / "a/%d.tar").shards).decode()
    assert sample["labels.npy"].tolist() == [-100, 6] and sample["labels.npy"].dtype == "int32"
    table.write_text('{"input_ids": [5, 6], "labels": [NaN, 6]}\n')
    with pytest.raises(ValueError, match=r"line 1 .*'labels'"):
        ws.write_shards(table, tmp_path / "b/%d.tar")


def written(given, tmp_path, **options):
    """The samples in the order of their rows."""
    shards = ws.write_shards(given, tmp_path / "out/%d.tar", overwrite=True, **options).shards
    return sorted(ws.IndexedShards(shards).decode(), key=lambda sample: sample["__key__"])


def saved(rows, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
    else:
        path.write_text(lines(rows))
    return path


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
@pytest.mark.parametrize("first", [{}, {"labels": None}, {"labels": [9]}], ids=["absent", "null", "shorter"])
def test_every_row_has_a_say_in_which_columns_are_arrays(tmp_path, name, first):
    rows = [{"input_ids": [1, 2], "ids64": [1, 2], **first}, {"input_ids": [3], "ids64": [2**40], "labels": [4, 5, 6]}]
    one, two = written(saved(rows, tmp_path / name), tmp_path)
    assert (one["labels.npy"].tolist() if "labels.npy" in one else None) == first.get("labels")
    assert two["labels.npy"].tolist() == [4, 5, 6]
    assert (one["json"], two["json"]) == ({"ids64": [1, 2]}, {"ids64": [2**40]})


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_chats_and_plain_text_are_written(tmp_path, name):
    rows = [
        {"messages": [{"role": "user", "content": f"é {n}"}], "text": "x" * n, "tokens": ["a"] * n, "labels": n}
        for n in range(3)
    ]
    assert [sample["json"] for sample in written(saved(rows, tmp_path / name), tmp_path)] == rows


def test_images_in_parquet_are_fields_that_train(tmp_path):
    images = [encode(noise(20, 30, n), "PNG" if n else "JPEG") for n in range(3)]
    rows = [
        {"image": {"bytes": data, "path": None}, "text": f"no. {n}", "label": n, "ids": [n] * n}
        for n, data in enumerate([*images, b"\xff\xd8\xff and no more"])
    ]
    result = ws.write_shards(saved(rows, tmp_path / "t.parquet"), tmp_path / "out/%d.tar")
    assert [reason.startswith("row 4 of") for reason in result.skipped] == [True]
    shards = ws.IndexedShards(tmp_path / "out")
    for n, field in enumerate(["jpg", "png", "png"]):
        sample = shards.get(f"{n:09d}")
        assert (sample[field], sample["txt"], json.loads(sample["json"])["label"]) == (images[n], b"no. %d" % n, n)
    assert len(real_keys(shards.compose(image_stage(collate=lambda s: {"__key__": s, "__real__": [1] * len(s)})))) == 3


def test_several_files_in_a_row_are_named_by_their_columns(tmp_path):
    jpg, png = encode(noise(4, 4)), encode(noise(4, 4), "PNG")
    rows = [{"Before": jpg, "pages": [{"bytes": png, "path": "p.png"}, {"bytes": jpg, "path": None}], "hash": b"\1"}]
    (sample,) = ws.IndexedShards(ws.write_shards(saved(rows, tmp_path / "t.parquet"), tmp_path / "o/%d.tar").shards)
    assert {name: data for name, data in sample.items() if name[:2] != "__"} == {
        "before.jpg": jpg,
        "pages.0.png": png,
        "pages.1.jpg": jpg,
        "hash.bin": b"\1",
        "json": b'{"pages": ["p.png", null]}',
    }


def test_a_partitions_column_is_kept(tmp_path):
    for lang, year in (("de", 2023), ("en", 2024)):
        saved([{"input_ids": [year]}], tmp_path / f"t/lang={lang}/year={year}/0.parquet")
    found = [sample["json"] for sample in written(tmp_path / "t", tmp_path)]
    assert found == [{"lang": "de", "year": 2023}, {"lang": "en", "year": 2024}]


def test_a_hugging_face_dataset(tmp_path):
    datasets = pytest.importorskip("datasets")
    chosen = datasets.Dataset.from_list(ROWS).select([7, 3]).with_format("torch")
    lazy = datasets.Dataset.from_list(ROWS).select([7, 3]).to_iterable_dataset().map(lambda row: {"id": row["id"][:]})
    for given in (chosen, lazy):
        found = [(s["input_ids.npy"].tolist(), s["json"]) for s in written(given, tmp_path)]
        assert found == [(ROWS[n]["input_ids"], {"id": ROWS[n]["id"]}) for n in (7, 3)]
    (path := tmp_path / "a.png").write_bytes(encode(noise(4, 4), "PNG"))
    photos = datasets.Dataset.from_dict({"image": [str(path)]}).cast_column("image", datasets.Image())
    assert [sample["png"] for sample in written(photos, tmp_path)] == [path.read_bytes()]
    (sample,) = written(datasets.Dataset.from_list([{"__key__": "k", "cls": 3, "json": {"n": 1}}]), tmp_path)
    assert (sample["__key__"], sample["cls"], sample["json"]) == ("k", 3, {"n": 1})
    with pytest.raises(ValueError, match="transform"):
        written(chosen.with_transform(dict), tmp_path)
    with pytest.raises(TypeError, match="one split"):
        written(datasets.DatasetDict(train=chosen), tmp_path)
