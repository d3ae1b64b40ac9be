"""Where streamed samples wait for their batch."""

from __future__ import annotations

import bisect
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.cost import Capacity
from ..core.errors import Problem
from ..core.shape import Shape


class StreamPlace(NamedTuple):
    """One worker's place. Workers answer in turn, so its k-th batch is the global step `first_step + k × workers`."""

    rng: np.random.Generator
    most_bytes: int
    first_step: int = 0
    workers: int = 1
    ranks: int = 1  # of the job


class Ready(NamedTuple):
    """A batch that leaves a grouping. `capacity` is above its count when it is short."""

    items: list[Any]
    shape: Shape
    capacity: int
    unseen: bool = False  # no earlier batch came from its bucket
    labels: dict[str, Any] | None = None
    # Where a batch is rows of samples: the row of each place up to `capacity`, and each item's own shape.
    rows: list[int] | None = None
    shapes: list[Shape] | None = None


class Grouping(ABC):
    """`add` each sample and take what is `due`; `flush` to empty it, after which it can be used again."""

    # Its batches are numbered, so where the data starts again it goes on, with the samples that it holds.
    keeps_step = False

    @abstractmethod
    def add(self, item: Any, size: Shape, weight: int) -> None:
        """Takes a sample that holds `weight` bytes. Raises a Problem if it fits no batch."""

    @abstractmethod
    def due(self) -> Iterator[Ready]: ...

    @abstractmethod
    def flush(self) -> Iterator[Ready]: ...

    @abstractmethod
    def owed(self) -> int:
        """The batches to keep room for in a pass that is about to be cut, so that what waits is not lost.

        That is as many as `flush` would give. Fewer will do where those that are then left out at random are a fair
        part of the data.
        """

    def flush_full(self) -> tuple[list[Ready], list[Ready]]:
        """`flush` under remainder="drop": the batches to emit, and those to drop."""
        batches = list(self.flush())
        return [b for b in batches if len(b.items) >= b.capacity], [b for b in batches if len(b.items) < b.capacity]

    def emitted(self) -> None:  # noqa: B027
        """The last Ready became a batch, as it does unless all its samples fail."""


# A sample waits at most this many arrivals, or this many of its own batches, whichever is more; and never
# while more than this many buffers' worth of bytes go by.
_WAIT_SAMPLES, _WAIT_BATCHES, _WAIT_BUFFERS = 10_000, 100, 16
# Lengths are sorted within this many batches' worth of samples. More would save next to no padding.
_SORTED_BATCHES = 200

# Gives a size's bucket, its own shape, and the count of a full batch of those.
QueueFor = Callable[[Shape], tuple[Shape, Shape, int]]


class Waiting(NamedTuple):
    length: float
    number: int  # in order of arrival
    item: Any
    weight: int
    flowed: int  # the bytes that arrived before it
    capacity: int  # of a batch in which this is the longest


class Buffer(Grouping):
    """Counts the bytes that wait."""

    def __init__(self, capacity: Capacity, most_bytes: int) -> None:
        self.capacity, self.most_bytes = capacity, most_bytes
        self.bytes = self.arrived = self.flowed = 0

    def _admit(self, item: Any, shape: Shape, capacity: int, weight: int) -> Waiting:
        if not capacity:
            raise Problem(self.capacity.over_budget(shape))
        waiting = Waiting(shape.length, self.arrived, item, weight, self.flowed, capacity)
        self.arrived += 1
        self.bytes += waiting.weight
        self.flowed += waiting.weight
        return waiting

    def _release(self, batch: list[Waiting], like: Shape) -> Ready:
        self.bytes -= sum(waiting.weight for waiting in batch)
        shape = like._replace(length=max(waiting.length for waiting in batch))
        return Ready([waiting.item for waiting in batch], shape, min(waiting.capacity for waiting in batch))


class Queues(Buffer):
    """One queue a bucket."""

    def __init__(self, capacity: Capacity, most_bytes: int, queue_for: QueueFor) -> None:
        super().__init__(capacity, most_bytes)
        self._queue_for = queue_for
        self._queues: dict[Shape, list[Waiting]] = {}
        self._room: dict[Shape, int] = {}  # the size of a full batch of what each queue holds
        self._served: set[Shape] = set()
        self._latest = Shape()
        self._deadline = 0  # no sample has waited through too many bytes until `flowed` passes this

    def add(self, item: Any, size: Shape, weight: int) -> None:
        bucket, shape, count = self._queue_for(size)
        waiting = self._admit(item, shape, count, weight)
        self._queues.setdefault(bucket, []).append(waiting)
        self._room[bucket] = min(count, self._room.get(bucket, count))
        self._latest = bucket

    def due(self) -> Iterator[Ready]:
        while self._latest in self._queues and len(self._queues[self._latest]) >= self._room[self._latest]:
            yield self._take(self._latest)
        while self.bytes > self.most_bytes:
            yield self._take(max(self._queues, key=lambda bucket: len(self._queues[bucket]) / self._room[bucket]))
        if self.arrived % 64 == 0 or self.flowed > self._deadline:
            yield from self._overdue()

    def flush(self) -> Iterator[Ready]:
        while self._queues:
            yield self._take(next(iter(self._queues)))

    def owed(self) -> int:
        # Data with just one bucket has no share to lose, and keeps its batches full.
        return 0 if len(self._served) == 1 and self._served >= self._queues.keys() else len(self._queues)

    def _overdue(self) -> Iterator[Ready]:
        most_flow = _WAIT_BUFFERS * self.most_bytes
        for bucket, queue in list(self._queues.items()):
            oldest, patience = queue[0], max(_WAIT_SAMPLES, _WAIT_BATCHES * self._room[bucket])
            if self.arrived - oldest.number > patience or self.flowed - oldest.flowed > most_flow:
                yield self._take(bucket)
        self._deadline = most_flow + min((queue[0].flowed for queue in self._queues.values()), default=self.flowed)

    def _take(self, bucket: Shape) -> Ready:
        """The longest run from the front of a queue that fits in a batch."""
        queue = self._queues.pop(bucket)
        del self._room[bucket]
        unseen = bucket not in self._served
        self._served.add(bucket)
        rooms = itertools.accumulate((waiting.capacity for waiting in queue), min)
        count = sum(place < room for place, room in enumerate(rooms))
        if count == len(queue):
            return self._release(queue, bucket)._replace(unseen=unseen)
        # A longer sample has lowered the batch size; those before it make a batch that is full enough.
        count = self.capacity.rounded(count)
        self._queues[bucket] = queue[count:]
        self._room[bucket] = min(waiting.capacity for waiting in queue[count:])
        return self._release(queue[:count], bucket)._replace(capacity=count)


class SortedPool(Buffer):
    """Lengths with no boundaries: the sample that has waited longest leaves with its nearest neighbours."""

    def __init__(self, capacity: Capacity, most_bytes: int, queue_for: QueueFor, rng: np.random.Generator) -> None:
        super().__init__(capacity, most_bytes)
        self._queue_for, self.rng = queue_for, rng
        self._rising: list[Waiting] = []
        self._arrivals: deque[tuple[float, int]] = deque()
        self._batches = 0.0

    def add(self, item: Any, size: Shape, weight: int) -> None:
        _, shape, count = self._queue_for(size)
        waiting = self._admit(item, shape, count, weight)
        bisect.insort(self._rising, waiting)
        self._arrivals.append(waiting[:2])
        self._batches += 1 / waiting.capacity

    def due(self) -> Iterator[Ready]:
        while self._rising and (self.bytes > self.most_bytes or self._batches > _SORTED_BATCHES):
            oldest = self._arrivals.popleft()
            place = bisect.bisect_left(self._rising, oldest)
            if place < len(self._rising) and self._rising[place].number == oldest[1]:
                yield self._take(self._best_stop(place))

    def flush(self) -> Iterator[Ready]:
        batches = []
        while self._rising:
            batches.append(self._take(len(self._rising)))
        return (batches[at] for at in self.rng.permutation(len(batches)))

    def owed(self) -> int:
        return _from_the_top(self._rising)[0]

    def flush_full(self) -> tuple[list[Ready], list[Ready]]:
        """The shortest samples would always be left over, so it drops as few as it can at random."""
        count, lacking = _from_the_top(self._rising)
        if not lacking:
            return list(self.flush()), []
        rising, turns = self._rising, self.rng.permutation(len(self._rising)).tolist()

        def without(dropped: int) -> list[Waiting]:
            return [waiting for waiting, turn in zip(rising, turns) if turn >= dropped]

        dropped = bisect.bisect_left(range(len(rising)), True, key=lambda n: _from_the_top(without(n))[0] < count)
        self._rising, lost = without(dropped), [waiting for waiting, turn in zip(rising, turns) if turn < dropped]
        self._batches -= sum(1 / waiting.capacity for waiting in lost)
        return list(self.flush()), [self._release(lost, Shape())]

    def _best_stop(self, place: int) -> int:
        """The end of the batch around `place` with the least padding, an empty slot counting as padding."""
        start = max(0, place + 1 - self._rising[place].capacity)
        near = self._rising[start : place + self._rising[place].capacity]
        sums = [0, *itertools.accumulate(waiting.length for waiting in near)]

        def filled(top: int) -> float:
            low = max(0, top + 1 - near[top].capacity)
            share = (sums[top + 1] - sums[low]) / (near[top].capacity * near[top].length)
            return -1 if start + low > place else share + (top + 1 - low == near[top].capacity)

        return start + 1 + max(range(place - start, len(near)), key=filled)

    def _take(self, stop: int) -> Ready:
        start = max(0, stop - self._rising[stop - 1].capacity)
        batch = self._rising[start:stop]
        del self._rising[start:stop]
        self._batches -= sum(1 / waiting.capacity for waiting in batch)
        return self._release(batch, Shape())


def _from_the_top(rising: list[Waiting]) -> tuple[int, int]:
    """The batches that these make, taken from the longest down, and the samples that the last of them lacks."""
    count, stop = 0, len(rising)
    while stop > 0:
        count, stop = count + 1, stop - rising[stop - 1].capacity
    return count, -stop


class Sided(Grouping):
    """Cuts each batch of a grouping by length wherever its tallest, widest and longest together would cost too much."""

    def __init__(self, inner: Grouping, room_for: Callable[[Shape], tuple[Shape, int]]) -> None:
        self._inner, self._room_for = inner, room_for

    def add(self, item: Any, size: Shape, weight: int) -> None:
        self._inner.add((item, size), size, weight)

    def due(self) -> Iterator[Ready]:
        return (part for ready in self._inner.due() for part in self._parts(ready))

    def flush(self) -> Iterator[Ready]:
        return (part for ready in self._inner.flush() for part in self._parts(ready))

    def owed(self) -> int:
        return self._inner.owed()

    def flush_full(self) -> tuple[list[Ready], list[Ready]]:
        kept, dropped = self._inner.flush_full()
        return [part for ready in kept for part in self._parts(ready)], dropped

    def _parts(self, ready: Ready) -> Iterator[Ready]:
        items, sizes = zip(*ready.items)
        if all(size.hw == (1, 1) for size in sizes):
            yield ready._replace(items=list(items))
            return
        start, greatest = 0, sizes[0]
        for at, size in enumerate(sizes):
            joined = Shape._make(map(max, greatest, size))
            if self._room_for(joined)[1] <= at - start:
                yield Ready(list(items[start:at]), self._room_for(greatest)[0], at - start)
                start, joined = at, size
            greatest = joined
        shape, count = self._room_for(greatest)
        short = len(items) < ready.capacity
        yield Ready(list(items[start:]), shape, count if short else len(items) - start, ready.unseen)
