import datetime
import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset as wds

import wds_stages as ws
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
    assert write(path, "--column=a", status=1) == {}
    assert "row 2 of" in (errors := capsys.readouterr().err) and "--fields" in errors
    assert write(path, "--column=a", "--fields=b,day") == {1: {"a": [5, 6], "b": [7], "day": "2020-01-02"}}
    assert f"skipped row 1 of {path} has no tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"text": "hello"}', "tokenize the text first"),
        (b'{"a": [1], "b": [2]}', "say which with --column"),
        (b'{"a": [1]}\n\n{"a": [1.5]}', "line 3 of"),
        (b'{"a": [1]}\n{"a": [4294967296]}', "32-bit whole numbers"),
        (b'{"a": [1]}\n{"a": [[1], [2, 3]]}', "32-bit whole numbers"),
        (b'{"tokens": ["the", "cat"]}', "32-bit whole numbers"),
        (b'{"a": [1]}\n{"b": [1]}', "has no column 'a'"),
        (b'{"a": [1]}\n{"a": [1', "is not valid JSON"),
        (b'[{"a": [1]}]', "is no object"),
        (b'{"a": [1], "b": "caf\xe9"}', "--encoding cp1252"),
        (gzip.compress(lines(ROWS).encode())[:-20], "cut short"),
        (b"PAR1 and no more", "cut short"),
        (b"", "no row with tokens"),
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
