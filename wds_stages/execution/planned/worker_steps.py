"""One worker's turns of an epoch, stretch after stretch."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ...catalog.tar.reader import Reader
from ...catalog.tar.shard_list import ShardList
from ...core.process import worker_place
from ...core.run import Counts
from ...plans.course import Stretch
from ...plans.position import Position
from .share_reader import ShareReader
from .shares import Prepared

# What a turn gives when its sample is skipped, or is only there to fill a step.
NOTHING: Any = object()
# Makes one item for each of some rows of a share, whose first is this global step.
Maker: TypeAlias = Callable[[ShareReader, range, int], Iterator[Any]]

PLANNING = "wds-stages planning"  # the name of the threads that plan ahead
_WARM_TURNS = 32


def turns(
    first: Prepared,
    prepare: Callable[[Position], Prepared],
    shards: ShardList,
    make: Maker,
    counts: Counts,
    taken: int = 0,
    seed: Callable[[int, int], None] | None = None,
) -> Iterator[tuple[Stretch, Any]]:
    """Of W workers, number w has every W-th step from w on, less the `taken` that it has made before.

    What plans drop or skip is added to `counts`. `seed` is told the epoch and the step before each turn is made.
    """
    worker, workers = worker_place()
    with contextlib.closing(Reader(shards)) as reader:
        step, current = first.stretch.done + worker + taken * workers, _Ahead(lambda: first, reader)
        while True:
            stretch = current.prepared().stretch
            counts.add(Counts(dropped=stretch.dropped, skipped=stretch.skipped))
            rows = range(step - stretch.done, stretch.steps, workers)
            step += len(rows) * workers
            ahead = _Ahead(_bound(prepare, stretch.following), reader) if stretch.following else None
            try:
                made = make(current.source(), rows, stretch.global_step) if rows else iter(())
                for at, item in enumerate(_seeded(made, rows, stretch, seed) if seed else made):
                    yield stretch, item
                    if ahead:  # only now, so that planning does not delay the first batch
                        ahead.begin(warm=len(rows) - at <= _WARM_TURNS)
            except BaseException:
                if ahead:
                    ahead.close()
                raise
            finally:
                current.close()
            if ahead is None:
                return
            reader.close()  # the next block has other shards, and each open one maps its index
            current = ahead


def _seeded(made: Iterator[Any], rows: range, stretch: Stretch, seed: Callable[[int, int], None]) -> Iterator[Any]:
    for row in rows:
        seed(stretch.position.epoch, stretch.done + row)
        yield from itertools.islice(made, 1)


def _bound(prepare: Callable[[Position], Prepared], position: Position) -> Callable[[], Prepared]:
    return lambda: prepare(position)


class _Ahead:
    """A stretch that is planned in a thread while the one before is read."""

    def __init__(self, prepare: Callable[[], Prepared], reader: Reader) -> None:
        self._prepare, self._reader = prepare, reader
        self._thread: threading.Thread | None = None
        self._prepared: Prepared | None = None
        self._source: ShareReader | None = None

    def begin(self, *, warm: bool) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._plan, name=PLANNING, daemon=True)
            self._thread.start()
        elif warm and self._source is None and self._prepared and self._prepared.share is not None:
            self.source().warm()

    def prepared(self) -> Prepared:
        if self._thread is not None:
            self._thread.join()
        self._prepared = self._prepared or self._prepare()
        return self._prepared

    def source(self) -> ShareReader:
        if self._source is None:
            _, share, folder = self.prepared()
            assert share is not None
            self._source = ShareReader(share, folder, self._reader)
        return self._source

    def close(self) -> None:
        if self._source is not None:
            self._source.close()

    def _plan(self) -> None:
        # An error comes again when the stretch is reached, in the thread that can raise it.
        with contextlib.suppress(Exception):
            self._prepared = self._prepare()
