"""Releasing a reservation whose holder cannot: a parked operation, or an abandoned pause."""

from pathlib import Path
from typing import Final

from msgspec.structs import replace

from settleq.client.sync_client import Client
from settleq.protocol.commands import FailedNoEffect, Outcome, Recovery
from settleq.protocol.errors import ArgumentError, RejectedError, WorkspaceError
from settleq.protocol.replies import (
    Admitted,
    Paused,
    Settled,
    Unpaused,
    get_reply_status,
)
from settleq.protocol.results import build_failure_result

# Only a commit that must be validated needs Git.
lazy from settleq.git.repository import Repository
lazy from settleq.owner.commit_builder import validate_recovery_commit

_RECOVERED_CODE: Final = "recovered"
_MIN_ABBREVIATION_LENGTH = 4
"""The length of the shortest prefix of a commit id that Git accepts."""


def recover_operation(
    client: Client,
    workspace_id: str,
    operation_id: str,
    *,
    actor: str,
    reason: str,
    commit: str | None = None,
    tree: str | None = None,
    repository: Path = Path(),
) -> Settled:
    """Settle the parked `operation_id` on the attestation of `actor`, and record `reason`.

    Without `commit`, it attests that the operation had no effect. Otherwise `commit` is validated
    in `repository` or, for storage that is not Git, accepted as given together with `tree`.
    `client` must have the owner's key.

    A retry adopts: if the operation already has that outcome, the reply has `adopted` set, and the
    first attestation stays.

    Raises `ArgumentError` if an argument is blank or the admission does not allow `commit`, and
    `RejectedError` if the operation is not parked or the key is wrong.
    """
    # A blank `commit` from an unset shell variable must not attest that there was no effect.
    for parameter, value in {"reason": reason, "commit": commit, "tree": tree}.items():
        if value is not None and not value.strip():
            raise ArgumentError(f"`{parameter}` is empty. Give it a value.", parameter=parameter)
    if tree and not commit:
        raise ArgumentError("`tree` needs `commit`. Give both, or neither.", parameter="tree")

    admission = client.get(workspace_id, operation_id)
    if isinstance(admission, Settled):
        if _has_attested_outcome(admission, commit, tree, repository):
            return replace(admission, adopted=True)
        successor = admission.committed_successor
        effect = f"as commit {successor.commit}" if successor else "with no effect"
        raise RejectedError(
            "not_admitted",
            f"Operation {operation_id} is settled, not parked. It ended {effect}, which is final.",
        )
    if not isinstance(admission, Admitted):
        holder = client.current(workspace_id).reserved_by or "No operation"
        raise RejectedError(
            "not_admitted",
            f"Operation {operation_id} is {get_reply_status(admission)}, not parked. {holder} holds"
            f" workspace {workspace_id}.",
        )

    outcome: Outcome
    result = None
    if commit and tree:
        outcome = admission.successor(commit, tree)
    elif commit:
        outcome = validate_recovery_commit(repository, commit, admission)
    else:
        outcome = FailedNoEffect()
        result = build_failure_result(
            WorkspaceError(_RECOVERED_CODE, "An operator ended it with no effect. Use a new id.")
        )
    recovery = Recovery(actor, reason)
    return client.settle(
        workspace_id, operation_id, admission.dispatch, outcome, result, recovery=recovery
    )


def force_unpause(
    client: Client, workspace_id: str, operation_id: str | None = None
) -> Unpaused | None:
    """End the pause that holds `workspace_id` without its token, or return `None` if none does.

    With `operation_id`, only that pause is ended, so a retry never releases a later one. Raises
    `RejectedError` if the workspace is unknown, or if the owner key of `client` is wrong.
    """
    holder = operation_id or client.current(workspace_id).reserved_by
    if holder is None:
        return None
    pause = client.get(workspace_id, holder)
    if operation_id and isinstance(pause, Unpaused):
        return Unpaused(adopted=True)
    if operation_id and not isinstance(pause, Paused):
        raise ArgumentError(
            f"`operation` {operation_id} is {get_reply_status(pause)}, expected paused."
            " Check the id in `settleq status`.",
            parameter="operation",
        )
    if not isinstance(pause, Paused):
        return None
    return client.force_unpause(workspace_id, holder, pause.dispatch)


def _has_attested_outcome(
    settled: Settled, commit: str | None, tree: str | None, repository: Path
) -> bool:
    """Return whether `settled` is what recovering with `commit` and `tree` records."""
    successor = settled.committed_successor
    if commit is None:
        has_recovered_code = (
            isinstance(settled.result, dict) and settled.result.get("code") == _RECOVERED_CODE
        )
        is_result_unknown = "result" in (*settled.erased, *settled.unavailable)
        return settled.kind == "operation_failed_no_effect" and (
            has_recovered_code or is_result_unknown
        )
    if successor is None:
        return False
    if tree is not None:
        return (commit, tree) == (successor.commit, successor.tree)
    # An id needs no repository, which may have been removed since the first attempt.
    if len(commit) >= _MIN_ABBREVIATION_LENGTH and successor.commit.startswith(commit.lower()):
        return True
    return str(Repository(repository).resolve_commit(commit).id) == successor.commit
