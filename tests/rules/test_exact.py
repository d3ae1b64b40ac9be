import warnings

import numpy as np
import pytest
import torch

import wds_stages as ws
from tests.helpers import Collect, encode, noise, npy, read_streamed, write_samples
from wds_stages import ExactBuckets, Shape, Sizes
from wds_stages.cli.main import main

SIDES = [(6, 10), (8, 8), (10, 6)]
both_ways = pytest.mark.parametrize("source", [ws.IndexedShards, read_streamed], ids=["planned", "streamed"])


def latent(row, dtype, *lead):
    return torch.randn(*lead or [4], *SIDES[row % 3], generator=torch.Generator().manual_seed(row)).to(dtype)


def written(tmp_path, samples):
    return ws.write_shards(samples, tmp_path / "s-%d.tar", max_count=8).shards


def inside(value, path):
    return value[path] if path in value else inside(value[path.rpartition(".")[0]], path.rpartition(".")[2])


@both_ways
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        ("latent.npy", torch.float16),
        ("npz.latents", torch.float16),
        ("safetensors.latents", torch.bfloat16),
        ("pth", torch.bfloat16),
        ("pth.latents", torch.float32),
    ],
)
def test_latents_arrive_as_stored_beside_padded_text(tmp_path, source, size, dtype):
    def sample(row):
        value, field = latent(row, dtype), size.removesuffix(".latents")
        text = torch.full((1 + row % 5, 3), row).bfloat16()
        return {field: value if field == size else {"latents": value, "n": torch.ones(2)}, "text.pth": text}

    pad = ws.dict_collate_and_pad("text.pth")
    stage = ws.bucket_batched(ExactBuckets(), budget=3 * 64, size=size, collate=pad)
    seen = []
    for batch in source(written(tmp_path, map(sample, range(14)))).compose(stage):
        seen += (rows := [int(key) for key in batch["__key__"]])
        assert len(rows) <= 3 and batch["__shape__"] == Shape(*SIDES[rows[0] % 3])
        torch.testing.assert_close(inside(batch, size), torch.stack([latent(r, dtype) for r in rows]), rtol=0, atol=0)
        assert batch["text.pth"].dtype == torch.bfloat16
        assert batch["text.pth_mask"].sum(1).tolist() == [1 + row % 5 for row in rows]
        assert batch["text.pth"].sum((1, 2)).tolist() == [3 * row * (1 + row % 5) for row in rows]
    assert sorted(seen) == list(range(14))


@both_ways
@pytest.mark.parametrize(
    ("axes", "stored", "shape"),
    [
        ("CTHW", (16, 3, 6, 10), Shape(6, 10, 3)),
        ("THWC", (3, 6, 10, 16), Shape(6, 10, 3)),
        ("CT", (80, 7), Shape(length=7)),
    ],
)
def test_the_budget_counts_the_named_axes(tmp_path, source, axes, stored, shape):
    samples = [{"npy": np.zeros(stored, np.float16), "pooled.npy": np.zeros(5)}] * 5
    stage = ws.bucket_batched(ExactBuckets(axes), budget=2 * np.prod(shape) + 1)
    batches = list(source(written(tmp_path, samples)).compose(stage))
    assert sorted(batch["npy"].shape for batch in batches) == [(1, *stored), (2, *stored), (2, *stored)]
    assert {batch["__shape__"] for batch in batches} == {shape}


@both_ways
def test_an_array_with_other_axes_is_named_with_its_shape(tmp_path, source):
    urls = written(tmp_path, [{"npy": np.zeros((4, 6, 6))}, {"npy": np.zeros((1, 4, 48, 80))}])
    with pytest.raises(ws.SampleError, match=r"000000001 .*\(1, 4, 48, 80\)"):
        list(source(urls).compose(ws.bucket_batched(ExactBuckets(), batch_size=2)))


@both_ways
@pytest.mark.parametrize("field", ["npy", "npz"])
def test_arrays_of_one_size_that_cannot_stack_are_named(tmp_path, source, field):
    arrays = [np.zeros((channels, 6, 6)) for channels in (4, 16)]
    urls = written(tmp_path, [{field: array if field == "npy" else {"latents": array}} for array in arrays])
    with pytest.raises(ValueError, match=r"\(16, 6, 6\) of sample 000000001 .*cannot be stacked"):
        list(source(urls).compose(ws.bucket_batched(ExactBuckets(), batch_size=2)))
    (batch,) = source(urls).compose(ws.bucket_batched(ExactBuckets(), batch_size=2, collate=list))
    assert len(batch) == 2


def test_other_arrays_may_stay_a_list():
    samples = [{"latent": np.zeros((4, 6, 6)), "masks": np.zeros((count, 6, 6))} for count in (1, 2)]
    (batch,) = ws.bucket_batched(ExactBuckets(), batch_size=2)(samples)
    assert batch["latent"].shape == (2, 4, 6, 6) and [len(masks) for masks in batch["masks"]] == [1, 2]


@both_ways
def test_a_cut_array_goes_to_the_handler(tmp_path, source):
    whole = npy(np.ones((4, 6, 6)))
    urls = write_samples(tmp_path, [{"npy": whole}, {"npy": whole[:-8]}])
    (batch,) = source(urls).compose(ws.bucket_batched(ExactBuckets(), batch_size=2, handler=(errors := Collect())))
    assert batch["__real__"].sum() == 1 and [error.key for error in errors] == ["0001"]


def test_bfloat16_comes_from_a_worker_as_stored(tmp_path):
    shards = ws.IndexedShards(written(tmp_path, [{"pth": latent(0, torch.bfloat16)}] * 2))
    (batch,) = ws.WebLoader(shards.compose(ws.bucket_batched(ExactBuckets(), batch_size=2)), num_workers=1)
    torch.testing.assert_close(batch["pth"], torch.stack([latent(0, torch.bfloat16)] * 2), rtol=0, atol=0)


@both_ways
def test_a_transform_may_not_enlarge_arrays_past_the_budget(tmp_path, source):
    def batches(change, **options):
        stage = ws.bucket_batched(ExactBuckets(), transform=lambda sample, *_: change(sample["npy"]), **options)
        return [tuple(batch["x"].shape) for batch in source(urls).compose(stage)]

    def doubled(array):
        return {"x": array.repeat(1, 2, 2)}

    urls = written(tmp_path, [{"npy": np.zeros((4, 6, 10))}] * 4)
    with pytest.raises(ws.SampleError, match=r"00000000\d .*grew from 6.10 to 12.20 .*budget"):
        batches(doubled, budget=256)
    assert batches(doubled, budget=256, size=lambda sample: (12, 20)) == [(1, 4, 12, 20)] * 4
    assert batches(doubled, batch_size=4) == batches(doubled, batch_size=4, budget=960) == [(4, 4, 12, 20)]
    assert batches(lambda array: {"x": array[:, :3]}, budget=256) == [(4, 4, 3, 10)]
    assert batches(lambda array: {"x": array.flatten(1)}, budget=256) == [(4, 4, 60)]


def test_a_transform_is_given_tensors_of_its_own():
    def double(sample, shape, rng):
        return (sample[0].mul_(2),)

    stage = ws.bucket_batched(ExactBuckets("HW"), batch_size=2, transform=double)
    ((batch,),) = stage([(npy(np.ones((2, 3))),)] * 2)
    assert batch.tolist() == [[[2] * 3] * 2] * 2


@pytest.mark.parametrize("decode", [False, True], ids=["stored", "decoded"])
@pytest.mark.parametrize("field", ["npz", "sdxl.npz"], ids=["older", "newer"])
def test_kohyas_caches_are_read_as_they_are(tmp_path, field, decode, capsys):
    (tmp_path / "in").mkdir()
    for row in range(6):
        (height, width), value = SIDES[row % 3], latent(row, torch.float32).numpy()
        arrays = {"latents": value, "latents_flipped": value[..., ::-1], "original_size": np.array([row, 1])}
        name, suffix = ".npz", ""
        if field != "npz":
            name, suffix = f"_{width * 8:04d}x{height * 8:04d}_sdxl.npz", f"_{height}x{width}"
        (tmp_path / f"in/{row}.png").write_bytes(encode(noise(height * 8, width * 8), "PNG"))
        np.savez(tmp_path / f"in/{row}{name}", **{key + suffix: array for key, array in arrays.items()})
    ws.write_shards(tmp_path / "in", tmp_path / "out/%d.tar", max_count=6)
    shards = ws.IndexedShards(tmp_path / "out")
    stage = ws.bucket_batched(ExactBuckets(), batch_size=2, size=f"{field}.latents")
    batches = [batch[field] for batch in (shards.decode() if decode else shards).compose(stage)]
    assert len(batches) == 3
    for cache in batches:
        expected = torch.stack([latent(row, torch.float32) for row in cache["original_size"][:, 0].tolist()])
        assert torch.equal(cache["latents"], expected) and torch.equal(cache["latents_flipped"], expected.flip(-1))
    assert main(["plan", str(tmp_path / "out"), "--buckets", "exact", "--size", f"{field}.latents"]) == 0
    assert "6x10" in capsys.readouterr().out


def test_rare_shapes_are_costed_and_a_cure_is_named():
    rare = Sizes(np.r_[[64] * 64, 100 + np.arange(48)], np.full(112, 64))
    stage = ws.bucket_batched(ExactBuckets(), batch_size=8)
    with pytest.warns(UserWarning, match=r"48 of 49 shapes .* 43% of the samples.* 28 steps where 7 would do.*AspectB"):
        assert len(ws.plan_epoch(rare, stage, world_size=2)) == 28
    assert "too rare" in ws.plan_report(rare, stage, world_size=2).advice[0]
    with pytest.warns(UserWarning, match=r"48 of 49 shapes .*AspectB"):
        list(stage({"x": np.zeros((1, *rare[row].hw))} for row in range(112)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ws.plan_epoch(Sizes([64] * 640 + [72], [64] * 641), stage, world_size=2)


@pytest.mark.parametrize("axes", ["chw", "CHH", "C", "CH", "NCHW", None])
def test_bad_axes(axes):
    with pytest.raises(ValueError, match="CTHW"):
        ExactBuckets(axes)
