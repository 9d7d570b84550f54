"""The current state of each workspace: its head, its reservation and its wait queue."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace
from sqlalchemy import Column, ColumnElement, select

from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.operation_state import OperationState
from settleq.core.previews import redact_text
from settleq.core.wait_queue import build_broken_link_error
from settleq.ledger import tables
from settleq.ledger.backends.base import Database
from settleq.ledger.reader import BodyUnavailable, SqlLedgerReader
from settleq.ledger.views.actors import InputKey, load_actors
from settleq.protocol.errors import CorruptError
from settleq.protocol.values import Head, OperationId, RepositoryId, TimestampMicros, WorkspaceId

MAX_LISTED_WAITERS = 1000
"""The maximum number of waiters that one listing describes, over all of its workspaces."""


class OperationSummary(Struct, frozen=True):
    """An operation that holds a reservation or waits for one."""

    operation_id: OperationId = field(name="operation")
    kind: Literal["edit", "pause"]
    seconds: float
    """The time since a holder's grant, or since a waiter's request."""
    actor: str | None = None
    """Who requested it, with secrets redacted."""
    actor_unavailable: str | None = None
    """Why the input that would name the actor cannot be read."""


class WorkspaceStatus(Struct, frozen=True):
    """The state of one workspace. A corrupt one has only `workspace_id` and `corruption`."""

    workspace_id: WorkspaceId = field(name="workspace")
    head: Head | None = None
    holder: OperationId | None = None
    held_seconds: float | None = None
    is_paused: bool = field(default=False, name="paused")
    waiting_count: int = field(default=0, name="waiting")
    corruption: str | None = field(default=None, name="damage")
    repository_id: RepositoryId | None = field(default=None, name="repository")
    held_by: OperationSummary | None = None
    waiters: tuple[OperationSummary, ...] = ()
    """The front of the wait queue, in order. It can be shorter than `waiting_count`."""


class _ActiveOperation(NamedTuple):
    id: OperationId
    state: OperationState
    seconds: float


class _Snapshot(NamedTuple):
    """A workspace whose operations have been read, but not yet their actors."""

    status: WorkspaceStatus
    holder: _ActiveOperation | None = None
    waiters: tuple[_ActiveOperation, ...] = ()

    def iter_input_keys(self) -> Iterator[InputKey]:
        for operation in (self.holder, *self.waiters):
            if operation and operation.state.request:
                yield self.status.workspace_id, operation.state.request.input


def iter_workspace_statuses(
    database: Database, workspace_id: str | None = None, *, waiter_limit: int
) -> Iterator[WorkspaceStatus]:
    """Yield the status of `workspace_id` if it exists or, by default, of every workspace.

    Each describes its first `waiter_limit` waiters, until `MAX_LISTED_WAITERS` have been described.
    """
    id_column = tables.workspaces.c.workspace
    conditions = [id_column == workspace_id] if workspace_id else []
    remaining_count = MAX_LISTED_WAITERS
    for workspace_ids in _iter_id_pages(database, id_column, *conditions):
        with database.begin_read() as (connection, clock):
            reader = SqlLedgerReader(connection, database)
            _load_workspaces(reader, workspace_ids)
            snapshots = []
            for workspace in reader.workspaces.values():
                limit = min(waiter_limit, remaining_count)
                snapshots.append(_read_snapshot(reader, workspace, limit, clock()))
                remaining_count -= len(snapshots[-1].waiters)
            input_keys = (key for snapshot in snapshots for key in snapshot.iter_input_keys())
            actors = load_actors(reader, input_keys)
        for snapshot in snapshots:
            yield _build_status(snapshot, actors)


def get_oldest_reservation_seconds(database: Database) -> float:
    """Return the age of the oldest reservation in `database`, or 0 if there is none."""
    oldest_seconds = 0.0
    for workspace_ids in _iter_id_pages(database, tables.reservations.c.workspace):
        with database.begin_read() as (connection, clock):
            reader = SqlLedgerReader(connection, database)
            _load_workspaces(reader, workspace_ids)
            for workspace in reader.workspaces.values():
                with suppress(CorruptError):
                    workspace.validate_projections()
                    if holder := _find_holder(workspace, clock()):
                        oldest_seconds = max(oldest_seconds, holder.seconds)
    return oldest_seconds


def _iter_id_pages(
    database: Database, id_column: Column[str], *conditions: ColumnElement[bool]
) -> Iterator[list[WorkspaceId]]:
    for rows in database.iter_pages(select(id_column).where(*conditions), id_column):
        yield [row[0] for row in rows]


def _load_workspaces(reader: SqlLedgerReader, workspace_ids: list[WorkspaceId]) -> None:
    """Load `workspace_ids` into `reader`, with their holders and the ends of their wait queues."""
    reader.load_workspaces(workspace_ids)
    holders = [
        (workspace_id, state.holder)
        for workspace_id, state in reader.committed_states.items()
        if state.holder
    ]
    reader.prefetch(holders, releasing_ids=())


def _read_snapshot(
    reader: SqlLedgerReader, workspace: WorkspaceAggregate, waiter_limit: int, now: TimestampMicros
) -> _Snapshot:
    try:
        workspace.validate_projections()
        state = workspace.state
        holder = _find_holder(workspace, now)
        waiter_ids = islice(workspace.wait_queue.iter_operation_ids(state), waiter_limit)
        waiters = tuple(_load_waiter(reader, workspace, waiter_id, now) for waiter_id in waiter_ids)
    except CorruptError as error:
        return _Snapshot(WorkspaceStatus(workspace.id, corruption=str(error)))
    status = WorkspaceStatus(
        workspace.id,
        state.head,
        state.holder,
        holder.seconds if holder else None,
        state.paused,
        state.waiter_count,
        repository_id=state.repository,
    )
    return _Snapshot(status, holder, waiters)


def _find_holder(workspace: WorkspaceAggregate, now: TimestampMicros) -> _ActiveOperation | None:
    holder_id = workspace.state.holder
    if holder_id and (operation := workspace.get_operation(holder_id)).grant:
        return _ActiveOperation(holder_id, operation, _compute_age(operation.grant.granted_at, now))
    return None


def _load_waiter(
    reader: SqlLedgerReader,
    workspace: WorkspaceAggregate,
    operation_id: OperationId,
    now: TimestampMicros,
) -> _ActiveOperation:
    operation = workspace.get_operation(operation_id)
    if operation.status != "waiting":
        raise build_broken_link_error(operation_id)
    request_fact = reader.load_history(workspace.id, operation_id)[0]
    return _ActiveOperation(operation_id, operation, _compute_age(request_fact.recorded_at, now))


def _compute_age(timestamp: TimestampMicros, now: TimestampMicros) -> float:
    return max(0, now - timestamp) / 1_000_000  # The database's clock can step back.


def _build_status(
    snapshot: _Snapshot, actors: Mapping[InputKey, str | BodyUnavailable | None]
) -> WorkspaceStatus:
    def build_summary(operation: _ActiveOperation) -> OperationSummary:
        operation_id, state, seconds = operation
        if state.request is None:
            pause_actor = state.pause_request.actor if state.pause_request else None
            redacted_actor = redact_text(pause_actor) if pause_actor else None
            return OperationSummary(operation_id, "pause", seconds, redacted_actor)
        actor = actors[snapshot.status.workspace_id, state.request.input]
        if isinstance(actor, BodyUnavailable):
            return OperationSummary(operation_id, "edit", seconds, actor_unavailable=actor.reason)
        return OperationSummary(operation_id, "edit", seconds, actor)

    return replace(
        snapshot.status,
        held_by=build_summary(snapshot.holder) if snapshot.holder else None,
        waiters=tuple(map(build_summary, snapshot.waiters)),
    )
