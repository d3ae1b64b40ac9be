"""How the ranks of one run of a `Writer` agree on the shards that were finished before it began.

A rank that starts late finds shards that the others have just written. If it planned without those samples, the
ranks would split different sets, and write some samples twice. So the first rank to come lists the shards, and the
others take its list: from the process group's store, or where there is no group from a hidden file.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..execution.planned.agreement import group_store
from ..execution.ranks import has_group
from ..execution.stock import calling_place
from ..storage.files import digest, hidden_beside, locked, written_whole
from .pattern import Pattern
from .tars import remove_left_overs

# How long a new run waits for the last ranks of the one before it.
PATIENCE_SECONDS = 10.0


class Run:
    """One rank's part in a run. It holds a lock while it lasts, which shows other runs that it is alive."""

    def __init__(self, pattern: Pattern, rank: int, world_size: int) -> None:
        self._pattern, self.rank, self.world_size = pattern, rank, world_size
        self._record, self._id = hidden_beside(pattern.path, "run"), None
        self._locks = contextlib.ExitStack()
        pattern.folder.mkdir(parents=True, exist_ok=True)
        self.earlier = self._join_group() if world_size > 1 and has_group() else self._join_by_file()

    def check(self) -> None:
        """Locks may not reach across machines, so a rank also looks for a later run before it adds a shard."""
        if self._id and (self._read() or {}).get("id") != self._id:
            raise FileExistsError(
                f"another run has begun to write {self._pattern.path}, and would write the same samples; stop both, "
                "and start all ranks again"
            )

    def leave(self, *, finished: bool) -> None:
        with self._locks, locked(self._record):
            if finished and (record := self._read()) and record["id"] == self._id:
                record["finished"].append(self.rank)
                if len(record["finished"]) == self.world_size:
                    self._record.unlink()
                else:
                    self._write(record)

    def _join_group(self) -> list[str]:
        """Calls are paired by their place in the program, so one rank may look at what remains by itself."""
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        store, name = group_store(), f"wds-stages/{restart}/writer/{digest(self._pattern.path.name)}/{calling_place()}"
        name += f"/{store.add(f'{name}/calls/{dist.get_rank()}', 1)}"
        if store.add(f"{name}/came", 1) == 1:
            try:
                with self._alone():
                    self._record.unlink(missing_ok=True)
                    store.set(name, json.dumps({"earlier": self._begin()}))
            except BaseException as error:
                store.set(name, json.dumps({"error": str(error)}))
                raise
        if "error" in (agreed := json.loads(store.get(name))):
            raise RuntimeError(f"the Writer failed on another rank: {agreed['error']}")
        self._hold(dist.get_rank())
        return list(agreed["earlier"])

    def _join_by_file(self) -> list[str]:
        with self._alone(unless_open=True) as record:
            record = record or {
                "id": uuid.uuid4().hex,
                "world_size": self.world_size,
                "earlier": self._begin(),
                "joined": [],
                "finished": [],
            }
            record["joined"].append(self.rank)
            self._hold(self.rank)
            self._write(record)
        self._id = record["id"]
        return list(record["earlier"])

    @contextlib.contextmanager
    def _alone(self, *, unless_open: bool = False) -> Iterator[dict[str, Any] | None]:
        """Waits until no rank is writing, or gives the record of a run that is still open to this rank."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            with locked(self._record):
                record, alive = self._read(), self._alive()
                if (
                    unless_open
                    and record
                    and record["world_size"] == self.world_size
                    and self.rank not in record["joined"]
                    and (alive or len(record["joined"]) == len(record["finished"]))
                ):
                    yield record
                    return
                if not alive:
                    yield None
                    return
            if time.monotonic() > deadline:
                raise FileExistsError(
                    f"rank {alive[0]} of another run is still writing {self._pattern.path}; wait for it or stop it, "
                    "and start all ranks again. Ranks of one run need a process group, or rank= and world_size="
                )
            time.sleep(0.05)

    def _begin(self) -> list[str]:
        remove_left_overs(self._pattern)
        return self._pattern.existing()

    def _alive(self) -> list[int]:
        alive = []
        for name in os.listdir(self._pattern.folder):
            if found := re.fullmatch(re.escape(f".{self._pattern.path.name}.") + r"(\d+)\.lock", name):
                with locked(self._of_rank(int(found[1])), wait=False) as free:
                    alive += [] if free else [int(found[1])]
        return alive

    def _hold(self, rank: int) -> None:
        self._locks.enter_context(locked(self._of_rank(rank)))

    def _of_rank(self, rank: int) -> Path:
        return Path(f"{self._pattern.path}.{rank}")

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._record.read_bytes()))
        except (FileNotFoundError, ValueError):  # a machine that lost power may leave it empty
            return None

    def _write(self, record: dict[str, Any]) -> None:
        with written_whole(self._record) as file:
            file.write(json.dumps(record).encode())
