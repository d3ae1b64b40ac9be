import io
import itertools
import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile

import wds_stages as ws
from tests.helpers import (
    BUCKETS,
    SIZES,
    Collect,
    all_keys,
    encode,
    image_samples,
    image_stage,
    npy,
    real_keys,
    smooth,
    write_samples,
)
from tests.servers import http_server, served
from wds_stages.catalog.choose import vocabulary
from wds_stages.catalog.choose.groups import GroupTable
from wds_stages.catalog.choose.key_hash import hash_keys
from wds_stages.catalog.tar import index_store, indexing
from wds_stages.catalog.tar import reader as open_shard
from wds_stages.catalog.values import Text
from wds_stages.cli.main import main

COUNT = 30
ROWS = [
    {
        "score": float("nan") if n == 9 else n % 10 + 0.25,
        "lang": ["en", "de", "it's"][n % 3],
        "meta": {"rank": n, "tags": ["cat"] * (n % 2)},
        "width": -1,
        "error": None,
        "mixed": "high" if n == 4 else 5.4,
        **({"rare": 1} if n == 17 else {}),
    }
    for n in range(COUNT)
]
HW = [SIZES[n * n % 11 % len(SIZES)] for n in range(COUNT)]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    more = [
        {"json": json.dumps(row).encode(), "txt": b"no. %d" % n, "npy": npy(np.arange(n + 2))}
        for n, row in enumerate(ROWS)
    ]
    return write_samples(tmp_path_factory.mktemp("where"), [a | b for a, b in zip(image_samples(COUNT), more)], 5)


def numbers(dataset):
    return sorted(int(key) for key in (real_keys(dataset) if dataset.batching else (s["__key__"] for s in dataset)))


def chosen(keeps):
    return [n for n in range(COUNT) if keeps(n)]


def by_length():
    return ws.bucket_batched(ws.LengthBuckets(), budget=200, size="npy")


@pytest.mark.parametrize(
    ("text", "keeps"),
    [
        ("width >= 64 AND score > 5", lambda n: HW[n][1] >= 64 and n % 10 >= 5 and n != 9),
        ("WIDTH * Height * 1000000 > 4e9 and SCORE < 3;", lambda n: HW[n][0] * HW[n][1] > 4000 and n % 10 < 3),
        ("json.width = -1 AND length <= 4 -- tokens", lambda n: n <= 2),
        ("lang IN ('de', 'it''s') AND cls <> 1", lambda n: n % 3 == 2),
        ("meta.rank BETWEEN 3 AND 8 AND list_contains(meta.tags, 'cat')", lambda n: n in (3, 5, 7)),
        ("len(list_filter(meta.tags, lambda tag: tag = 'cat')) = 0", lambda n: n % 2 == 0),
        ("key LIKE '%7' OR url LIKE '%part-000.tar'", lambda n: n % 10 == 7 or n < 6),
        ("rare = 1 AND error IS NULL", lambda n: n == 17),
        ("score IS NULL", lambda n: n == 9),
        ("TRY_CAST(mixed AS DOUBLE) > 5", lambda n: n != 4),
        ("txt LIKE 'no. 2_'", lambda n: n >= 20),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("block_size", [None, 11])
def test_sql(urls, text, keeps, block_size):
    dataset = pickle.loads(pickle.dumps(ws.IndexedShards(urls, block_size=block_size).where(text)))
    assert numbers(dataset) == chosen(keeps) and len(dataset) == len(chosen(keeps))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("score > 5; SELECT 1", "is not one expression"),
        ("true; INSTALL spatial", "is not one SQL expression"),
        ("score > 5 FROM samples", "is not one expression"),
        ("score > 5 LIMIT 3", "is not one expression"),
        ("score, width", "is not one expression"),
        ("score >", "syntax error"),
        ("", "is not one SQL expression"),
        ("key IN (SELECT * FROM 'keys.csv')", "holds a subquery"),
        ("row_number() OVER () < 5", "holds a window function"),
        ("random() < 0.5", r"calls random\(\).*use split"),
        ("year(now()) > 2000", r"calls now\(\)"),
    ],
)
def test_sql_that_is_not_one_expression_of_a_sample_is_refused_at_once(urls, text, message):
    with pytest.raises(ValueError, match=message):
        ws.IndexedShards(urls).where(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scor > 5", "unknown column 'scor'; did you mean 'score'.* height, width, length, key, url, .*meta.rank"),
        ("meta.rnak IS NULL", "unknown column 'meta.rnak'"),
        ('lang = "en"', "unknown column 'en'.*single quotes"),
        ("mixed > 5", "mixed is mixed.*TRY_CAST"),
        ("score > avg(score)", "cannot contain aggregates"),
        ("length(read_text('notes.txt')) > 0", "table function"),
    ],
)
def test_sql_that_cannot_be_answered_says_why(urls, text, message):
    with pytest.raises(ValueError, match=message):
        len(ws.IndexedShards(urls).where(text))


@pytest.mark.parametrize("keeps", [lambda row: row.get("scor", 9) > 5, lambda row: row.scor is None or row.scor > 5])
@pytest.mark.parametrize("block_size", [None, 7])
def test_a_misspelt_field_is_an_error_and_a_rare_one_is_not(urls, keeps, block_size):
    shards = ws.IndexedShards(urls, block_size=block_size)
    with pytest.raises(ValueError, match=r"field 'scor', which no sample has.*did you mean 'score'"):
        len(shards.where(keeps, fields=["scor"]))
    assert numbers(shards.where(lambda row: row.rare and not row.error, fields=["rare", "error"])) == [17]


def test_a_row_has_its_real_sizes_whatever_the_stage_measures(urls):
    shards, wide = ws.IndexedShards(urls), chosen(lambda n: HW[n][1] > 60 and n >= 8)
    for test in (lambda row: row.width > 60 and row.length >= 10, "width > 60 AND length >= 10"):
        for stage in (by_length(), image_stage()):
            assert numbers(shards.where(test).compose(stage)) == wide
    assert numbers(shards.where(lambda row: row.shape == (*HW[3], 5) and row.hw == HW[3]).compose(by_length())) == [3]


def seconds(n):
    return (n % 6 + 1) / 2


def tokens(n):
    return n % 5 + 1


def speech(tmp_path, **options):
    def wav(n):
        soundfile.write(file := io.BytesIO(), np.zeros(int(8000 * seconds(n))), 8000, format="WAV")
        return file.getvalue()

    samples = [
        {"wav": wav(n), "input_ids.npy": npy(np.arange(tokens(n))), "json": b'{"d": %f}' % (seconds(n) + 0.001)}
        for n in range(COUNT)
    ]
    return ws.IndexedShards(write_samples(tmp_path, samples, 3), **options)


def under(dataset, size):
    return numbers(dataset.compose(ws.bucket_batched(ws.LengthBuckets(), batch_size=4, size=size)))


@pytest.mark.parametrize("block_size", [None, 11])
@pytest.mark.parametrize("test", ["length < 2.2", lambda row: row.length < 2.2, lambda row: row.shape.length < 2.2])
def test_length_is_the_stored_samples_or_is_refused(tmp_path, test, block_size):
    short = speech(tmp_path, block_size=block_size, handler=Collect()).where(test)
    expected = chosen(lambda n: seconds(n) < 2.2)
    assert numbers(short) == under(short, None) == under(short, "wav") == under(short, ws.Seconds("json.d")) == expected
    with pytest.raises(ValueError, match=r"'length' has no one meaning.* wav\.length, input_ids\.npy\.length, a JSON"):
        under(short, "input_ids.npy")


@pytest.mark.parametrize(
    "test",
    [
        "wav.length < 2.2 AND input_ids.npy.length > 2",
        lambda row: row["wav.length"] < 2.2 and row["input_ids.npy.length"] > 2,
    ],
)
def test_a_fields_own_size_means_the_same_under_every_stage(tmp_path, test):
    both, expected = speech(tmp_path).where(test), chosen(lambda n: seconds(n) < 2.2 and tokens(n) > 2)
    assert numbers(both) == under(both, "wav") == under(both, "input_ids.npy") == expected


def test_groups_by_length_are_the_same_under_every_stage(tmp_path):
    shards = speech(tmp_path)
    assert under(shards.group_by("length")[1.5], "input_ids.npy") == chosen(lambda n: seconds(n) == 1.5)
    assert under(shards.group_by("input_ids.npy.length")[2], "wav") == chosen(lambda n: tokens(n) == 2)


def test_a_fields_size_is_null_in_a_part_that_has_no_such_field(tmp_path):
    text = ws.IndexedShards(write_samples(tmp_path / "text", [{"ids.npy": npy(np.arange(n))} for n in (2, 9)]))
    both = ws.mix({"speech": speech(tmp_path), "text": text})
    assert len(both.where("wav.length < 1 OR ids.npy.length > 5")) == 5 + 1


@pytest.mark.parametrize("extra", [0, 1])
def test_fields_of_one_kind_give_a_size_only_if_they_agree(tmp_path, extra):
    arrays = [{"a.npy": npy(np.arange(tokens(n))), "b.npy": npy(np.arange(tokens(n) + extra))} for n in range(COUNT)]
    images = [{"jpg": encode(smooth(*hw)), "mask.png": encode(smooth(hw[0], hw[1] + extra), "PNG")} for hw in HW]
    short = ws.IndexedShards(write_samples(tmp_path / "arrays", arrays), handler=Collect()).where("length < 3")
    wide = ws.IndexedShards(write_samples(tmp_path / "images", images), handler=Collect()).where("width > 60")
    staged = wide.compose(ws.bucket_batched(BUCKETS, batch_size=4, size="jpg"))
    for find, keeps, names in (
        (lambda: numbers(short), lambda n: tokens(n) < 3, "a.npy.length, b.npy.length"),
        (lambda: under(short, "b.npy"), lambda n: tokens(n) < 3, "a.npy.length, b.npy.length"),
        (lambda: numbers(wide), lambda n: HW[n][1] > 60, "jpg.width, mask.png.width"),
        (lambda: numbers(staged), lambda n: HW[n][1] > 60, "jpg.width, mask.png.width"),
    ):
        if extra:
            with pytest.raises(ValueError, match=f"differs from field to field.*{names}"):
                find()
        else:
            assert find() == chosen(keeps)


def test_a_size_that_only_the_stage_has_is_refused(tmp_path):
    samples = [{"json": b'{"a": %d, "b": 9}' % tokens(n)} for n in range(COUNT)]
    shards = ws.IndexedShards(write_samples(tmp_path, samples), handler=Collect())
    with pytest.raises(ValueError, match=r"would depend on the stage.* a JSON field"):
        under(shards.where("length < 3"), "json.a")
    assert under(shards.where("a < 3"), "json.b") == chosen(lambda n: tokens(n) < 3)


def test_a_sample_with_no_picture_has_no_width(tmp_path):
    shards = ws.IndexedShards(write_samples(tmp_path, [{"npy": npy(np.arange(5))}]))
    for test in (lambda row: row.width < 512, "width < 512"):
        with pytest.raises(ws.SampleError, match=r"sample 0000 in "):
            len(shards.where(test).compose(by_length()))
    assert len(shards.where(lambda row: row.shape == ws.Shape(length=5))) == 1


@pytest.mark.parametrize(("depth", "readable"), [(600, True), (900, False), (5000, False)])
def test_deep_json_is_read_or_goes_to_the_handler(tmp_path, depth, readable, monkeypatch):
    monkeypatch.setattr(indexing, "_PARALLEL_BYTES", 0)
    samples = [{"json": b'{"a": ' + b"[" * levels + b"]" * levels + b"}"} for levels in (1, depth, 1, 1)]
    shards = ws.IndexedShards(write_samples(tmp_path, samples, 2), handler=(errors := Collect()))
    assert len(shards.where(lambda row: row.get("a") is not None, fields=["a"])) == 3 + readable
    assert [error.key for error in errors] == ["0001"] * (not readable)


def test_a_value_that_cannot_be_read_goes_to_the_handler_unless_the_answer_is_plain(tmp_path):
    samples = image_samples(4)
    samples[1]["jpg"], samples[2]["json"] = b"damaged", b'{"score": '
    shards = ws.IndexedShards(write_samples(tmp_path, samples), handler=(errors := Collect()))
    assert numbers(shards.where("width > 0 AND score >= 0")) == [0, 3]
    assert [error.key for error in errors] == ["0001", "0002"]
    assert numbers(shards.where("width IS NOT NULL AND key <> '0002' AND score >= 0")) == [0, 3]
    assert len(errors) == 2


def test_filters_on_keys_and_indexed_values_download_no_media(urls):
    main(["index", *urls, "--fields=score"])
    with http_server(urls[0].rpartition("/")[0]) as server:
        shards = ws.IndexedShards(served(server, urls))
        assert len(shards) == COUNT
        server.asked.clear()
        server.sent.clear()
        assert (
            len(shards.where("score > 5 AND width > 0").where(lambda row: row.key < "0010" and "://" in row.url)) == 4
        )
        assert sum(map(len, shards.split(0.5, 0.5))) == COUNT
        assert max(server.sent, default=0) <= 1


def test_a_slip_in_a_name_costs_a_look_at_few_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "SEARCHED", 6)
    paths = write_samples(tmp_path, [{"json": json.dumps(row).encode()} for row in ROWS], 10)
    shards, read, add = ws.IndexedShards(paths), set(), index_store.add_column
    monkeypatch.setattr(
        index_store, "add_column", lambda index, c, *rest: read.add((c.path, index.key(0))) or add(index, c, *rest)
    )
    with pytest.raises(ValueError, match=r"did you mean 'score'.* write json.scre$"):
        len(shards.where("scre > 5"))
    assert numbers(shards.where("LANG = 'de'")) == list(range(1, COUNT, 3))
    assert Counter(path for path, _ in read) == {"scre": 2, "LANG": 1, "lang": 10}
    assert numbers(shards.where("json.rare = 1")) == [17]


def test_counts_by_url_do_not_follow_the_shards_elsewhere(urls, tmp_path):
    moved = [shutil.copy(url, tmp_path) for url in urls]
    text = f"url LIKE '{tmp_path}%' OR key < '0009'"
    assert [len(ws.IndexedShards(each, block_size=8).where(text)) for each in (urls, moved)] == [9, COUNT]


def test_an_id_lets_a_functions_counts_be_kept(urls):
    calls = []
    for id, again in ((None, True), ("all", True), ("all", False), ("another", True)):
        calls.clear()
        shards = ws.IndexedShards(urls, block_size=10).where(lambda row: calls.append(row.key) is None, id=id)
        assert len(shards) == COUNT
        assert (len(set(calls)) == COUNT) == again


def test_a_split_is_by_key_alone(urls):
    train, val = ws.IndexedShards(urls).split(0.7, 0.3)
    assert sorted(numbers(train) + numbers(val)) == list(range(COUNT))
    assert numbers(val) == [0, 17, 19, 20]  # these must never change
    fewer = ws.IndexedShards(urls[:0:-1], block_size=7, seed=5).split(0.7, 0.3)[1]
    assert numbers(fewer.compose(image_stage())) == [n for n in numbers(val) if n >= 6]
    assert numbers(ws.IndexedShards(urls).split(0.7, 0.3, seed=1)[1]) != numbers(val)
    for fractions in ((0.5, 0.4), (1,), (8, 2), (1.5, -0.5)):
        with pytest.raises(ValueError, match="fractions"):
            train.split(*fractions)


def test_a_part_splits_again_in_the_fractions_asked(tmp_path):
    shards = ws.IndexedShards(write_samples(tmp_path, [{"cls": b"1"}] * 2000))
    rest, test = shards.split(0.8, 0.2)
    for parent in (rest, test, test.where("cls = 1").group_by("cls")[1], rest.split(0.5, 0.5)[1], ws.mix({"t": test})):
        first, second = parent.split(0.8, 0.2)
        assert len(first) + len(second) == len(parent)
        assert len(second) / len(parent) == pytest.approx(0.2, abs=0.06)


@pytest.mark.parametrize("form", ["{:09d}", "train/n{:08d}_a_long_ending"])
def test_the_hash_of_keys_is_even_and_fresh_for_each_seed(form):
    keys = Text.of(form.format(n) for n in range(100_000))
    first, second = (hash_keys(keys, seed) >> np.uint64(62) for seed in (0, 1))
    assert np.bincount((4 * first + second).astype(int)) == pytest.approx([6250] * 16, abs=300)


@pytest.mark.parametrize("block_size", [None, 8])
def test_groups(urls, block_size):
    shards = ws.IndexedShards(urls, block_size=block_size).where("key <> '0000'")
    groups = shards.group_by("lang")
    assert {lang: numbers(group) for lang, group in groups.items()} == {
        lang: chosen(lambda n, lang=lang: n and ROWS[n]["lang"] == lang) for lang in ("de", "en", "it's")
    }
    narrowed = groups["de"].where("score > 2 AND width > 40 AND url NOT LIKE '%004.tar'").compose(image_stage())
    assert numbers(narrowed) == chosen(lambda n: n % 3 == 1 and n % 10 >= 2 and HW[n][1] > 40 and n < 24)
    assert list(shards.group_by("cls")) == [0, 1, 2]
    assert {value: len(group) for value, group in shards.group_by("rare").items()} == {1: 1, None: 28}
    assert numbers(pickle.loads(pickle.dumps(groups["en"].group_by("rare")[None]))) == list(range(3, 30, 3))
    with pytest.raises(ValueError, match="unknown field 'lnag'; did you mean 'lang'"):
        shards.group_by("lnag")
    with pytest.raises(ValueError, match=r"needs one value a sample, but sample .* has"):
        shards.group_by("meta.tags")


@pytest.mark.parametrize("block_size", [None, 8])
def test_get(urls, block_size):
    shards = ws.IndexedShards(urls, block_size=block_size)
    assert [shards.get(key)["txt"] for key in all_keys(COUNT)] == [b"no. %d" % n for n in range(COUNT)]
    for dataset, key in ((shards, "7"), (shards.where("score < 5"), "0007")):
        with pytest.raises(KeyError, match=f"no sample has the key '{key}'"):
            dataset.get(key)
    assert shards.decode().get("0007")["cls"] == b"1"


def test_a_mix_is_filtered_split_grouped_and_searched_part_by_part(urls, tmp_path):
    plain = ws.IndexedShards(write_samples(tmp_path, [{"json": b'{"lang": "en"}'}] * 4))
    both = ws.mix({"a": ws.IndexedShards(urls), "b": plain}, repeats={"b": 2})
    assert len(both.where("score > 8 OR score IS NULL AND key = '0001'")) == 5 + 2
    assert sum(map(len, both.split(0.7, 0.3))) == COUNT + 8
    assert {lang: len(group) for lang, group in both.group_by("lang").items()} == {"de": 10, "en": 18, "it's": 10}
    assert both.get("0020")["txt"] == b"no. 20"
    with pytest.raises(ValueError, match=r"the key '0001' is in both"):
        both.get("0001")


@pytest.mark.parametrize("block_size", [None, 8])
def test_a_mix_of_groups_reads_the_field_once_for_them_all(urls, block_size, monkeypatch):
    shards = ws.IndexedShards(urls, block_size=block_size).where("cls = 0 OR key < '0009'")
    groups, divided, divide = shards.group_by("cls"), [], GroupTable._divided
    monkeypatch.setattr(GroupTable, "_divided", lambda *arguments: divided.append(1) or divide(*arguments))
    batches = list(ws.mix(groups, weights=[1, 1, 1], total=30).compose(image_stage()))
    assert Counter(int(key) % 3 for key in real_keys(batches)) == {0: 10, 1: 10, 2: 10}
    assert all(int(key) % 3 == part for b in batches for key, part in zip(b["__key__"], b["__source__"]))
    assert set(real_keys(batches)) == {f"{n:04d}" for n in chosen(lambda n: n % 3 == 0 or n < 9)}
    # Each block once for the parts' sizes and once for the plans, however many groups ask, and however often.
    assert 0 < len(divided) <= (1 if block_size is None else 2 * 4)


@pytest.mark.parametrize(("before", "after"), [(None, 8), (8, None), (16, 5)])
def test_a_mix_of_groups_resumes_under_another_block_size(urls, before, after):
    first, second = (
        ws.WebLoader(ws.mix(ws.IndexedShards(urls, block_size=size).group_by("cls")).compose(ws.batched(4)))
        for size in (before, after)
    )
    seen = real_keys(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert sorted(seen + real_keys(second)) == all_keys(COUNT)


def test_groups_share_their_open_shards(urls, monkeypatch):
    groups, opened, load = ws.IndexedShards(urls).group_by("meta.rank"), [], open_shard.load_index
    monkeypatch.setattr(open_shard, "load_index", lambda entry: opened.append(entry.url) or load(entry))
    assert numbers(ws.mix(groups)) == list(range(COUNT))
    assert sorted(opened) == urls
