"""The packer against plain best-fit decreasing, written here one sample at a time."""

import bisect
import itertools

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import size_table


def best_fit_decreasing(lengths, capacity, most=None):
    rows, count = [], 0  # each one's room and free slots
    for length in sorted(lengths.tolist(), reverse=True):
        at = bisect.bisect_left(rows, (length,))
        count += at == len(rows)
        room, slots = rows.pop(at) if at < len(rows) else (capacity, most or len(lengths))
        if slots > 1:
            bisect.insort(rows, (room - length, slots - 1))
    return count


def rows_of(plan):
    share = plan.share(0)
    return [rows.tolist() for rows in np.split(share.indices, share.bounds[1:-1])]


def clustered(rng, capacity):
    """Some clusters lie just at a half or a third of the capacity, where a rounded length would cost a row."""
    count = rng.integers(1, 7)
    centres = np.where(rng.random(count) < 0.4, 1 / rng.integers(2, 6, count), rng.random(count) ** 2) * capacity
    spreads = rng.choice([0, 0.0005, 0.005, 0.05], count) * capacity
    which = rng.choice(count, rng.choice([30, 300, 3000]), p=rng.dirichlet(np.ones(count)))
    return rng.normal(centres[which], spreads[which]).round().clip(1, capacity).astype(int)


@pytest.mark.parametrize("seed", range(6))
def test_clustered_lengths_need_no_more_rows_than_best_fit_decreasing(seed):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        capacity, most = int(rng.choice([100, 512, 2997, 4096, 32_768])), [None, None, 3, 8][rng.integers(4)]
        lengths = clustered(rng, capacity)
        stage = ws.pack_batched(capacity, max_samples=most)
        rows = rows_of(ws.plan_epoch(ws.Sizes(length=lengths), stage, epoch=seed))
        assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
        assert all(lengths[row].sum() <= capacity and len(row) <= (most or capacity) for row in rows)
        assert len(rows) <= 1.003 * best_fit_decreasing(lengths, capacity, most)


def test_real_chats_need_fewer_rows_than_in_trl_and_still_change_row_mates():
    lengths = size_table("text_azure_chat").length.astype(int).clip(max=4096)
    first, second = (rows_of(ws.plan_epoch(ws.Sizes(length=lengths), ws.pack_batched(4096), epoch=n)) for n in (0, 1))
    assert best_fit_decreasing(lengths, 4096) == 6418 and len(first) == len(second) < 6435
    before, after = ({*itertools.chain(*(itertools.combinations(sorted(r), 2) for r in e))} for e in (first, second))
    assert len(before & after) < 0.2 * len(before)


def test_a_stream_does_not_use_up_its_short_samples_early():
    lengths = size_table("text_azure_chat").length.astype(int).clip(max=4096)[:1400]
    stage = ws.pack_batched(4096, size="n", collate=len)
    assert sum(stage({"n": length} for length in lengths.tolist())) <= 1.003 * best_fit_decreasing(lengths, 4096)
