"""The rules for the basic write commands: `open`, `admit`, `settle` and `cancel`."""

from collections.abc import Collection

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.facts import Artifact
from settleq.core.rules import artifacts, episodes, scheduling
from settleq.core.rules.validation import validate_same_body, verify_proof
from settleq.protocol import replies, results
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.commands import Admit, AdmitStored, Cancel, Open, Settle
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import CorruptError, RefusalCode, RejectedError
from settleq.protocol.profile import PROFILE_IDS_BY_TOOL, PROFILES
from settleq.protocol.proofs import Keyring
from settleq.protocol.values import ProfileId, TimestampMicros


def apply_open(
    workspace: WorkspaceAggregate,
    command: Open,
    request: ValidatedCommand,
    keyring: Keyring,
    now: TimestampMicros,
) -> replies.Opened:
    """Open `workspace` on the baseline in `command`, and return the reply with its first head.

    Raises `RejectedError` with `bad_proof` or `conflict`.
    """
    adopted = workspace.latest_fact is not None or workspace.corruption is not None
    if not adopted:
        key_fingerprint = verify_proof(keyring, command.owner, command)
        event = facts.Opened(
            request.digest,
            command.owner,
            command.repository,
            command.commit,
            command.tree,
            key_fingerprint,
        )
        workspace.record_event(event, now)
    first_fact = workspace.load_fact(1)
    if not isinstance(first_fact.event, facts.Opened):
        raise CorruptError("the first fact does not open the workspace")
    validate_same_body(
        first_fact.event.digest,
        request,
        parameter="workspace",
        value=workspace.id,
        recorded_action="opened",
        remedy="use another workspace name",
    )
    return replies.Opened(adopted=adopted, head=first_fact.state.head)


def apply_admit(
    workspace: WorkspaceAggregate,
    command: Admit | AdmitStored,
    request: ValidatedCommand,
    now: TimestampMicros,
) -> bool:
    """Request the reservation of `workspace` for `command`, and return whether it was adopted.

    Raises `RejectedError` with `conflict`, `unknown_profile`, `unknown_episode` or `bad_artifact`.
    """
    operation_id = command.operation
    if scheduling.adopt_retry(workspace, operation_id, request, now):
        return True
    workspace.validate_projections()
    profile_ids = PROFILE_IDS_BY_TOOL[command.tool] if isinstance(command, Admit) else PROFILES
    _validate_profile(command.profile, profile_ids)
    if command.episode is not None:
        episodes.require_episode(workspace, command.episode)
    if workspace.get_operation(operation_id).status == "refused":  # Its `cancel` arrived first.
        return False

    if isinstance(command, Admit):
        input_artifacts = artifacts.record_input(workspace, operation_id, command, request)
    else:
        input_artifacts = artifacts.load_stored_input(workspace, command.stored)
        _validate_profile(command.profile, PROFILE_IDS_BY_TOOL[input_artifacts.tool])
    default_profile = PROFILE_IDS_BY_TOOL[input_artifacts.tool][0]
    event = facts.Requested(
        operation_id,
        request.digest,
        input_artifacts,
        command.base,
        command.deadline,
        command.max_result_bytes,
        command.episode,
        None if command.profile == default_profile else command.profile,
    )
    scheduling.enqueue_operation(workspace, event, request, command.base, now)
    return False


def apply_settle(
    workspace: WorkspaceAggregate,
    command: Settle,
    request: ValidatedCommand,
    keyring: Keyring,
    now: TimestampMicros,
) -> bool:
    """Settle the holder of `workspace` with `command`, and return whether it was adopted.

    The next waiter is granted the reservation. Raises `RejectedError` with `conflict`,
    `not_admitted`, `bad_proof`, `mismatch` or `result_limit`.
    """
    operation_id = command.operation
    operation = workspace.get_operation(operation_id)
    if isinstance(operation.end_event, facts.Settled):
        validate_same_body(
            operation.end_event.digest,
            request,
            parameter="operation",
            value=operation_id,
            recorded_action="settled",
            remedy="use `get` to read its outcome",
        )
        return True
    workspace.validate_projections()
    if operation.status != "admitted" or operation.request is None:
        raise RejectedError(
            "not_admitted",
            f"`operation` {operation_id} is {operation.status}, expected admitted. Settle it only"
            " after an `admitted` reply.",
        )
    key_fingerprint = verify_proof(keyring, workspace.state.owner, command)
    result_body = request.artifact
    result = Artifact(f"{operation_id}/result", compute_digest(result_body), len(result_body))
    event = facts.Settled(
        operation_id,
        request.digest,
        command.dispatch,
        command.outcome,
        result,
        key_fingerprint,
        command.recovery,
        operation.request.episode,
    )
    if mismatch := operation.find_settlement_mismatch(event):
        raise RejectedError(
            "mismatch", f"{mismatch}. Check it against the `admitted` reply, and sign again."
        )
    if operation.request.max_result_bytes:
        results.validate_result_size(result.size, operation.request.max_result_bytes)

    workspace.record_event(event, now)
    workspace.new_artifacts[result] = result_body
    scheduling.grant_next_operation(workspace, now)
    return False


def apply_cancel(workspace: WorkspaceAggregate, command: Cancel, now: TimestampMicros) -> bool:
    """Cancel the operation of `command` in `workspace`, and return whether it was adopted.

    A waiting operation is refused. So is an unknown one, so that its delayed request cannot apply.
    An admitted one is only flagged, and one in any other status is unchanged.
    """
    operation_id = command.operation
    operation = workspace.get_operation(operation_id)
    if operation.is_cancelled:
        return True
    workspace.validate_projections()
    if operation.status == "admitted":
        workspace.record_event(facts.CancelRequested(operation_id), now)
    elif operation.status in ("unknown", "waiting"):
        code: RefusalCode = "expired" if operation.is_expired(now) else "cancelled"
        workspace.record_event(facts.Refused(operation_id, code), now)
    return False


def _validate_profile(profile_id: ProfileId | None, accepted_ids: Collection[ProfileId]) -> None:
    if profile_id is not None and profile_id not in accepted_ids:
        raise RejectedError(
            "unknown_profile",
            f"`profile` is {profile_id}, expected {' or '.join(accepted_ids)}. Use such a profile,"
            " or omit it.",
        )
