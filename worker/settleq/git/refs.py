"""Ref updates that follow Git's locking protocol, with locks that are identifiable after a crash.

The lock file is a hard link to a private marker file. After a crash, a lock with the marker's inode
is certainly stale, and any other lock certainly belongs to another process. The age of a lock would
prove neither.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pygit2

from settleq.git.fsync import PendingFsync, fsync_paths
from settleq.git.repository import Repository
from settleq.git.temporary_files import WRITABLE_MODE, TemporaryFileWriter
from settleq.internal.retry import poll_until

# `Path.rename` spends more time building its return value than in the system call.
# ruff: noqa: PTH104

BROKEN_REF = "broken"
"""The result of `Ref.read` for a ref that Git cannot parse."""
_LOCK_TIMEOUT_SECONDS = 0.2
_LOCK_POLL_INTERVAL_SECONDS = 0.01


class RefLockedError(OSError):
    """Another process holds the lock of a ref."""


class RefFile:
    """A temporary file that contains the id `commit`. Any number of refs can be hard links to it.

    The constructor writes it with `file_writer`, and starts flushing it in the background.
    """

    def __init__(self, file_writer: TemporaryFileWriter, commit: str) -> None:
        self.commit = commit
        self.path = file_writer.write(f"{commit}\n".encode(), WRITABLE_MODE)
        self.pending_fsync = PendingFsync([self.path])


class Ref:
    """The ref `name` of `repository`, locked through the marker file at `lock_marker_path`.

    The constructor deletes a stale lock, so the caller must have exclusive use of the marker: it
    must hold the workspace's journal lock or move lock. With `defer_fsync`, each move is flushed in
    the background, and is durable before the next one starts.
    """

    def __init__(
        self, repository: Repository, name: str, lock_marker_path: Path, defer_fsync: bool = False
    ) -> None:
        self.name = name
        self._git = repository.git
        self._permissions = repository.permissions
        self._path = repository.common_directory / name
        self._lock_path = repository.common_directory / f"{name}.lock"
        self._lock_marker_path = lock_marker_path
        self._defer_fsync = defer_fsync
        self._pending_fsync = PendingFsync()
        with suppress(OSError):
            self._delete_own_lock()

    def read(self) -> str | None:
        """Return the ref's target, None if the ref does not exist, or `BROKEN_REF`."""
        try:
            reference = self._git.references.get(self.name)
        except pygit2.GitError:
            return BROKEN_REF
        return None if reference is None else str(reference.target)

    def move(self, ref_file: RefFile, precondition: Callable[[], bool] = lambda: True) -> bool:
        """Point the ref at the commit of `ref_file`, and return whether it moved.

        `precondition` is called while the ref is locked, and cancels the move by returning False.
        Raises `RefLockedError` if another process holds the lock, and `OSError` if a write fails.
        """
        self._pending_fsync.wait()
        self._lock_marker_path.unlink(missing_ok=True)
        os.link(ref_file.path, self._lock_marker_path)
        ref_file.pending_fsync.wait()
        self._acquire_lock()
        try:
            if not precondition():
                return False
            try:
                os.rename(self._lock_path, self._path)
            except IsADirectoryError:  # Deleted refs under this name can leave an empty directory.
                self._path.rmdir()
                os.rename(self._lock_path, self._path)
        finally:
            with suppress(FileNotFoundError):
                self._delete_own_lock()
        if self._defer_fsync:
            self._pending_fsync = PendingFsync([self._path.parent])
        else:
            fsync_paths([self._path.parent])
        return True

    def _acquire_lock(self) -> None:
        if not poll_until(
            self._try_acquire_lock,
            interval=_LOCK_POLL_INTERVAL_SECONDS,
            timeout=_LOCK_TIMEOUT_SECONDS,
        ):
            raise RefLockedError(
                f"Another process has locked the ref {self.name}. If no Git process is running,"
                f" delete {self._lock_path}."
            )

    def _try_acquire_lock(self) -> bool:
        try:
            os.link(self._lock_marker_path, self._lock_path)
        except FileExistsError:
            return False
        except FileNotFoundError:  # `git gc` deletes the directories of the refs that it packs.
            self._permissions.create_directory(self._path.parent)
            fsync_paths(self._path.parents[1:3])
            try:
                os.link(self._lock_marker_path, self._lock_path)
            except FileExistsError, FileNotFoundError:
                return False
        return True

    def _delete_own_lock(self) -> None:
        if self._lock_path.samefile(self._lock_marker_path):
            self._lock_path.unlink()
