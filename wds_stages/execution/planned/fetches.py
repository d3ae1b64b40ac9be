"""Turns a rank's samples on remote shards into few, long byte ranges."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...catalog.reader import Reader
from ...core.shape import Array
from ...plans.share import Share
from ...storage.tar import BLOCK

_LONGEST = 32 << 20
# Neighbours are fetched together if they are needed within this many bytes of reading, which bounds how
# long a range waits on disk.
_SPAN = 2 << 30
# Each gap that is fetched saves a request. The narrowest are, up to this share of the bytes needed; one as
# small as a few headers always is.
_WASTE = 0.27
_FREE_GAP, _WIDEST_GAP = 8 << 10, 2 << 20


@dataclass
class Fetches:
    """The ranges are in the order they are first needed."""

    range_of: Array  # for each sample of the share; -1 if it is read from a local file
    ranges: Array  # rows of: shard, start, stop, first batch that needs it, last batch
    read_before: Array  # for each batch, the bytes of the samples before it


def plan_fetches(share: Share, reader: Reader) -> Fetches | None:
    shards, positions = reader.locate(share.indices)
    by_ranges, touched = np.zeros(len(reader.shards.counts), bool), np.flatnonzero(np.bincount(shards))
    by_ranges[touched] = [reader.shards.entry(shard).by_ranges for shard in touched.tolist()]
    remote = np.flatnonzero(by_ranges[shards])
    if not remote.size:
        return None
    starts, stops = np.zeros((2, len(shards)), np.int64)
    remote = remote[np.argsort(shards[remote], kind="stable")]
    for items in np.split(remote, np.flatnonzero(np.diff(shards[remote])) + 1):
        arrays = reader.shard(int(shards[items[0]])).index.arrays
        offsets, firsts = arrays["offsets"], arrays["bounds"][:-1]
        starts[items] = np.minimum.reduceat(offsets, firsts)[positions[items]] - BLOCK
        stops[items] = np.maximum.reduceat(offsets + arrays["sizes"], firsts)[positions[items]]
    # Where a sample's fields lie far apart, its range is long, but its neighbours share it.
    sizes = np.minimum(stops - starts, _LONGEST)
    when = np.concatenate([[0], np.cumsum(sizes)])

    # Within each block of a shard, the samples needed at about one time form a visit.
    block = np.zeros(len(shards), np.int64)
    block[remote] = np.unique((shards[remote] << 32) + starts[remote] // _LONGEST, return_inverse=True)[1]
    usual = np.bincount(block[remote], when[remote]) / np.bincount(block[remote])
    visit = np.rint((when[:-1] - usual[block]) / _SPAN).astype(np.int64)
    items = remote[np.lexsort((starts[remote], visit[remote], block[remote]))]
    gaps = starts[items[1:]] - stops[items[:-1]]
    gaps[gaps <= _FREE_GAP] = 0
    apart = (np.diff(block[items]) != 0) | (np.diff(visit[items]) != 0) | (gaps > _WIDEST_GAP)
    narrowest = np.flatnonzero(~apart)[np.argsort(gaps[~apart], kind="stable")]
    apart[narrowest] = np.cumsum(gaps[narrowest]) > _WASTE * when[-1]
    heads = np.flatnonzero(np.concatenate([[True], apart]))

    batches = share.bounds.searchsorted(items, "right") - 1
    ranges = np.stack(
        [
            shards[items[heads]],
            starts[items[heads]],
            np.maximum.reduceat(stops[items], heads),
            np.minimum.reduceat(batches, heads),
            np.maximum.reduceat(batches, heads),
        ],
        axis=1,
    )
    order = np.argsort(ranges[:, 3], kind="stable")
    range_of = np.full(len(shards), -1, np.int64)
    range_of[items] = np.argsort(order).repeat(np.diff(heads, append=len(items)))
    return Fetches(range_of, ranges[order], when[share.bounds])
