"""Translating errors into a next step that a model can take with the MCP tools."""

import re

from settleq.protocol.errors import (
    NoEffectError,
    RefusedError,
    RejectedError,
    SettleqError,
    TimedOutError,
    UnavailableError,
)

_NEW_ID_REMEDY = re.compile(r" To retry, use a new [^.]*\.")
_RETRY = "Nothing was changed. Repeat the call, and tell the user if it keeps failing."
_ASK_USER = "These tools cannot make this change, so ask the user to make it with Git."
_NEXT_STEPS = frozendict(
    cancelled=_RETRY,
    evidence_unavailable=_RETRY,
    expired=_RETRY,
    filtered_path=_ASK_USER,
    line_full=_RETRY,
    object_unavailable=_RETRY,
    owner_failed=_RETRY,
    recovered=_RETRY,
    reserved_path=_ASK_USER,
    submodule=_ASK_USER,
    symlink="`read` it to see its target, and use that path.",
)
"""By error code, the replacement for a remedy that assumes another interface."""
_EXPECT_STEPS = frozendict(
    blob="Call `read` until it has shown the whole file, and pass the `blob` that it gives as"
    " `expect`.",
    tree="Call `list` on it, and pass the `tree` that it gives as `expect`.",
    commit="Call `list` on it, and pass the `commit` that it gives as `expect`.",
)


class NotSentError(UnavailableError):
    """A change timed out behind another one, before it was sent."""


def format_error(error: SettleqError) -> str:
    """Return the message of `error`, from any tool."""
    if isinstance(error, UnavailableError):
        return f"{error} No tool can do that, so repeat the call, and tell the user if it fails."
    return str(error)


def format_change_error(error: SettleqError, operation_id: str) -> str:
    """Return the message of `error`, from a call whose `operation` was `operation_id` or empty."""
    # The last sentence of a message is its remedy.
    cause, _, remedy = str(error).rpartition(". ")
    match error:
        case TimedOutError():
            return f"{_NEW_ID_REMEDY.sub('', str(error))} {_RETRY}"
        case NotSentError():
            return f"{error} {_RETRY}"
        case UnavailableError():
            return (
                f"{error} The change may have been applied. Repeat the call unchanged, which never"
                " applies it twice, and tell the user if it keeps failing."
            )
        case NoEffectError(code="expect_required"):
            kind = next((kind for kind in _EXPECT_STEPS if f"{kind} id" in remedy), "blob")
            remedy = _EXPECT_STEPS[kind]
        case NoEffectError(code="too_large") if "Git" in remedy:
            remedy = _ASK_USER
        case RejectedError(code="too_large"):
            remedy = "These tools work on files of up to 8 MiB, so split the file or the change."
        case NoEffectError(code=code) | RefusedError(code=code):
            remedy = _NEXT_STEPS.get(code, remedy)
        case RejectedError(code="bad_path" | "malformed" | "conflict") if "Upgrade" not in remedy:
            pass
        case _:
            return f"{error} Tell the user, since no tool can correct this."
    is_id_used = operation_id and isinstance(error, NoEffectError) and remedy != _RETRY
    suffix = " That `operation` is now used, so pass a new one." if is_id_used else ""
    return f"{cause}. {remedy}{suffix}" if cause else f"{error}{suffix}"
