"""Decodes every sample of a set of shards, and compares it with its index."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.errors import NOT_THE_SAMPLE, Problem, ShardError, explain
from ...core.file_slice import read_at
from ...core.process import usable_cpus
from ...core.shape import Shape
from ...media.audio.recording import SLACK_SECONDS
from ...media.audio.transform import longer_than_stated
from ...media.kinds import check
from ...sizing.fields import arrays_of, seconds_of
from ...sizing.measure import Measure
from ...storage.parallel import in_parallel
from ...storage.shard import Shard
from ...storage.shard_cache import open_copy
from ...storage.tar import BLOCK, header_sum
from ...storage.urls import local_path
from ..columns import DEFAULT_COLUMNS, SizeColumn
from .index import ShardIndex, member_sum
from .indexing import Entry
from .reader import load_index

# A few local shards are cut into about so many jobs, so that a single large one keeps all workers busy.
_JOBS, _LEAST_SAMPLES = 256, 16


class Bad(NamedTuple):
    """`problem` goes on from the sample's name."""

    key: str
    shard: str
    problem: str


class Checked(NamedTuple):
    """What one job found. `error` is for a shard that could not be read."""

    samples: int
    bad: list[Bad]
    error: str | None = None


def check_samples(entries: Sequence[Entry], stated: Sequence[Measure], workers: int | None) -> Iterator[Checked]:
    """`stated` are the sizes that the user has named, which every sample must have, and its media must bear out."""
    total = sum(entry.samples for entry in entries)
    jobs = [
        (at, start, min(start + step, entry.samples))
        for at, entry in enumerate(entries)
        for step in [max(_LEAST_SAMPLES, total // _JOBS) if _in_place(entry) else max(1, entry.samples)]
        for start in range(0, entry.samples, step)
    ]

    def job(part: tuple[int, int, int]) -> Checked:
        try:
            return Checked(part[2] - part[1], list(_bad_samples(entries[part[0]], range(*part[1:]), stated)))
        except NOT_THE_SAMPLE:
            raise
        except (ShardError, OSError) as error:
            return Checked(part[2] - part[1], [], str(error))

    local = all(local_path(entry.url) is not None for entry in entries)
    return in_parallel(job, jobs, workers or usable_cpus(), fork=local, doing="decoding samples")


def keys_tell_apart(entries: Sequence[Entry], bad: Sequence[Bad]) -> bool:
    """Whether no other sample has a bad one's key. Some writers count from 0 again in each shard."""
    keys = {each.key for each in bad}
    indexes = map(load_index, entries)
    return sum(index.key(at) in keys for index in indexes for at in range(len(index))) == len(keys)


def _in_place(entry: Entry) -> bool:
    return entry.plain and local_path(entry.url) is not None


def _bad_samples(entry: Entry, positions: range, stated: Sequence[Measure]) -> Iterator[Bad]:
    shard, index = Shard(entry.url, entry.options, entry.stamp["version"]), load_index(entry)
    columns = {measure: SizeColumn.read(index, measure) for measure in DEFAULT_COLUMNS}
    sizes = {measure: column.sizes for measure, column in columns.items()}
    with shard.open_file(1) if _in_place(entry) else open_copy(shard, entry.stamp) as file:
        for position in positions:
            try:
                sample = _read(index, position, file.fileno())
                for name, data in sample.items():
                    check(name, data)
                sample |= {"__key__": index.key(position), "__url__": shard.name}
                # Which fields a sample must have is for `stated` to say: one with no image, or with two, is sound.
                for measure, column in columns.items():
                    if position not in column.problems:
                        _compare(measure(sample), sizes[measure][position])
                for measure in stated:
                    _bear_out(measure, sample)
            except NOT_THE_SAMPLE:
                raise
            except Exception as error:
                yield Bad(index.key(position), shard.name, explain(error, "cannot be decoded"))


def _read(index: ShardIndex, position: int, handle: int) -> dict[str, Any]:
    sample, sums, first = {}, index.arrays.get("sums"), int(index.arrays["bounds"][position])
    for member, (field, offset, size, mark) in enumerate(index.members(position), first):
        sample[field] = data = read_at(handle, size, offset)
        same = len(data) == size and header_sum(os.pread(handle, BLOCK, offset - BLOCK)) == mark
        if not same or (sums is not None and member_sum(data) != sums[member]):
            raise Problem(
                f"has a {field!r} that is not what was indexed; copy the shard again or, if it was meant to change, "
                "remove its index"
            )
    return sample


def _compare(found: Shape, indexed: Shape) -> None:
    if found != indexed:
        raise Problem(f"measures {found}, but its index says {indexed}; remove the shard's index")


def _check_length(stated: float, sample: Mapping[str, Any]) -> None:
    """No unit is coarser than seconds. With no sound, a whole number is a count of the sample's own array."""
    if (actual := seconds_of(sample)) is None and not stated % 1:
        with contextlib.suppress(Problem):
            if not any(stated in shape for shape in arrays_of(sample).values()):
                actual = Measure(measures="length")(sample).length
    if actual is not None and actual > stated + SLACK_SECONDS:
        raise longer_than_stated(actual, Shape(length=stated))


def _bear_out(measure: Measure, sample: Mapping[str, Any]) -> None:
    size = measure(sample)
    if measure.measures == "length" and measure.is_stated(sample):
        _check_length(size.length, sample)
    if isinstance(measure.spec, Mapping) and "height" in measure.spec:
        try:
            shown = Measure(measures="picture")(sample)
        except Problem:
            return  # there is no one image to compare with
        if shown.hw != size.hw:
            raise Problem(
                f"is {shown.height}x{shown.width}, but is said to be {size.height}x{size.width}; correct that"
            )
