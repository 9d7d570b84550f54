"""The fact log: a workspace's facts, with redacted previews in place of artifact bodies."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, literal, select

from settleq.core import facts
from settleq.core.facts import Fact
from settleq.core.previews import redact_text
from settleq.core.subjects import is_operation_subject
from settleq.ledger import tables
from settleq.ledger.audit.chunks import iter_unavailable_chunks
from settleq.ledger.backends.base import Database
from settleq.ledger.key_rotation import validate_artifact_keys
from settleq.ledger.reader import BodyUnavailable, SqlLedgerReader, build_artifact_key
from settleq.ledger.reply_bodies import MISSING_BINDING
from settleq.ledger.row_changes import build_binding_row
from settleq.protocol.commands import Recovery
from settleq.protocol.errors import ArgumentError, CorruptError, build_unknown_workspace_error
from settleq.protocol.path_quoting import decode_path
from settleq.protocol.values import FactId, Head, OperationId, OwnerId, WorkspaceId, to_datetime

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
_SCAN_SIZE = 256
"""The maximum number of facts that one read transaction scans."""
_MAX_POSITION = 2**63 - 1


class LogEntry(Struct, frozen=True):
    """One fact, in a form that is safe to show to an operator."""

    position: int
    id: FactId
    at: datetime
    event: facts.Event
    """The fact's event, with secrets redacted from its actor and its recovery reason."""
    head: Head
    """The workspace's head after the event."""
    preview: str | None = None
    """The preview of the event's input or, in parentheses, why it is unavailable."""

    @property
    def type(self) -> str:
        """The event's tag, such as `requested`."""
        return str(self.event.__struct_config__.tag)

    @property
    def operation_id(self) -> OperationId | None:
        """The operation that the event belongs to, or whose artifacts it erases."""
        return _get_operation_id(self.event)


class FactLogFilter(Struct, frozen=True):
    """The conditions that a log entry must all meet. The default matches every entry.

    Only the request of an operation records its paths and its episode, so the operation's later
    events match `path` and `episode_id` whenever that request does.
    """

    path: str | None = None
    """A file or a directory. It matches the operations that may change it, or anything in it."""
    operation_id: str | None = None
    episode_id: str | None = None


NO_FILTER = FactLogFilter()


class LogPage(Struct, frozen=True):
    """One page of a workspace's fact log."""

    entries: tuple[LogEntry, ...]
    next_cursor: int | None
    """The `cursor` of the next page, or `None` if no further entry matches."""


class LogScan(Struct, frozen=True):
    """The entries that matched in one read transaction."""

    entries: tuple[LogEntry, ...]
    last_position: int
    """The position of the last fact that was scanned, whether or not it matched."""


class OperationDetails(Struct, frozen=True):
    """Everything that the ledger stores about one operation."""

    status: str
    entries: tuple[LogEntry, ...]
    evidence: dict[str, str]
    """`ok`, or why it is unavailable, for `input`, `preview`, `result`, `upload` and `binding`."""
    is_complete: bool
    """Whether each part is either readable or deliberately erased."""
    bodies: dict[str, bytes]
    """The unredacted body of each readable part."""
    digests: dict[str, str]
    """The SHA-256 that the facts record for the `input` and the `result`."""


def iter_log_entries(
    database: Database, workspace_id: WorkspaceId, log_filter: FactLogFilter = NO_FILTER
) -> Iterator[LogEntry]:
    """Yield the entries of `workspace_id` that match `log_filter`, oldest first.

    Raises the same errors as `iter_log_scans`.
    """
    for scan in iter_log_scans(database, workspace_id, log_filter):
        yield from scan.entries


def fetch_log_page(
    database: Database,
    workspace_id: WorkspaceId,
    log_filter: FactLogFilter = NO_FILTER,
    *,
    limit: int = DEFAULT_PAGE_SIZE,
    cursor: int | None = None,
    newest_first: bool = False,
) -> LogPage:
    """Return up to `limit` entries of `workspace_id` that match `log_filter`.

    For the next page, pass `next_cursor` as `cursor`, with the same filter and order. A cursor is
    a position, so it never expires, and concurrent appends neither repeat nor skip an entry.

    Raises `ArgumentError` if `limit` or `cursor` is out of range, and otherwise the same errors as
    `iter_log_scans`.
    """
    if not 1 <= limit <= MAX_PAGE_SIZE:
        raise ArgumentError(
            f"`limit` must be between 1 and {MAX_PAGE_SIZE}, got {limit}.", parameter="limit"
        )
    if cursor is not None and not 0 <= cursor <= _MAX_POSITION:
        raise ArgumentError(
            f"`cursor` must be between 0 and {_MAX_POSITION}. Pass the `next_cursor` of a page.",
            parameter="cursor",
        )
    fetch_count = limit + 1  # The extra entry shows whether a next page exists.
    scans = iter_log_scans(
        database,
        workspace_id,
        log_filter,
        cursor=cursor,
        newest_first=newest_first,
        scan_size=min(fetch_count, _SCAN_SIZE) if log_filter == NO_FILTER else _SCAN_SIZE,
    )
    entries = tuple(islice((entry for scan in scans for entry in scan.entries), fetch_count))
    return LogPage(entries[:limit], entries[limit - 1].position if len(entries) > limit else None)


def iter_log_scans(
    database: Database,
    workspace_id: WorkspaceId,
    log_filter: FactLogFilter = NO_FILTER,
    *,
    cursor: int | None = None,
    newest_first: bool = False,
    scan_size: int = _SCAN_SIZE,
) -> Iterator[LogScan]:
    """Scan the facts of `workspace_id` beyond the position `cursor`, `scan_size` at a time.

    Each scan has its own snapshot, so a slow consumer holds no transaction open. Positions have no
    gaps, so resuming from `last_position` skips no fact.

    Raises `RejectedError` if there is no `cursor` and the workspace is unknown, `CorruptError` if
    a fact is corrupt, and `SetupError` if an artifact key is wrong.
    """
    validate_artifact_keys(database)
    position = tables.facts.c.position
    first_query = (
        select(*tables.facts.c["position", "id", "body"])
        .where(tables.facts.c.workspace == workspace_id)
        .order_by(position.desc() if newest_first else position)
        .limit(scan_size)
    )
    while True:
        query = first_query
        if cursor is not None:
            query = query.where(position < cursor if newest_first else position > cursor)
        with database.begin_read() as (connection, _):
            rows = connection.execute(query).all()
            scanned_facts = [_decode_row(workspace_id, row) for row in rows]
            matching_facts = _filter_facts(connection, workspace_id, scanned_facts, log_filter)
            entries = _build_entries(SqlLedgerReader(connection, database), matching_facts)
        if rows:
            last_position: int = rows[-1].position
            yield LogScan(entries, last_position)
            cursor = last_position
        elif cursor is None:
            raise build_unknown_workspace_error(workspace_id)
        if len(rows) < scan_size:
            return


def flatten_log_entry(entry: LogEntry) -> dict[str, Any]:
    """Return the public JSON object of `entry`, with the event's fields at the top level."""
    event_fields = msgspec.to_builtins(entry.event)
    if entry.operation_id is not None:
        event_fields["operation"] = entry.operation_id
    if isinstance(entry.event, facts.Requested | facts.Stored):
        del event_fields["input"]
        event_fields |= {
            "tool": entry.event.input.tool,
            "paths": list(entry.event.input.paths),
            "input": msgspec.to_builtins(entry.event.input.body),
        }
        if upload := entry.event.input.upload:
            event_fields["upload"] = msgspec.to_builtins(upload)
    return {
        "position": entry.position,
        "id": entry.id,
        "at": entry.at,
        **event_fields,
        "head": msgspec.to_builtins(entry.head),
        **({} if entry.preview is None else {"preview": entry.preview}),
    }


def find_operation_details(
    database: Database, workspace_id: WorkspaceId, operation_id: OperationId
) -> OperationDetails | None:
    """Return the facts and the evidence of `operation_id`, or `None` if it has no facts.

    Raises `RejectedError` if `workspace_id` is unknown, `CorruptError` if one of the facts is
    corrupt, and `SetupError` if an artifact key is wrong.
    """
    validate_artifact_keys(database)
    with database.begin_read() as (connection, _):
        reader = SqlLedgerReader(connection, database)
        reader.load_workspaces([workspace_id])
        reader.workspaces[workspace_id].validate_exists()
        history = reader.load_history(workspace_id, operation_id)
        operation = reader.load_operation(workspace_id, operation_id)
        if operation.status == "unknown":
            return None
        artifacts = {
            artifact.id.rpartition("/")[2]: artifact for artifact in operation.list_artifacts()
        }
        keys = {part: build_artifact_key(workspace_id, artifacts[part]) for part in artifacts}
        bodies_by_key = reader.load_bodies(keys.values())
        bodies = {part: bodies_by_key[key] for part, key in keys.items()}
        if operation.upload and operation.request:
            unavailable_chunks = iter_unavailable_chunks(reader, workspace_id, operation.request)
            bodies["upload"] = next((cause for _, cause in unavailable_chunks), b"")
        if operation.grant and operation.request:
            is_missing = reader.list_missing_bindings([build_binding_row(workspace_id, operation)])
            bodies["binding"] = MISSING_BINDING if is_missing else b""
        entries = _build_entries(reader, history)
    unavailable = {part: body for part, body in bodies.items() if isinstance(body, BodyUnavailable)}
    return OperationDetails(
        status=operation.status,
        entries=entries,
        evidence={
            part: unavailable[part].reason if part in unavailable else "ok" for part in bodies
        },
        is_complete=all(body.kind == "erased" for body in unavailable.values()),
        bodies={part: body for part, body in bodies.items() if isinstance(body, bytes)},
        digests={part: artifacts[part].digest for part in ("input", "result") if part in artifacts},
    )


def list_owner_ids(database: Database) -> set[OwnerId]:
    """Return the owner of every workspace in `database`, or raise `CorruptError`."""
    workspace_column = tables.workspaces.c.workspace
    opening_facts = tables.workspaces.outerjoin(
        tables.facts,
        (tables.facts.c.workspace == workspace_column) & (tables.facts.c.position == 1),
    )
    query = select(workspace_column, *tables.facts.c["position", "id", "body"])
    rows = database.iter_rows(query.select_from(opening_facts), workspace_column)
    return {_decode_row(row.workspace, row).state.owner for row in rows if row.id}


def _filter_facts(
    connection: Connection,
    workspace_id: WorkspaceId,
    candidates: list[Fact],
    log_filter: FactLogFilter,
) -> list[Fact]:
    if log_filter.operation_id is not None:
        candidates = [
            fact for fact in candidates if _get_operation_id(fact.event) == log_filter.operation_id
        ]
    directory = decode_path(log_filter.path or "").removesuffix("/")
    if not directory and log_filter.episode_id is None:
        return candidates
    requests = _load_requests(connection, workspace_id, candidates)

    def is_match(event: facts.Event) -> bool:
        if isinstance(event, facts.OperationEvent):
            event = requests.get(event.operation, event)
        episode_id = (
            event.episode if isinstance(event, facts.Requested | facts.Transitioned) else None
        )
        return log_filter.episode_id in (None, episode_id) and (
            not directory or _may_change_path(event, directory)
        )

    return [fact for fact in candidates if is_match(fact.event)]


def _may_change_path(event: facts.Event, path: str) -> bool:
    """Return whether the input of `event` names `path`, an ancestor or a descendant of it."""
    if not isinstance(event, facts.Requested | facts.Stored):
        return False
    return not event.input.paths or any(  # An input with no paths covers the whole tree.
        f"{admitted}/".startswith(f"{path}/") or path.startswith(f"{admitted}/")
        for admitted in map(decode_path, event.input.paths)
    )


def _load_requests(
    connection: Connection, workspace_id: WorkspaceId, scanned_facts: list[Fact]
) -> dict[OperationId, facts.Requested]:
    """Return the request of each operation in `scanned_facts`, even if another scan contains it."""
    events = [fact.event for fact in scanned_facts]
    operation_ids = {event.operation for event in events if isinstance(event, facts.OperationEvent)}
    operation_ids -= {event.operation for event in events if isinstance(event, facts.Requested)}
    if operation_ids:
        query = select(*tables.facts.c["position", "id", "body"]).where(
            tables.facts.c.subject.in_(operation_ids),
            tables.facts.c.workspace == tables.cast_subject_index_key(literal(workspace_id)),
            tables.facts.c.stage == facts.Requested.stage,
        )
        events += [_decode_row(workspace_id, row).event for row in connection.execute(query).all()]
    return {event.operation: event for event in events if isinstance(event, facts.Requested)}


def _build_entries(reader: SqlLedgerReader, source_facts: Sequence[Fact]) -> tuple[LogEntry, ...]:
    preview_keys = {
        fact.id: build_artifact_key(fact.workspace, fact.event.input.preview)
        for fact in source_facts
        if isinstance(fact.event, facts.Requested | facts.Stored)
    }
    bodies = reader.load_bodies(set(preview_keys.values()))
    previews = {fact_id: _format_preview(bodies[key]) for fact_id, key in preview_keys.items()}
    return tuple(
        LogEntry(
            fact.position,
            fact.id,
            to_datetime(fact.recorded_at),
            _redact_event(fact.event),
            fact.state.head,
            previews.get(fact.id),
        )
        for fact in source_facts
    )


def _format_preview(body: bytes | BodyUnavailable) -> str:
    return f"({body.reason})" if isinstance(body, BodyUnavailable) else body.decode()


def _redact_event(event: facts.Event) -> facts.Event:
    if isinstance(event, facts.Erased | facts.PauseRequested) and event.actor is not None:
        return replace(event, actor=redact_text(event.actor))
    if isinstance(event, facts.Settled) and event.recovery is not None:
        # An attestation is never truncated.
        actor, reason = event.recovery.actor, event.recovery.reason
        recovery = Recovery(redact_text(actor, len(actor)), redact_text(reason, len(reason)))
        return replace(event, recovery=recovery)
    return event


def _get_operation_id(event: facts.Event) -> OperationId | None:
    return OperationId(event.subject) if is_operation_subject(event.subject) else None


def _decode_row(workspace_id: WorkspaceId, row: Any) -> Fact:
    try:
        return facts.decode_fact(row.id, row.body)
    except CorruptError as error:
        raise CorruptError(
            f"Workspace {workspace_id} is corrupt at position {row.position}: {error}. Run"
            " `settleq verify`."
        ) from None
