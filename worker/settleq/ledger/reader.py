"""The read cache of one transaction.

The rows that a batch is likely to need are prefetched with a fixed number of queries, and any
others are read on demand.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

from msgspec.structs import astuple
from sqlalchemy import Connection, Select

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.facts import Artifact, Fact, WorkspaceState
from settleq.core.operation_state import UNKNOWN_OPERATION, OperationState
from settleq.core.subjects import OPENING_SUBJECT, build_episode_stream, get_artifact_subject
from settleq.core.wait_queue import WaitQueueNode
from settleq.ledger import tables
from settleq.ledger.backends.base import BoundStatement, QueryExecutor, Row, bind_keys
from settleq.ledger.encryption import MissingKeyError
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.episodes import EpisodeId
from settleq.protocol.errors import CorruptError
from settleq.protocol.values import Digest, FactId, OperationId, WorkspaceId

type SubjectKey = tuple[WorkspaceId, str]
"""A workspace, and a subject or a stream in it."""
type ArtifactKey = tuple[WorkspaceId, str, str]
"""A workspace, an artifact's id and its digest."""
type ChunkKey = tuple[WorkspaceId, OperationId, Digest]


class BodyUnavailable(NamedTuple):
    """The reason why an artifact's body cannot be read.

    Only `missing` and `altered` are corruption. `locked` means that the encryption key is missing.
    """

    kind: Literal["missing", "altered", "erased", "key_missing"]
    reason: str


_MISSING = BodyUnavailable("missing", "it is missing")
_ALTERED = BodyUnavailable("altered", "it does not match its digest")
_ERASED = BodyUnavailable("erased", "it was erased")


class SqlLedgerReader:
    """The `LedgerReader` for the transaction on `connection`, and the aggregates that it loaded.

    A method that returns facts raises `CorruptError` if one is altered or wrongly indexed.
    """

    def __init__(self, connection: Connection, database: QueryExecutor) -> None:
        self._connection = connection
        self._database = database
        self._queries = database.queries
        self._execute = partial(database.execute, connection)
        self._store_id: FactId | None = None
        self._history_rows: dict[SubjectKey, list[Row]] = {}
        self._operations: dict[SubjectKey, OperationState] = {}
        self._nodes: dict[SubjectKey, WaitQueueNode | None] = {}
        self._latest_stream_rows: dict[str, Row] = {}
        self._artifact_presence: dict[ArtifactKey, bool] = {}
        self._unopened_ids: set[WorkspaceId] = set()
        self.workspaces: dict[WorkspaceId, WorkspaceAggregate] = {}
        self.committed_states: dict[WorkspaceId, WorkspaceState] = {}
        """The state of each open workspace before this transaction."""
        self.workspaces_with_dead_letters: set[WorkspaceId] = set()

    def load_workspaces(self, workspace_ids: Collection[WorkspaceId]) -> None:
        """Add an aggregate to `workspaces` for each of `workspace_ids`, without locking it."""
        queries = self.build_initial_queries(workspace_ids, ())
        self.load_rows((), *self._database.execute_all(self._connection, queries))

    def build_initial_queries(
        self, workspace_ids: Collection[WorkspaceId], subject_keys: Collection[SubjectKey]
    ) -> list[BoundStatement]:
        """Return the queries for `workspace_ids` and `subject_keys` whose rows `load_rows` takes.

        They depend on no other read, so they can share a round trip with the lock.
        """
        # Rows are written in this order, so batches that open the same workspaces cannot deadlock.
        keys = [(key,) for key in sorted(workspace_ids) if key not in self.workspaces]
        queries: list[BoundStatement] = [(self._queries.workspaces, bind_keys(keys))]
        if subject_keys:
            queries.append((self._queries.histories, bind_keys(subject_keys)))
        return queries

    def load_rows(
        self,
        subject_keys: Collection[SubjectKey],
        workspace_rows: Sequence[Row],
        history_rows: Sequence[Row] = (),
    ) -> None:
        """Build an aggregate from each of `workspace_rows`, and cache the `subject_keys` histories.

        An aggregate whose projections disagree with its latest fact is marked as corrupt.
        """
        self._cache_histories(subject_keys, history_rows)
        for workspace_id, fact_id, body, has_dead_letter, position, *projections in workspace_rows:
            fact, corruption = None, None
            try:
                if fact_id is not None:
                    fact = facts.decode_fact(fact_id, body)
                    self.committed_states[workspace_id] = fact.state
                else:
                    self._unopened_ids.add(workspace_id)
                corruption = find_projection_mismatch(workspace_id, fact, position, *projections)
                if fact and position and position > fact.position:
                    # Not even a retry may be adopted: the remaining facts can show a reservation
                    # that has since been released.
                    corruption = f"its facts after position {fact.position} are missing"
                    fact = None
            except CorruptError as error:
                corruption = str(error)
            self.workspaces[workspace_id] = WorkspaceAggregate(workspace_id, self, fact, corruption)
            if has_dead_letter:
                self.workspaces_with_dead_letters.add(workspace_id)

    def close(self) -> None:
        """Break the reference cycle with the aggregates, so that their bodies are freed at once."""
        self.workspaces.clear()

    def prefetch(
        self,
        subject_keys: Collection[SubjectKey],
        releasing_ids: Iterable[WorkspaceId],
        stream_keys: Collection[SubjectKey] = (),
    ) -> None:
        """Cache the histories of `subject_keys`, both ends of each wait queue, and `stream_keys`.

        For the workspaces in `releasing_ids`, whose reservation may pass to a waiter, also cache
        what that grant needs.
        """
        states = self.committed_states
        subject_keys = [key for key in subject_keys if key[0] in states]
        if queued_states := {key: state for key, state in states.items() if state.waiter_count}:
            advancing_ids = queued_states.keys() & releasing_ids
            self._prefetch_wait_queues(subject_keys, queued_states, advancing_ids)
            stream_keys = [*stream_keys, *self._prefetch_next_grants(advancing_ids)]
        else:
            self._fetch_histories(set(subject_keys))
        if stream_keys:
            self.prefetch_streams(stream_keys)

    def prefetch_streams(self, stream_keys: Iterable[SubjectKey]) -> None:
        """Cache the latest fact of each stream in `stream_keys`."""
        keys = {(tables.build_stream_key(*stream_key),) for stream_key in stream_keys}
        uncached_keys = [key for key in keys if key[0] not in self._latest_stream_rows]
        rows = self._select_by_keys(self._queries.streams, uncached_keys)
        self._latest_stream_rows.update((row[0], row[1:]) for row in rows)

    @property
    def store_id(self) -> FactId:
        """The random id from which every chain of facts starts."""
        if self._store_id is None:
            self._store_id = load_store_id(self._connection)
        return self._store_id

    def load_fact(self, workspace_id: WorkspaceId, position: int) -> Fact:
        """Return the fact at `position` in `workspace_id`, or raise `CorruptError`."""
        if position == 1:
            # Read by subject, so that one prefetch serves a batch of retried `open` commands.
            matches = self.load_history(workspace_id, OPENING_SUBJECT)
        else:
            values: dict[str, str | int] = {"workspace_id": workspace_id, "position": position}
            matches = [facts.decode_fact(*row) for row in self._execute(self._queries.fact, values)]
        if not matches or (matches[0].workspace, matches[0].position) != (workspace_id, position):
            raise CorruptError(f"fact {position} is missing")
        return matches[0]

    def load_history(self, workspace_id: WorkspaceId, subject: str) -> list[Fact]:
        """Return the facts about `subject` in `workspace_id`, oldest first."""
        key = workspace_id, subject
        if workspace_id in self._unopened_ids:
            return []
        if key not in self._history_rows:
            self._fetch_histories([key])
        history = [
            facts.decode_fact(fact_id, body) for _, fact_id, body in sorted(self._history_rows[key])
        ]
        for fact in history:
            if (fact.workspace, fact.event.subject) != key:
                raise CorruptError(f"fact {fact.position} is indexed under the wrong subject")
        return history

    def load_operation(
        self, workspace_id: WorkspaceId, operation_id: OperationId
    ) -> OperationState:
        """Return the committed state of `operation_id`, which may be `UNKNOWN_OPERATION`."""
        key = workspace_id, operation_id
        operation = self._operations.get(key)
        if operation is None:
            history = self.load_history(workspace_id, operation_id)
            operation = reduce(OperationState.apply_fact, history, UNKNOWN_OPERATION)
            self._operations[key] = operation
        return operation

    def find_node(
        self, workspace_id: WorkspaceId, operation_id: OperationId
    ) -> WaitQueueNode | None:
        """Return the stored wait queue node of `operation_id`, if it has one."""
        key = workspace_id, operation_id
        if key not in self._nodes:
            self._fetch_nodes([key])
        return self._nodes[key]

    def find_cached_node(
        self, workspace_id: WorkspaceId, operation_id: OperationId
    ) -> WaitQueueNode | None:
        """Return the stored node of `operation_id` if it is cached, as any that was changed is."""
        return self._nodes.get((workspace_id, operation_id))

    def find_latest_fact(self, workspace_id: WorkspaceId, stream: str) -> Fact | None:
        """Return the latest fact of `stream` in `workspace_id`, if it has any."""
        self.prefetch_streams([(workspace_id, stream)])
        fact_id, body = self._latest_stream_rows[tables.build_stream_key(workspace_id, stream)]
        return None if fact_id is None else _decode_stream_fact(workspace_id, stream, fact_id, body)

    def list_stream_facts(
        self, workspace_id: WorkspaceId, stream: str, after_position: int, limit: int
    ) -> list[Fact]:
        """Return the first `limit` facts of `stream` after `after_position`, oldest first."""
        values: dict[str, str | int] = {
            "stream_key": tables.build_stream_key(workspace_id, stream),
            "after": after_position,
            "row_limit": limit,
        }
        rows = self._execute(self._queries.stream_page, values)
        return [_decode_stream_fact(workspace_id, stream, *row) for row in rows]

    def list_waiters(self, workspace_id: WorkspaceId, episode_id: EpisodeId) -> list[OperationId]:
        """Return the waiting operations of `episode_id`.

        They are about to be removed from the wait queue, so their nodes and facts are prefetched.
        """
        values = {"workspace_id": workspace_id, "episode_id": episode_id}
        operation_ids = [row[0] for row in self._execute(self._queries.episode_waiters, values)]
        self._fetch_nodes([(workspace_id, operation_id) for operation_id in operation_ids])
        self._fetch_histories(self._nodes)
        return operation_ids

    def has_artifact(self, workspace_id: WorkspaceId, artifact: Artifact) -> bool:
        """Return whether `artifact` has a stored body, without reading it."""
        key = build_artifact_key(workspace_id, artifact)
        if key not in self._artifact_presence:
            self._fetch_artifact_presence([key])
        return self._artifact_presence[key]

    def load_bodies(
        self, keys: Collection[ArtifactKey]
    ) -> dict[ArtifactKey, bytes | BodyUnavailable]:
        """Map each of `keys` to its decrypted and verified body, or to why that is unavailable."""
        bodies: dict[ArtifactKey, bytes | BodyUnavailable] = dict.fromkeys(keys, _MISSING)
        cleared_keys = []
        rows = self._select_by_keys(self._queries.bodies, keys)
        for workspace_id, artifact_id, digest, key_id, stored_body in rows:
            key = workspace_id, artifact_id, digest
            if stored_body is not None:
                bodies[key] = verify_body(self._decrypt_body(key, key_id, stored_body), digest)
            elif workspace_id is not None:
                cleared_keys.append(key)
        # A cleared body counts as erased only if a fact records the erasure.
        subject_keys = {key: (key[0], get_artifact_subject(key[1])) for key in cleared_keys}
        self._fetch_histories(set(subject_keys.values()))
        for key, subject_key in subject_keys.items():
            if self.find_erasure(*subject_key):
                bodies[key] = _ERASED
        return bodies

    def find_erasure(self, workspace_id: WorkspaceId, subject: str) -> Fact | None:
        """Return the fact that erased `subject`, if it has one and its facts are intact."""
        with suppress(CorruptError):
            history = self.load_history(workspace_id, subject)
            return next((fact for fact in history if isinstance(fact.event, facts.Erased)), None)
        return None

    def find_chunk_sizes(
        self, workspace_id: WorkspaceId, operation_id: OperationId, digests: Collection[Digest]
    ) -> dict[Digest, int]:
        """Return the size of each stored chunk in `digests`, without reading its body."""
        keys = {(workspace_id, operation_id, digest) for digest in digests}
        rows = self._select_by_keys(self._queries.chunk_sizes, keys)
        return {digest: size for _, _, digest, size in rows if digest is not None}

    def load_chunk(self, key: ChunkKey) -> bytes | BodyUnavailable:
        """Return the decrypted but unverified body of the chunk `key`, or why it is unavailable."""
        if self.find_erasure(*key[:2]):  # Its row is deleted only after that fact has committed.
            return _ERASED
        ((*_, key_id, stored_body),) = self._select_by_keys(self._queries.chunk_bodies, [key])
        return _MISSING if stored_body is None else self._decrypt_body(key, key_id, stored_body)

    def list_unbound_chunks(self, keys: Collection[ChunkKey]) -> list[ChunkKey]:
        """Return the `keys` that `chunk_bindings` lacks."""
        bound_keys = set(map(tuple, self._select_by_keys(self._queries.chunk_bindings, keys)))
        return [key for key in keys if key not in bound_keys]

    def list_missing_bindings(self, expected_rows: Collection[Row]) -> list[Row]:
        """Return the `expected_rows` that `bindings` lacks, or holds with other values."""
        keys = [row[:2] for row in expected_rows]
        stored_rows = set(map(tuple, self._select_by_keys(self._queries.bindings, keys)))
        return [row for row in expected_rows if row not in stored_rows]

    def _prefetch_wait_queues(
        self,
        subject_keys: Collection[SubjectKey],
        queued_states: dict[WorkspaceId, WorkspaceState],
        advancing_ids: set[WorkspaceId],
    ) -> None:
        """Cache the nodes and histories of `subject_keys` and of the ends of each wait queue.

        In `advancing_ids`, cache their adjacent operations too, since one may become an end.
        """
        keys = set(subject_keys)
        command_counts = Counter(workspace_id for workspace_id, _ in subject_keys)
        for workspace_id, state in queued_states.items():
            keys.update(
                (workspace_id, end_id)
                for end_id in (state.first_waiter_id, state.last_waiter_id)
                if end_id
            )
        self._fetch_nodes([key for key in keys if key[0] in queued_states])
        adjacent_keys = {key for key in self._nodes if key[0] in advancing_ids} - keys
        self._fetch_histories(keys | adjacent_keys)
        # A later command in the batch validates the new end against its own adjacent node.
        self._fetch_nodes([key for key in adjacent_keys if command_counts[key[0]] > 1])

    def _prefetch_next_grants(self, workspace_ids: set[WorkspaceId]) -> list[SubjectKey]:
        """Cache whether each first waiter's input exists, and return their episodes' streams."""
        artifact_keys, stream_keys = set(), []
        for workspace_id in workspace_ids:
            first_id = self.committed_states[workspace_id].first_waiter_id or OperationId(
                OPENING_SUBJECT
            )
            try:
                request = self.load_operation(workspace_id, first_id).request
            except CorruptError:
                continue  # The command that needs this operation reports the corruption.
            if request is not None:
                artifact_keys.add(build_artifact_key(workspace_id, request.input.body))
                artifact_keys.add(build_artifact_key(workspace_id, request.input.preview))
                if request.episode:
                    stream_keys.append((workspace_id, build_episode_stream(request.episode)))
        self._fetch_artifact_presence(artifact_keys)
        return stream_keys

    def _fetch_histories(self, keys: Collection[SubjectKey]) -> None:
        uncached_keys = [key for key in keys if key not in self._history_rows]
        rows = self._select_by_keys(self._queries.histories, uncached_keys)
        self._cache_histories(uncached_keys, rows)

    def _cache_histories(self, keys: Collection[SubjectKey], rows: Sequence[Row]) -> None:
        rows_by_key = defaultdict(list)
        for row in rows:
            if row[0] is not None:
                rows_by_key[row[:2]].append(row[2:])
        self._history_rows.update((key, rows_by_key[key]) for key in keys)

    def _fetch_nodes(self, keys: Collection[SubjectKey]) -> None:
        """Cache the nodes of `keys`, and the previous and next node of each."""
        self._nodes.update(dict.fromkeys(keys))
        column_count = len(tables.lines.c)
        for row in self._select_by_keys(self._queries.nodes, keys):
            for start in range(0, len(row), column_count):
                workspace_id, operation_id, *fields = row[start : start + column_count]
                if workspace_id is not None:
                    self._nodes[workspace_id, operation_id] = WaitQueueNode(*fields)

    def _fetch_artifact_presence(self, keys: Collection[ArtifactKey]) -> None:
        self._artifact_presence.update(dict.fromkeys(keys, False))
        rows = self._select_by_keys(self._queries.artifact_presence, keys)
        for workspace_id, artifact_id, digest, has_body in rows:
            self._artifact_presence[workspace_id, artifact_id, digest] = bool(has_body)

    def _decrypt_body(
        self, row_key: Sequence[str], key_id: str | None, stored_body: object
    ) -> bytes | BodyUnavailable:
        try:
            return self._database.cipher.decrypt(key_id, stored_body, *row_key) or _ALTERED
        except MissingKeyError as error:
            return BodyUnavailable("key_missing", str(error))

    def _select_by_keys(self, query: Select[Any], keys: Collection[Sequence[str]]) -> Sequence[Row]:
        return self._execute(query, bind_keys(keys)) if keys else ()


def build_artifact_key(workspace_id: WorkspaceId, artifact: Artifact) -> ArtifactKey:
    """Return the columns that identify the row of `artifact` in `workspace_id`."""
    return workspace_id, artifact.id, artifact.digest


def build_chunk_keys(workspace_id: WorkspaceId, request: facts.Requested) -> list[ChunkKey]:
    """Return the key of each distinct chunk that `request` names, in order."""
    digests = request.input.upload.chunks if request.input.upload else ()
    return [(workspace_id, request.operation, digest) for digest in dict.fromkeys(digests)]


def verify_body(body: bytes | BodyUnavailable, digest: str) -> bytes | BodyUnavailable:
    """Return `body`, unless it is readable and its SHA-256 is not `digest`."""
    return _ALTERED if isinstance(body, bytes) and compute_digest(body) != digest else body


def load_store_id(connection: Connection) -> FactId:
    """Return the store's random id. Raises `CorruptError` if its row is missing."""
    row = connection.execute(tables.store.select()).first()
    if row is None:
        raise CorruptError("the store's id is missing")
    return FactId(row.id)


def find_projection_mismatch(
    workspace_id: WorkspaceId,
    latest_fact: Fact | None,
    position: int | None,
    holder: str | None,
    has_waiters: int | None,
    *head: object,
) -> str | None:
    """Return how the stored projections of `workspace_id` contradict `latest_fact`, if they do.

    `position`, `holder`, `has_waiters` and `head` are the last columns of `Queries.workspaces`.
    """
    if latest_fact is None:
        return "its facts are missing" if position or holder or has_waiters or any(head) else None
    state = latest_fact.state
    if latest_fact.workspace != workspace_id or latest_fact.position != position:
        return f"the latest fact, at position {latest_fact.position}, is not the last one recorded"
    if astuple(state.head) != head:
        return "the head disagrees with the facts"
    if state.holder != holder:
        return "the reservation disagrees with the facts"
    if bool(state.waiter_count) != bool(has_waiters):
        return "the wait queue disagrees with the facts"
    return None


def _decode_stream_fact(
    workspace_id: WorkspaceId, stream: str, fact_id: FactId, body: bytes
) -> Fact:
    fact = facts.decode_fact(fact_id, body)
    if (fact.workspace, fact.event.stream) != (workspace_id, stream):
        raise CorruptError(f"fact {fact.position} is indexed under the wrong stream")
    return fact
