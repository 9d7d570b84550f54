"""The rules for `get`, which reads an operation, a past head, an episode or the current state."""

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.operation_state import OperationState
from settleq.core.rules import scheduling
from settleq.core.rules.replies import build_operation_reply
from settleq.core.subjects import build_edits_stream
from settleq.protocol import replies
from settleq.protocol.commands import Get, Successor
from settleq.protocol.episodes import EpisodeId
from settleq.protocol.replies import Reply
from settleq.protocol.values import TimestampMicros

_EDITS_PER_PAGE = 64


def apply_get(
    workspace: WorkspaceAggregate, command: Get, now: TimestampMicros
) -> tuple[Reply, OperationState | None]:
    """Return the reply to `command` from `workspace`, and the operation that it describes, if any.

    It records a fact only to expire the requested operation, if its deadline is before `now`.
    """
    workspace.validate_projections()
    operation_id = workspace.state.holder if command.holder else command.operation
    if operation_id is not None:
        scheduling.expire_operation(workspace, operation_id, now)
        operation = workspace.get_operation(operation_id)
        if operation.status == "waiting":  # Without a valid node, it would never be granted.
            workspace.wait_queue.validate_node(workspace.state, operation_id)
        return build_operation_reply(operation, adopted=False, now=now), operation
    if command.revision is not None:
        if head := workspace.find_head(command.revision):
            return replies.Past(adopted=False, head=head), None
        return replies.Unknown(adopted=False), None
    if command.episode is not None and command.edits_after is not None:
        return _list_episode_edits(workspace, command.episode, command.edits_after), None
    if command.episode is not None:
        if episode := workspace.find_episode(command.episode):
            return replies.EpisodeNow(adopted=False, episode=episode), None
        return replies.Unknown(adopted=False), None
    state = workspace.state
    current = replies.Current(
        adopted=False,
        head=state.head,
        owner=state.owner,
        repository=state.repository,
        reserved_by=state.holder,
        waiting=state.waiter_count,
        paused=state.paused,
        undo=state.undo_revision,
    )
    return current, None


def _list_episode_edits(
    workspace: WorkspaceAggregate, episode_id: EpisodeId, cursor: int
) -> replies.EpisodeEdits:
    page = workspace.list_stream_facts(build_edits_stream(episode_id), cursor, _EDITS_PER_PAGE)
    edits = []
    for fact in page:
        match fact.event:
            case facts.Settled(operation=operation_id, outcome=Successor(paths=paths)):
                edits.append(replies.AcceptedEdit(operation_id, paths))
    pending_ids = workspace.list_waiters(episode_id)
    if holder_id := workspace.state.holder:
        request = workspace.get_operation(holder_id).request
        if request and request.episode == episode_id:
            pending_ids.insert(0, holder_id)
    return replies.EpisodeEdits(
        adopted=False,
        edits=tuple(edits),
        cursor=page[-1].position if page else cursor,
        more=len(page) == _EDITS_PER_PAGE,
        pending=tuple(pending_ids),
    )
