"""The rules for pauses, which hold a workspace's reservation without running an operation."""

from hmac import compare_digest

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.operation_state import OperationState, format_dispatch_mismatch
from settleq.core.rules import scheduling
from settleq.core.rules.validation import verify_proof
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.commands import Pause, Unpause
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import RejectedError
from settleq.protocol.proofs import Keyring
from settleq.protocol.values import TimestampMicros


def apply_pause(
    workspace: WorkspaceAggregate, command: Pause, request: ValidatedCommand, now: TimestampMicros
) -> bool:
    """Request the reservation of `workspace` for `command`, and return whether it was adopted.

    Raises `RejectedError` with `conflict`.
    """
    operation_id = command.operation
    if scheduling.adopt_retry(workspace, operation_id, request, now):
        return True
    workspace.validate_projections()
    if workspace.get_operation(operation_id).status == "refused":  # Its `cancel` arrived first.
        return False
    event = facts.PauseRequested(
        operation_id, request.digest, command.lock, command.deadline, command.actor
    )
    scheduling.enqueue_operation(workspace, event, request, base=None, now=now)
    return False


def apply_unpause(
    workspace: WorkspaceAggregate, command: Unpause, keyring: Keyring, now: TimestampMicros
) -> bool:
    """End the pause of `workspace` that `command` names, and return whether it was adopted.

    The command identifies one pause, so a delayed delivery cannot release a later holder. Raises
    `RejectedError` with `not_admitted`, `bad_proof` or `mismatch`.
    """
    operation_id = command.operation
    operation = workspace.get_operation(operation_id)
    if operation.status == "unpaused":
        return True
    workspace.validate_projections()
    if operation.status != "paused" or operation.grant is None:
        raise RejectedError(
            "not_admitted",
            f"`operation` {operation_id} is {operation.status}, expected a pause that holds the"
            " reservation. To remove a waiting pause, cancel it.",
        )
    key_fingerprint = None
    if command.token is None:
        key_fingerprint = verify_proof(keyring, workspace.state.owner, command)
        if command.dispatch != operation.grant.dispatch:
            mismatch = format_dispatch_mismatch(command.dispatch, operation_id)
            raise RejectedError("mismatch", f"{mismatch}. Sign the one in the `paused` reply.")
    elif not is_pause_token(operation, command.token):
        raise RejectedError(
            "bad_proof",
            f"`token` is not the token of pause {operation_id}. If the token is lost, sign the"
            " command with the owner's key.",
        )
    workspace.record_event(facts.Unpaused(operation_id, key_fingerprint), now)
    scheduling.grant_next_operation(workspace, now)
    return False


def is_pause_token(operation: OperationState, token: str | None) -> bool:
    """Return whether `operation` is a pause and `token` is its secret token."""
    if operation.pause_request is None or not token:
        return False
    return compare_digest(compute_digest(token.encode()), operation.pause_request.token_digest)
