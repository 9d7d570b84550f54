"""The replies that describe an operation or a refusal."""

from typing import Final

from settleq.core import facts
from settleq.core.operation_state import OperationState
from settleq.core.rules.scheduling import MAX_WAITERS
from settleq.protocol import replies
from settleq.protocol.commands import OUTCOME_KINDS
from settleq.protocol.errors import RefusalCode
from settleq.protocol.values import TimestampMicros, to_datetime

# A refusal's fact stores only its code, and a retry must get the same reply. So a message cannot
# include values from the command.
_REFUSAL_MESSAGES: Final[frozendict[RefusalCode, str]] = frozendict(
    {
        "stale_base": "`base` is not the current head. Read it again, and use a new operation id.",
        "busy": (
            "The workspace is reserved. Use a new operation id, and enter the wait queue: pause"
            " first, or omit `base`."
        ),
        "expired": (
            "`deadline` passed before the operation was granted the reservation. To try again, use"
            " a new id."
        ),
        "cancelled": "The operation was cancelled. To try again, use a new id.",
        "line_full": (
            f"The workspace's wait queue is at its limit of {MAX_WAITERS} operations. Try again"
            " later with a new operation id."
        ),
        "evidence_unavailable": (
            "The stored input is missing. Send it again with a new operation id."
        ),
        "episode_closed": "`episode` is closed. Open a new episode, and use a new operation id.",
        "no_offer": (
            "There is no rewind to undo, or a write has followed it. Use `rewind` instead."
        ),
        "bad_transition": "The episode's state does not allow `action`. See `settleq machine`.",
        "still_alive": (
            "The episode's last activity is more recent than `older_than`. Try again later with a"
            " new id."
        ),
    }
)


def build_refused_reply(code: RefusalCode, adopted: bool) -> replies.Refused:
    """Return the refusal with `code` and its message. `adopted` marks the reply to a retry."""
    return replies.Refused(adopted=adopted, code=code, message=_REFUSAL_MESSAGES[code])


def build_operation_reply(
    operation: OperationState, adopted: bool, now: TimestampMicros
) -> replies.OperationReply | replies.Unknown:
    """Describe the state of `operation` at `now`. `adopted` marks the reply to a retry.

    `result` and `input` are left as `None`, for the ledger to load from their artifacts.
    """
    request, grant, end = operation.request, operation.grant, operation.end_event
    if isinstance(end, facts.Refused):
        return build_refused_reply(end.code, adopted)
    if isinstance(end, facts.Unpaused):
        return replies.Unpaused(adopted=adopted)
    if isinstance(end, facts.Moved):
        assert operation.successor is not None, "a move always creates a head"
        return replies.Moved(adopted=adopted, kind=end.kind, head=operation.successor)
    if operation.status == "unknown":
        return replies.Unknown(adopted=adopted)
    if grant is None:
        return replies.Waiting(adopted=adopted)
    if request is None:
        actor = operation.pause_request.actor if operation.pause_request else None
        return replies.Paused(
            adopted=adopted, dispatch=grant.dispatch, base=grant.base, actor=actor
        )
    if end is None:
        deadline = operation.deadline
        return replies.Admitted(
            adopted=adopted,
            dispatch=grant.dispatch,
            base=grant.base,
            paths=request.input.paths,
            profile=grant.profile,
            admitted_at=to_datetime(grant.granted_at),
            cancel_requested=operation.cancel_requested,
            deadline_passed=deadline is not None and deadline < now,
        )
    return replies.Settled(
        adopted=adopted,
        dispatch=grant.dispatch,
        base=grant.base,
        paths=request.input.paths,
        profile=grant.profile,
        kind=OUTCOME_KINDS[type(end.outcome)],
        result=None,
        committed_successor=operation.successor,
    )
