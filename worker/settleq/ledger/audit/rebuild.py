"""The repair of projections from the facts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from sqlalchemy import Table

from settleq.ledger import tables
from settleq.ledger.audit.findings import AuditResult
from settleq.ledger.audit.replay import (
    WorkspaceReplay,
    iter_workspace_pages,
    load_derived_rows,
    replay_workspaces,
)
from settleq.ledger.backends.base import Database, Row, RowChanges, WriteAction
from settleq.ledger.projections import build_projection_rows


def rebuild_projections(database: Database) -> Iterator[AuditResult]:
    """Repair the projections of `database`, and yield a result for each page of workspaces.

    A workspace with corrupt facts is reported and left unchanged. The full replay runs on a
    snapshot, so workers wait only while the facts that were appended during it are replayed.
    Raises `CorruptError` if the store's id is missing.
    """
    for workspace_ids in iter_workspace_pages(database):
        with database.begin_read() as (connection, _):
            replays = replay_workspaces(database, connection, workspace_ids)
        result = AuditResult(len(workspace_ids), sum(replay.position for replay in replays))
        if repairable_replays := _list_repairable(replays):
            result.rebuilt_workspaces = _repair_projections(database, repairable_replays)
        result.findings = [replay.list_findings()[0] for replay in replays if replay.corruption]
        yield result


def _list_repairable(replays: Sequence[WorkspaceReplay]) -> list[WorkspaceReplay]:
    """Return the `replays` that have valid facts and mismatched projections."""
    return [replay for replay in replays if not replay.corruption and replay.list_findings()]


def _repair_projections(database: Database, replays: Sequence[WorkspaceReplay]) -> list[str]:
    """Bring `replays` up to date under their locks, and return the ids of those repaired."""
    workspace_ids = [replay.workspace.id for replay in replays]
    columns = tables.facts.c
    with database.begin_transaction(write=True) as connection:
        database.start_transaction(connection, write=True, lock=workspace_ids)
        replays[0].reader.set_connection(connection, database)  # They all share one reader.
        for replay in replays:
            later_facts = tables.facts.select().where(
                columns.workspace == replay.workspace.id, columns.position > replay.position
            )
            for row in connection.execute(later_facts.order_by(columns.position)):
                replay.replay_row(row)
        load_derived_rows(connection, replays)
        if replays := _list_repairable(replays):
            database.write_changes(connection, _build_corrections(replays))
    return [replay.workspace.id for replay in replays]


def _build_corrections(replays: Sequence[WorkspaceReplay]) -> RowChanges:
    changes: dict[tuple[WriteAction, Table], list[Row]] = defaultdict(list)
    for replay in replays:
        for table, expected_rows in build_projection_rows(replay.workspace).items():
            stored_rows, key_length = replay.stored_rows[table], len(table.primary_key)
            expected_keys = {row[:key_length] for row in expected_rows}
            changes["upsert", table] += expected_rows - stored_rows
            changes["delete", table] += {row[:key_length] for row in stored_rows} - expected_keys
    return {change: rows for change, rows in changes.items() if rows}
