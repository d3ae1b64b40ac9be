"""The private names of other libraries that we use. Those of transformers are in test_huggingface.py."""

import re

import torch

from tests.helpers import ROOT

# Each with the test that fails when it changes.
KNOWN = {
    "_new_shared": "test_untyped_storage_new_shared",
    "_upsample_bicubic2d_aa": "test_aten_upsample_2d_aa",
    "_upsample_bilinear2d_aa": "test_aten_upsample_2d_aa",
    "_get_default_store": "test_torchs_private_get_default_store_is_the_groups_store",
    "_data_fetcher": "test_lightnings_private_data_fetcher",
    "_loaded_checkpoint": "test_a_bare_loader_resumes_with_no_callback",
    "_config": "test_limits_reach_the_workers_of_a_fork_server_that_is_already_running",
    **dict.fromkeys(
        ("_BaseDataLoaderIter", "_dataset", "_num_workers"),
        "test_a_plan_moves_on_and_ranks_agree_though_one_looks_at_batches",
    ),
}


def test_each_one_has_a_test():
    source = "".join(path.read_text() for path in ROOT.glob("wds_stages/**/*.py"))
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert set(
        re.findall(
            r"(?<![\"\w])(?:torch|dist|trainer|dataloader|iterator|current_process\(\))(?:\.\w+)*\.(_[a-zA-Z]\w*)",
            source,
        )
    ) == set(KNOWN)
    assert all(f"def {test}(" in tests for test in KNOWN.values())


def test_untyped_storage_new_shared():
    """The public `share_memory_` would copy a batch's worth of bytes that are not yet written."""
    storage = torch.UntypedStorage._new_shared(24)
    assert storage.is_shared() and storage.nbytes() == 24


def test_aten_upsample_2d_aa():
    """The public `interpolate` takes a size or a scale, and a crop needs both."""
    pixels = torch.arange(3 * 8 * 8, dtype=torch.uint8).view(1, 3, 8, 8)
    for mode in ("bicubic", "bilinear"):
        kernel = getattr(torch.ops.aten, f"_upsample_{mode}2d_aa").default
        whole = torch.nn.functional.interpolate(pixels, (4, 4), mode=mode, antialias=True)
        assert torch.equal(kernel(pixels, [3, 3], False, 0.5, 0.5), whole[..., :3, :3])
