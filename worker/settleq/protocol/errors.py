"""The exception hierarchy, by whose fault each error is. A message gives the cause and the remedy.

SettleqError
  The deployment's fault: retrying does not help until an operator acts.
    SetupError              a setting, key, file or schema is invalid
    CorruptError            the stored data is inconsistent
  The caller's fault: correct the call.
    ArgumentError           an argument is invalid (a `SetupError`)
    RejectedError           the command is invalid, and its id is still unused
    OperationStateError     an operation object was used in the wrong state
  Nobody's fault: the workspace's state did not allow the request. Retry with a new id.
    RefusedError            the ledger recorded a refusal
    TimedOutError           the admission was cancelled after a timeout
    NoEffectError           the operation or read failed, and changed nothing
      WorkspaceError        the same, raised by settleq with a `NoEffectCode`
        MergeConflictError
          AmbiguousSquashError
  The transform's fault: the operation needs recovery.
    UnsettledError          its effect is unknown, so it keeps the reservation
  The infrastructure's fault: retry with the same id.
    UnavailableError        Redis, the database or the workers are unreachable
      OutcomeUnknownError   the command was sent, and may have been applied
"""

from collections.abc import Sequence
from typing import Literal

from settleq.protocol.text import quote_truncated

RejectionCode = Literal[
    "too_large",
    "malformed",
    "result_limit",
    "bad_path",
    "unknown_workspace",
    "conflict",
    "corrupt",
    "unknown_profile",
    "unknown_episode",
    "bad_artifact",
    "not_admitted",
    "bad_proof",
    "mismatch",
    "poison",
]
"""The reasons for rejecting a delivery. A rejection records no fact."""

RefusalCode = Literal[
    "stale_base",
    "busy",
    "expired",
    "cancelled",
    "line_full",
    "evidence_unavailable",
    "episode_closed",
    "no_offer",
    "bad_transition",
    "still_alive",
]
"""The reasons for refusing a command. A refusal is recorded, and is final for that id."""

NoEffectCode = Literal[
    "ambiguous_match",
    "ambiguous_squash",
    "bad_path",
    "bad_pattern",
    "cancelled",
    "directory",
    "evidence_unavailable",
    "expect_required",
    "expired",
    "failed",
    "file_changed",
    "filtered_path",
    "malformed",
    "merge_conflict",
    "name_collision",
    "no_match",
    "not_a_directory",
    "not_found",
    "not_text",
    "object_unavailable",
    "owner_failed",
    "recovered",
    "reserved_path",
    "submodule",
    "symlink",
    "too_large",
    "unknown_revision",
    "would_drop_commits",
    "would_revert_merged",
]
"""The reasons that settleq itself gives for a failure with no effect."""


class SettleqError(Exception):
    """The base class of every error that settleq raises deliberately."""

    exit_status = 1
    """The exit status of a program that this error terminates."""


class SetupError(SettleqError):
    """A setting, a key, a file or the database schema is invalid. Retrying does not help."""

    exit_status = 2


class ArgumentError(SetupError):
    """The caller passed an invalid argument. The deployment itself may be valid.

    `parameter` names the argument, so that a front end can point at its own flag or field.
    """

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class _CodedError(SettleqError):
    """An error with a stable `code` for programs and a `message` for people."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class RejectedError(_CodedError):
    """The command is invalid. It recorded no fact, so a corrected command can reuse its id.

    `dead_letter` is the id of the dead letter that stores the delivery, if there is one.
    """

    code: RejectionCode

    def __init__(self, code: RejectionCode, message: str, dead_letter: str | None = None) -> None:
        super().__init__(code, message)
        self.dead_letter = dead_letter


class RefusedError(_CodedError):
    """The ledger has permanently refused this operation id. Retry with a new id."""

    code: RefusalCode | Literal["unpaused"]

    def __init__(self, code: RefusalCode | Literal["unpaused"], message: str) -> None:
        super().__init__(code, message)


class NoEffectError(_CodedError):
    """The operation or the read failed, and is guaranteed to have changed nothing."""


class WorkspaceError(NoEffectError):
    """A `NoEffectError` that settleq itself raises. A user's transform may use any code."""

    code: NoEffectCode

    def __init__(self, code: NoEffectCode, message: str) -> None:
        super().__init__(code, message)


class MergeConflictError(WorkspaceError):
    """A merge failed because both sides changed `paths`.

    `details` are lines for people: Git's messages and the conflicting hunks.
    """

    def __init__(
        self, paths: list[str], details: Sequence[str] = (), message: str | None = None
    ) -> None:
        super().__init__(
            "merge_conflict",
            message or f"Both sides changed {len(paths)} path(s), so nothing was merged.",
        )
        self.paths = paths
        self.details = details


class AmbiguousSquashError(MergeConflictError):
    """The merge of `paths` depends on whether the other branch has squashed `revision`."""

    def __init__(self, paths: list[str], revision: int, message: str) -> None:
        super().__init__(paths, message=message)
        self.code = "ambiguous_squash"
        self.revision = revision


class UnsettledError(SettleqError):
    """The operation's effect is unknown, so it keeps its reservation."""


class OperationStateError(SettleqError):
    """An operation was run twice, or was used before it started or after it ended."""


class CorruptError(SettleqError):
    """The stored data is inconsistent, so the workspace accepts no commands."""


class UnavailableError(SettleqError):
    """Redis, the database or the workers are unreachable. Retrying is safe."""

    exit_status = 3


class OutcomeUnknownError(UnavailableError):
    """A command was sent and no reply arrived. It may have been applied, or may be later."""


class TimedOutError(SettleqError, TimeoutError):
    """An admission timed out in the wait queue and was cancelled. It will never be applied."""


def build_unknown_workspace_error(workspace_id: str) -> RejectedError:
    """Build the `unknown_workspace` error for `workspace_id`, which may be unvalidated text."""
    return RejectedError(
        "unknown_workspace",
        f"`workspace` {quote_truncated(workspace_id, 128)} has not been opened. Check its name, or"
        " open it first.",
    )
