"""Errors that name the sample or shard at fault, and the problems that become such errors."""

from __future__ import annotations

import json
import multiprocessing
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from .naming import sample_name, shown

# webdataset's convention: raise, return True to go on, or return False to stop.
Handler: TypeAlias = Callable[[Exception], bool]

SKIP_HINT = "or pass handler=wds.warn_and_continue to skip it"

# A DataLoader passes on only the type of a worker's error and the text of its traceback, and calls the type
# with that text. So in a child process the text ends with the key and the URL, which are then read back.
_TRAILER = "\nIts key and shard: "
_CARRIED = re.compile(_TRAILER + r"(\[.*\])$", re.MULTILINE)


class SampleError(ValueError):
    """One sample cannot be measured, decoded or placed.

    `key` is its `__key__` and `url` its shard, or None where it has none. Both survive a DataLoader's workers.

    >>> error = sample_error("000123", "train-0004.tar", "is empty; remove it")
    >>> error.key, error.url
    ('000123', 'train-0004.tar')
    """

    def __init__(self, *args: Any, key: Any = None, url: Any = None) -> None:
        super().__init__(*args)
        if key is None and args and (carried := _CARRIED.findall(str(args[0]))):
            key, url = json.loads(carried[-1])
        self.key = key
        self.url = None if url is None else shown(str(url))

    def __str__(self) -> str:
        if multiprocessing.parent_process() is None or self.key is self.url is None:
            return super().__str__()
        return super().__str__() + _TRAILER + json.dumps([self.key, self.url], default=str)


class ShardError(ValueError):
    """A shard is missing, damaged or changed. The message names it."""


class OutageError(ShardError):
    """A server or a disk does not answer. The data is not at fault, so no handler is asked to skip it."""


def sample_error(key: Any, url: Any, problem: str, *, unnamed: str = "with no key", hint: bool = True) -> SampleError:
    """`problem` goes on from the sample's name, and ends with a fix: "is empty; remove it".

    `unnamed` stands for a key of None. Pass `hint=False` where no handler could skip the sample.
    """
    message = f"sample {sample_name(unnamed if key is None else key, url)} {problem}"
    return SampleError(f"{message}, {SKIP_HINT}" if hint else message, key=key, url=url)


class SetupError(ValueError):
    """The stage's arguments are at fault, though only a sample shows it."""


# Faults that are not the sample's, which no handler may skip and no index may record.
NOT_THE_SAMPLE = (ImportError, MemoryError, OutageError, SetupError)


class Problem(ValueError):
    """Its message goes on from the sample's name, and ends with a fix."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.text = text

    def __str__(self) -> str:
        return f"the sample {self.text}"


class MissingField(Problem):
    """The sample lacks a field that is needed."""


def explain(error: Exception, failed: str) -> str:
    """Any error, as a Problem's text. `failed` is like "cannot be measured"."""
    if isinstance(error, Problem):
        return error.text
    return f"{failed} ({type(error).__name__}: {error}); fix or remove it"


def unreadable(what: str, head: bytes) -> Problem:
    """For bytes that are not the media their name says."""
    if not head:
        return Problem(f"has an empty {what} (0 bytes); replace or remove it")
    if head.lstrip().startswith(b"<"):
        return Problem(f"has a web page (HTML) in place of its {what}; download it again or remove it")
    return Problem(f"has a damaged {what}, or one of an unknown format, starting {head[:12]!r}; replace it")
