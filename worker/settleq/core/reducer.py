"""The reducer, which computes the workspace state after an event.

New events and replayed facts both pass through it, so it checks every invariant independently of
the rules. An event that violates one raises `CorruptError` before anything changes.
"""

from typing import Protocol, assert_never

from msgspec.structs import replace

from settleq.core import facts
from settleq.core.episode_state import find_next_state
from settleq.core.facts import THIS_FACT, Event, Fact, WorkspaceState
from settleq.core.operation_state import OperationState
from settleq.core.wait_queue import WaitQueue
from settleq.protocol.commands import Successor
from settleq.protocol.episodes import Episode, EpisodeId
from settleq.protocol.errors import CorruptError
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import Head, OperationId, TimestampMicros, parse_timestamp


class WorkspaceView(Protocol):
    """The part of `WorkspaceAggregate` that the reducer uses. It mutates only `wait_queue`."""

    @property
    def latest_fact(self) -> Fact | None: ...

    @property
    def state(self) -> WorkspaceState: ...

    @property
    def wait_queue(self) -> WaitQueue: ...

    def get_operation(self, operation_id: OperationId) -> OperationState: ...

    def find_episode(self, episode_id: EpisodeId) -> Episode | None: ...

    def find_head(self, revision: int) -> Head | None: ...

    def validate_adjacent_node(self, state: WorkspaceState, removed_id: OperationId) -> None: ...


def apply_event(
    workspace: WorkspaceView, event: Event, event_time: TimestampMicros
) -> tuple[OperationState | None, WorkspaceState]:
    """Apply `event`, which was decided at `event_time`, to `workspace`.

    Returns the event's operation as it was before the event (`None` unless it is an operation
    event), and the workspace state after it. Updates `workspace.wait_queue` in place. Raises
    `CorruptError` if the event violates an invariant.
    """
    match event:
        case facts.OperationEvent():
            operation = workspace.get_operation(event.operation)
            operation.get_next_status(event)  # Raises unless the state machine allows `event`.
            return operation, _apply_operation_event(workspace, operation, event, event_time)
        case facts.Opened():
            if workspace.latest_fact is not None:
                raise CorruptError("the workspace is opened twice")
            head = Head(1, 1, THIS_FACT, event.commit, event.tree)
            return None, WorkspaceState(event.owner, event.repository, head)
        case facts.Erased():
            operation = workspace.get_operation(OperationId(event.subject))
            if operation.status != "unknown" and operation.end_event is None:
                raise CorruptError(
                    f"operation {event.subject} is erased while it is {operation.status}"
                )
        case facts.Transitioned(episode_after=episode_after) if episode_after is not None:
            episode = workspace.find_episode(event.episode)
            next_state = find_next_state(episode.state if episode else None, event.action)
            if episode_after.state != next_state:
                raise CorruptError(
                    f"episode {event.episode} becomes {episode_after.state} by `{event.action}`,"
                    " which its state does not allow"
                )
    return None, workspace.state


def find_move_mismatch(workspace: WorkspaceView, move: facts.Moved) -> str | None:
    """Describe the first field of `move` that contradicts the history of `workspace`, if any."""
    state, revision = workspace.state, move.revision
    if move.commit == state.head.commit:
        return f"`commit` {move.commit} is already the head"
    if move.kind == "rebase":
        return None
    if revision is None or revision >= state.head.revision:
        return (
            f"`revision` is {quote_truncated(str(revision))}, expected less than the head's"
            f" revision {state.head.revision}"
        )
    if move.kind == "undo" and revision != state.undo_revision:
        return f"`revision` is {revision}, expected the undo revision {state.undo_revision}"
    past_head = workspace.find_head(revision)
    if past_head is None or past_head.tree != move.tree:
        return f"`tree` is {move.tree}, expected the tree of revision {revision}"
    if move.commit == past_head.commit:
        return (
            f"`commit` {move.commit} is the commit of revision {revision}, so the move would drop"
            " later commits"
        )
    return None


def _apply_operation_event(
    workspace: WorkspaceView,
    operation: OperationState,
    event: facts.AnyOperationEvent,
    event_time: TimestampMicros,
) -> WorkspaceState:
    state, operation_id, request = workspace.state, event.operation, operation.request
    match event:
        case facts.Requested() | facts.PauseRequested():
            deadline = parse_timestamp(event.deadline) if event.deadline else None
            episode_id = event.episode if isinstance(event, facts.Requested) else None
            return workspace.wait_queue.enqueue(state, operation_id, deadline, episode_id)
        case facts.Admitted():
            if request is None or request.base not in (None, state.head):
                raise CorruptError(f"operation {operation_id} is admitted on a stale base")
            state = _dequeue_for_grant(workspace, operation, operation_id, event_time)
            return replace(state, holder=operation_id, undo_revision=None)
        case facts.Paused():
            if request is not None:
                raise CorruptError(f"admission {operation_id} is granted as a pause")
            state = _dequeue_for_grant(workspace, operation, operation_id, event_time)
            return replace(state, holder=operation_id, paused=True)
        case facts.Settled():
            return _apply_settled(state, operation, event)
        case facts.Unpaused():
            return replace(state, holder=None, paused=False)
        case facts.Moved():
            return _apply_moved(workspace, event)
        case facts.Refused():
            is_waiting = operation.status == "waiting"
            return _remove_waiter(workspace, operation_id) if is_waiting else state
        case facts.CancelRequested():
            if operation.cancel_requested:
                raise CorruptError(f"operation {operation_id} is cancelled twice")
            return state
    assert_never(event)


def _dequeue_for_grant(
    workspace: WorkspaceView,
    operation: OperationState,
    operation_id: OperationId,
    grant_time: TimestampMicros,
) -> WorkspaceState:
    state = workspace.state
    if state.holder is not None:
        raise CorruptError(
            f"operation {operation_id} is granted the reservation while {state.holder} holds it"
        )
    if state.first_waiter_id != operation_id:
        raise CorruptError(
            f"operation {operation_id} is granted the reservation out of order, before"
            f" {state.first_waiter_id}"
        )
    if operation.is_expired(grant_time):
        raise CorruptError(
            f"operation {operation_id} is granted the reservation after its deadline"
        )
    return _remove_waiter(workspace, operation_id)


def _remove_waiter(workspace: WorkspaceView, operation_id: OperationId) -> WorkspaceState:
    workspace.validate_adjacent_node(workspace.state, operation_id)
    return workspace.wait_queue.remove(workspace.state, operation_id)


def _apply_settled(
    state: WorkspaceState, operation: OperationState, event: facts.Settled
) -> WorkspaceState:
    head, outcome = state.head, event.outcome
    if operation.find_settlement_mismatch(event) is not None:
        raise CorruptError(f"the settlement of operation {event.operation} contradicts its grant")
    if operation.grant is None or operation.grant.base != head:
        raise _build_reserved_head_error(event.operation)
    if isinstance(outcome, Successor):
        head = Head(head.epoch, head.revision + 1, THIS_FACT, outcome.commit, outcome.tree)
    return replace(state, head=head, holder=None)


def _apply_moved(workspace: WorkspaceView, event: facts.Moved) -> WorkspaceState:
    state = workspace.state
    if state.holder is not None and not state.paused:
        raise _build_reserved_head_error(state.holder)
    if find_move_mismatch(workspace, event) is not None:
        raise CorruptError(f"move {event.operation} contradicts the workspace's history")
    epoch = state.head.epoch + 1 if event.kind == "rebase" else state.head.epoch
    head = Head(epoch, state.head.revision + 1, THIS_FACT, event.commit, event.tree)
    undo_revision = state.head.revision if event.kind == "rewind" else None
    return replace(state, head=head, undo_revision=undo_revision)


def _build_reserved_head_error(holder_id: OperationId) -> CorruptError:
    return CorruptError(f"the head moved while operation {holder_id} held the reservation")
