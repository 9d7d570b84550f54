"""The temporary files of a running move, and the clean-up after a move that was killed.

A move locks `ID.lock` for as long as it runs, and stages objects in the directory `ID`. Before a
sync requests its pause, it writes the pause's id to that file. The kernel releases the lock when
the process dies, so an unlocked file is proof, with no timeout, that its pause is abandoned.
"""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from settleq.client import pause_tokens
from settleq.client.sync_client import Client
from settleq.git.fsync import fsync_paths
from settleq.git.repository import Repository
from settleq.internal.file_lock import FileLock
from settleq.protocol.errors import TimedOutError
from settleq.protocol.replies import Paused
from settleq.protocol.values import WorkspaceId

_PARENT_NAME = "running-moves"


class MoveDirectory:
    """A new path in `repository` for one move of `workspace_id`, deleted at the end of a `with`."""

    def __init__(self, repository: Repository, workspace_id: str) -> None:
        parent = repository.get_state_directory(workspace_id) / _PARENT_NAME
        self.path = repository.permissions.create_directory(parent) / secrets.token_hex(8)
        self._workspace_id = WorkspaceId(workspace_id)
        self._lock_path = self.path.with_suffix(".lock")
        self._may_hold_pause = False
        # The file gets its name only once it is locked, or it could be taken for a killed move's.
        self._lock = FileLock(self.path, mode=0o666)
        try:
            repository.permissions.apply(self._lock.descriptor)
            self._lock.try_acquire()
            self.path.rename(self._lock_path)
        except OSError:
            self._lock.close()
            self.path.unlink()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._may_hold_pause:
            _delete_files(self._lock_path)
        self._lock.close()

    @contextmanager
    def hold_pause(self, client: Client, actor: str, timeout: float | None) -> Iterator[str]:
        """Pause the workspace as `actor` for the block, and yield the token.

        If this process cannot end the pause, `clean_up_killed_moves` does.
        """
        token = secrets.token_hex(16)
        pause = pause_tokens.build_pause(self._workspace_id, token, actor)
        os.write(self._lock.descriptor, pause.operation.encode())
        fsync_paths([self._lock_path, *self._lock_path.parents[:2]])
        self._may_hold_pause = True
        try:
            client.pause(self._workspace_id, token=token, actor=actor or None, timeout=timeout)
        except TimedOutError:
            raise TimedOutError(
                f"Workspace {self._workspace_id} was still held when `timeout` expired, so nothing"
                " was merged. `settleq status` shows the holder. If it is your own pause, pass its"
                " token as `token`."
            ) from None
        try:
            yield token
        finally:
            client.unpause(self._workspace_id, token)
            self._may_hold_pause = False


def clean_up_killed_moves(client: Client, repository: Repository, workspace_id: str) -> None:
    """End the pause and delete the files of each move of `workspace_id` whose process has died.

    `client` must have the owner's key.
    """
    for lock_path in (repository.get_state_directory(workspace_id) / _PARENT_NAME).glob("*.lock"):
        try:
            with lock_path.open("rb") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                pause_id = lock_file.read().decode()
        except BlockingIOError, FileNotFoundError, PermissionError:
            continue
        # Cancelling refuses a pause that is waiting or still in transit, and leaves a granted one.
        if pause_id and isinstance(pause := client.cancel(workspace_id, pause_id), Paused):
            client.force_unpause(workspace_id, pause_id, pause.dispatch)
        _delete_files(lock_path)


def _delete_files(lock_path: Path) -> None:
    shutil.rmtree(lock_path.with_suffix(""), ignore_errors=True)
    with suppress(OSError):
        lock_path.unlink()
