import pytest
from torch.utils.data import DataLoader

import wds_stages as ws
from tests.helpers import image_stage
from wds_stages.core.limits import limit


def in_a_worker(name):
    """Of a map-style dataset, which holds nothing of ours."""
    return list(DataLoader([name], None, collate_fn=limit, num_workers=1, multiprocessing_context="forkserver"))


def test_limits_reach_the_workers_of_a_fork_server_that_is_already_running(shards):
    assert in_a_worker("nesting") == [200]
    before = ws.set_limits(nesting=7, image_pixels=100)
    assert in_a_worker("nesting") == [7]
    dataset = ws.IndexedShards(shards).compose(image_stage())
    with pytest.raises(ws.SampleError, match="over the limit of 100;"):
        list(ws.WebLoader(dataset, num_workers=1, multiprocessing_context="forkserver"))
    ws.set_limits(**before)
    assert in_a_worker("nesting") == [200]
