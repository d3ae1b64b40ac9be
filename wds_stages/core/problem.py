"""What is wrong with a sample, said by code that does not know its name."""

from __future__ import annotations

from .errors import OutageError

# Faults of the machine rather than the sample, which no handler may skip and no index may record.
NOT_THE_SAMPLE = (ImportError, MemoryError, OutageError)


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
    return f"{failed} ({type(error).__name__}: {error}); mend or remove it"


def unreadable(what: str, head: bytes) -> Problem:
    """For bytes that are not the media their name says."""
    if not head:
        return Problem(f"has an empty {what} (0 bytes); replace or remove it")
    if head.lstrip().startswith(b"<"):
        return Problem(f"has a web page (HTML) in place of its {what}; download it again or remove it")
    return Problem(f"has a damaged {what}, or one of an unknown format, starting {head[:12]!r}; replace it")
