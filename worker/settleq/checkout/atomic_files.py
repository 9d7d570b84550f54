"""The file system primitives with which a file is replaced without losing a concurrent save."""

import fcntl
import os
import signal
import stat
from functools import cache
from hashlib import file_digest, sha1
from pathlib import Path
from typing import Any
lazy import ctypes

from settleq.checkout.trees import EXECUTABLE_MODE, FILE_MODE, SYMLINK_MODE, Entry
from settleq.protocol.canonical_json import compute_blob_id

DIRECTORY_FINGERPRINT = "directory"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def read_fingerprint(path: Path) -> str | None:
    """Return the mode and the unconverted blob id of `path`, or None if it does not exist."""
    try:
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(os.fsencode(path))  # noqa: PTH115
            return format_fingerprint((SYMLINK_MODE, compute_blob_id(target)))
        if not stat.S_ISREG(status.st_mode):
            return DIRECTORY_FINGERPRINT if stat.S_ISDIR(status.st_mode) else "special"
        with path.open("rb", buffering=0) as file:
            digest = file_digest(file, lambda: sha1(b"blob %d\0" % status.st_size))
    except FileNotFoundError, NotADirectoryError:
        return None
    mode = EXECUTABLE_MODE if status.st_mode & stat.S_IXUSR else FILE_MODE
    return format_fingerprint((mode, digest.hexdigest()))


def format_fingerprint(entry: Entry) -> str:
    return "{:o} {}".format(*entry)


def is_open_for_writing(path: Path) -> bool:
    """Return whether Linux knows of a descriptor that can write to the regular file `path`.

    It refuses a read lease on such a file. Other systems give False.
    """
    if not hasattr(fcntl, "F_SETLEASE") or path.is_symlink():
        return False
    with path.open("rb", buffering=0) as file:
        try:
            # A writer that breaks the lease sends a signal, and this one is ignored by default.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def move_exclusively(source: Path, target: Path) -> None:
    """Move `source` to `target`. Raises `OSError` unless that is unused, or an empty directory."""
    if is_directory(source):
        source.rename(target)
    else:
        os.link(source, target, follow_symlinks=False)
        source.unlink()


def exchange_paths(first: Path, second: Path) -> None:
    """Atomically swap two files. Raises `OSError`, also where `supports_exchange` is false."""
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    if _load_libc().renameat2(*paths, _RENAME_EXCHANGE):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(second))


def supports_exchange(first: Path, second: Path) -> bool:
    """Return whether `exchange_paths` works, by creating the two unused paths."""
    first.touch()
    second.touch()
    try:
        exchange_paths(first, second)
    except AttributeError, OSError:
        return False
    return True


def supports_leases(path: Path) -> bool:
    """Return whether `is_open_for_writing` is reliable, by creating the unused `path`.

    NFS and SMB also refuse a lease on a file that nobody has open.
    """
    path.touch()
    return not is_open_for_writing(path)


def is_directory(path: Path) -> bool:
    return path.is_dir(follow_symlinks=False)


@cache
def _load_libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)
