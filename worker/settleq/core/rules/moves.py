"""The rules for head moves: `rewind`, `undo` and `rebase`."""

from settleq.core import facts, reducer
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.rules import scheduling
from settleq.core.rules.pauses import is_pause_token
from settleq.core.rules.validation import verify_proof
from settleq.protocol.commands import MOVE_KINDS, Move, Rebase, Rewind, Undo
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import RefusalCode, RejectedError
from settleq.protocol.proofs import Keyring
from settleq.protocol.values import TimestampMicros


def apply_move(
    workspace: WorkspaceAggregate,
    command: Move,
    request: ValidatedCommand,
    keyring: Keyring,
    now: TimestampMicros,
) -> bool:
    """Move the head of `workspace` to `command.commit`, and return whether it was adopted.

    A move never waits: it is applied or refused immediately. Raises `RejectedError` with
    `conflict`, `bad_proof` or `mismatch`.
    """
    operation_id = command.operation
    if scheduling.adopt_retry(workspace, operation_id, request, now):
        return True
    workspace.validate_projections()
    if workspace.get_operation(operation_id).status == "refused":  # Its `cancel` arrived first.
        return False
    key_fingerprint = verify_proof(keyring, workspace.state.owner, command)
    if refusal := _find_refusal(workspace, command):
        workspace.record_event(facts.Refused(operation_id, refusal, request.digest), now)
        return False

    event = facts.Moved(
        operation_id,
        request.digest,
        MOVE_KINDS[type(command)],
        command.commit,
        command.tree,
        key_fingerprint,
        revision=_find_restored_revision(workspace, command),
        forced=isinstance(command, Rebase) and bool(command.forced),
    )
    if mismatch := reducer.find_move_mismatch(workspace, event):
        raise RejectedError("mismatch", f"{mismatch}. Correct it, and sign again.")
    workspace.record_event(event, now)
    return False


def _find_refusal(workspace: WorkspaceAggregate, command: Move) -> RefusalCode | None:
    state = workspace.state
    if command.head != state.head:
        return "stale_base"
    if state.holder is not None:
        if not is_pause_token(workspace.get_operation(state.holder), command.token):
            return "busy"
    elif state.waiter_count:
        return "busy"
    return "no_offer" if isinstance(command, Undo) and state.undo_revision is None else None


def _find_restored_revision(workspace: WorkspaceAggregate, command: Move) -> int | None:
    if isinstance(command, Rewind):
        return command.revision
    return workspace.state.undo_revision if isinstance(command, Undo) else None
