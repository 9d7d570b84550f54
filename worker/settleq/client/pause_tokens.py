"""The commands that start and end a pause, both derived from its secret token."""

from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.commands import Pause, Unpause
from settleq.protocol.errors import RejectedError
from settleq.protocol.values import Digest, OperationId, WorkspaceId

_MAX_TOKEN_LENGTH = 256


def build_pause(workspace_id: WorkspaceId, token: str, actor: str | None) -> Pause:
    """Build the pause that `token` can end.

    Raises `RejectedError` if `unpause` would reject `token`, since that pause could never end.
    """
    if len(token) > _MAX_TOKEN_LENGTH or not token.isprintable():
        raise RejectedError(
            "malformed",
            f"`token` must be printable and at most {_MAX_TOKEN_LENGTH} characters long, and has"
            f" {len(token)}. Choose another, or omit it.",
        )
    return Pause(
        workspace=workspace_id,
        operation=_derive_operation_id(token),
        lock=_hash_token(token),
        actor=actor,
    )


def build_unpause(workspace_id: WorkspaceId, token: str) -> Unpause:
    """Build the command that ends the pause of `token`."""
    return Unpause(workspace=workspace_id, operation=_derive_operation_id(token), token=token)


def _hash_token(token: str) -> Digest:
    return compute_digest(token.encode(errors="replace"))


def _derive_operation_id(token: str) -> OperationId:
    """Derive the id from `token`, so that the token alone is enough to end its pause."""
    return OperationId(f"pause-{_hash_token(token)[:24]}")
