"""A dry run's view of the ledger: one snapshot, plus the rows that earlier batches would write.

Those rows go to an overlay, which is a private temporary SQLite file with the ledger's own tables
and queries. So a dry run takes no lock, and its memory use does not grow with its length.
"""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, override

from msgspec.structs import astuple
from sqlalchemy import Connection, NullPool, create_engine

from settleq.core.facts import Artifact, Fact
from settleq.core.wait_queue import WaitQueueNode
from settleq.ledger import tables
from settleq.ledger.backends import sqlite_statements
from settleq.ledger.backends.base import BoundStatement, Database, QueryExecutor, RowChanges
from settleq.ledger.encryption import ArtifactCipher
from settleq.ledger.reader import (
    ArtifactKey,
    BodyUnavailable,
    ChunkKey,
    SqlLedgerReader,
    SubjectKey,
)
from settleq.protocol.episodes import EpisodeId
from settleq.protocol.errors import CorruptError
from settleq.protocol.values import Digest, OperationId, WorkspaceId

_TOMBSTONE = WaitQueueNode(OperationId(""), OperationId(""), None, None)
"""The overlay's row for a deleted node, which hides the ledger's. No operation has an empty id."""


class Overlay(QueryExecutor):
    """The temporary database of one dry run. Its bodies are encrypted with `cipher`."""

    build_keys_table = staticmethod(sqlite_statements.build_keys_table)

    def __init__(self, cipher: ArtifactCipher) -> None:
        self.cipher = cipher
        # An empty name makes SQLite spill to a temporary file, which it deletes on close.
        engine = create_engine("sqlite://", creator=lambda: sqlite3.connect(""), poolclass=NullPool)
        self.connection = engine.connect()
        tables.metadata.create_all(self.connection, checkfirst=False)

    def save_changes(self, changes: RowChanges) -> None:
        """Write the facts, artifacts, chunks and wait queue nodes in `changes` for later batches.

        The other tables are left empty, because the latest fact carries the workspace's state.
        """
        tombstones = [
            (*key, *astuple(_TOMBSTONE)) for key in changes.get(("delete", tables.lines), ())
        ]
        overlay_changes: RowChanges = {
            ("insert", tables.facts): changes.get(("insert", tables.facts), ()),
            ("insert", tables.artifacts): changes.get(("insert", tables.artifacts), ()),
            ("insert", tables.chunks): changes.get(("insert", tables.chunks), ()),
            ("upsert", tables.lines): [*changes.get(("upsert", tables.lines), ()), *tombstones],
        }
        sqlite_statements.write_changes(self.connection, overlay_changes)

    @override
    def execute_all(
        self, connection: Connection, statements: Sequence[BoundStatement]
    ) -> Iterator[list[Any]]:
        return sqlite_statements.execute_all(connection, statements)

    def close(self) -> None:
        self.connection.close()


class DryRunLedgerReader(SqlLedgerReader):
    """A reader of `database` in which the rows of `overlay` take precedence."""

    def __init__(self, connection: Connection, database: Database, overlay: Overlay) -> None:
        super().__init__(connection, database)
        self._overlay = SqlLedgerReader(overlay.connection, overlay)

    @override
    def load_workspaces(self, workspace_ids: Collection[WorkspaceId]) -> None:
        super().load_workspaces(workspace_ids)
        self._overlay.load_workspaces(workspace_ids)
        for workspace_id, workspace in self._overlay.workspaces.items():
            if workspace.latest_fact is not None:
                self.workspaces[workspace_id].latest_fact = workspace.latest_fact

    @override
    def close(self) -> None:
        super().close()
        self._overlay.close()

    @override
    def prefetch(
        self,
        subject_keys: Collection[SubjectKey],
        releasing_ids: Iterable[WorkspaceId],
        stream_keys: Collection[SubjectKey] = (),
    ) -> None:
        self._overlay.prefetch(subject_keys, (), stream_keys)
        super().prefetch(subject_keys, releasing_ids, stream_keys)

    @override
    def load_fact(self, workspace_id: WorkspaceId, position: int) -> Fact:
        with suppress(CorruptError):  # A fact that the overlay lacks is in the ledger.
            return self._overlay.load_fact(workspace_id, position)
        return super().load_fact(workspace_id, position)

    @override
    def load_history(self, workspace_id: WorkspaceId, subject: str) -> list[Fact]:
        committed_facts = super().load_history(workspace_id, subject)
        return committed_facts + self._overlay.load_history(workspace_id, subject)

    @override
    def find_latest_fact(self, workspace_id: WorkspaceId, stream: str) -> Fact | None:
        fact = self._overlay.find_latest_fact(workspace_id, stream)
        return fact or super().find_latest_fact(workspace_id, stream)

    @override
    def list_stream_facts(
        self, workspace_id: WorkspaceId, stream: str, after_position: int, limit: int
    ) -> list[Fact]:
        query = workspace_id, stream, after_position, limit
        return (super().list_stream_facts(*query) + self._overlay.list_stream_facts(*query))[:limit]

    @override
    def find_node(
        self, workspace_id: WorkspaceId, operation_id: OperationId
    ) -> WaitQueueNode | None:
        if node := self._overlay.find_node(workspace_id, operation_id):
            return None if node == _TOMBSTONE else node
        return super().find_node(workspace_id, operation_id)

    @override
    def find_cached_node(
        self, workspace_id: WorkspaceId, operation_id: OperationId
    ) -> WaitQueueNode | None:
        node = self._overlay.find_cached_node(workspace_id, operation_id)
        return node or super().find_cached_node(workspace_id, operation_id)

    @override
    def list_waiters(self, workspace_id: WorkspaceId, episode_id: EpisodeId) -> list[OperationId]:
        committed_ids = super().list_waiters(workspace_id, episode_id)
        return committed_ids + self._overlay.list_waiters(workspace_id, episode_id)

    @override
    def has_artifact(self, workspace_id: WorkspaceId, artifact: Artifact) -> bool:
        is_in_overlay = self._overlay.has_artifact(workspace_id, artifact)
        return is_in_overlay or super().has_artifact(workspace_id, artifact)

    @override
    def find_chunk_sizes(
        self, workspace_id: WorkspaceId, operation_id: OperationId, digests: Collection[Digest]
    ) -> dict[Digest, int]:
        query = workspace_id, operation_id, digests
        return super().find_chunk_sizes(*query) | self._overlay.find_chunk_sizes(*query)

    @override
    def load_chunk(self, key: ChunkKey) -> bytes | BodyUnavailable:
        body = self._overlay.load_chunk(key)
        return body if isinstance(body, bytes) else super().load_chunk(key)

    @override
    def load_bodies(
        self, keys: Collection[ArtifactKey]
    ) -> dict[ArtifactKey, bytes | BodyUnavailable]:
        overlay_bodies = self._overlay.load_bodies(keys)
        return super().load_bodies(keys) | {
            key: body for key, body in overlay_bodies.items() if isinstance(body, bytes)
        }
