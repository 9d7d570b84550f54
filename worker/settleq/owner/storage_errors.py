"""Recognising the errors of a repository's storage that say nothing about an operation's input."""

import errno
import os
from pathlib import Path

import pygit2

from settleq.git.refs import RefLockedError

_TRANSIENT_CAUSES = frozendict(
    (code, os.strerror(code))
    for code in (
        errno.EAGAIN,
        errno.EBUSY,
        errno.EDQUOT,
        errno.EFBIG,
        errno.EIO,
        errno.EMFILE,
        errno.ENFILE,
        errno.ENOSPC,
        errno.EROFS,
        errno.ESTALE,
        errno.ETIMEDOUT,
    )
)


def find_transient_cause(error: BaseException) -> str | None:
    """Return the cause of `error` if waiting can end it, or else None.

    The cause omits the names of temporary files, so it is equal for every retry.
    """
    if isinstance(error, RefLockedError):
        return str(error).removesuffix(".")
    if isinstance(error, OSError) and error.errno is not None:
        return _TRANSIENT_CAUSES.get(error.errno)
    if isinstance(error, OSError | pygit2.GitError):  # libgit2 keeps only the text of `errno`.
        return next((text for text in _TRANSIENT_CAUSES.values() if text in str(error)), None)
    return None


def format_storage_error(directory: Path, error: Exception) -> str:
    """Describe `error`, for which the owner of the Git directory `directory` is waiting."""
    cause = find_transient_cause(error) or getattr(error, "strerror", None) or error
    return f"The owner cannot write to {directory}, and retries until it can: {cause}."
