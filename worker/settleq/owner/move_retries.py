"""Adopting the outcome of a move whose operation id is repeated.

The ledger cannot adopt such a retry by itself: the first attempt has moved the head, so the retry
would build a different command. Nor does a move's fact hold the name that the caller passed, which
may since point to another commit, and a move that finds nothing to do has no fact at all.

So a rebase or a sync first records a receipt: it cancels an id that is derived from its arguments.
The retry finds that receipt only if its arguments are the same.
"""

import json
from collections.abc import Callable
from functools import wraps

from settleq.client.sync_client import Client
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.commands import MoveKind
from settleq.protocol.errors import RefusedError, RejectedError
from settleq.protocol.generated_ids import generate_operation_id
from settleq.protocol.replies import Moved, OperationReply, Refused, Unknown
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import WorkspaceId


def retry_after_race[**P, R](move: Callable[P, R]) -> Callable[P, R]:
    """Make `move` run once more if a concurrent attempt took its id.

    The second call finds that attempt's outcome, and adopts it or raises the conflict.
    """

    @wraps(move)
    def move_with_retry(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return move(*args, **kwargs)
        except RejectedError as error:
            if error.code != "conflict":
                raise
        return move(*args, **kwargs)

    return move_with_retry


class MoveRequest:
    """One call of the `Mover` method `method_name` with `arguments`, in `workspace_id`.

    Without `operation_id`, it generates one, and has nothing to adopt and nothing to record.
    """

    def __init__(
        self,
        client: Client,
        workspace_id: str,
        operation_id: str | None,
        method_name: str,
        *arguments: object,
    ) -> None:
        self.is_repeatable = operation_id is not None
        self.operation_id = generate_operation_id() if operation_id is None else operation_id
        self._client = client
        self._workspace_id = WorkspaceId(workspace_id)
        self._method_name = method_name
        self._arguments = arguments

    def find_move(self, *kinds: MoveKind) -> Moved | None:
        """Return the move of one of `kinds` that an earlier attempt made, if there is one.

        Raises `RefusedError` if it was refused, and `RejectedError` if another command has the id.
        """
        reply = self._fetch_state()
        if isinstance(reply, Unknown):
            return None
        if isinstance(reply, Refused):
            raise RefusedError(reply.code, reply.message)
        if isinstance(reply, Moved) and reply.kind in kinds:
            return Moved(adopted=True, kind=reply.kind, head=reply.head)
        raise self.build_conflict_error()

    def has_ended_without_move(self) -> bool:
        """Return whether an earlier attempt found that the head needed no move."""
        return isinstance(self._fetch_state(), Refused) and self.has_receipt(moves_head=False)

    def validate_id_unused(self) -> None:
        """Raise `RejectedError` (`conflict`) if the ledger has recorded the id."""
        if not isinstance(self._fetch_state(), Unknown):
            raise self.build_conflict_error()

    def record_receipt(self, *, moves_head: bool) -> None:
        """Record that this call is about to move the head, or to leave it where it is."""
        if self.is_repeatable:
            self._client.cancel(self._workspace_id, self._derive_receipt_id(moves_head))

    def has_receipt(self, *, moves_head: bool) -> bool:
        """Return whether a call with the same arguments recorded that receipt."""
        reply = self._client.get(self._workspace_id, self._derive_receipt_id(moves_head))
        return not isinstance(reply, Unknown)

    def record_no_move(self) -> None:
        """Record that the head needs no move, and consume the id so that no retry can make one.

        Raises `RejectedError` (`conflict`) if another command has taken the id.
        """
        if self.is_repeatable:
            self.record_receipt(moves_head=False)
            if not isinstance(self._client.cancel(self._workspace_id, self.operation_id), Refused):
                raise self.build_conflict_error()

    def build_conflict_error(self) -> RejectedError:
        """Build the error for an id that another command, or another argument, has used."""
        return RejectedError(
            "conflict",
            f"`operation` {quote_truncated(self.operation_id, 128)} is the id of another command."
            " Use a new id.",
        )

    def _fetch_state(self) -> OperationReply | Unknown:
        if not self.is_repeatable:
            return Unknown(adopted=False)
        return self._client.get(self._workspace_id, self.operation_id)

    def _derive_receipt_id(self, moves_head: bool) -> str:
        return f"{self._method_name}-receipt-{self._compute_digest(moves_head)[:24]}"

    def _compute_digest(self, *fields: object) -> str:
        # Unlike canonical JSON, `json.dumps` encodes the surrogate escapes of a ref's name.
        call = [self.operation_id, self._method_name, *self._arguments, *fields]
        return compute_digest(json.dumps(call).encode())
