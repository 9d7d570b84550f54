"""Inspecting one operation: its facts, its evidence and its dead letters."""

from typing import Literal

from msgspec.structs import asdict

from settleq.ledger.backends.base import Database
from settleq.ledger.dead_letters import DeadLetter, DeadLetterFilter, iter_dead_letters
from settleq.ledger.views.fact_log import OperationDetails, find_operation_details
from settleq.protocol.errors import CorruptError, SettleqError
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import OperationId, WorkspaceId


class UnknownOperationError(SettleqError):
    """The workspace has no fact about the operation."""


class OperationReport(OperationDetails, frozen=True):
    """The details of an operation, with its unresolved dead letters."""

    dead_letters: tuple[DeadLetter, ...]

    def get_body(self, part: Literal["input", "result"]) -> bytes:
        """Return the unredacted body of `part`, or raise `CorruptError` if it is unavailable."""
        if part not in self.bodies:
            reason = self.evidence.get(part, "none was recorded")
            raise CorruptError(f"There is no {part}: {reason}.")
        return self.bodies[part]


def fetch_operation_report(
    database: Database, workspace_id: WorkspaceId, operation_id: OperationId
) -> OperationReport:
    """Return everything that `database` stores about `operation_id` in `workspace_id`.

    Raises `UnknownOperationError` if the operation has no facts, `RejectedError` if the workspace
    is unknown, and `CorruptError` if one of the facts is corrupt.
    """
    details = find_operation_details(database, workspace_id, operation_id)
    dead_letter_filter = DeadLetterFilter(workspace=workspace_id, operation=operation_id)
    dead_letters = tuple(iter_dead_letters(database, dead_letter_filter))
    if details is None:
        hint = "Check its id."
        if dead_letters:
            hint = f"It is dead letter {dead_letters[0].id} ({dead_letters[0].code})."
        raise UnknownOperationError(
            f"Workspace {workspace_id} has not recorded {quote_truncated(operation_id, 128)}."
            f" {hint}"
        )
    return OperationReport(**asdict(details), dead_letters=dead_letters)
