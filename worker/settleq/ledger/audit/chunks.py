"""Verify the chunks of uploads, one at a time."""

from collections.abc import Iterator

from sqlalchemy import Connection, exists, func, select

from settleq.core import facts
from settleq.ledger.audit.findings import Finding
from settleq.ledger.chunk_deletion import IS_UNBOUND
from settleq.ledger.reader import (
    BodyUnavailable,
    ChunkKey,
    SqlLedgerReader,
    build_chunk_keys,
    verify_body,
)
from settleq.ledger.tables import chunks, uploads
from settleq.protocol.values import WorkspaceId

_UNBOUND = BodyUnavailable("missing", "its binding is missing")


def iter_unavailable_chunks(
    reader: SqlLedgerReader, workspace_id: WorkspaceId, request: facts.Requested
) -> Iterator[tuple[ChunkKey, BodyUnavailable]]:
    """Yield each chunk of `request` that is not intact and bound, with the reason."""
    keys = build_chunk_keys(workspace_id, request)
    unbound_keys = set(reader.list_unbound_chunks(keys))
    for key in keys:
        body = verify_body(reader.load_chunk(key), key[2])
        if isinstance(body, BodyUnavailable):
            yield key, body
        elif key in unbound_keys:
            yield key, _UNBOUND


def iter_orphan_chunk_findings(connection: Connection) -> Iterator[Finding]:
    """Yield a finding for each workspace with chunks that are not bound and would never expire."""
    has_expiry = exists().where(*(key == chunks.c[key.name] for key in uploads.primary_key))
    query = select(chunks.c.workspace, func.count()).where(IS_UNBOUND, ~has_expiry)
    for workspace_id, chunk_count in connection.execute(query.group_by(chunks.c.workspace)):
        problem = f"chunks has {chunk_count} row(s) with neither a binding nor an expiry time"
        yield Finding(workspace_id, "evidence", problem)
