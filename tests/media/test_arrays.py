"""Array files: shapes from their headers, and tensors from their bytes."""

import gzip
import io
import json
import os
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import torch
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from webdataset import tenbin

import wds_stages as ws
from tests.helpers import encode, noise, npy, real_keys, write_samples
from wds_stages import Shape
from wds_stages.core.errors import Problem
from wds_stages.core.file_slice import FileSlice
from wds_stages.media import kinds
from wds_stages.media.arrays.formats import check_arrays, load_arrays
from wds_stages.media.arrays.npy import npy_view
from wds_stages.sizing.measure import Measure

LATENT = np.arange(4 * 6 * 10, dtype=np.float16).reshape(4, 6, 10)


def written(save, value, **options):
    save(value, out := io.BytesIO(), **options)
    return out.getvalue()


def pth(value, **options):
    return written(torch.save, value, **options)


def npz(compressed=False, **named):
    return written(lambda named, out: (np.savez_compressed if compressed else np.savez)(out, **named), named)


def safetensors(**named):
    return pytest.importorskip("safetensors.torch").save(named, {"by": "a test"})


def msgpack(value):
    return pytest.importorskip("msgpack").packb(value)


def ten(*values):
    return bytes(tenbin.encode_buffer(list(values)))


def decoded(sample):
    return wds.autodecode.Decoder([])({"__key__": "k", **sample})


SEQUENCES = {
    "pth": lambda n: pth(torch.arange(n)),
    "pth.gz": lambda n: gzip.compress(pth(torch.arange(n), _use_new_zipfile_serialization=False)),
    "numpy.pth": lambda n: pth(np.arange(n)),
    "list.pth": lambda n: pth(list(range(n))),
    "npy.gz": lambda n: gzip.compress(npy(np.zeros((n, 3)))),
    "json.gz": lambda n: gzip.compress(json.dumps([7] * n).encode()),
    "mp": lambda n: msgpack([7] * n),
    "ten": lambda n: ten(np.zeros((n, 2), np.float32)),
}


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("named", [False, True])
def test_planned_and_streamed_measure_a_packed_sequence_alike(name, named, tmp_path):
    lengths = [3, 20, 5, 9]
    samples = [{name: SEQUENCES[name](n), "txt": b"a caption"} for n in lengths]
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=1, size=name if named else None, collate=lambda _: {})
    trusting = wds.handle_extension("pth", wds.torch_loads)
    planned = ws.IndexedShards(write_samples(tmp_path, samples)).decode(trusting).compose(stage)
    assert sorted(planned.sizes().length) == sorted(lengths)
    assert len(real_keys(planned)) == 4
    assert sorted(batch["__shape__"].length for batch in stage(map(decoded, samples))) == sorted(lengths)


@pytest.mark.parametrize(
    ("name", "data", "path"),
    [
        ("json.gz", lambda: gzip.compress(b'{"a": {"n": 12}}'), "json.gz.a.n"),
        ("mp", lambda: msgpack({"n": 12}), "mp.n"),
        ("meta.pth", lambda: pth({"ids": torch.zeros(12), "n": 3}), "meta.pth.ids"),
        ("npz", lambda: npz(n=12, ids=np.zeros(5)), "npz.n"),
        ("npz", lambda: npz(ids=np.zeros(12)), "npz"),
        ("ten", lambda: ten(np.zeros(3), np.zeros(12)), "ten.1"),
        ("cls", lambda: b"12", "cls"),
    ],
)
def test_a_path_reaches_into_any_file(name, data, path):
    measure, sample = Measure(path, "length"), {name: data()}
    assert measure(sample) == measure(decoded(sample)) == Shape(length=12)


def test_a_picture_in_a_pth_is_found_beside_a_vector():
    sample = {"pth": pth(torch.zeros(3, 20, 4)), "embedding.npy": npy(np.zeros(9))}
    assert Measure(None, "picture")(sample) == Measure(None, "picture")(decoded(sample)) == Shape(20, 4)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_measuring_runs_no_code(tmp_path):
    trap = Trap(tmp_path / "ran")
    for size in (None, "pyd", "pyd.ids"):
        with pytest.raises(Problem, match=r"pickle.*size="):
            Measure(size, "length")({"pyd": pickle.dumps(trap)})
    for options in ({}, {"_use_new_zipfile_serialization": False}):
        data = pth({"trap": trap, "ids": torch.zeros(5)}, **options)
        assert Measure("pth.ids", "length")({"pth": data}).length == 5
        with pytest.raises(Problem, match=r"could run code.*torch_loads"):
            load_arrays("pth", data)
    assert not (tmp_path / "ran").exists()


LATENTS = [
    ("latent.npy", lambda: npy(LATENT), "latent.npy"),
    ("npz", lambda: npz(latents=LATENT, latents_flipped=LATENT, original_size=[48, 80]), "npz.latents"),
    ("sdxl.npz", lambda: npz(True, latents_6x10=LATENT, latents_flipped_6x10=LATENT), "sdxl.npz.latents"),
    ("safetensors", lambda: safetensors(z=torch.tensor(LATENT).bfloat16(), text=torch.zeros(7, 9)), "safetensors.z"),
    ("pth", lambda: pth(torch.nn.Parameter(torch.tensor(LATENT))), "pth"),
    ("pth", lambda: pth({"z": {"mean": torch.tensor(LATENT)}, "caption": "x"}), "pth.z.mean"),
]


@pytest.mark.parametrize(("name", "data", "size"), LATENTS)
def test_axes_map_an_array_to_a_shape(name, data, size):
    sample = {name: data(), "text.npy": npy(np.zeros((7, 9))), "jpg": encode(noise(8, 8))}
    for each in (sample, decoded(sample)):
        assert Measure(size, "picture", axes="CHW")(each) == Measure(axes="CHW")(each) == Shape(6, 10)
        assert Measure(size, axes="TWH")(each) == Shape(10, 6, 4)
        with pytest.raises(Problem, match=r"4 axes 'CTHW'.*\(4, 6, 10\).*correct axes="):
            Measure(size, axes="CTHW")(each)


@pytest.mark.parametrize(
    ("sample", "size", "message"),
    [
        ({"a.npy": LATENT, "b.npy": LATENT[:, :3]}, None, r"several arrays.*\(4, 3, 10\).*size='a.npy'"),
        ({"npz": npz(z=LATENT)}, "npz.latents", r"no array 'npz.latents', only \['npz.z'\]"),
        ({"npz": npz(latents_6x10=LATENT, latents_3x5=LATENT)}, "npz.latents", "several resolutions.*latents_3x5"),
        ({"npz": npz(z=LATENT)[:-30]}, "npz.z", r"damaged \.npz file"),
        ({"pth": b"<html>"}, None, "web page"),
        ({"safetensors": b"\xff" * 30}, None, "cut short"),
        ({"npy.gz": gzip.compress(npy(LATENT))[:-20]}, None, "cut short"),
        ({"txt": b"x"}, None, "no array"),
    ],
    ids=lambda _: "",
)
def test_what_has_no_one_shape_is_explained(sample, size, message):
    with pytest.raises(Problem, match=message):
        Measure(size, axes="CHW")(sample)


@pytest.mark.parametrize("axes", ["", "C", "chw", "CHH", "BCHW", 3])
def test_bad_axes_are_refused(axes):
    with pytest.raises(ValueError, match="axes must have a letter"):
        Measure(axes=axes)


def test_a_gzip_bomb_is_refused():
    ws.set_limits(member_bytes=1000)
    with pytest.raises(Problem, match="member_bytes"):
        load_arrays("npy.gz", gzip.compress(npy(np.zeros(10_000))))


@pytest.mark.parametrize("name", ["npy", "npz", "safetensors", "pth"])
def test_a_shape_is_read_without_the_values(name, tmp_path, monkeypatch):
    big = torch.zeros(4, 256, 256)
    data = {"npy": npy, "npz": lambda z: npz(z=z), "safetensors": lambda z: safetensors(z=z), "pth": pth}[name](big)
    (tmp_path / "f").write_bytes(data)
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda handle, size, at: read.append(size) or pread(handle, size, at))
    with open(tmp_path / "f", "rb") as file:
        assert Measure(axes="CHW")({name: FileSlice(file.fileno(), 0, len(data))}) == Shape(256, 256)
    assert 0 < sum(read) < len(data) / 20


@given(
    arrays.arrays(arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_npy_bytes_give_what_numpy_loads(array, fortran):
    data = npy(array.T if fortran else array)
    ours, theirs = npy_view(data), np.load(io.BytesIO(data))
    assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.uint16, torch.bool])
def test_tensors_arrive_as_stored_and_uncopied(dtype):
    tensor = torch.tensor(LATENT).to(dtype)
    as_numpy = tensor.view(torch.int16).numpy().view("V2") if dtype == torch.bfloat16 else tensor.numpy()
    files = {"npy": npy(as_numpy), "npz": npz(z=as_numpy), "safetensors": safetensors(z=tensor), "pth": pth(tensor)}
    for name, data in files.items():
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            loaded = load_arrays(name, data)
        loaded = loaded["z"] if isinstance(loaded, dict) else loaded
        assert loaded.dtype == dtype
        assert torch.equal(loaded, tensor)
        assert name == "safetensors" or 0 < loaded.data_ptr() - np.frombuffer(data, np.uint8).ctypes.data < len(data)


def test_views_and_other_byte_orders_load_right():
    view = torch.tensor(LATENT)[1:, ::2].transpose(0, 2)
    assert torch.equal(load_arrays("pth", pth({"z": [view]}))["z"][0], view)
    assert load_arrays("npy", npy(np.arange(3, dtype=">i4"))).tolist() == [0, 1, 2]
    assert load_arrays("npz", npz(True, z=LATENT, name="x"))["z"].tolist() == LATENT.tolist()


def test_damaged_values_are_found():
    with pytest.raises(Problem, match="cut short"):
        load_arrays("npy", npy(LATENT)[:-1])
    with pytest.raises(Problem, match="cut short"):
        load_arrays("safetensors", safetensors(z=torch.tensor(LATENT))[:-1])
    data = npz(z=LATENT)
    check_arrays("npz", data)
    with pytest.raises(Problem, match="damaged array"):
        check_arrays("npz", data[:300] + b"\xff" + data[301:])


@pytest.mark.parametrize("buckets", [ws.LengthBuckets(), ws.ExactBuckets("T")], ids=["lengths", "exact"])
def test_a_planned_pickle_asks_for_a_size_and_works_with_one(buckets, tmp_path):
    samples = [{"pyd": pickle.dumps(np.arange(n)), "json": b'{"n": %d}' % n} for n in (3, 5)]
    shards = ws.IndexedShards(write_samples(tmp_path, samples)).decode(wds.handle_extension("pyd", pickle.loads))
    with pytest.raises(ws.SampleError, match=r"0000 .*'pyd'.* pickle.*size="):
        list(shards.compose(ws.bucket_batched(buckets, batch_size=1)))
    batches = shards.compose(ws.bucket_batched(buckets, batch_size=1, size="json.n"))
    assert sorted((b["__shape__"].length, b["pyd"].tolist()) for b in batches) == [(n, [[*range(n)]]) for n in (3, 5)]


@pytest.mark.parametrize("oddity", ["none", "comment", "prefix", "accent", "zip64"])
def test_any_zip_gives_the_arrays_that_numpy_finds(oddity, monkeypatch):
    if oddity == "zip64":
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    named = {"größe" if oddity == "accent" else "size": np.arange(3), "latents": LATENT}
    out = io.BytesIO(npz(**named))
    if oddity == "comment":
        with zipfile.ZipFile(out, "a") as archive:
            archive.comment = b"made by a script"
    loaded = load_arrays("npz", b"prefix" * (oddity == "prefix") + out.getvalue())
    assert {name: array.tolist() for name, array in loaded.items()} == {n: a.tolist() for n, a in named.items()}


def test_any_stored_field_is_checked_without_asking_its_kind():
    damaged = {
        "npy": npy(LATENT)[:-1],
        "json": b"{",
        "wav": b"RIFF",
        "jpg": b"\xff\xd8\xff",
        "pt": pth(torch.ones(9))[:99],
    }
    for name, data in damaged.items():
        with pytest.raises(Problem):
            kinds.check(name, data)
    for name, data in {"pkl": b"never opened", "pth": pth({"x": np.ones(2)}), "bin": b"\0", "json": b"[1]"}.items():
        assert kinds.check(name, data) is None
    assert kinds.contents("ids", b"[1, 2]") == [1, 2] and kinds.contents("x", npy(LATENT)).shape == LATENT.shape
