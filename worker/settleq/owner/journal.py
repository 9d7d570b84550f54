"""The owner's state that must survive a crash. Its file lock also allows one owner at a time."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import field
from msgspec.structs import replace

from settleq.git.permissions import SharedPermissions
from settleq.internal.file_lock import FileLock
from settleq.protocol.values import FactId, Head

_RECORD_BYTES = 512
"""One disk sector, so that a write is atomic."""


class JournalState(msgspec.Struct, frozen=True):
    """The journal's one record, stored as JSON."""

    published_head: Head | None = field(default=None, name="published")
    """The head to which an owner last moved the branch."""
    build_dispatch: FactId | None = field(default=None, name="building")
    """The dispatch whose candidate is being built."""
    attempt_count: int = field(default=0, name="attempts")
    """The number of attempts started for `build_dispatch`."""


class Journal:
    """The journal file at `path`, which is created with `permissions` if it is missing.

    The constructor and the `record_` methods raise `OSError` if the file is not writable.
    """

    def __init__(self, path: Path, permissions: SharedPermissions) -> None:
        self._lock = FileLock(path, mode=0o666)
        permissions.apply(self._lock.descriptor)
        self._state = JournalState()
        file_status = os.fstat(self._lock.descriptor)
        self.repository_copy_id = f"{file_status.st_dev}:{file_status.st_ino}"
        """An id that is equal for all owners of this copy of the repository, and for no other."""

    @property
    def published_head(self) -> Head | None:
        """The head to which an owner last moved the branch."""
        return self._state.published_head

    def try_lock(self) -> bool:
        """Acquire the lock and load the state. Return False if another owner holds the lock."""
        if not self._lock.try_acquire():
            return False
        # Without a readable state, the owner treats the branch as externally moved.
        with suppress(ValueError, msgspec.DecodeError):
            record = os.pread(self._lock.descriptor, _RECORD_BYTES, 0)
            self._state = msgspec.json.decode(record, type=JournalState)
        return True

    def get_attempt_count(self, dispatch: FactId) -> int:
        """Return the attempt count of `dispatch` if a crash interrupted its build, or else 0."""
        return self._state.attempt_count if self._state.build_dispatch == dispatch else 0

    def record_attempt_start(self, dispatch: FactId, attempt_count: int) -> None:
        """Record that attempt number `attempt_count` to build `dispatch` is starting."""
        self._write_state(
            replace(self._state, build_dispatch=dispatch, attempt_count=attempt_count)
        )

    def record_attempt_end(self) -> None:
        """Record that the current attempt ended without a crash."""
        self._write_state(replace(self._state, build_dispatch=None))

    def record_published_head(self, head: Head | None) -> None:
        """Record that the branch points to `head`."""
        self._write_state(replace(self._state, published_head=head))

    def close(self) -> None:
        """Close the file, which releases the lock."""
        self._lock.close()

    def _write_state(self, state: JournalState) -> None:
        self._state = state
        os.pwrite(self._lock.descriptor, msgspec.json.encode(state).ljust(_RECORD_BYTES), 0)
