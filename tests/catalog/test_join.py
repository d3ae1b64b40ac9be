import gzip
import json
import os
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset as wds

import wds_stages as ws
from tests.helpers import Collect, all_keys, image_samples, image_stage, npy, real_keys, write_samples
from tests.servers import http_server
from wds_stages.catalog.choose.table import building, lookup
from wds_stages.catalog.choose.table.match import Match
from wds_stages.catalog.values import ArrowValues, Text
from wds_stages.storage import tables

COUNT = 12
ROWS = [
    {"key": key, "txt": f'café, "no. {n}"', "rating": n + 0.5, "tokens": 1000 + n, "safe": n % 2 == 0}
    for n, key in enumerate(all_keys(COUNT))
]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    samples = [sample | {"txt": b"old", "npy": npy(np.arange(3))} for sample in image_samples(COUNT)]
    return write_samples(tmp_path_factory.mktemp("joined"), samples, 3)


def table(rows=ROWS):
    return pa.Table.from_pylist(rows[::-1])


def joined(dataset):
    samples = sorted(dataset, key=lambda sample: sample["__key__"])
    return [
        {"key": sample["__key__"], **{name: sample[name] for name in ROWS[0] if name != "key"}} for sample in samples
    ]


def csv(separator=",", number=str, header=tuple(ROWS[0]), between="", rows=ROWS):
    lines = [
        [
            row["key"],
            '"{}"'.format(row["txt"].replace('"', '""')),
            number(row["rating"]),
            number(row["tokens"]),
            row["safe"],
        ]
        for row in rows
    ]
    return f"\n{between}".join(separator.join(map(str, line)) for line in [header, *lines]) + "\n"


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


FILES = {
    "clean.csv": csv().encode(),
    "marked.csv": csv().replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.txt": csv("\t").encode("utf-16"),
    "german.csv": ("sep=;\n" + csv(";", german)).encode(),
    "thousands.csv": csv(",", lambda number: f'"{number:,}"').encode(),
    "titled.CSV": ("Captions of March\n\n" + csv(", ", header=map(str.upper, ROWS[0]), between=",,,,\n \n")).encode(),
    "catted.csv.gz": gzip.compress((csv("|", rows=ROWS[:5]) + csv("|", rows=ROWS[5:])).encode()),
    "rows.jsonl": "\n\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_they_are_saved_give_the_same_fields(urls, tmp_path, name, monkeypatch):
    monkeypatch.setattr(tables, "ROWS", 5)
    (tmp_path / name).write_bytes(FILES[name])
    found = joined(ws.IndexedShards(urls).join(tmp_path / name))
    assert found == ROWS and list(map(type, found[0].values())) == [str, str, float, int, bool]


def test_img2datasets_files_join_as_they_are(urls, tmp_path):
    for number in range(3):
        rows = [
            {
                "url": f"https://example.org/{n}.jpg",
                "key": f"{n:04d}",
                "status": "success",
                "width": 100 * n,
                "exif": "{}",
            }
            for n in range(4 * number, 4 * number + 4)
        ]
        failed = (
            {"key": f"9{number}", "status": "failed_to_download", "error_message": "404"} if number else {"key": "9"}
        )
        pq.write_table(pa.Table.from_struct_array(pa.array([*rows, failed])), tmp_path / f"0000{number}.parquet")
        (tmp_path / f"0000{number}_stats.json").write_text("{}")
    with http_server(tmp_path) as server:
        for given in (
            tmp_path,
            f"{tmp_path}/*.parquet",
            tmp_path.glob("*.parquet"),
            server.url + "/0000{0..2}.parquet",
        ):
            shards = ws.IndexedShards(urls).join(given)
            chosen = shards.where("status = 'success' AND error_message IS NULL AND width > 900 AND url LIKE '%0.jpg'")
            assert real_keys(chosen.decode("pil").compose(image_stage())) == ["0010"]


@pytest.mark.parametrize("block_size", [None, 5])
def test_columns_serve_where_group_by_and_get_and_replace_fields(urls, block_size):
    shards = ws.IndexedShards(urls, block_size=block_size).join(table().rename_columns({"key": "id"}), on="id")
    assert joined(shards.where("Rating > 8 AND safe AND json.score < 9")) == [ROWS[8], ROWS[10]]
    assert joined(shards.where(lambda row: row.tokens < 1002)) == ROWS[:2]
    assert joined(shards.group_by("safe")[False].where("rating < 4")) == [ROWS[1], ROWS[3]]
    assert shards.get("0003")["txt"] == ROWS[3]["txt"]
    later = shards.join(pa.table({"key": all_keys(COUNT), "score": range(0, -COUNT, -1), "txt": ["last"] * COUNT}))
    assert [(s["txt"], s["rating"]) for s in later.where("score = -3 AND json.score = 3")] == [("last", 3.5)]


def test_decoding_passes_over_joined_values_and_decodes_joined_bytes(urls):
    columns = {"txt": ["new", None], "json": ['{"a": 1}'] * 2, "npy": [npy(np.ones(2))] * 2, "tags": [["a"], []]}
    rows, shards = pa.table({"key": all_keys(2), **columns}), ws.IndexedShards(urls, shuffle=False)
    for dataset in (
        shards.join(rows, missing="drop").decode("pil"),
        shards.decode("pil").join(rows, missing="drop"),
        shards.join(rows, missing="drop").compose(wds.decode("pil")),
    ):
        first, second = dataset
        assert (first["txt"], second["txt"], first["json"], first["tags"]) == ("new", None, {"a": 1}, ["a"])
        assert (first["npy"].tolist(), first["cls"], first["jpg"].size) == ([1, 1], 0, (64, 48))


def test_workers_get_the_fields_without_a_copy_of_the_table(urls):
    padded = [*ROWS, *({"key": f"x{n}", "txt": "long" * 1000} for n in range(500))]
    dataset = ws.IndexedShards(urls).join(pa.Table.from_pylist(padded)).decode().compose(image_stage())
    sent = pickle.dumps(dataset)
    assert len(sent) < 20_000
    batches = list(ws.WebLoader(pickle.loads(sent), num_workers=2))
    assert {key: txt for b in batches for key, txt in zip(b["__key__"], b["txt"])} == {r["key"]: r["txt"] for r in ROWS}


@pytest.mark.parametrize(
    "size",
    ["tokens", {"length": "tokens"}, "ids", lambda sample: sample["tokens"]],
    ids=["name", "paths", "list", "call"],
)
def test_columns_serve_as_sizes(urls, size):
    rows = pa.table({"key": all_keys(COUNT), "tokens": range(3, 15), "ids": [[7] * n for n in range(3, 15)]})
    shards = ws.IndexedShards(urls, block_size=7).join(rows)
    assert shards.sizes(size).length.tolist() == list(range(3, 15))
    batches = list(shards.compose(ws.bucket_batched(ws.LengthBuckets(), budget=30, size=size)))
    assert sorted(real_keys(batches)) == all_keys(COUNT)
    assert all(b["__shape__"].length == b["tokens"].max() and len(b["ids"]) * b["tokens"].max() <= 30 for b in batches)


def test_joined_sides_and_seconds(urls):
    rows = pa.table({"key": all_keys(3), "h": [10, 20, None], "w": [30.0, 5.0, 1.0], "duration": [1, 2, 0]})
    shards = ws.IndexedShards(urls, handler=(errors := Collect())).join(rows, missing="drop")
    assert list(shards.sizes({"height": "h", "width": "w"})) == [(10, 30, 1), (20, 5, 1)]
    assert repr(shards.sizes(ws.Seconds("duration")).length.tolist()) == "[1.0, 2.0]"
    assert [error.key for error in errors] == ["0002"] * 2 and "in 'h' and 'w'" in str(errors[0])


def test_a_sample_with_no_row(urls):
    shards, rows = ws.IndexedShards(urls), table(ROWS[:5] + ROWS[6:])
    for dataset in (shards.join(rows), shards.join(rows).where("rating > 1"), shards.join(rows).compose(image_stage())):
        with pytest.raises(ws.SampleError, match=r"sample 0005 in .*part-001.tar has no row in table .*missing='drop'"):
            len(dataset)
    assert joined(shards.join(rows, missing="drop")) == ROWS[:5] + ROWS[6:]
    assert joined(shards.join(rows, missing="none").where("rating IS NULL")) == [
        dict.fromkeys(ROWS[0]) | {"key": "0005"}
    ]
    with pytest.raises(ws.SampleError, match="its first key is '0'"):
        len(shards.join(pa.table({"key": range(COUNT)})))
    with pytest.warns(UserWarning, match="none of the first .* first key is '0', and theirs is '0000'"):
        assert len(shards.join(pa.table({"key": range(COUNT), "n": range(COUNT)}), missing="none")) == COUNT


@pytest.mark.parametrize("block_size", [None, 5])
def test_a_state_is_refused_for_other_samples_but_not_for_other_captions(urls, tmp_path, block_size):
    def loader(rows):
        pq.write_table(table(rows), tmp_path / "captions.parquet")
        shards = ws.IndexedShards(urls, block_size=block_size).join(tmp_path / "captions.parquet", missing="drop")
        return ws.WebLoader(shards.compose(image_stage(2)))

    first = loader(ROWS[1:])
    seen = real_keys([next(iter(first))])
    recaptioned = loader([row | {"txt": "better"} for row in ROWS[1:]])
    recaptioned.load_state_dict(first.state_dict())
    rest = list(recaptioned)
    assert sorted(seen + real_keys(rest)) == all_keys(COUNT)[1:] and {t for b in rest for t in b["txt"]} == {"better"}
    with pytest.raises(ValueError, match="selection"):
        (other := loader(ROWS[:-1])).load_state_dict(first.state_dict())
        list(other)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "key,txt\n0001,a\n0002,b\n0001,a\n", "has the key '0001' twice"),
        ("a.csv", "id,txt\n0001,a\n", "no column 'key': it begins 'id,txt'"),
        ("a.csv", "key,txt,txt\n0001,a,b\n", "two columns named 'txt'"),
        ("a.csv", "key,txt\n0001,a cat, asleep\n", "line 2 of .* has more cells"),
        ("a.csv", 'key,txt\n0001,"a cat\n0002,a dog\n', "line 3 of .* is not CSV"),
        ("a.csv", "key,txt\n,a cat\n", "a row with no 'key'"),
        ("a.csv", "key;n\n0001;1,200\n", "'1,200', which may be thousands or decimals"),
        ("a.csv", "key,txt\n", "has no rows"),
        ("a.csv", "key,txt\n0001,café\n".encode("cp1252"), "save it as UTF-8. In Excel .*CSV UTF-8"),
        ("a.jsonl", '{"key": "1"}\n{"key": ', "line 2 of .* is not valid JSON"),
        ("a.jsonl", '{"key": 1.5}', "keys of type double"),
        ("a.parquet", "key\n", "a.parquet cannot be read"),
        ("a.xlsx", "key\n", "files that end in"),
    ],
)
def test_a_table_that_cannot_be_joined_says_why_at_once(urls, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(ValueError, match=message):
        ws.IndexedShards(urls).join(tmp_path / name)


def test_wrong_arguments(urls, tmp_path):
    shards = ws.IndexedShards(urls)
    with pytest.raises(FileNotFoundError, match="no table at"):
        shards.join(tmp_path / "*.csv")
    with pytest.raises(TypeError, match="paths or an Arrow table"):
        shards.join(ROWS)
    with pytest.raises(ValueError, match="missing must be one of"):
        shards.join(table(), missing="skip")


def test_a_table_is_read_once_and_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "_SORTED_AT_ONCE", 20_000)
    keys = pa.array(np.arange(200_000)).cast(pa.string())
    pq.write_table(pa.table({"key": keys, "n": np.arange(len(keys))}), tmp_path / "big.parquet")
    tracemalloc.start()
    lookup.Table(tmp_path / "big.parquet", Match(), {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * len(keys)  # which the hashes and places alone would take
    monkeypatch.setattr(lookup, "build", None)
    before, big = pa.total_allocated_bytes(), lookup.Table(os.fspath(tmp_path / "big.parquet"), Match(), {})
    assert big.records(["199999", "0199999"]) == [{"n": 199_999}, None]
    assert pa.total_allocated_bytes() - before < 100_000
    assert (big.column("n", big.find(ArrowValues(keys).text())).to_numpy() == np.arange(len(keys))).all()


@pytest.mark.parametrize("name", ["wide.parquet", "wide.csv", "wide.jsonl"])
def test_large_rows_are_read_a_few_at_a_time(tmp_path, name, monkeypatch):
    monkeypatch.setattr(tables, "BYTES", 10_000)
    rows = [{"key": str(row), "txt": f"{row} " * 500} for row in range(100, 200)]
    pq.write_table(table(rows), tmp_path / "wide.parquet")
    (tmp_path / "wide.csv").write_text("key,txt\n" + "".join("{key},{txt}\n".format(**row) for row in rows))
    (tmp_path / "wide.jsonl").write_text("\n".join(map(json.dumps, rows)))
    wide = lookup.Table(tmp_path / name, Match(), {})
    assert wide._mapped.rows.num_record_batches >= 20
    assert wide.records(["150"]) == [{"txt": "150 " * 500}]


def test_stray_spaces_and_cells_that_are_no_numbers(tmp_path):
    (path := tmp_path / "rated.csv").write_text("key,lang,a,b\nx,en ,\N{MINUS SIGN}1.5,1\ny,de,2 ,#DIV/0!\nz,de,3,3\n")
    with pytest.warns(
        UserWarning, match="column 'b' of .* is mostly numbers, but is read as text because of '#div/0!'"
    ):
        assert lookup.Table(path, Match(), {}).records(["x"]) == [{"lang": "en", "a": -1.5, "b": "1"}]


@pytest.mark.parametrize("block_size", [None, 5])
@pytest.mark.parametrize("form", [json.dumps, dict])
def test_paths_lead_into_joined_documents_and_not_into_those_that_they_replace(tmp_path, form, block_size):
    urls = write_samples(tmp_path, [{"json": b'{"n": 9, "old": 1}', "cls": b"%d" % (n % 2)} for n in range(12)], 3)
    rows = [{"key": f"{n:04d}", "json": form({"n": n}), "meta": form({"lang": "ab"[n < 4]})} for n in range(12)]
    shards = ws.IndexedShards(urls, block_size=block_size).join(table(rows))
    for text, count in (("json.n = 9", 1), ("N < 6 AND cls = 1", 3), ("meta.lang = 'b'", 4)):
        assert len(shards.where(text)) == count
    assert len(shards.where(lambda row: row.n < 2, fields=["n"])) == 2
    assert list(shards.group_by("json.n")) == list(range(12))
    for name in ("old", "json.old", "meta.lnag"):
        with pytest.raises(ValueError, match=r"unknown column .*meta"):
            len(shards.where(f"{name} IS NULL"))


def test_a_joined_document_that_is_not_json_goes_to_the_handler(urls):
    rows = [{"key": row["key"], "json": "{" if row["key"] == "0003" else '{"n": 1}'} for row in ROWS]
    with pytest.raises(ws.SampleError, match=r"sample 0003 .* joined 'json' that is not JSON"):
        len(ws.IndexedShards(urls).join(table(rows)).where("n = 1"))


def test_keys_with_one_hash_are_told_apart(monkeypatch):
    def weak(keys, seed):
        return np.array([ord(key[0]) if seed else 0 for key in keys], np.uint64)

    for module in (building, lookup):
        monkeypatch.setattr(module, "hash_keys", weak)
    rows = lookup.Table(pa.table({"key": ["a", "b"], "n": [1, 2]}), Match(), {})
    assert rows.records(["b", "a", "aa"]) == [{"n": 2}, {"n": 1}, None]
    assert rows.find(Text.of(["b", "aa"])).tolist() == [1, -1]
