"""Files on servers. `RemoteFile` is the way in; a transport speaks to one kind of server."""

from .file import RemoteFile, forget_listings, located
from .systems import file_system, matching, with_start_of
from .transport import CONNECTIONS, retrying

__all__ = [
    "CONNECTIONS",
    "RemoteFile",
    "file_system",
    "forget_listings",
    "located",
    "matching",
    "retrying",
    "with_start_of",
]
