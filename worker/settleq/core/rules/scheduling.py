"""Scheduling: which operations enter the wait queue, which is granted next, and which expire."""

from collections.abc import Iterable
from contextlib import suppress

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.rules.validation import validate_same_body
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import CorruptError, RefusalCode
from settleq.protocol.profile import PROFILE_IDS_BY_TOOL
from settleq.protocol.values import Head, OperationId, TimestampMicros

MAX_WAITERS = 10_000
"""The maximum length of one workspace's wait queue."""
MAX_REFUSALS_PER_COMMAND = 256
"""The most waiters that one command refuses before a grant. The sweep handles the remainder."""


def adopt_retry(
    workspace: WorkspaceAggregate,
    operation_id: OperationId,
    request: ValidatedCommand,
    now: TimestampMicros,
) -> bool:
    """Return whether `request` is a retry of the command that started `operation_id`.

    A retry expires the operation if its deadline is before `now`. Raises `RejectedError` with
    `conflict` if a different command started the operation.
    """
    recorded_digest = workspace.get_operation(operation_id).digest
    if recorded_digest is None:
        return False
    validate_same_body(
        recorded_digest,
        request,
        parameter="operation",
        value=operation_id,
        recorded_action="requested",
    )
    expire_operation(workspace, operation_id, now)
    return True


def enqueue_operation(
    workspace: WorkspaceAggregate,
    event: facts.Requested | facts.PauseRequested,
    request: ValidatedCommand,
    base: Head | None,
    now: TimestampMicros,
) -> None:
    """Record the request `event`, then refuse its operation, grant it, or leave it waiting.

    With a `base`, the operation never waits: it is refused unless `base` is the head and the
    workspace is idle.
    """
    refusal = find_request_refusal(workspace, event, request, base, now)
    workspace.record_event(event, now)
    if refusal:
        workspace.record_event(facts.Refused(event.operation, refusal), now)
    grant_next_operation(workspace, now)


def grant_next_operation(workspace: WorkspaceAggregate, now: TimestampMicros) -> None:
    """Grant the reservation of `workspace`, if it is free, to the first waiter eligible at `now`.

    Ineligible waiters in front of it are refused. Corruption in the wait queue stops this without
    an error, so that the calling command still commits. The next command reports the corruption.
    """
    with suppress(CorruptError):
        for _ in range(MAX_REFUSALS_PER_COMMAND):
            state = workspace.state
            if state.holder is not None or state.first_waiter_id is None or workspace.corruption:
                return
            workspace.record_event(
                _build_grant_or_refusal(workspace, state.first_waiter_id, now), now
            )


def expire_operation(
    workspace: WorkspaceAggregate, operation_id: OperationId, now: TimestampMicros
) -> None:
    """Refuse `operation_id` if it is expired at `now`, unless `workspace` is corrupt."""
    with suppress(CorruptError):
        if workspace.get_operation(operation_id).is_expired(now):
            workspace.validate_projections()
            workspace.record_event(facts.Refused(operation_id, "expired"), now)


def sweep_workspace(
    workspace: WorkspaceAggregate, operation_ids: Iterable[OperationId], now: TimestampMicros
) -> None:
    """Refuse each of `operation_ids` that is expired at `now`, then grant a free reservation.

    A corrupt `workspace` is left unchanged.
    """
    for operation_id in operation_ids:
        expire_operation(workspace, operation_id, now)
    with suppress(CorruptError):
        workspace.validate_projections()
        grant_next_operation(workspace, now)


def find_request_refusal(
    workspace: WorkspaceAggregate,
    event: facts.Requested | facts.PauseRequested,
    request: ValidatedCommand,
    base: Head | None,
    now: TimestampMicros,
) -> RefusalCode | None:
    """Return why the request `event` would be refused at `now`, or None if it may wait."""
    state = workspace.state
    if request.deadline is not None and request.deadline < now:
        return "expired"
    if isinstance(event, facts.Requested) and _is_episode_closed(workspace, event):
        return "episode_closed"
    if base is None:
        return "line_full" if state.waiter_count >= MAX_WAITERS else None
    if base != state.head:
        return "stale_base"
    return "busy" if state.holder or state.waiter_count else None


def _build_grant_or_refusal(
    workspace: WorkspaceAggregate, operation_id: OperationId, now: TimestampMicros
) -> facts.Refused | facts.Paused | facts.Admitted:
    operation = workspace.get_operation(operation_id)
    if operation.is_expired(now):
        return facts.Refused(operation_id, "expired")
    if operation.request is None:
        return facts.Paused(operation_id)
    if _is_episode_closed(workspace, operation.request):
        return facts.Refused(operation_id, "episode_closed")
    if not workspace.has_input(operation.request.input):
        return facts.Refused(operation_id, "evidence_unavailable")
    default_profile = PROFILE_IDS_BY_TOOL[operation.request.input.tool][0]
    return facts.Admitted(operation_id, operation.request.profile or default_profile)


def _is_episode_closed(workspace: WorkspaceAggregate, event: facts.Requested) -> bool:
    episode = workspace.find_episode(event.episode) if event.episode else None
    return episode is not None and episode.state == "closed"
