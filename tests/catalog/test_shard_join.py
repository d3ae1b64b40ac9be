import gzip
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import wds_stages as ws
from tests.helpers import SIZES, Collect, all_keys, image_samples, image_stage, npy, real_keys, tar_bytes, write_samples
from tests.servers import http_server, served
from wds_stages.catalog.choose import partners, shard_join
from wds_stages.catalog.tar import field_reader, index_store
from wds_stages.cli.main import main

COUNT = 40
SHUFFLED = np.random.default_rng(0).permutation(COUNT).tolist()


def length(n):
    return n % 6 + 2


def fields(n):
    return {"ids.npy": npy(np.full(length(n), n)), "meta.json": b'{"rank": %d}' % n, "cls": b"%d" % (n % 2 + 10)}


def write(folder, numbers, shards=3, make=fields, form="{:04d}"):
    Path(folder).mkdir(exist_ok=True)
    paths = [Path(folder) / f"other-{shard}.tar" for shard in range(shards)]
    for path, own in zip(paths, np.array_split(list(numbers), shards)):
        path.write_bytes(
            tar_bytes([(f"{form.format(n)}.{name}", v) for n in own.tolist() for name, v in make(n).items()])
        )
    return list(map(str, paths))


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("own"), image_samples(COUNT), 4)


@pytest.fixture
def others(tmp_path):
    return write(tmp_path / "others", [*SHUFFLED, 77])


def numbers(dataset):
    return sorted(int(sample["__key__"]) for sample in dataset)


def check(joined, among=range(COUNT)):
    samples = sorted(joined, key=lambda sample: sample["__key__"])
    assert [{name: sample[name] for name in fields(0)} for sample in samples] == [fields(n) for n in among]
    assert all("part-" in sample["__url__"] and "jpg" in sample for sample in samples)
    chosen = [n for n in among if n % 10 > 2 and n < 30 and n % 2 == 0 and length(n) > 3]
    assert numbers(joined.where("score > 2 AND meta.json.rank < 30 AND cls = 10 AND length > 3")) == chosen
    wide = joined.where(lambda row: row.width > 60 and row["ids.npy.length"] > 3)
    assert numbers(wide) == [n for n in among if SIZES[n * n % 11 % len(SIZES)][1] > 60 and length(n) > 3]
    assert numbers(joined.group_by("cls")[10]) == [n for n in among if n % 2 == 0]
    for size in (None, "ids.npy", ws.Count("ids.npy"), lambda s: len(s["ids.npy"]) // 8 - 16 + 0 * len(s["jpg"])):
        stage = ws.bucket_batched(ws.LengthBuckets(), budget=20, size=size, collate=ws.dict_collate_and_pad("ids"))
        batches = list(dataset := joined.compose(stage))
        assert sorted(dataset.sizes().length) == sorted(map(length, among))
        assert sorted(map(int, real_keys(batches))) == list(among)
        assert all(b["ids"].numel() <= 20 and b["ids"][:, 0].tolist() == [*map(int, b["__key__"])] for b in batches)


@pytest.mark.parametrize("block_size", [None, 12])
def test_fields_come_by_key_and_serve_sizes_filters_and_groups(urls, others, block_size, monkeypatch):
    for module in (partners, shard_join) if block_size else ():
        monkeypatch.setattr(module, "BLOCK_SIZE", 7)
    joined = ws.IndexedShards(urls, block_size=block_size).join(ws.IndexedShards(others))
    check(pickle.loads(pickle.dumps(joined)))
    assert sorted(real_keys(joined.compose(image_stage()))) == all_keys(COUNT)
    assert joined.get("0007")["cls"] == b"11"


@pytest.mark.parametrize("place", ["server", "compressed", "manifest", "dot"])
def test_the_other_shards_may_lie_anywhere(urls, others, place, tmp_path):
    with http_server(tmp_path / "others") as server:
        for path in map(Path, others if place == "compressed" else ()):
            path.write_bytes(gzip.compress(path.read_bytes()))
        if place == "manifest":
            main(["index", *others, "--manifest", others := str(tmp_path / "others.wsset")])
        if place == "dot":
            write(tmp_path / "others", SHUFFLED, form="./{:04d}")
        check(ws.IndexedShards(urls).join(ws.IndexedShards(served(server, others) if place == "server" else others)))


def test_a_sample_that_they_lack(urls, others):
    even = ws.IndexedShards(others).where(lambda row: row.cls == 10, fields=["cls"])
    shards = ws.IndexedShards(urls, block_size=15)
    for dataset in (shards.join(even), shards.join(even).where("cls = 10")):
        with pytest.raises(ws.SampleError, match=r"sample 00\d[13579] in .* not in the joined shards .*other-0.tar"):
            len(dataset)
    check(shards.join(even, missing="drop"), range(0, COUNT, 2))
    lenient = ws.IndexedShards(urls, handler=(errors := Collect())).join(even)
    assert (numbers(lenient), len(errors)) == (list(range(0, COUNT, 2)), COUNT // 2)
    blank = shards.join(even, missing="none")
    assert numbers(blank.where("meta.json.rank IS NULL")) == list(range(1, COUNT, 2))
    assert [blank.get("0001")[name] for name in fields(0)] == [None] * 3
    with pytest.raises(ws.SampleError, match="not in the joined"):
        blank.sizes("ids.npy")
    with pytest.warns(UserWarning, match="none of the samples' keys"):
        shards.join(ws.IndexedShards(others).where("key = '0077'"), missing="none")


def test_their_json_takes_the_place_of_the_samples_own(urls, tmp_path):
    others = write(tmp_path, SHUFFLED, make=lambda n: {"json": json.dumps({"score": -n, "n": n + 1}).encode()})
    joined = ws.IndexedShards(urls).where("score = 3").join(ws.IndexedShards(others))
    assert numbers(joined.where("score < -10 AND json.n < 30 AND cls >= 0")) == [13, 23]
    assert joined.sizes("json.n").length.tolist() == [4, 14, 24, 34]


def test_latents_are_bucketed_by_their_own_shapes(urls, tmp_path):
    others = write(tmp_path, SHUFFLED, make=lambda n: {"latent.npy": npy(np.full((4, length(n), 8), n, np.float16))})
    joined = ws.IndexedShards(urls).join(ws.IndexedShards(others)).decode()
    for size in (None, "latent.npy"):
        batches = list(joined.compose(ws.bucket_batched(ws.ExactBuckets("CHW"), batch_size=4, size=size)))
        assert sorted(real_keys(batches)) == all_keys(COUNT)
        assert all(batch["latent.npy"][:, 0, 0, 0].tolist() == [*map(int, batch["__key__"])] for batch in batches)


def test_a_key_that_is_twice_on_either_side_is_refused(urls, others, tmp_path):
    shards, again = ws.IndexedShards(urls), write(tmp_path / "again", [7], 1)
    with pytest.raises(ValueError, match=r"key '0007' twice, in .*others/other-\d.tar and in .*again/other-0.tar"):
        shards.join(ws.IndexedShards(others + again))
    other = ws.IndexedShards(others + again).where("url NOT LIKE '%again%'")
    assert len(shards.join(other)) == COUNT
    for twice in (ws.IndexedShards(urls + again), ws.mix({"a": shards, "b": ws.IndexedShards(again)})):
        with pytest.raises(ValueError, match=r"key '0007' is in .*part-000.tar and in .*again/other-0.tar"):
            twice.join(other)
        assert len(ws.IndexedShards(urls + again).where("url NOT LIKE '%again%'").join(other)) == COUNT
    assert len(ws.IndexedShards(urls + urls).join(other)) == 2 * COUNT
    assert len(ws.mix({"a": shards, "b": ws.IndexedShards(urls[:1])}).join(other)) == COUNT + 10


def test_what_cannot_be_joined_says_why(urls, others):
    shards, other = ws.IndexedShards(urls), ws.IndexedShards(others)
    for given, options, message in (
        (other.decode(), {}, "put their steps after the join"),
        (ws.mix({"a": other}), {}, "not a mix"),
        (other.compute(lambda _: {"a": 1}, id="a"), {}, "add those columns after"),
        (other, {"on": "uid"}, "by their keys"),
        (other, {"missing": "skip"}, "missing"),
    ):
        with pytest.raises(ValueError, match=message):
            shards.join(given, **options)


def test_a_table_is_matched_to_their_json_or_a_computed_column(urls, others):
    joined, table = (
        ws.IndexedShards(urls).join(ws.IndexedShards(others)),
        pa.table({"n": range(99), "x": range(1, 100)}),
    )
    by_json = joined.join(table, on="n", to="meta.json.rank")
    assert {int(sample["__key__"]): sample["x"] for sample in by_json} == {n: n + 1 for n in range(COUNT)}
    by_label = joined.compute(lambda sample: {"label": int(sample["cls"])}, id="v1").join(table, on="n", to="label")
    assert {int(s["__key__"]): s["x"] for s in by_label.where("x = 12")} == dict.fromkeys(range(1, COUNT, 2), 12)
    for name in ("cls", "jpg.width"):
        with pytest.raises(ValueError, match=f"to= cannot be '{name}'.* compute"):
            joined.join(table, on="n", to=name)


def test_it_works_on_groups_with_workers_and_under_compute(urls, others):
    groups = ws.mix(ws.IndexedShards(urls, block_size=15).group_by("cls"), repeats={0: 2})
    joined = groups.join(ws.IndexedShards(others)).compute(lambda s: {"n": len(s["ids.npy"]) // 8 - 16}, id="n")
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=20, size="n", collate=ws.dict_collate_and_pad("ids"))
    batches = list(ws.WebLoader(joined.where("meta.json.rank >= 4").compose(stage), num_workers=2))
    assert sorted(map(int, real_keys(batches))) == sorted([*range(4, COUNT), *range(6, COUNT, 3)])
    for batch in batches:
        assert batch["ids"][:, 0].tolist() == [*map(int, batch["__key__"])]
        assert batch["n"].tolist() == [length(int(key)) for key in batch["__key__"]]


def test_a_joined_shard_that_is_gone_or_changed_is_named(urls, others):
    joined = ws.IndexedShards(urls, handler=(errors := Collect())).join(ws.IndexedShards(others))
    os.remove(others[1])
    assert numbers(joined) == sorted({*SHUFFLED[:14], *SHUFFLED[28:]})
    assert len(errors) == 14 and all("other-1.tar" in str(error) for error in errors)


def test_new_shards_on_the_other_side_give_new_counts(urls, tmp_path):
    for count in (20, 30):
        other = ws.IndexedShards(write(tmp_path, SHUFFLED[:count]))
        joined = ws.IndexedShards(urls, block_size=12).join(other, missing="drop")
        assert (len(joined), numbers(joined)) == (count, sorted(SHUFFLED[:count]))


def heavy(n):
    return fields(n) | {"raw.txt": bytes(300_000)}


def bytes_read():
    if not os.path.exists("/proc/self/io"):
        pytest.skip("needs Linux's count of bytes read")
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("remote", [False, True])
def test_only_the_fields_in_use_are_read(urls, tmp_path, remote):
    paths = write(tmp_path, range(COUNT), make=heavy)
    main(["index", *paths, "--size=ids.npy", "--fields=meta.json.rank"])
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=99, size="ids.npy")
    with http_server(tmp_path) as server:
        joined = ws.IndexedShards(urls).join(ws.IndexedShards(served(server, paths) if remote else paths))
        for dataset in (
            joined.decode().to_tuple("__key__", "cls"),
            joined.rename(label="x;cls").to_tuple("__key__ label").where("meta.json.rank >= 0"),
            ws.mix({"a": joined}).to_tuple("__key__", "cls"),
        ):
            server.sent.clear()
            before = bytes_read()
            assert sorted((key, int(cls)) for key, cls in dataset) == [(f"{n:04d}", n % 2 + 10) for n in range(COUNT)]
            assert (sum(server.sent) if remote else bytes_read() - before) < 1_000_000
        before = bytes_read()
        narrow = joined.rename(label="cls", keep=False).compose(stage)
        assert sum(len(batch["label"]) for batch in narrow) == COUNT and bytes_read() - before < 1_000_000
        assert len(narrow.get("0003")["raw.txt"]) == len(next(iter(joined))["raw.txt"]) == 300_000
        table = pa.table({"key": all_keys(COUNT), "x": range(COUNT)})
        assert sorted(joined.to_tuple("x").join(table)) == [(n,) for n in range(COUNT)]


@pytest.mark.parametrize("workers", [0, 2])
def test_remote_shards_in_the_same_order_take_few_requests(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(field_reader, "_RUN_BYTES", 100 * 3072)
    urls = write_samples(tmp_path / "own", [{"txt": b"a"}] * 1200, 6)
    main(["index", *(paths := write(tmp_path, range(1200), 5))])
    monkeypatch.setattr(index_store, "open_copy", None)
    with http_server(tmp_path) as server:
        joined = ws.IndexedShards(urls, rank=1, world_size=2).join(ws.IndexedShards(served(server, paths)))
        server.sent.clear()
        batches = list(ws.WebLoader(joined.compose(ws.batched(16)), num_workers=workers))
    assert all(
        meta == fields(int(key))["meta.json"] for b in batches for key, meta in zip(b["__key__"], b["meta.json"])
    )
    assert len(real_keys(batches)) == 600 and len(server.sent) <= 15
    assert sum(server.sent) < sum(map(os.path.getsize, paths))


def test_remote_shards_in_another_order_are_fetched_sample_by_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(field_reader, "_RUN_BYTES", 0)
    urls = write_samples(tmp_path / "own", [{"txt": b"a"}] * 2000)
    main(["index", *(paths := write(tmp_path, np.random.default_rng(0).permutation(2000), 2))])
    with http_server(tmp_path) as server:
        joined = ws.IndexedShards(urls).where("key LIKE '%00'").join(ws.IndexedShards(served(server, paths)))
        server.sent.clear()
        assert [sample["cls"] for sample in joined] == [b"10"] * 20
    assert sum(server.sent) < 3 * 20 * 3072


def test_remote_fields_that_lie_apart_or_are_absent(urls, tmp_path):
    def make(n):
        return (
            ({"a.cls": b"%d" % n} if n % 3 else {}) | {"raw.txt": bytes(300_000)} | ({"z.cls": b"1"} if n % 2 else {})
        )

    with http_server(tmp_path) as server:
        paths = write(tmp_path, range(12), 2, make)
        joined = ws.IndexedShards(urls).join(ws.IndexedShards(served(server, paths)), missing="drop")
        found = sorted(joined.to_tuple("__key__", "a.cls;__key__", "z.cls;__key__"))
        assert found == [
            (key, make(n).get("a.cls", key), make(n).get("z.cls", key)) for n, key in enumerate(all_keys(12))
        ]
        os.remove(paths[0])
        with pytest.raises(ws.ShardError, match=r"other-0\.tar"):
            list(joined)


def test_fetched_ranges_are_kept_within_bounds(urls, tmp_path, monkeypatch):
    monkeypatch.setattr(field_reader, "_HELD_BYTES", 6_000_000)
    with http_server(tmp_path) as server:
        other = ws.IndexedShards(served(server, write(tmp_path, range(COUNT), make=heavy)))
        joined = ws.IndexedShards(urls, shuffle=False).join(other)
        assert [sample["ids.npy"] for sample in joined] == [fields(n)["ids.npy"] for n in range(COUNT)]
    assert 0 < sum(path.stat().st_size for path in joined.source._reader._folder.glob("range-*")) <= 6_000_000
