"""One worker's turns of an epoch, stretch after stretch."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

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


class Maker(Protocol):
    parts_above: float  # for `Reader`

    def __call__(self, reader: ShareReader, rows: Sequence[int], first_step: int, /) -> Iterator[Any]:
        """Makes one item for each of some rows of a share, whose first is this global step."""


PLANNING = "wds-stages planning"  # the name of the threads that plan ahead
_WARM_TURNS = 32


def nth_step(turn: int, worker: int, workers: int, *, rotated: bool) -> int:
    """The step of a worker's turn, counted from the start of a pass. Each round of turns has the next steps.

    If `rotated`, workers change places in every round. Else one might get all the costly steps of a schedule's cycle.

    >>> [nth_step(turn, 0, 3, rotated=True) for turn in range(4)]
    [0, 4, 8, 9]
    """
    return turn * workers + (worker + turn * rotated) % workers


def turns(
    first: Prepared,
    prepare: Callable[[Position], Prepared],
    shards: ShardList,
    make: Maker,
    counts: Counts,
    taken: int = 0,
    seed: Callable[[int, int], None] | None = None,
    *,
    rotated: bool = False,
) -> Iterator[tuple[Stretch, Any]]:
    """This worker's turns, less the `taken` that it has made before.

    What plans drop or skip is added to `counts`. `seed` is told the epoch and the step before each turn is made.
    """
    worker, workers = worker_place()
    with contextlib.closing(Reader(shards)) as reader:
        reader.parts_above, current = make.parts_above, _Ahead(lambda: first, reader)
        while True:
            stretch = current.prepared().stretch
            counts.add(Counts(dropped=stretch.dropped, skipped=stretch.skipped))
            before = stretch.done - first.stretch.done
            rows: Sequence[int] = range(taken * workers + worker - before, stretch.steps, workers)
            if rotated:
                steps = (nth_step(turn, worker, workers, rotated=True) - before for turn in itertools.count(taken))
                rows = list(itertools.takewhile(stretch.steps.__gt__, steps))
            taken += len(rows)
            ahead = _Ahead(_bound(prepare, stretch.following or stretch.end), reader, next_epoch=not stretch.following)
            try:
                made = make(current.source(), rows, stretch.global_step) if rows else iter(())
                for at, item in enumerate(_seeded(made, rows, stretch, seed) if seed else made):
                    # Planning must not delay the first batch. The next epoch's matters only where reading is slow.
                    if at and (
                        stretch.following or (len(rows) - at <= 2 * _WARM_TURNS and current.source().reads_ahead)
                    ):
                        ahead.begin(warm=len(rows) - at <= _WARM_TURNS)
                    yield stretch, item
            except BaseException:
                ahead.close()
                raise
            finally:
                current.close()
            if not stretch.following:
                return ahead.close()
            reader.close()  # the next block has other shards, and each open one maps its index
            current = ahead


def _seeded(
    made: Iterator[Any], rows: Sequence[int], stretch: Stretch, seed: Callable[[int, int], None]
) -> Iterator[Any]:
    for row in rows:
        seed(stretch.position.epoch, stretch.done + row)
        yield from itertools.islice(made, 1)


def _bound(prepare: Callable[[Position], Prepared], position: Position) -> Callable[[], Prepared]:
    return lambda: prepare(position)


class _Ahead:
    """A stretch that is planned in a thread while the one before is read."""

    def __init__(self, prepare: Callable[[], Prepared], reader: Reader, *, next_epoch: bool = False) -> None:
        self._prepare, self._reader, self._next_epoch = prepare, reader, next_epoch
        self._thread: threading.Thread | None = None
        self._prepared: Prepared | None = None
        self._source: ShareReader | None = None

    def begin(self, *, warm: bool) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._plan, name=PLANNING, daemon=True)
            self._thread.start()
        elif warm and self._source is None and self._prepared and self._prepared.share is not None:
            self.source().warm(next_epoch=self._next_epoch)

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
        if self._next_epoch and self._thread is not None:
            self._thread.join()  # the next pass would wait for this plan anyway
        if self._source is not None:
            self._source.close(keep=self._next_epoch)

    def _plan(self) -> None:
        # An error comes again when the stretch is reached, in the thread that can raise it.
        with contextlib.suppress(Exception):
            self._prepared = self._prepare()
