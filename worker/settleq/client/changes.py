"""The options and the result of a call that changes files."""

from typing import TypedDict

import msgspec

from settleq.protocol import replies
from settleq.protocol.errors import NoEffectError, WorkspaceError
from settleq.protocol.profile import FIRST_PROFILE, PROFILES
from settleq.protocol.tools import (
    TOOL_TYPES,
    Delete,
    Patch,
    Rename,
    Tool,
    ToolResult,
    get_tool_paths,
)
from settleq.protocol.values import Head


class ChangeOptions(TypedDict, total=False, closed=True):
    """The keyword arguments that every changing call takes."""

    operation: str | None
    """The caller's own id, such as the tool call's. A retry with it adopts the first outcome."""
    message: str | None
    """The commit message."""
    base: Head | None
    """Apply only on exactly this head, and never wait for the reservation."""
    max_result_bytes: int | None
    """A lower limit for the result, which holds the diff."""
    timeout: float | None
    """Seconds to wait for the settlement, and for each chunk of an upload.

    The default is the client's, plus the time that the owner may need to store an upload.
    """


class Change(msgspec.Struct, frozen=True):
    """An accepted change. Its `str` is its commit id."""

    operation: str
    commit: str
    revision: int
    changed: bool
    """False if the files already had this content. `commit` is then the head at that moment."""
    adopted: bool
    """Whether an earlier call with the same `operation` made the change."""
    blobs: dict[str, str | None]
    """The new blob id of each path, or a directory's tree id, or None for a deleted path."""
    diff: str
    truncated: bool
    """Whether `blobs` or `diff` was shortened to fit the result limit."""

    @property
    def blob(self) -> str | None:
        """The new blob id of the one file that was written."""
        return next(filter(None, self.blobs.values()), None)

    def __str__(self) -> str:
        return self.commit


def build_change(operation_id: str, settled: replies.Settled) -> Change:
    """Build the `Change` that `settled` reports, or raise the `NoEffectError` that it reports."""
    if settled.kind == "operation_failed_no_effect":
        match settled.result:
            case {"code": str(code), "message": str(message)}:
                raise NoEffectError(code, message)
        raise WorkspaceError(
            "failed", f"Operation {operation_id} failed with no effect. `get` it for details."
        )
    try:
        result = msgspec.convert(settled.result, ToolResult)
    except msgspec.ValidationError:  # It was recovered, erased, or run by another kind of owner.
        result = ToolResult((), "", truncated=True)
    head = settled.committed_successor or settled.base
    return Change(
        operation_id,
        head.commit,
        head.revision,
        changed=settled.committed_successor is not None,
        adopted=settled.adopted,
        blobs=dict(zip(settled.paths, result.blobs, strict=False)),
        diff=result.diff,
        truncated=result.truncated,
    )


def find_recorded_tool(reply: replies.OperationReply | replies.Unknown) -> Tool | None:
    """Return the tool in the `input` of `reply`, or None if it has none or it was erased."""
    match None if isinstance(reply, replies.Unknown) else reply.input:
        case {"tool": str(name), "args": args} if name in TOOL_TYPES:
            return msgspec.convert(args, TOOL_TYPES[name])
    return None


def is_recorded_as_patch(
    tool: Rename | Delete, reply: replies.OperationReply | replies.Unknown
) -> bool:
    """Return whether `reply` is that of the `Patch` which version 0.1.0 sent in place of `tool`."""
    recorded_tool = find_recorded_tool(reply)
    if isinstance(recorded_tool, Patch):
        expected = [(tool.path, True)]
        expected += [(tool.to, False)] if isinstance(tool, Rename) else []
        return [(file.path, file.content is None) for file in recorded_tool.files] == expected
    return (
        recorded_tool is None
        and isinstance(reply, replies.Settled)
        and PROFILES.get(reply.profile) == FIRST_PROFILE
        and reply.paths == get_tool_paths(tool)
    )
