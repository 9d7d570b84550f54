"""The rows that a transaction writes for the new facts and chunks of its aggregates."""

from sqlalchemy import Table

from settleq.core.facts import Admitted, Fact, Requested
from settleq.core.operation_state import OperationState
from settleq.ledger import tables
from settleq.ledger.backends.base import Row, RowChanges, WriteAction
from settleq.ledger.encryption import ArtifactCipher
from settleq.ledger.projections import build_projection_changes
from settleq.ledger.reader import SqlLedgerReader, build_artifact_key, build_chunk_keys
from settleq.protocol.values import WorkspaceId

_WRITE_ORDER: tuple[tuple[WriteAction, Table], ...] = (
    ("insert", tables.workspaces),
    ("upsert", tables.workspaces),
    ("insert", tables.facts),
    ("insert", tables.artifacts),
    ("insert", tables.bindings),
    ("insert", tables.chunks),
    ("upsert", tables.uploads),
    ("insert", tables.chunk_bindings),
    ("upsert", tables.heads),
    ("insert", tables.reservations),
    ("upsert", tables.reservations),
    ("delete", tables.reservations),
    ("upsert", tables.lines),
    ("delete", tables.lines),
)
"""Every kind of write, in an order that satisfies the foreign keys."""


def build_row_changes(reader: SqlLedgerReader, cipher: ArtifactCipher) -> RowChanges:
    """Return the writes for the new facts and chunks in `reader`. `cipher` encrypts bodies."""
    changes = {**_build_fact_changes(reader, cipher), **_build_upload_changes(reader, cipher)}
    return {change: rows for change in _WRITE_ORDER if (rows := changes.get(change))}


def _build_upload_changes(reader: SqlLedgerReader, cipher: ArtifactCipher) -> RowChanges:
    chunk_rows: list[Row] = []
    upload_rows: list[Row] = []
    for workspace in reader.workspaces.values():
        for (operation_id, digest), body in workspace.new_chunks.items():
            key = workspace.id, operation_id, digest
            chunk_rows.append((*key, len(body), cipher.current_key_id, cipher.encrypt(body, *key)))
        for operation_id, expiry_time in workspace.upload_expiry_times.items():
            upload_rows.append((workspace.id, operation_id, expiry_time))
    return {("insert", tables.chunks): chunk_rows, ("upsert", tables.uploads): upload_rows}


def _build_fact_changes(reader: SqlLedgerReader, cipher: ArtifactCipher) -> RowChanges:
    workspaces = [workspace for workspace in reader.workspaces.values() if workspace.new_facts]
    if not workspaces:
        return {}
    changes = build_projection_changes(workspaces, reader.committed_states, reader.find_cached_node)
    # A plain insert lets a unique key refuse any fact that was decided without a working lock.
    fact_rows = changes["insert", tables.facts] = []
    artifact_rows = changes["insert", tables.artifacts] = []
    binding_rows = changes["insert", tables.bindings] = []
    chunk_binding_rows = changes["insert", tables.chunk_bindings] = []
    for workspace in workspaces:
        for fact, body in workspace.new_facts:
            fact_rows.append(build_fact_row(fact, body))
            if isinstance(fact.event, Admitted):
                operation = workspace.operations[fact.event.operation]
                binding_rows.append(build_binding_row(workspace.id, operation))
            elif isinstance(fact.event, Requested) and fact.event.input.upload:
                chunk_binding_rows += build_chunk_keys(workspace.id, fact.event)
        for artifact, body in workspace.new_artifacts.items():
            key = build_artifact_key(workspace.id, artifact)
            artifact_rows.append((*key, cipher.current_key_id, cipher.encrypt(body, *key)))
    return changes


def build_fact_row(fact: Fact, body: bytes) -> Row:
    """Return the `facts` row for `fact`, whose encoded form is `body`."""
    event = fact.event
    stream_key = event.stream and tables.build_stream_key(fact.workspace, event.stream)
    return fact.workspace, fact.position, event.subject, event.stage, stream_key, fact.id, body


def build_binding_row(workspace_id: WorkspaceId, operation: OperationState) -> Row:
    """Return the `bindings` row that ties the grant of the admitted `operation` to its input."""
    request, grant = operation.request, operation.grant
    if request is None or grant is None:
        raise AssertionError("`operation` has no binding, because it was not admitted")
    body, preview = request.input.body, request.input.preview
    artifact_columns = body.id, body.digest, preview.id, preview.digest
    return workspace_id, request.operation, grant.position, *artifact_columns, grant.granted_at
