"""The replay of every fact, against which `verify` and `rebuild` compare the derived rows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, select

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.facts import Artifact, Fact
from settleq.core.operation_state import UNKNOWN_OPERATION, OperationState
from settleq.core.wait_queue import WaitQueueNode
from settleq.ledger import tables
from settleq.ledger.audit.findings import Finding
from settleq.ledger.backends.base import Database
from settleq.ledger.projections import DERIVED_TABLES, RowsByTable, build_projection_rows
from settleq.ledger.reader import SqlLedgerReader, load_store_id
from settleq.ledger.row_changes import build_fact_row
from settleq.protocol.episodes import EpisodeId
from settleq.protocol.errors import CorruptError
from settleq.protocol.values import Digest, OperationId, WorkspaceId

PAGE_SIZE = 256

type FactListener = Callable[[Fact, OperationState], None]
"""A callback for each replayed fact, which also receives the resulting state of its operation."""


class _EmptyLedgerReader:
    """The `LedgerReader` from before the first fact: a replay starts with only the store's id."""

    def __init__(self, connection: Connection, database: Database) -> None:
        self.store_id = load_store_id(connection)
        self.set_connection(connection, database)

    def set_connection(self, connection: Connection, database: Database) -> None:
        """Make `load_fact` read from the transaction on `connection`."""
        self._sql_reader = SqlLedgerReader(connection, database)

    def load_fact(self, workspace_id: WorkspaceId, position: int) -> Fact:
        """Return the stored fact at `position`, which is always one that the replay has passed."""
        return self._sql_reader.load_fact(workspace_id, position)

    def find_latest_fact(self, workspace_id: WorkspaceId, stream: str) -> Fact | None:
        return None

    def list_stream_facts(
        self, workspace_id: WorkspaceId, stream: str, after_position: int, limit: int
    ) -> list[Fact]:
        return []

    def list_waiters(self, workspace_id: WorkspaceId, episode_id: EpisodeId) -> list[OperationId]:
        return []

    def load_history(self, workspace_id: WorkspaceId, subject: str) -> list[Fact]:
        return []

    def load_operation(
        self, workspace_id: WorkspaceId, operation_id: OperationId
    ) -> OperationState:
        return UNKNOWN_OPERATION

    def find_node(
        self, workspace_id: WorkspaceId, operation_id: OperationId
    ) -> WaitQueueNode | None:
        return None

    def has_artifact(self, workspace_id: WorkspaceId, artifact: Artifact) -> bool:
        return False

    def find_chunk_sizes(
        self, workspace_id: WorkspaceId, operation_id: OperationId, digests: Collection[Digest]
    ) -> dict[Digest, int]:
        return {}


class WorkspaceReplay:
    """The aggregate that results from one workspace's facts, and its stored derived rows."""

    def __init__(self, workspace_id: WorkspaceId, reader: _EmptyLedgerReader) -> None:
        self.reader = reader
        self.workspace = WorkspaceAggregate(workspace_id, reader)
        self.position = 0
        """The position of the last valid fact."""
        self.corruption: str | None = None
        """The reason why the facts are corrupt, if they are."""
        self.stored_rows: RowsByTable = defaultdict(set)

    def replay_row(self, row: Sequence[Any], on_fact: FactListener | None = None) -> None:
        """Apply the next `row` of `facts` and call `on_fact`. A corrupt row ends the replay."""
        if self.corruption:
            return
        workspace = self.workspace
        fact_id, body = row[-2], row[-1]
        try:
            fact = facts.decode_fact(fact_id, body)
            if build_fact_row(fact, body) != tuple(row):
                raise CorruptError("a fact's columns disagree with its body")
            workspace.replay_fact(fact)
        except CorruptError as error:
            self.corruption = f"at position {self.position + 1}, {error}"
            return
        self.position = fact.position
        operation_id = OperationId(fact.event.subject)
        operation = workspace.operations.get(operation_id, UNKNOWN_OPERATION)
        if on_fact:
            on_fact(fact, operation)
        if operation.end_event:
            workspace.evict_operation(operation_id)

    def set_stored_rows(self, stored_rows: RowsByTable) -> None:
        """Keep `stored_rows` for comparison, and check that no facts are missing from the end."""
        self.stored_rows = stored_rows
        # A rebuild from truncated facts could restore a reservation that has been released.
        fact_count = max((position for _, position in stored_rows[tables.workspaces]), default=0)
        if fact_count > self.position and not self.corruption:
            self.corruption = (
                f"the facts end at position {self.position}, but {fact_count} were recorded"
            )

    def list_findings(self) -> list[Finding]:
        """Return one finding if the facts are corrupt, or else one for each mismatched table."""
        if self.corruption:
            return [Finding(self.workspace.id, "facts", self.corruption)]
        return [
            Finding(self.workspace.id, "projections", f"{table.name} disagrees with the facts")
            for table, expected_rows in build_projection_rows(self.workspace).items()
            if expected_rows != self.stored_rows[table]
        ]


def iter_workspace_pages(database: Database) -> Iterator[list[WorkspaceId]]:
    """Yield the workspace ids of `database` in sorted pages of at most `PAGE_SIZE`.

    The ids come from the facts and from every derived table, so that orphan rows are found too.
    """
    last_id = None
    while True:
        workspace_ids: set[WorkspaceId] = set()
        with database.begin_read() as (connection, _):
            for table in (*DERIVED_TABLES, tables.facts):
                column = table.c.workspace
                query = select(column).distinct().order_by(column).limit(PAGE_SIZE)
                if last_id is not None:
                    query = query.where(column > last_id)
                workspace_ids.update(connection.scalars(query))
        if not workspace_ids:
            return
        page = sorted(workspace_ids)[:PAGE_SIZE]
        yield page
        last_id = page[-1]


def replay_workspaces(
    database: Database,
    connection: Connection,
    workspace_ids: Sequence[WorkspaceId],
    on_fact: FactListener | None = None,
) -> list[WorkspaceReplay]:
    """Replay the sorted, non-empty `workspace_ids`, calling `on_fact` for each valid fact.

    Raises `CorruptError` if the store's id is missing.
    """
    reader = _EmptyLedgerReader(connection, database)
    replays_by_id = {key: WorkspaceReplay(key, reader) for key in workspace_ids}
    column = tables.facts.c.workspace
    query = (
        tables.facts.select()
        .where(column >= workspace_ids[0], column <= workspace_ids[-1])
        .order_by(*tables.facts.primary_key)
        .execution_options(yield_per=PAGE_SIZE)
    )
    for rows in connection.execute(query).partitions():
        for row in rows:
            # Any other workspace in the range was opened after the page was listed.
            if replay := replays_by_id.get(row[0]):
                replay.replay_row(row, on_fact)
    replays = list(replays_by_id.values())
    load_derived_rows(connection, replays)
    return replays


def load_derived_rows(connection: Connection, replays: Sequence[WorkspaceReplay]) -> None:
    """Set the `stored_rows` of each of `replays` from the derived tables."""
    stored_rows: dict[WorkspaceId, RowsByTable] = {
        replay.workspace.id: defaultdict(set) for replay in replays
    }
    for table in DERIVED_TABLES:
        for row in connection.execute(table.select().where(table.c.workspace.in_(stored_rows))):
            stored_rows[row[0]][table].add(tuple(row))
    for replay in replays:
        replay.set_stored_rows(stored_rows[replay.workspace.id])
