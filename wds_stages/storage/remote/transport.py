"""What every kind of server is asked, and which of its failures are worth another try."""

from __future__ import annotations

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias, TypeVar

from ...core.errors import OutageError, ShardError
from ...core.limits import limit
from ...core.naming import shown, without_secrets

T = TypeVar("T")
Write: TypeAlias = Callable[[bytes], object]

CONNECTIONS = 32  # at once, for one rank
BLOCK_BYTES = 4 << 20
PIECE_BYTES = 256 << 10  # a buffer this small is reused, where a large one costs fresh pages each time
FIRST_PAUSE = 0.25
_LONGEST_PAUSE, _LONGEST_ASKED = 60, 600


class Status(NamedTuple):
    size: int | None
    version: str  # "" if the server tells none
    ranges: bool


class Transport(ABC):
    """Each call is one try. It raises FileNotFoundError, PermissionError, one of the errors below, or, for a
    failure that may pass, anything else."""

    @abstractmethod
    def status(self, url: str) -> Status: ...

    @abstractmethod
    def read(self, url: str, start: int, stop: int, version: str, write: Write) -> None:
        """Passes on part of the file, which must still be of this version, if that is not ""."""

    @abstractmethod
    def stream(self, url: str, version: str) -> Generator[bytes, None, None]:
        """All of it, from one request."""

    def confirm(self, url: str, version: str) -> None:  # noqa: B027
        """After the last read, for a server whose reads cannot name a version."""

    def forget(self) -> None:  # noqa: B027
        """Drops what is kept between requests, such as listings, so that a new pass starts afresh."""


class Replaced(Exception):
    """The server has another version of the file."""


class Busy(Exception):
    """The server asks to be left alone for some seconds."""

    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(cause)
        self.seconds = seconds


class GivenUp(Exception):
    """The client has made all the attempts itself."""


class Unwritable(Exception):
    """What arrived could not be written here. Its argument is the error to raise."""


class LockedOut(Exception):
    """Our credentials are missing or have run out, which is so for every shard."""


def pause(failures: int, asked: float = 0) -> None:
    """Waits before the next attempt: twice as long each time, and no less than the server asked."""
    if asked > _LONGEST_ASKED:
        raise LockedOut(f"the server asks for a wait of {asked:,.0f} s")
    grown = min(_LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(failures - 1, 30))
    time.sleep(max(asked, grown * random.SystemRandom().uniform(0.75, 1)))


def retrying(url: str, attempt: Callable[[], T], *, seen: bool = False) -> T:
    """Tries until it works, or fails with the shard's name. `seen` says that we could read this file before."""
    name, attempts = shown(url), limit("request_attempts")
    for done in range(1, attempts + 1):
        try:
            return attempt()
        except (ImportError, MemoryError, ShardError):
            raise
        except Unwritable as error:
            raise error.args[0] from None
        except Exception as error:
            failure = error
        # Nothing is chained to the library's error, whose text may hold the URL's signature.
        cause = without_secrets(f"{type(failure).__name__}: {failure}".replace(url, name))
        if isinstance(failure, Replaced):
            raise ShardError(
                f"shard {name} changed: it was replaced while it was read; start the run again, and write new data "
                "under new names"
            )
        if isinstance(failure, (FileNotFoundError, PermissionError, LockedOut)):
            lost_access = isinstance(failure, LockedOut) or (seen and isinstance(failure, PermissionError))
            raise (OutageError if lost_access else ShardError)(
                f"shard {name} cannot be opened ({cause}); check the URL and your credentials"
            )
        asked = failure.seconds if isinstance(failure, Busy) else 0
        if isinstance(failure, GivenUp) or done == attempts:
            break
        pause(done, min(asked, _LONGEST_ASKED))
    raise OutageError(
        f"shard {name} could not be read in {attempts} attempts ({cause}); check the server and the network, "
        "or wait longer with ws.set_limits(request_attempts=...)"
    )
