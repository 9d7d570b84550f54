"""Concurrent `fsync` of files and directories."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

_THREAD_COUNT = 8


def fsync_paths(paths: Iterable[str | Path]) -> None:
    """Flush all of `paths` to disk, concurrently so that the device can batch the writes.

    Raises `OSError` if a path cannot be opened or flushed.
    """
    paths = list(paths)
    if paths:
        pending_fsync = PendingFsync(paths[1:])
        _fsync_path(paths[0])
        pending_fsync.wait()


class PendingFsync:
    """An `fsync` of each of `paths`, running in background threads."""

    def __init__(self, paths: Iterable[str | Path] = ()) -> None:
        self._futures = [_get_executor(os.getpid()).submit(_fsync_path, path) for path in paths]

    def wait(self) -> None:
        """Block until every path is durable. Raises `OSError` if one could not be flushed."""
        while self._futures:
            self._futures.pop().result()


@cache
def _get_executor(_process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool of `_process_id`. Threads do not survive a fork, so none is shared."""
    return ThreadPoolExecutor(_THREAD_COUNT)


def _fsync_path(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
