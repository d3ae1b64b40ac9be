"""`Writer`: stores what a model makes of each sample, in shards that join back to the dataset by key."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch

from ..catalog.choose.unwritten import KeySet, fingerprints, unwritten
from ..catalog.values import Text
from ..core.checks import whole
from ..core.errors import sample_error
from ..execution.planned.dataset import PlannedDataset, flattened
from ..execution.planned.indexed_shards import IndexedShards
from ..execution.ranks import Ranks
from ..storage.files import hidden_beside, naming
from .encode import encode_samples
from .pattern import Pattern
from .runs import Run
from .tars import add_sample, end_tar, index_written

Dataset = TypeVar("Dataset", bound=PlannedDataset)


class Writer:
    """Writes a model's results, such as latents or captions, to shards, from any number of ranks.

    Each rank writes its own shards, and a shard appears once it is complete. If the job is killed, start it again on
    any number of ranks: `remaining` gives the samples that no finished shard holds.

    Args:
        max_count, max_bytes: the size of a shard, which is the most work that a killed rank loses.
        rank, world_size: by default those of the dataset given to `remaining`, or else the process's.

        with Writer("emb/%06d.tar") as out:
            for batch in WebLoader(out.remaining(shards).compose(stage)):
                out.write(batch, {"emb.npy": model(batch)})
        shards.join(IndexedShards("emb"))
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_count: int = 10_000,
        max_bytes: int = 1 << 30,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._pattern, self._ranks = Pattern(pattern), Ranks(rank, world_size)
        self._most_count, self._most_bytes = whole("max_count", max_count), whole("max_bytes", max_bytes)
        self._run: Run | None = None
        self._shard: _Shard | None = None
        self._entered = self._looked = False  # the latter: `remaining` was called outside the block

    def __enter__(self) -> Writer:
        if self._looked and self._ranks.get()[1] > 1:
            raise ValueError("call remaining() inside the `with` block, where the ranks agree on what is written")
        self._entered = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        """After an error too, the samples that were written are kept."""
        finished = False
        try:
            with contextlib.suppress(*[OSError] if kind else []):
                self._end_shard()
            finished = kind is None
        finally:
            run, self._run, self._entered = self._run, None, False
            if run:
                run.leave(finished=finished)

    def remaining(self, dataset: Dataset) -> Dataset:
        """The samples of a planned dataset that no finished shard holds. Of a mix, each sample comes once.

        Within the `with` block it is the same on all ranks: it goes by the shards that were there as the run began.
        """
        if not isinstance(dataset := flattened(dataset), PlannedDataset):
            raise TypeError(f"remaining takes ws.IndexedShards or a mix of them, not {type(dataset).__name__}")
        if self._run is None and self._ranks.given is None:
            self._ranks = dataset.ranks
        if self._entered:
            if (own := (self._joined().rank, self._joined().world_size)) != dataset.ranks.get():
                raise ValueError(
                    f"the Writer's rank and world size are {own} and the dataset's {dataset.ranks.get()}; give both "
                    "the same rank= and world_size=, or neither"
                )
            written = self._earlier
        else:
            self._looked, written = (
                True,
                self._keys_of(self._pattern.existing() if self._pattern.folder.is_dir() else []),
            )
        return dataset._over(unwritten(dataset.source, written))

    def write(self, batch: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
        """Writes one sample for each of the batch's, under the same key. Marked repeats are left out.

        `fields` maps a name such as "emb.npy" or "txt" to a tensor, an array or a list with one entry for each sample
        of the batch, repeats included. Each entry is encoded as the name's ending says. A sample with no stage may
        stand in for the batch, and then the values are its own.
        """
        if not self._entered:
            raise ValueError("use the Writer in a `with` block, whose end finishes the last shard")
        run, samples = self._joined(), list(_samples(batch, fields))
        keys, new = [sample["__key__"] for sample in samples], set()
        for key, before in zip(keys, self._earlier.holds(fingerprints(Text.of(keys)))):
            if before or key in self._keys or key in new:
                raise sample_error(key, None, _BEFORE if before else _TWICE, hint=False)
            new.add(key)
        for key, encoded in list(encode_samples(samples)):
            size = sum(map(len, encoded.values()))
            if self._shard and self._shard.size + size > self._most_bytes:
                self._end_shard()
            if self._shard is None:
                self._shard = _Shard(self._pattern.folder / self._pattern.name(self._number))
                self._number += run.world_size
            self._shard.add(str(key), encoded)
            self._keys.add(str(key))
            if self._shard.count == self._most_count:
                self._end_shard()

    def _joined(self) -> Run:
        if self._run is None:
            run = self._run = Run(self._pattern, *self._ranks.get())
            self._earlier, self._keys = self._keys_of(run.earlier), set[str]()
            # Ranks take the numbers in turn, so they need not ask each other for one.
            self._number = max(map(self._pattern.number, run.earlier), default=-1) + 1 + run.rank
        return self._run

    def _keys_of(self, names: list[str]) -> KeySet:
        paths = [str(self._pattern.folder / name) for name in names]
        sources = [IndexedShards(paths, world_size=1).source] if paths else []
        return KeySet(sources, "remove one of those shards, and run the job again")

    def _end_shard(self) -> None:
        shard, self._shard = self._shard, None
        if shard:
            shard.end(self._joined())


_BEFORE = "is already in a finished shard; read the samples from Writer.remaining(dataset), or write elsewhere"
_TWICE = (
    "comes twice, and the output can hold it only once; run one epoch of Writer.remaining(dataset), with a stage "
    "that does not split or copy samples"
)


class _Shard:
    """A tar under a hidden name, until it ends."""

    def __init__(self, path: Path) -> None:
        self._path, self._hidden = path, hidden_beside(path, "partial")
        with naming(self._hidden):
            self._file: BinaryIO = open(self._hidden, "xb")  # noqa: SIM115
        self.count = self.size = 0

    def add(self, key: str, fields: Mapping[str, bytes]) -> None:
        with naming(self._path):
            if self._file.tell() != self.size:  # the last one failed halfway
                self._file.seek(self.size)
            add_sample(self._file, key, fields)
        self.size, self.count = self._file.tell(), self.count + 1

    def end(self, run: Run) -> None:
        try:
            with naming(self._path), self._file as file:
                file.seek(self.size)  # an interrupt may have left part of a sample
                file.truncate()
                end_tar(file)
            run.check()
            if self._path.exists():
                raise FileExistsError(f"{self._path} was written by another process meanwhile; start all ranks again")
            if self.count:
                os.replace(self._hidden, self._path)
                index_written([self._path])
        finally:
            self._hidden.unlink(missing_ok=True)


def _samples(batch: Mapping[str, Any], fields: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if not isinstance(batch, Mapping) or "__key__" not in batch:
        raise TypeError(
            "write needs the batch as the loader gave it, a dict with '__key__'; remove to_tuple, or let your collate "
            "return a dict"
        )
    if not isinstance(fields, Mapping):
        raise TypeError(f"write's second argument is a dict such as {{'emb.npy': tensor}}, not {type(fields).__name__}")
    if isinstance(keys := batch["__key__"], str):
        yield {**fields, "__key__": keys}
        return
    columns = {name: _entries(name, values, len(keys)) for name, values in fields.items()}
    for at, real in enumerate(torch.as_tensor(batch.get("__real__", [True] * len(keys))).tolist()):
        if real:
            yield {**{name: column[at] for name, column in columns.items()}, "__key__": keys[at]}


def _entries(name: str, values: Any, count: int) -> list[Any]:
    """A dict of columns, as for a .json or .safetensors field, gives a dict for each sample."""
    if isinstance(values, Mapping):
        columns = {key: _entries(f"{name}[{key!r}]", column, count) for key, column in values.items()}
        return [{key: column[at] for key, column in columns.items()} for at in range(count)]
    listed = not isinstance(values, (str, bytes)) and hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    if not listed or len(values) != count:
        raise ValueError(
            f"{name} has {f'{len(values)} entries' if listed else 'a single value'}, but the batch has {count} "
            "samples; pass one entry for each sample, repeats included"
        )
    return list(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
