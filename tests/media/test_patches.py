import numpy as np
import pytest
import torch
from PIL import Image

import wds_stages as ws
from tests.helpers import noise, psnr, shared, size_table
from wds_stages.media.collate.packed import PackedRows


def coco_sizes():
    sizes = size_table("image_coco")
    return np.unique(np.stack([sizes.height, sizes.width], 1), axis=0)


@pytest.mark.parametrize("most", [256, 1024])
def test_grids_equal_those_of_siglip2(most):
    theirs = pytest.importorskip("transformers.models.siglip2.image_processing_pil_siglip2")
    sizes = coco_sizes()
    ours = np.stack(ws.PatchGrid(16, max_patches=most).grids(*sizes.T), 1) * 16
    assert ours.tolist() == [list(theirs.get_image_size_for_max_num_patches(*hw, 16, most)) for hw in sizes.tolist()]


@pytest.mark.parametrize(("least", "most"), [(16, 5120), (1, 256), (1024, 2048), (4, 1023)])
def test_grids_equal_those_of_qwen2_vl(least, most):
    theirs = pytest.importorskip("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    sizes, grid = coco_sizes(), ws.PatchGrid(14, max_patches=most, min_patches=least, merge=2, rule="qwen2vl")
    ours = np.stack(grid.grids(*sizes.T), 1) * 14
    assert ours.tolist() == [list(theirs.smart_resize(*hw, 28, least * 196, most * 196)) for hw in sizes.tolist()]


@pytest.mark.parametrize("rule", ["siglip2", "qwen2vl"])
@pytest.mark.parametrize("size", [(1, 1), (3, 90_000), (90_000, 3), (2**30, 1), (481, 639)])
def test_no_grid_is_over_the_limit(rule, size):
    shape = ws.PatchGrid(14, max_patches=66, min_patches=64, merge=2, rule=rule).assign(ws.Shape(*size))
    assert shape.height % 28 == shape.width % 28 == 0
    assert 4 <= shape.length == shape.height * shape.width // 196 <= 66


@pytest.mark.parametrize("form", [Image.fromarray, np.asarray, lambda a: torch.from_numpy(a).permute(2, 0, 1)])
def test_each_patch_holds_the_pixels_at_its_coordinates(form):
    pictures = [noise(8, 12), noise(12, 4, 1), noise(8, 8, 2)]
    samples = [{"image": form(picture), "cls": n} for n, picture in enumerate(pictures)]
    batch = ws.patch_collate(4)(PackedRows([samples[:2], samples[2:]], 10))
    assert (batch["patches"].shape, batch["patches"].dtype) == ((2, 10, 48), torch.uint8)
    assert batch["seq_idx"].tolist() == [[0] * 6 + [1] * 3 + [-1], [2] * 4 + [-1] * 6]
    assert (batch["spatial_shapes"].tolist(), batch["cls"].tolist()) == ([[2, 3], [3, 1], [2, 2]], [0, 1, 2])
    valid = batch["patch_valid"]
    assert valid.equal(batch["seq_idx"] >= 0) and not batch["patches"][~valid].any()
    assert batch["patch_coord"][1, :4].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    for patch, (y, x), number in zip(batch["patches"][valid], batch["patch_coord"][valid] * 4, batch["seq_idx"][valid]):
        assert patch.tolist() == pictures[number][y : y + 4, x : x + 4].ravel().tolist()


@pytest.mark.parametrize(
    ("image", "message"), [(b"jpeg", "fit_image"), (noise(8, 6), "do not divide"), (torch.ones(3, 8, 8), "uint8")]
)
def test_errors_name_the_sample(image, message):
    with pytest.raises(ws.SampleError, match=f"sample k .*{message}"):
        ws.patch_collate(4)([[{"__key__": "k", "image": image}]])


def photos():
    return sorted(shared("data/photos").rglob("*.jpg"))[::60]


def test_photos_give_what_the_processor_of_siglip2_gives():
    theirs = pytest.importorskip("transformers.models.siglip2.image_processing_pil_siglip2")
    options = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.BICUBIC}
    processor = theirs.Siglip2ImageProcessorPil(patch_size=16, max_num_patches=256, **options)
    stage = ws.pack_batched(256, max_samples=1, grid=ws.PatchGrid(16, max_patches=256))
    for path in photos():
        (ours,), expected = stage([{"jpg": path.read_bytes()}]), processor(Image.open(path), return_tensors="pt")
        assert ours["spatial_shapes"].tolist() == expected["spatial_shapes"].tolist()
        assert ours["patch_valid"].equal(expected["pixel_attention_mask"].bool())
        assert psnr(ours["patches"].numpy(), expected["pixel_values"].numpy()) > 30


def test_photos_get_the_grids_of_the_processor_of_qwen2_vl():
    theirs = pytest.importorskip("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    processor = theirs.Qwen2VLImageProcessorPil(size={"shortest_edge": 16 * 196, "longest_edge": 300 * 196})
    stage = ws.pack_batched(300, grid=ws.PatchGrid(14, max_patches=300, min_patches=16, merge=2, rule="qwen2vl"))
    for path in photos():
        (ours,) = stage([{"jpg": path.read_bytes()}])
        assert ours["spatial_shapes"].tolist() == processor(Image.open(path))["image_grid_thw"][:, 1:].tolist()
