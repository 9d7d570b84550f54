"""The rules for replaying a dead letter, whose producer no longer waits for a reply.

The ordinary rules record a refusal, which consumes the command's id. A replay therefore decides
each command on a copy of its workspace first, and records only a command that takes effect.

A bulk replay selects dead letters by a filter, so nobody has examined them individually. It skips
every command that could repeat a change, or that is harmful when it is late.
"""

from copy import copy
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.rules import dispatch
from settleq.protocol.commands import (
    Admission,
    Cancel,
    Command,
    Move,
    Pause,
    QueuedCommand,
    Transition,
    Unpause,
)
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import RefusalCode
from settleq.protocol.generated_ids import is_generated_id
from settleq.protocol.proofs import Keyring
from settleq.protocol.replies import AlreadyClosed, Refused
from settleq.protocol.values import TimestampMicros, to_datetime

REPLAY_TIMEOUT_SECONDS = 3650 * 24 * 3600
"""The time until a replayed command's deadline. No producer would resend one that expired."""

ReplayStatus = Literal["applied", "adopted", "skipped", "failing"]
"""`applied` and `adopted` resolve a dead letter. `skipped` and `failing` record no fact."""

SkipReason = Literal[
    "generated_id",
    "open_ended",
    "expired",
    "ambiguous",
    "pause",
    "early_unpause",
    "move",
    "transition",
    "active_operation",
    "poison",
    "incomplete",
]


class ReplayVerdict(Struct, frozen=True):
    """The effect of replaying a command that the rules do not reject."""

    status: ReplayStatus
    reason: SkipReason | RefusalCode | Literal["ended"] | None = None
    """Why the command is `skipped` or `failing`."""
    is_final: bool = False
    """Whether an earlier fact makes every replay of the command fail."""


def find_skip_reason(
    command: Command, rejection_code: str, *, is_ambiguous: bool
) -> SkipReason | None:
    """Return why a bulk replay skips `command` in any state of its workspace, if it does.

    `rejection_code` is that of its dead letter. `is_ambiguous` means that another dead letter has
    a different command for the same operation, such as a corrected admission or a `cancel`.
    """
    match command:
        case Admission() if is_generated_id(command.operation):
            return "generated_id"
        case Admission() if not (command.base or command.deadline):
            return "open_ended"
        case Admission() | Cancel() if is_ambiguous:
            return "ambiguous"
        case Pause():
            return "pause"
        case Unpause() if rejection_code in ("not_admitted", "unknown_workspace"):
            return "early_unpause"
        case Transition() if command.action != "open":
            return "transition"
    return "move" if isinstance(command, Move) else None


def renew_deadline(request: ValidatedCommand, now: TimestampMicros) -> ValidatedCommand:
    """Move the deadline of `request`, if it has one, to `REPLAY_TIMEOUT_SECONDS` after `now`.

    The digest omits the deadline, so the producer's own retry still adopts.
    """
    if request.deadline is None or not isinstance(request.command, QueuedCommand):
        return request
    deadline = TimestampMicros(now + REPLAY_TIMEOUT_SECONDS * 1_000_000)
    command = replace(request.command, deadline=to_datetime(deadline).isoformat())
    return replace(request, command=command, deadline=deadline)


def decide_replay(
    workspace: WorkspaceAggregate,
    request: ValidatedCommand,
    keyring: Keyring,
    now: TimestampMicros,
    *,
    is_bulk: bool,
) -> ReplayVerdict:
    """Return the effect of `request` at `now` with a renewed deadline, and record nothing.

    Raises `RejectedError` as `dispatch.decide_command` does.
    """
    command, scratch = request.command, _copy_workspace(workspace)
    reply = dispatch.decide_command(scratch, renew_deadline(request, now), keyring, now).reply
    has_new_facts = len(scratch.new_facts) > len(workspace.new_facts)
    if isinstance(command, Cancel):
        return _decide_cancel(workspace, command, has_new_facts=has_new_facts, is_bulk=is_bulk)
    if isinstance(reply, Refused) and not command.traits.is_read:
        return ReplayVerdict("failing", reply.code, is_final=reply.adopted or not has_new_facts)
    if reply.adopted:
        return ReplayVerdict("adopted")
    if isinstance(reply, AlreadyClosed):
        return ReplayVerdict("failing", "episode_closed", is_final=True)
    if (
        isinstance(command, Transition)
        and scratch.state.waiter_count < workspace.state.waiter_count
    ):
        return ReplayVerdict("failing", "busy")  # Closing the episode would refuse its waiters.
    if is_bulk and request.deadline is not None and request.deadline < now:
        return ReplayVerdict("skipped", "expired")
    return ReplayVerdict("applied")


def _decide_cancel(
    workspace: WorkspaceAggregate, command: Cancel, *, has_new_facts: bool, is_bulk: bool
) -> ReplayVerdict:
    operation = workspace.get_operation(command.operation)
    if operation.is_cancelled or operation.status == "refused":
        return ReplayVerdict("adopted")
    if not has_new_facts:
        return ReplayVerdict("failing", "ended", is_final=True)
    if is_bulk and operation.status != "unknown":
        return ReplayVerdict("skipped", "active_operation")
    return ReplayVerdict("applied")


def _copy_workspace(workspace: WorkspaceAggregate) -> WorkspaceAggregate:
    """Return an aggregate that shares the reader of `workspace`, and none of its mutable state."""
    scratch = _copy_with_collections(workspace)
    scratch.wait_queue = _copy_with_collections(workspace.wait_queue)
    return scratch


def _copy_with_collections[T](original: T) -> T:
    duplicate = copy(original)
    for name, value in vars(original).items():
        if isinstance(value, dict | list | set):
            setattr(duplicate, name, value.copy())
    return duplicate
