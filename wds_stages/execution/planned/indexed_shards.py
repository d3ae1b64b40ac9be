"""The source that makes a stage run planned."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import webdataset as wds

from ...catalog.manifest.places import lone_manifest
from ...catalog.manifest.shards import ManifestShards
from ...catalog.tar.index_store import IndexStore
from ...catalog.tar.listed import ListedShards
from ...catalog.tar.source import AllSamples
from ...core.errors import Handler
from ...plans.population import Shuffle
from ...storage.urls import Urls, expand
from ..launchers import local_rank
from ..ranks import Ranks
from .dataset import PlannedDataset


class IndexedShards(PlannedDataset):
    """Tar shards with an index, built on first use. A stage composed onto them gives exact epochs.

    Each sample comes once an epoch over all ranks, and all ranks take the same number of steps. Only
    `.decode`, `.map`, `.map_dict`, `.rename` and `.to_tuple` may come before the stage. With no stage it
    yields the samples.

    Args:
        urls: paths or URLs: a brace pattern, a list, parts joined by `::`, a glob, a folder or a manifest.
        shuffle: True reads many shards at once, each front to back. "full" is uniform within a block, for disks
            that seek well.
        rank, world_size: the data-parallel ones, where they are not the process group's.
        index_dir: where to keep the indexes, rather than beside the shards or in the user's cache.
        handler: is given the error for a damaged shard, and for bad samples if the stage has no handler.
        storage_options: for fsspec, such as `{"endpoint_url": ...}`.
        block_size: the most samples that are planned at once; by default 3.5 million.
        cache: keeps what is fetched from a server on the local disk, within the limit `cache_bytes`.

        IndexedShards("shards/train-{000000..000127}.tar", seed=0).compose(stage)
    """

    def __init__(
        self,
        urls: Urls,
        *,
        seed: int = 0,
        shuffle: Shuffle = True,
        rank: int | None = None,
        world_size: int | None = None,
        index_dir: str | os.PathLike[str] | None = None,
        handler: Handler = wds.reraise_exception,
        storage_options: Mapping[str, Any] | None = None,
        block_size: int | None = None,
        cache: bool = False,
    ) -> None:
        if isinstance(urls, Mapping):
            raise TypeError(
                "IndexedShards takes no weights, so a dict would lose its values; pass a list of shards, or use "
                "ws.mix({name: ws.IndexedShards(urls), ...}, weights={name: weight, ...})"
            )
        if not isinstance(cache, bool):
            raise TypeError(f"cache must be True or False, not {cache!r}; set WDS_STAGES_CACHE to choose its folder")
        store = IndexStore.at(index_dir, storage_options, cache)
        manifest = lone_manifest(urls := expand(urls, store.options))
        ranks = Ranks(rank, world_size)
        source = AllSamples(
            ManifestShards(manifest, store, handler)
            if manifest
            else ListedShards(urls, store, handler, partial(_is_first, ranks))
        )
        super().__init__(source, seed=seed, shuffle=shuffle, ranks=ranks, handler=handler, block_size=block_size)


def _is_first(ranks: Ranks) -> bool:
    try:
        return ranks.get()[0] == 0
    except RuntimeError:  # indexes may be made before the process group is
        return local_rank() == 0
