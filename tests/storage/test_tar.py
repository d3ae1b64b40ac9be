import bz2
import gzip
import io
import itertools
import lzma
import tarfile
import tempfile
from unittest import mock

import pytest
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import wds_stages as ws
from tests.helpers import Collect, read_streamed, tar_bytes
from wds_stages.storage import skim
from wds_stages.storage.tar import DamageError, walk

FORMS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
MEMBERS = [(f"{key}.{field}", f"{key}{field}".encode() * 150) for key in "abc" for field in ("x", "y")]
SAMPLES = [{"__key__": key, "x": f"{key}x".encode() * 150, "y": f"{key}y".encode() * 150} for key in "abc"]


@pytest.fixture(params=["planned", "streamed"])
def read(request, tmp_path):
    def read(data, name="shard.tar", **options):
        (tmp_path / name).write_bytes(data)
        urls = [tmp_path / name]
        planned = request.param == "planned"
        samples = ws.IndexedShards(urls, shuffle=False, **options) if planned else read_streamed(urls, **options)
        return [{k: v for k, v in sample.items() if k != "__url__"} for sample in samples]

    return read


parts = st.text("aZ0 ._-é写\udce9", min_size=1, max_size=70)
names = st.lists(parts, min_size=1, max_size=4).map("/".join)


@given(st.lists(st.tuples(names, st.binary(max_size=1100)), max_size=5), st.sampled_from(FORMS), st.booleans())
def test_the_reader_agrees_with_tarfile(members, form, seeks):
    try:
        data = tar_bytes(members, form)
    except ValueError:  # too long for ustar
        data = tar_bytes(members, tarfile.PAX_FORMAT)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        theirs = [(m.name, m.offset_data, m.size, None if seeks else tar.extractfile(m).read()) for m in tar]
    ours = walk(io.BytesIO(data), "s", file_size=len(data) if seeks else None)
    assert [(name, offset, size, body) for name, offset, size, _, body, _ in ours] == theirs


ENTRIES = st.tuples(
    st.sampled_from(["a.jpg", "d/é\udce9.x", "x" * 100, "d/" * 60 + "y.z", "d/"]),
    st.sampled_from([0, 1, 512, 3000, 17_000]),
    st.sampled_from([tarfile.REGTYPE] * 6 + [tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.AREGTYPE]),
    st.sampled_from([5, 5.25]),
)


@given(st.lists(ENTRIES, max_size=9), st.sampled_from(FORMS), st.data())
def test_skimming_finds_what_walking_finds_in_sound_and_damaged_tars(entries, form, data):
    def outcome(members):
        found = []
        try:
            for name, offset, size, mark, body, link in members:
                assert body in (None, whole[offset : offset + size])
                found.append((name, offset, size, mark, link))
        except DamageError as error:
            found.append((str(error), error.member))
        return found

    whole, heads = bytearray(), [0]
    for name, size, kind, time in entries:
        info = tarfile.TarInfo(name)
        info.size, info.type, info.mtime = size * (kind in tarfile.REGULAR_TYPES), kind, time
        heads += range(len(whole), len(whole) + len(head := info.tobuf(form)), 512)
        whole += head + bytes([len(heads)]) * info.size + bytes(-info.size % 512)
    whole += bytes(data.draw(st.sampled_from([0, 1024, 2048])))
    if whole and data.draw(st.booleans()):
        head, at = data.draw(st.sampled_from(heads)), data.draw(st.sampled_from([0, 2, 9, 124, 133, 135, 150, 345]))
        whole[head + at] = data.draw(st.sampled_from(b"\0 -17/"))
        if data.draw(st.booleans()):  # with a checksum to match
            rest = whole[head : head + 148] + whole[head + 156 : head + 512]
            whole[head + 148 : head + 156] = b"%06o\0 " % (sum(rest) + 256)
    del whole[data.draw(st.just(len(whole)) | st.integers(0, len(whole))) :]
    with tempfile.TemporaryFile() as file, mock.patch.object(skim, "_RUN", 3):
        file.write(whole)
        file.seek(0)
        walked = outcome(walk(file, "s", file_size=len(whole)))
        assert outcome(itertools.chain.from_iterable(skim.members_of(file, "s"))) == walked


def test_skimming_takes_all_that_webdataset_writes(tmp_path, monkeypatch):
    with wds.TarWriter(str(tmp_path / "s.tar")) as writer:
        for row in range(20):
            writer.write({"__key__": f"{row}", "bin": bytes(row * 1500)})
    monkeypatch.setattr(skim, "walk", lambda *_, **__: ())
    assert len(ws.IndexedShards(tmp_path / "s.tar")) == 20


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seeks", [False, True])
def test_a_cut_anywhere_inside_a_member_is_an_error(form, seeks):
    data = tar_bytes([("folder/" * 20 + "a.x", b"1" * 600), ("é.x", b"2" * 512)], form)
    ends = [offset + size + -size % 512 for _, offset, size, *_ in walk(io.BytesIO(data), "s")]
    for cut in {*range(0, ends[1], 37), *range(0, ends[1], 512)} - {ends[0]}:
        with pytest.raises(DamageError):
            list(walk(io.BytesIO(data[:cut]), "s", file_size=cut if seeks else None))


def test_sizes_in_base_256_and_in_pax_records():
    info = tarfile.TarInfo("big.bin")
    info.size = 9 << 30
    for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        assert next(walk(io.BytesIO(info.tobuf(form)), "s", file_size=10 << 30))[2] == 9 << 30


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_told_from_the_bytes_and_joined_archives_are_read_on(read, pack):
    assert read(pack(tar_bytes(MEMBERS[:2])) + pack(tar_bytes(MEMBERS[2:]))) == SAMPLES


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_a_cut_compressed_shard_is_named(read, pack):
    with pytest.raises(ws.ShardError, match=r"shard\.tar is cut short"):
        read(pack(tar_bytes(MEMBERS))[:-6])


def test_stray_files_are_passed_over(read):
    stray = [
        "README.md",
        "._a.x",
        "d/.DS_Store",
        "d/Thumbs.db",
        "__MACOSX/a.x",
        "__meta__/i.json",
        "NOTES",
        "c.__key__",
    ]
    members = [
        (stray[0], b"-"),
        *MEMBERS[:1],
        *[(name, b"-") for name in stray[1:]],
        *MEMBERS[1:],
        ("LICENSE.txt", b""),
    ]
    assert read(tar_bytes([("d.1", tarfile.DIRTYPE, ""), *members])) == SAMPLES


def test_a_key_that_comes_again_whole_is_another_sample(read):
    assert read(tar_bytes(MEMBERS) + tar_bytes(MEMBERS[4:] + MEMBERS[:2])) == [*SAMPLES, SAMPLES[2], SAMPLES[0]]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_links_backwards_forwards_and_chained(read, pack):
    members = [
        ("./d/a.x", tarfile.SYMTYPE, "../e/c.x"),
        ("./d/b.x", b"first"),
        ("./e/c.x", tarfile.SYMTYPE, "f.x"),
        ("./e/d.x", tarfile.LNKTYPE, "d/b.x"),
        ("./e/f.x", b"last"),
    ]
    assert [sample["x"] for sample in read(pack(tar_bytes(members)))] == [b"last", b"first", b"last", b"first", b"last"]


@pytest.mark.parametrize("target", ["../secret.x", "a.x"])
def test_a_link_never_leaves_the_shard(read, tmp_path, target):
    (tmp_path.parent / "secret.x").write_bytes(b"secret")
    with pytest.raises(ws.ShardError, match=r"link, a\.x.*--dereference"):
        read(tar_bytes([("a.x", tarfile.SYMTYPE, target)]))


def test_keys_are_never_paths_or_shell_words(read, tmp_path):
    keys = ["../up", f"{tmp_path}/absolute", "$(touch made);x"]
    assert [s["__key__"] for s in read(gzip.compress(tar_bytes([(f"{key}.x", b"") for key in keys])))] == keys
    assert {path.name for path in tmp_path.iterdir()} <= {"shard.tar", "shard.tar.wsidx"}
    assert not (tmp_path.parent / "up.x").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"<html>" * 200, "web page"), (b"PK\3\4" * 200, "zip"), (b"\x28\xb5\x2f\xfd", "zstd")],
    ids=["empty", "html", "zip", "zstd"],
)
def test_what_is_not_a_tar_is_named(read, data, cause):
    with pytest.raises(ws.ShardError, match=rf"shard\.tar is not a tar file.*{cause}"):
        read(data)


def test_an_unfinished_download_that_ends_in_zeros_is_not_a_short_shard(read):
    data, errors = tar_bytes(MEMBERS)[: 3 * 1024 + 600].ljust(5 << 20, b"\0"), Collect()
    assert read(data, handler=errors) == SAMPLES[:1]
    assert "zeros from byte 4,096" in str(*errors)


def test_the_padding_of_large_records_is_not_damage(read):
    archives = [tar_bytes(MEMBERS[at : at + 2]).ljust(2 << 20, b"\0") for at in (0, 2, 4)]
    assert read(b"".join(archives)) == SAMPLES


def test_a_damaged_header_ends_the_shard_with_an_error_after_the_whole_samples(read):
    data, errors = bytearray(tar_bytes(MEMBERS)), Collect()
    data[3 * 1024 + 5] ^= 1
    assert read(bytes(data), handler=errors) == SAMPLES[:1]
    assert "damaged: byte 3,072" in str(*errors)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("member_bytes", tar_bytes([("a.x", bytes(2000))])),
        ("header_bytes", tar_bytes([("a" * 2000 + ".x", b"")])),
        ("padding_bytes", tar_bytes([("a.x", b"")])),
        ("unpacked_bytes", gzip.compress(tar_bytes([("a.x", b"")]))),
    ],
    ids=["member", "header", "padding", "unpacked"],
)
def test_limits_refuse_and_can_be_raised(read, name, data, tmp_path):
    ws.set_limits(**{name: 1000})
    with pytest.raises(ws.ShardError, match=rf"limit of 1,000.*set_limits\({name}="):
        read(data)
    ws.set_limits(**{name: 100_000})
    assert len(list(ws.IndexedShards(tmp_path / "shard.tar"))) == 1


def test_fields_apart_are_joined_when_planned_and_reported_when_streamed(tmp_path):
    (path := tmp_path / "s.tar").write_bytes(tar_bytes(MEMBERS[::2] + MEMBERS[1::2]))
    assert list(ws.IndexedShards(path, shuffle=False)) == [sample | {"__url__": str(path)} for sample in SAMPLES]
    with pytest.raises(ws.SampleError, match=r"sample a in .*s\.tar.*--sort=name"):
        list(read_streamed([path]))


def test_pipes_and_their_failures(tmp_path):
    (path := tmp_path / "s.tar").write_bytes(tar_bytes(MEMBERS))
    for reader in (read_streamed, ws.IndexedShards):
        assert sorted(sample["__key__"] for sample in reader([f"pipe:cat {path}"])) == ["a", "b", "c"]
        with pytest.raises(ws.ShardError, match=r"pipe:head.*failed.*exit 3"):
            list(reader([f"pipe:head -c 2048 {path}; exit 3"]))
        with pytest.raises(ws.ShardError, match=r"gone\.tar cannot be opened"):
            list(reader([tmp_path / "gone.tar"]))


def test_an_endless_source_of_bad_shards_ends_in_an_error(tmp_path):
    (path := tmp_path / "s.tar").write_bytes(b"<html>")
    with pytest.raises(ValueError, match=r"skipped everything.*web page"):
        list(wds.DataPipeline(wds.ResampledShards([str(path)]), ws.tar_samples(wds.ignore_and_continue)))


def test_a_worker_with_only_a_bad_shard_does_not_end_the_run(tmp_path):
    urls = [str(tmp_path / name) for name in ("a.tar", "b.tar")]
    (tmp_path / "a.tar").write_bytes(tar_bytes(MEMBERS))
    dataset = wds.DataPipeline(wds.SimpleShardList(urls), wds.split_by_worker, ws.tar_samples(wds.ignore_and_continue))
    assert [sample["__key__"] for sample in ws.WebLoader(dataset, num_workers=2)] == ["a", "b", "c"]


def test_a_shard_overwritten_while_streamed_is_an_error(tmp_path):
    (path := tmp_path / "s.tar").write_bytes(tar_bytes(MEMBERS))
    samples = iter(read_streamed([path]))
    next(samples)
    path.write_bytes(tar_bytes(MEMBERS) + bytes(512))
    with pytest.raises(ws.ShardError, match="changed while it was read"):
        list(samples)
