"""The entry point of the rules: route a command to its rule, and build its reply and wake-ups."""

from typing import assert_never

from msgspec import Struct

from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.operation_state import OperationState
from settleq.core.rules import artifacts, episodes, moves, operations, pauses, queries, uploads
from settleq.core.rules.replies import build_operation_reply
from settleq.core.rules.validation import build_corrupt_error
from settleq.core.subjects import is_operation_subject
from settleq.protocol.commands import (
    Admit,
    AdmitStored,
    Cancel,
    DownloadChunk,
    Get,
    Open,
    Pause,
    Rebase,
    Rewind,
    Settle,
    Store,
    Transition,
    Undo,
    Unpause,
    UploadChunk,
)
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import CorruptError
from settleq.protocol.proofs import Keyring
from settleq.protocol.replies import Reply, WakeUp
from settleq.protocol.values import OperationId, TimestampMicros


class Decision(Struct, frozen=True, gc=False):
    """The result of a command that was not rejected."""

    reply: Reply
    operation: OperationState | None = None
    """The operation that `reply` describes, if any. The ledger loads its artifacts."""


def decide_command(
    workspace: WorkspaceAggregate, request: ValidatedCommand, keyring: Keyring, now: TimestampMicros
) -> Decision:
    """Apply the command in `request` to `workspace` at the time `now`.

    Proofs are verified against `keyring`. Raises `RejectedError`, and records nothing, if the
    command is invalid for the workspace's state or the workspace is corrupt.
    """
    command = request.command
    try:
        if isinstance(command, Open):
            return Decision(operations.apply_open(workspace, command, request, keyring, now))
        workspace.validate_exists()
        match command:
            case Store():
                return Decision(artifacts.apply_store(workspace, command, request, now))
            case UploadChunk():
                return Decision(uploads.apply_upload(workspace, command, now))
            case DownloadChunk():
                return Decision(uploads.apply_download(workspace))
            case Admit() | AdmitStored():
                adopted = operations.apply_admit(workspace, command, request, now)
            case Settle():
                adopted = operations.apply_settle(workspace, command, request, keyring, now)
            case Cancel():
                adopted = operations.apply_cancel(workspace, command, now)
            case Pause():
                adopted = pauses.apply_pause(workspace, command, request, now)
            case Unpause():
                adopted = pauses.apply_unpause(workspace, command, keyring, now)
            case Rewind() | Undo() | Rebase():
                adopted = moves.apply_move(workspace, command, request, keyring, now)
            case Transition():
                return Decision(episodes.apply_transition(workspace, command, request, now))
            case Get():
                return Decision(*queries.apply_get(workspace, command, now))
            case _:
                assert_never(command)
        operation = workspace.get_operation(command.operation)
        return Decision(build_operation_reply(operation, adopted, now), operation)
    except CorruptError as error:
        raise build_corrupt_error(str(error)) from None


def build_wake_ups(
    workspace: WorkspaceAggregate, start_index: int, adopted_subject: str | None = None
) -> list[WakeUp]:
    """Return a wake-up for each adopted or changed operation in `workspace`, then the holder's.

    `start_index` is the index in `workspace.new_facts` of the first fact to report.
    `adopted_subject` is the subject of an adopted command. If there is neither a fact nor such a
    subject, the list is empty.
    """
    subjects = [adopted_subject] if adopted_subject is not None else []
    subjects += [fact.event.subject for fact, _ in workspace.new_facts[start_index:]]
    if not subjects:
        return []
    state = workspace.state
    wake_ups = []
    for subject in dict.fromkeys(subjects):
        if subject != state.holder and is_operation_subject(subject):
            operation_id = OperationId(subject)
            wake_ups.append(WakeUp(operation_id, workspace.get_operation(operation_id).status))
    if state.holder:
        wake_ups.append(WakeUp(state.holder, "paused" if state.paused else "admitted"))
    return wake_ups
