"""Reading a workspace's fact log: in pages, as a stream, or as it grows."""

from collections.abc import Iterator

from settleq.ledger.backends.base import Database
from settleq.ledger.views.fact_log import (
    NO_FILTER,
    FactLogFilter,
    LogEntry,
    LogPage,
    fetch_log_page,
    flatten_log_entry,
    iter_log_entries,
    iter_log_scans,
)
from settleq.protocol.values import WorkspaceId

__all__ = [
    "FactLogFilter",
    "LogEntry",
    "LogFollower",
    "LogPage",
    "fetch_log_page",
    "flatten_log_entry",
    "iter_log_entries",
]


class LogFollower:
    """A reader that returns each entry of `workspace_id` that matches `log_filter` once."""

    def __init__(
        self, database: Database, workspace_id: WorkspaceId, log_filter: FactLogFilter = NO_FILTER
    ) -> None:
        self._database = database
        self._workspace_id = workspace_id
        self._log_filter = log_filter
        self.cursor: int | None = None
        """The position of the last fact that was scanned, or `None` before the first."""

    def iter_new_entries(self) -> Iterator[LogEntry]:
        """Yield the matching entries after `cursor`, oldest first, and advance it.

        After an `UnavailableError`, the next call resumes with no entry repeated or skipped.
        Raises `RejectedError` if the workspace is unknown, and `CorruptError` if a fact is corrupt.
        """
        for scan in iter_log_scans(
            self._database, self._workspace_id, self._log_filter, cursor=self.cursor
        ):
            for entry in scan.entries:
                self.cursor = entry.position
                yield entry
            self.cursor = scan.last_position
