"""The in-memory state of one workspace during a transaction, which the rules read and update."""

from bisect import bisect_left
from collections.abc import Collection
from functools import partial
from typing import Protocol

from settleq.core import facts
from settleq.core.facts import Artifact, Event, Fact, InputArtifacts, WorkspaceState
from settleq.core.operation_state import OperationState
from settleq.core.reducer import apply_event
from settleq.core.subjects import build_episode_stream
from settleq.core.wait_queue import WaitQueue, WaitQueueNode, build_broken_link_error
from settleq.protocol.episodes import Episode, EpisodeId
from settleq.protocol.errors import CorruptError, build_unknown_workspace_error
from settleq.protocol.values import Digest, FactId, Head, OperationId, TimestampMicros, WorkspaceId


class LedgerReader(Protocol):
    """Read access to committed data.

    Each call reads a bounded number of rows, and raises `CorruptError` if they are invalid.
    """

    @property
    def store_id(self) -> FactId:
        """The random id at the root of every workspace's hash chain."""

    def load_fact(self, workspace_id: WorkspaceId, position: int, /) -> Fact:
        """Return the fact at `position`, which must exist."""

    def load_history(self, workspace_id: WorkspaceId, subject: str, /) -> list[Fact]:
        """Return the facts of `subject`, oldest first."""

    def load_operation(
        self, workspace_id: WorkspaceId, operation_id: OperationId, /
    ) -> OperationState:
        """Return the reduction of the facts of `operation_id`, of which there may be none."""

    def find_node(
        self, workspace_id: WorkspaceId, operation_id: OperationId, /
    ) -> WaitQueueNode | None:
        """Return the wait queue's node for `operation_id`, if it has one."""

    def find_latest_fact(self, workspace_id: WorkspaceId, stream: str, /) -> Fact | None:
        """Return the latest fact of `stream`, if it has any."""

    def list_stream_facts(
        self, workspace_id: WorkspaceId, stream: str, after_position: int, limit: int, /
    ) -> list[Fact]:
        """Return the first `limit` facts of `stream` after `after_position`, oldest first."""

    def list_waiters(
        self, workspace_id: WorkspaceId, episode_id: EpisodeId, /
    ) -> list[OperationId]:
        """Return the operations whose wait queue nodes belong to `episode_id`, in any order."""

    def has_artifact(self, workspace_id: WorkspaceId, artifact: Artifact, /) -> bool:
        """Return whether the body of `artifact` is stored."""

    def find_chunk_sizes(
        self, workspace_id: WorkspaceId, operation_id: OperationId, digests: Collection[Digest], /
    ) -> dict[Digest, int]:
        """Return the size of each chunk in `digests` that is stored for `operation_id`."""


class WorkspaceAggregate:
    """One workspace's committed data, overlaid with the facts that were recorded since.

    `latest_fact` is the latest committed fact, and `reader` supplies all other committed data on
    demand. `corruption` describes an inconsistency that the caller detected while loading. To
    commit, the caller stores `new_facts`, `new_artifacts`, `new_chunks`, `upload_expiry_times` and
    `wait_queue.changes`.

    Any method that reads committed data raises `CorruptError` if that data is inconsistent.
    """

    def __init__(
        self,
        workspace_id: WorkspaceId,
        reader: LedgerReader,
        latest_fact: Fact | None = None,
        corruption: str | None = None,
    ) -> None:
        self.id = workspace_id
        self.latest_fact = latest_fact
        self.corruption = corruption
        self.wait_queue = WaitQueue(partial(reader.find_node, workspace_id))
        self.operations: dict[OperationId, OperationState] = {}
        """The operations that a recorded or replayed fact has changed."""
        self.new_facts: list[tuple[Fact, bytes]] = []
        """The uncommitted facts in order, each with its encoded body."""
        self.new_artifacts: dict[Artifact, bytes] = {}
        """The bodies of the uncommitted artifacts."""
        self.new_chunks: dict[tuple[OperationId, Digest], bytes] = {}
        """The bodies of the uncommitted chunks."""
        self.upload_expiry_times: dict[OperationId, TimestampMicros] = {}
        """The new expiry time of each upload that has received a chunk."""
        self._non_operation_events: dict[tuple[str, type], Event] = {}
        self._latest_fact_by_stream: dict[str, Fact] = {}
        self._reader = reader

    @property
    def state(self) -> WorkspaceState:
        """The state after the latest fact. Raises `CorruptError` if there is no fact."""
        if self.latest_fact is None:
            raise CorruptError(self.corruption or "the workspace was never opened")
        return self.latest_fact.state

    def load_fact(self, position: int) -> Fact:
        """Return the committed or uncommitted fact at `position`, which must exist."""
        if self.is_committed(position):
            return self._reader.load_fact(self.id, position)
        return self.new_facts[position - self.new_facts[0][0].position][0]

    def is_committed(self, position: int) -> bool:
        """Return whether the fact at `position` precedes all of `new_facts`."""
        return not self.new_facts or position < self.new_facts[0][0].position

    def find_head(self, revision: int) -> Head | None:
        """Return the head at `revision`, or `None` if the workspace has not reached it.

        Revisions never decrease as positions increase, so a binary search needs no extra index.
        """
        head = self.state.head
        if revision >= head.revision:
            return head if revision == head.revision else None
        next_position, _ = self._get_next_link()
        positions = range(1, next_position)
        index = bisect_left(
            positions, revision, key=lambda position: self.load_fact(position).state.head.revision
        )
        return self.load_fact(positions[index]).state.head

    def get_operation(self, operation_id: OperationId) -> OperationState:
        """Return the state of `operation_id`, whose status is `unknown` if it has no facts."""
        operation = self.operations.get(operation_id) or self._reader.load_operation(
            self.id, operation_id
        )
        if (operation.status in ("admitted", "paused")) != (self.state.holder == operation_id):
            raise CorruptError(
                f"operation {operation_id} is {operation.status}, which disagrees with the holder"
                " in the latest fact"
            )
        return operation

    def find_event[E: Event](self, subject: str, event_type: type[E]) -> E | None:
        """Return the event of `subject` that has the type `event_type`, if there is one.

        Uncommitted operation events are not searched: `get_operation` has those.
        """
        new_event = self._non_operation_events.get((subject, event_type))
        if isinstance(new_event, event_type):
            return new_event
        for fact in self._reader.load_history(self.id, subject):
            if isinstance(fact.event, event_type):
                return fact.event
        return None

    def find_latest_fact(self, stream: str) -> Fact | None:
        """Return the latest fact of `stream`, if it has any."""
        new_fact = self._latest_fact_by_stream.get(stream)
        return new_fact or self._reader.find_latest_fact(self.id, stream)

    def list_stream_facts(self, stream: str, after_position: int, limit: int) -> list[Fact]:
        """Return the first `limit` facts of `stream` after `after_position`, oldest first."""
        stream_facts = self._reader.list_stream_facts(self.id, stream, after_position, limit)
        if stream in self._latest_fact_by_stream:
            stream_facts += (
                fact
                for fact, _ in self.new_facts
                if fact.event.stream == stream and fact.position > after_position
            )
        return stream_facts[:limit]

    def find_episode(self, episode_id: EpisodeId) -> Episode | None:
        """Return the current record of `episode_id`, or `None` if it was never opened."""
        return facts.get_episode(self.find_latest_fact(build_episode_stream(episode_id)))

    def list_waiters(self, episode_id: EpisodeId) -> list[OperationId]:
        """Return the waiting operations of `episode_id`, sorted by id.

        The wait queue is only a projection, so each candidate is checked against its facts.
        """
        committed_ids = (
            self._reader.list_waiters(self.id, episode_id) if self.state.waiter_count else []
        )
        waiter_ids = []
        for operation_id in sorted({*committed_ids, *self.wait_queue.changes}):
            operation = self.get_operation(operation_id)
            request = operation.request
            if operation.status == "waiting" and request and request.episode == episode_id:
                waiter_ids.append(operation_id)
        return waiter_ids

    def has_input(self, input_artifacts: InputArtifacts) -> bool:
        """Return whether the body, the preview and any chunks of `input_artifacts` are stored."""
        if upload := input_artifacts.upload:
            sizes = self.find_chunk_sizes(OperationId(input_artifacts.body.subject), upload.chunks)
            if sizes.keys() != set(upload.chunks):
                return False
        return all(
            artifact in self.new_artifacts or self._reader.has_artifact(self.id, artifact)
            for artifact in (input_artifacts.body, input_artifacts.preview)
        )

    def find_chunk_sizes(
        self, operation_id: OperationId, digests: Collection[Digest]
    ) -> dict[Digest, int]:
        """Return the size of each chunk in `digests` that `operation_id` has uploaded."""
        return self._reader.find_chunk_sizes(self.id, operation_id, digests) | {
            digest: len(body)
            for digest in digests
            if (body := self.new_chunks.get((operation_id, digest)))
        }

    def validate_exists(self) -> None:
        """Raise `RejectedError` with `unknown_workspace` if the workspace was never opened."""
        if self.latest_fact is None and not self.corruption:
            raise build_unknown_workspace_error(self.id)

    def validate_projections(self) -> None:
        """Raise `CorruptError` if a projection that any command may use contradicts the facts."""
        if self.corruption:
            raise CorruptError(self.corruption)
        state = self.state
        for end_id in (state.first_waiter_id, state.last_waiter_id):
            if end_id is not None:
                self.wait_queue.validate_node(state, end_id)
                self._validate_waiting(end_id)
        if state.holder is None and state.first_waiter_id is not None:
            # Corruption in the second node would block the next grant, which reports no error.
            self.validate_adjacent_node(state, state.first_waiter_id)

    def validate_adjacent_node(self, state: WorkspaceState, removed_id: OperationId) -> None:
        """Raise `CorruptError` unless the node that replaces `removed_id` at an end is waiting.

        That node becomes `first_waiter_id` or `last_waiter_id` in an immutable fact, where an error
        could never be repaired.
        """
        if state.waiter_count > 1 and removed_id in (state.first_waiter_id, state.last_waiter_id):
            node = self.wait_queue.validate_node(state, removed_id)
            adjacent_id = node.previous_id or node.next_id
            if adjacent_id is None:
                raise build_broken_link_error(removed_id)
            self._validate_waiting(adjacent_id)

    def record_event(self, event: Event, now: TimestampMicros) -> None:
        """Append a fact for `event` to `new_facts`.

        The fact's time is `now` even if the clock has stepped back, so that a replay compares
        deadlines with the same time. Raises `CorruptError`, and changes nothing, if `event`
        violates an invariant.
        """
        position, previous_id = self._get_next_link()
        operation, state = apply_event(self, event, now)
        fact, body = facts.encode_fact(Fact(1, self.id, position, previous_id, now, event, state))
        self.new_facts.append((fact, body))
        if operation is None:
            self._non_operation_events[event.subject, type(event)] = event
        self._set_latest_fact(fact, operation)

    def replay_fact(self, fact: Fact) -> None:
        """Apply the stored `fact`, or raise `CorruptError` unless `record_event` could build it."""
        position, previous_id = self._get_next_link()
        if (fact.workspace, fact.position, fact.previous_id) != (self.id, position, previous_id):
            raise CorruptError("a fact is missing or does not link to the previous fact")
        operation, state = apply_event(self, fact.event, fact.recorded_at)
        if facts.resolve_head_event(state, fact.id) != fact.state:
            raise CorruptError("a fact's `state` is not the result of its `event`")
        self._set_latest_fact(fact, operation)

    def evict_operation(self, operation_id: OperationId) -> None:
        """Evict the ended `operation_id`, so that a long replay uses bounded memory."""
        self.operations.pop(operation_id, None)
        self.wait_queue.changes.pop(operation_id, None)

    def _get_next_link(self) -> tuple[int, FactId]:
        """Return the `position` and `previous_id` fields of the next fact."""
        if self.latest_fact is None:
            return 1, self._reader.store_id
        return self.latest_fact.position + 1, self.latest_fact.id

    def _validate_waiting(self, operation_id: OperationId) -> None:
        status = self.get_operation(operation_id).status
        if status != "waiting":
            raise CorruptError(f"operation {operation_id} is in the wait queue, but is {status}")

    def _set_latest_fact(self, fact: Fact, operation: OperationState | None) -> None:
        """Make `fact` the latest, and apply it to its stream and to `operation`."""
        self.latest_fact = fact
        if stream := fact.event.stream:
            self._latest_fact_by_stream[stream] = fact
        if operation is not None and isinstance(fact.event, facts.OperationEvent):
            self.operations[fact.event.operation] = operation.apply_fact(fact)
