"""Verify that the stored artifacts, chunks and bindings are exactly those that facts refer to."""

from collections.abc import Container, Iterator

from sqlalchemy import Connection, Table, func, select

from settleq.core import facts
from settleq.core.facts import Artifact, Fact
from settleq.core.operation_state import OperationState
from settleq.internal.batching import MAX_BATCH_BYTES
from settleq.ledger import tables
from settleq.ledger.audit.chunks import iter_orphan_chunk_findings, iter_unavailable_chunks
from settleq.ledger.audit.findings import AuditResult, Finding
from settleq.ledger.backends.base import Database, Row
from settleq.ledger.reader import (
    ArtifactKey,
    BodyUnavailable,
    SqlLedgerReader,
    build_artifact_key,
    build_chunk_keys,
)
from settleq.ledger.row_changes import build_binding_row

_MAX_PENDING_ROWS = 2048


class OrphanRowCounter:
    """The number of rows of `table` in each workspace that no fact refers to.

    No index of `table` starts with the workspace, so the constructor counts the rows of all
    workspaces in one query. It also reads each workspace's last position, so that facts recorded
    after that snapshot are ignored.
    """

    def __init__(self, connection: Connection, table: Table) -> None:
        self._table_name = table.name
        self._unreferenced_counts: dict[str, int] = {}
        self._snapshot_positions: dict[str, int] = {}
        last_position = (
            select(func.max(tables.facts.c.position))
            .where(tables.facts.c.workspace == table.c.workspace)
            .scalar_subquery()
        )
        query = select(table.c.workspace, func.count(), last_position).group_by(table.c.workspace)
        for workspace_id, row_count, position in connection.execute(query):
            self._unreferenced_counts[workspace_id] = row_count
            self._snapshot_positions[workspace_id] = position or 0

    def subtract_references(self, fact: Fact, row_count: int) -> None:
        """Subtract the `row_count` rows that `fact` refers to, if it is in the snapshot."""
        if fact.position <= self._snapshot_positions.get(fact.workspace, 0):
            self._unreferenced_counts[fact.workspace] -= row_count

    def iter_findings(self, corrupt_workspace_ids: Container[str]) -> Iterator[Finding]:
        """Yield a finding for each workspace that has orphan rows.

        `corrupt_workspace_ids` are skipped, because their unreadable facts may refer to the rows.
        """
        for workspace_id, orphan_count in self._unreferenced_counts.items():
            if orphan_count > 0 and workspace_id not in corrupt_workspace_ids:
                problem = f"{self._table_name} has {orphan_count} row(s) that no fact refers to"
                yield Finding(workspace_id, "evidence", problem)


class EvidenceVerifier:
    """A listener of a replay, which verifies each fact's rows in batches of bounded size."""

    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self._orphan_artifacts = OrphanRowCounter(connection, tables.artifacts)
        self._orphan_bindings = OrphanRowCounter(connection, tables.bindings)
        self._orphan_chunk_bindings = OrphanRowCounter(connection, tables.chunk_bindings)
        self._orphan_chunk_findings = list(iter_orphan_chunk_findings(connection))
        self._pending_artifacts: list[ArtifactKey] = []
        self._pending_bindings: list[Row] = []
        self._pending_bytes = 0
        self._result = AuditResult()

    def add_fact(self, connection: Connection, fact: Fact, operation: OperationState) -> None:
        """Queue the rows that `fact` refers to, and verify the batch if it is full.

        `operation` is the state of the fact's operation after the fact was applied.
        """
        event = fact.event
        if isinstance(event, facts.Requested | facts.Stored):
            # A stored input counts for its `Stored` fact only, not for the operations that use it.
            if event.input.body.subject == event.subject:
                self._add_artifacts(fact, event.input.body, event.input.preview)
            if isinstance(event, facts.Requested) and event.input.upload:
                self._verify_upload(connection, fact, event)
        elif isinstance(event, facts.Settled):
            self._add_artifacts(fact, event.result)
        elif isinstance(event, facts.Admitted):
            self._pending_bindings.append(build_binding_row(fact.workspace, operation))
            self._orphan_bindings.subtract_references(fact, 1)
        pending_count = len(self._pending_artifacts) + len(self._pending_bindings)
        if pending_count > _MAX_PENDING_ROWS or self._pending_bytes > MAX_BATCH_BYTES:
            self._verify_pending_rows(connection)

    def collect_result(self, connection: Connection) -> AuditResult:
        """Verify the pending rows, and return the result accumulated since the previous call."""
        self._verify_pending_rows(connection)
        result, self._result = self._result, AuditResult()
        return result

    def list_orphan_findings(self, corrupt_workspace_ids: Container[str]) -> list[Finding]:
        """Report the orphan rows outside `corrupt_workspace_ids`. Call this after the last fact."""
        return [
            *self._orphan_artifacts.iter_findings(corrupt_workspace_ids),
            *self._orphan_bindings.iter_findings(corrupt_workspace_ids),
            *self._orphan_chunk_bindings.iter_findings(corrupt_workspace_ids),
            *self._orphan_chunk_findings,
        ]

    def _add_artifacts(self, fact: Fact, *artifacts: Artifact) -> None:
        self._orphan_artifacts.subtract_references(fact, len(artifacts))
        for artifact in artifacts:
            self._pending_artifacts.append(build_artifact_key(fact.workspace, artifact))
            self._pending_bytes += artifact.size

    def _verify_upload(self, connection: Connection, fact: Fact, request: facts.Requested) -> None:
        reader = SqlLedgerReader(connection, self._database)
        chunk_count = len(build_chunk_keys(fact.workspace, request))
        self._orphan_chunk_bindings.subtract_references(fact, chunk_count)
        if erasure := reader.find_erasure(fact.workspace, request.operation):
            self._orphan_chunk_bindings.subtract_references(erasure, -chunk_count)
            return
        for (*_, digest), body in iter_unavailable_chunks(reader, fact.workspace, request):
            self._report_body(fact.workspace, f"chunk {digest} of {request.operation}", body)

    def _verify_pending_rows(self, connection: Connection) -> None:
        reader = SqlLedgerReader(connection, self._database)
        bodies = reader.load_bodies(self._pending_artifacts)
        for (workspace_id, artifact_id, _), body in bodies.items():
            if isinstance(body, BodyUnavailable):
                self._report_body(workspace_id, f"artifact {artifact_id}", body)
        for workspace_id, operation_id, *_ in reader.list_missing_bindings(self._pending_bindings):
            self._report_corrupt_row(workspace_id, f"the binding of {operation_id}")
        self._pending_artifacts, self._pending_bindings, self._pending_bytes = [], [], 0

    def _report_body(self, workspace_id: str, description: str, body: BodyUnavailable) -> None:
        if body.kind == "key_missing":
            self._result.unchecked_count += 1
        elif body.kind in ("missing", "altered"):
            self._report_corrupt_row(workspace_id, description)

    def _report_corrupt_row(self, workspace_id: str, description: str) -> None:
        problem = f"{description} is missing or altered"
        self._result.findings.append(Finding(workspace_id, "evidence", problem))
