"""An exclusive lock between processes."""

import fcntl
import os
from pathlib import Path
from typing import Self


class FileLock:
    """An advisory `flock` on the file `path`, which is created with `mode` if it is missing.

    The kernel releases the lock when the last copy of `descriptor` is closed, so a crash leaves
    no stale lock. The constructor only opens the file, and raises `OSError` if it cannot.
    """

    def __init__(self, path: str | Path, mode: int = 0o600) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def try_acquire(self) -> bool:
        """Acquire the lock without blocking. Return False if another open file holds it."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        """Close the file, which releases the lock."""
        os.close(self.descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
