"""A real mount, through FUSE, that delays each read of a folder's files. It needs Linux, libfuse and mfusepy."""

import contextlib
import multiprocessing
import os
import time
from pathlib import Path

_STATUS = ("st_mode", "st_size", "st_nlink", "st_uid", "st_gid")


def why_not():
    """Why nothing can be mounted here; None if it can."""
    try:
        import mfusepy  # noqa: F401
    except (ImportError, OSError) as error:
        return f"it needs mfusepy and libfuse ({error})"
    return None if os.access("/dev/fuse", os.R_OK | os.W_OK) else "it needs access to /dev/fuse"


def _serve(folder, point, delay, page_cache, reads, sent):
    import mfusepy

    class Delayed(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            status = os.stat(f"{folder}{path}")
            return {name: getattr(status, name) for name in _STATUS} | {"st_mtime": status.st_mtime_ns}

        def readdir(self, path, fh):
            return [".", "..", *os.listdir(f"{folder}{path}")]

        def open(self, path, flags):
            return os.open(f"{folder}{path}", os.O_RDONLY)

        def read(self, path, size, offset, fh):
            time.sleep(delay)
            data = os.pread(fh, size, offset)
            with reads.get_lock():
                reads.value += 1
                sent.value += len(data)
            return data

        def release(self, path, fh):
            os.close(fh)
            return 0

    mfusepy.FUSE(
        Delayed(), str(point), foreground=True, ro=True, **{"kernel_cache" if page_cache else "direct_io": True}
    )


@contextlib.contextmanager
def mounted(folder, delay, page_cache):
    """Gives the folder as seen through a new mount, whose cache is empty; and its counts of reads and of bytes."""
    (point := Path(f"{folder}-mounted")).mkdir(exist_ok=True)
    meters = multiprocessing.Value("q"), multiprocessing.RawValue("q")
    server = multiprocessing.get_context("fork").Process(
        target=_serve, args=(folder, point, delay, page_cache, *meters), daemon=True
    )
    server.start()
    try:
        while not point.is_mount():
            if not server.is_alive():
                raise RuntimeError(f"{point} could not be mounted; the error is above")
            time.sleep(0.01)
        yield point, *meters
    finally:
        server.terminate()  # libfuse then unmounts
        with contextlib.suppress(OSError):
            os.statvfs(point)  # wakes it
        server.join()
