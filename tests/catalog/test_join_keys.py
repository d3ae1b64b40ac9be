"""Each sample gets its own row, from the tables that people have."""

import csv
import json
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wds_stages as ws
from tests.helpers import Collect, all_keys, tar_bytes, write_samples
from wds_stages.catalog.choose.table import owners


def join(shards, table, on="key", to="key", missing="error"):
    return shards.join(table, on=on, to=to, missing=missing)


def values(dataset, name="txt"):
    return [sample[name] for sample in sorted(dataset, key=lambda sample: (sample["__url__"], sample["__key__"]))]


@pytest.fixture
def two(tmp_path):
    """Two datasets with the same keys and the same names of shards."""
    for name in "ab":
        rows = [{"uid": f"{name}{n}", "speaker": n % 2, "meta": {"n": n}} for n in range(6)]
        write_samples(
            tmp_path / name, [{"json": json.dumps(row).encode(), "cls": b"%d" % row["speaker"]} for row in rows], 2
        )
    return tmp_path / "a", tmp_path / "b"


CAPTIONS = pa.table({"key": all_keys(6), "txt": list("uvwxyz")})


@pytest.mark.parametrize("missing", ["error", "drop", "none"])
@pytest.mark.parametrize("block_size", [None, 2])
def test_a_row_that_two_samples_would_get_is_refused(two, block_size, missing, monkeypatch):
    monkeypatch.setattr(owners, "BLOCK_SIZE", block_size or 100)
    parts = [ws.IndexedShards(folder, block_size=block_size, handler=Collect()) for folder in two]
    for shards in (ws.IndexedShards(two, block_size=block_size, handler=Collect()), ws.mix(dict(zip("ab", parts)))):
        dataset = shards.join(CAPTIONS.slice(4), missing=missing)
        for attempt in (lambda: next(iter(dataset)), lambda: dataset.get("0004")):  # noqa: B023
            with pytest.raises(ValueError, match=r"row '000[45]' to two samples, in .*a/part-001.tar and .*b/.*'url'"):
                attempt()


def test_one_stored_sample_may_come_twice_and_other_keys_may_clash(two):
    first = ws.IndexedShards(two[0])
    assert values(ws.IndexedShards([two[0]] * 2).join(CAPTIONS)) == sorted("uvwxyz" * 2)
    assert values(ws.mix({"all": first, "odd": ws.IndexedShards(two[0]).where("cls = 1")}).join(CAPTIONS)) == list(
        "uvvwxxyzz"
    )
    assert values(ws.mix(first.group_by("cls")).join(CAPTIONS)) == list("uvwxyz")
    assert values(ws.IndexedShards(two).where("uid LIKE 'b%'").join(CAPTIONS)) == list("uvwxyz")
    some = ws.IndexedShards([two[0], two[1] / "part-000.tar"]).join(CAPTIONS.slice(3), missing="drop")
    assert values(some) == list("xyz")


def test_the_keys_are_passed_over_once_for_each_dataset(two, tmp_path, monkeypatch):
    pq.write_table(CAPTIONS, table := tmp_path / "t.parquet")
    assert len(ws.IndexedShards(two[0]).join(table)) == 6
    with pytest.raises(ValueError, match="two samples"):
        len(ws.IndexedShards(two).join(table))
    monkeypatch.setattr(owners, "_pass", None)
    assert len(ws.IndexedShards(two[0]).join(table)) == 6


@pytest.mark.parametrize("block_size", [None, 5])
@pytest.mark.parametrize("spelling", [str, lambda url: "/".join(url.split("/")[-2:])], ids=["whole", "its end"])
@pytest.mark.parametrize("relative", [False, True])
def test_the_shard_may_be_named_too(two, tmp_path, monkeypatch, block_size, spelling, relative):
    rows = [
        {"shard": spelling(s["__url__"]), "id": s["__key__"], "txt": s["json"]["uid"]}
        for s in ws.IndexedShards(two).decode()
    ]
    monkeypatch.chdir(tmp_path)
    shards = ws.IndexedShards(["./a", "b"] if relative else two, block_size=block_size)
    dataset = join(shards, pa.Table.from_pylist(rows), ("shard", "id"), ("url", "key"))
    assert values(pickle.loads(pickle.dumps(dataset))) == [name + str(n) for name in "ab" for n in range(6)]
    assert len(dataset.where("txt = uid")) == 12
    short = pa.table({"shard": [os.path.basename(row["shard"]) for row in rows[:1]], "id": [rows[0]["id"]]})
    for on, to in ((("shard", "id"), ("url", "key")), ("shard", "url")):
        with pytest.raises(ValueError, match="enough of each shard's path"):
            len(join(shards, short, on, to, "drop"))


@pytest.mark.parametrize("prefix", ["", "./"])
def test_a_file_name_meets_its_key(tmp_path, prefix):
    (tmp_path / "s.tar").write_bytes(tar_bytes([(f"{prefix}{key}.bin", b"1") for key in ("a", "b", "c", "v1.0/d")]))
    rows = [{"audio_filepath": name, "text": name} for name in ("a.wav", "./b.seg.wav", "c", "v1.0/d.wav")]
    (table := tmp_path / "tarred_audio_manifest.json").write_text("\n".join(map(json.dumps, rows)))
    dataset = ws.IndexedShards(tmp_path / "s.tar").join(table, on="audio_filepath")
    assert values(dataset.where("text <> ''"), "text") == [row["text"] for row in rows]


@pytest.mark.parametrize("block_size", [None, 5])
def test_any_column_of_the_samples_may_be_matched(two, block_size):
    shards = ws.IndexedShards(two, block_size=block_size)
    uids = [name + str(n) for name in "ab" for n in range(6)]
    by_uid = pa.table({"uid": uids, "txt": uids, "n": range(1, 13), "doc": [json.dumps({"of": u}) for u in uids]})
    for to in ("uid", "json.uid"):
        assert values(join(shards, by_uid, "uid", to)) == uids
    scored = join(shards, by_uid, "uid", "uid")
    assert values(scored.where("n > 10")) == uids[10:]
    assert scored.sizes(lambda sample: sample["n"]).length.sum() == scored.sizes("n").length.sum() == 78
    speakers = pa.table({"id": [1, 0], "name": ["odd", "even"]})
    for to in ("speaker", "cls"):
        assert values(join(shards, speakers, "id", to), "name") == ["even", "odd"] * 6
        assert values(join(shards.group_by("cls")[1], speakers, "id", to), "name") == ["odd"] * 6
    for to in ("txt", "doc.of"):
        assert values(join(scored, pa.table({"u": uids[:2], "x": [7, 8]}), "u", to, "drop"), "x") == [7, 8]
    pairs = pa.table({"s": ["1"], "n": [3], "x": [9]})
    assert values(join(shards, pairs, ("s", "n"), ("speaker", "meta.n"), "drop"), "x") == [9, 9]


def test_a_sample_that_lacks_the_field_or_cannot_be_read(tmp_path):
    documents = [b'{"id": 1}', b"{}", b"{", b'{"id": 2.0}', b'{"id": 2.5}']
    shards = ws.IndexedShards(
        write_samples(tmp_path, [{"json": each} for each in documents]), handler=(errors := Collect())
    )
    table = pa.table({"id": [1, 2], "txt": ["one", "two"]})
    assert values(join(shards, table, "id", "id", "drop")) == ["one", "two"]
    assert values(join(shards, table, "id", "id", "none")) == ["one", None, "two", None]
    assert [(error.key, "not JSON" in str(error)) for error in errors] == [("0002", True)] * 2


def test_keys_that_match_nothing_get_advice_that_helps(two):
    shards, table = ws.IndexedShards(two[0]), pa.table({"uid": ["a1", "a2"], "n": [1, 2]})
    with pytest.raises(ws.SampleError, match=r"first key is 'a1', and theirs is '0000'.*to=") as error:
        len(shards.join(table, on="uid"))
    assert "drop" not in str(error.value)
    with pytest.raises(ValueError, match="unknown field 'uuid'; did you mean 'uid'"):
        len(join(shards, table, "uid", "uuid"))
    with pytest.raises(ValueError, match="as many columns"):
        join(shards, table, ("uid", "n"))


SENTENCES = {
    "over three rows": ['"It opens', "and goes on", 'and closes"'],
    "text after it": ['"Not yet," said the cook.', "plain", '"Whole, as well"'],
    "never closed": ["plain", '"It opens', "plain"],
    "needless": ['"Hello."', "plain", "plain"],
    "inches": ['a 5" disk', '"Yes, ""that"" one"', "plain"],
    "commas elsewhere": ['"Well, no."', "yes, yes", "plain"],
}


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("case", SENTENCES)
def test_a_quote_between_tabs_is_text(two, tmp_path, case, delimiter):
    for columns in (["key", "sentence"], ["sentence", "key", "up"]):
        rows = [{"key": f"{n:04d}.mp3", "sentence": text, "up": "2"} for n, text in enumerate(SENTENCES[case])]
        lines = [columns, *([row[name] for name in columns] for row in rows)]
        (table := tmp_path / f"{len(columns)}.tsv").write_text("".join(delimiter.join(line) + "\n" for line in lines))
        assert values(ws.IndexedShards(two[0]).join(table, missing="drop"), "sentence") == SENTENCES[case]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("texts", [['"Not yet," he said', "plain"], ["two\nlines", "a, b"], ["a\tb", 'x\n\t"y"\nz']])
def test_a_tsv_that_was_written_with_quotes_loses_them(two, tmp_path, texts, quoting):
    with open(table := tmp_path / "t.tsv", "w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=quoting).writerows([("key", "txt"), *zip(all_keys(2), texts)])
    assert values(ws.IndexedShards(two[0]).join(table, missing="drop")) == texts


def test_excels_quotes_and_quotes_that_could_be_either(two, tmp_path):
    (table := tmp_path / "excel.txt").write_text('key\ttxt\n0000\t"a cat, asleep"\n0001\ta dog\n', "utf-16")
    assert values(ws.IndexedShards(two[0]).join(table, missing="drop")) == ["a cat, asleep", "a dog"]
    (table := tmp_path / "t.tsv").write_text('key\ttxt\tn\n0000\t"opens\n0001\tcloses"\t1\n')
    with pytest.raises(ValueError, match=r"line 3 .* one row or several"):
        ws.IndexedShards(two[0]).join(table)


def test_a_partitions_column_is_a_column(two, tmp_path):
    table = CAPTIONS.append_column("lang", [["en", "a/b", None] * 2]).append_column("year", [[2023] * 3 + [2024] * 3])
    pq.write_to_dataset(table, folder := tmp_path / "lr=0.1/captions", partition_cols=["lang", "year"])
    for given in (folder, f"{folder}/**/*.parquet"):
        dataset = ws.IndexedShards(two[0]).join(given)
        assert [values(dataset, name) for name in ("lang", "year")] == [
            table["lang"].to_pylist(),
            [2023] * 3 + [2024] * 3,
        ]
        assert values(dataset.where("lang = 'en' AND year > 2023")) == ["x"] and "lr" not in dataset.get("0000")


@pytest.mark.parametrize(
    "columns",
    [
        (pa.array([2**64 - 1], pa.uint64()), pa.array([5])),
        (pa.array([2**63], pa.uint64()), pa.array([-5])),
        (pa.array([2**53 + 1]), pa.array([0.5])),
        (pa.array([[2**63]], pa.list_(pa.uint64())), pa.array([[-5]])),
    ],
    ids=["unsigned", "negative", "float", "lists"],
)
def test_files_that_type_a_column_differently_keep_its_values(two, tmp_path, columns):
    for key, column in zip(all_keys(2), columns):
        pq.write_table(pa.table({"key": [key], "n": column}), tmp_path / f"{key}.parquet")
    dataset = ws.IndexedShards(two[0]).join(tmp_path, missing="drop")
    assert values(dataset, "n") == [column[0].as_py() for column in columns]
    if not pa.types.is_list(columns[0].type):
        assert values(dataset.where("TRY_CAST(n AS DOUBLE) > 100"), "__key__") == ["0000"]
