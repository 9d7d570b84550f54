"""The MCP tools that change files."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from settleq.client.changes import Change
from settleq.client.workspace import AsyncWorkspace
from settleq.mcp.change_applier import ChangeApplier
from settleq.mcp.hints import format_change_error
from settleq.mcp.tool import MAX_OUTPUT_BYTES, FilePath, McpTool, StructuredReply
from settleq.protocol.errors import ArgumentError, NoEffectError, SettleqError
from settleq.protocol.paths import normalize_entry_path, normalize_path, normalize_rename_paths
from settleq.protocol.reads import Entry
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import (
    MAX_FILES,
    Delete,
    Edit,
    MultiEdit,
    Rename,
    Tool,
    WriteText,
    get_tool_paths,
)
from settleq.protocol.values import OBJECT_ID_FORMAT

_MAX_DIFF_BYTES = MAX_OUTPUT_BYTES - 5000
_MAX_LISTED_PATHS = 10

_OldString = Annotated[str, Meta(description="The exact text to replace, without line numbers")]
_NewString = Annotated[str, Meta(description="The replacement text")]
_ReplaceAll = Annotated[bool, Meta(description="Replace every occurrence")]
_Message = Annotated[str, Meta(description="The commit message")]
_Expect = Annotated[
    str,
    Meta(
        description="The version that you saw: the `blob` from `read`, or the `tree` from `list`."
        " The call fails if it has changed since"
    ),
]
_Operation = Annotated[
    str,
    Meta(
        description="An optional id, unique to this change, of letters, digits and ._:-. A call"
        " with the same id is a retry. Pass a new one to repeat your previous change on purpose"
    ),
]


class FileEdit(Struct, frozen=True, forbid_unknown_fields=True):
    """One replacement in one file."""

    path: FilePath
    old_string: _OldString
    new_string: _NewString
    replace_all: _ReplaceAll = False
    expect: _Expect = ""


class ChangeReply(StructuredReply, frozen=True, omit_defaults=True):
    """An accepted change."""

    commit: str
    operation: str
    changed: bool
    adopted: Annotated[bool, Meta(description="Whether an earlier call made this change")]
    changed_since: Annotated[
        tuple[str, ...], Meta(description="If adopted, its paths that have changed again")
    ] = ()
    blob: Annotated[
        str | None, Meta(description="The file's new version, if you know its whole content")
    ] = None


def create_change_tools(workspace: AsyncWorkspace, applier: ChangeApplier) -> list[McpTool]:
    """Return the tools that change `workspace` through `applier`."""
    tools = ChangeTools(workspace, applier)
    return [
        McpTool("write", tools.write, title="Write a file", destructive=True),
        McpTool("edit", tools.edit, title="Edit a file", destructive=True),
        McpTool("multi_edit", tools.multi_edit, title="Edit several files", destructive=True),
        McpTool("rename", tools.rename, title="Move a file or directory", destructive=True),
        McpTool("delete", tools.delete, title="Delete a file or directory", destructive=True),
    ]


class ChangeTools:
    """The functions of the changing tools."""

    def __init__(self, workspace: AsyncWorkspace, applier: ChangeApplier) -> None:
        self._workspace = workspace
        self._applier = applier

    async def write(
        self,
        path: FilePath,
        content: Annotated[str, Meta(description="The file's whole text, without line numbers")],
        expect: _Expect = "",
        message: _Message = "",
        operation: _Operation = "",
    ) -> ChangeReply:
        """Create a file, or replace one, keeping its line endings and encoding.

        To replace a file, `read` all of it, and pass its `blob` as `expect`.
        """
        tool = WriteText(normalize_path(path), content, _parse_expect(expect))
        return await self._apply(tool, message, operation)

    async def edit(
        self,
        path: FilePath,
        old_string: _OldString,
        new_string: _NewString,
        replace_all: _ReplaceAll = False,
        expect: _Expect = "",
        message: _Message = "",
        operation: _Operation = "",
    ) -> ChangeReply:
        """Replace the one exact occurrence of `old_string`, in the file as it is now."""
        tool = _build_edit(FileEdit(path, old_string, new_string, replace_all, expect))
        return await self._apply(tool, message, operation)

    async def multi_edit(
        self,
        edits: Annotated[
            list[FileEdit],
            Meta(min_length=1, max_length=MAX_FILES, description="The edits, in order"),
        ],
        message: _Message = "",
        operation: _Operation = "",
    ) -> ChangeReply:
        """Make several edits, in one or more files, as one commit. If one fails, none is applied.

        Each edit applies to the result of the previous ones.
        """
        return await self._apply(MultiEdit(tuple(map(_build_edit, edits))), message, operation)

    async def rename(
        self,
        path: FilePath,
        to: Annotated[str, Meta(description="The whole new path, which must not exist")],
        expect: _Expect = "",
        message: _Message = "",
        operation: _Operation = "",
    ) -> ChangeReply:
        """Move a file, a submodule, or a directory with everything in it."""
        tool = Rename(*normalize_rename_paths(path, to), _parse_expect(expect))
        return await self._apply(tool, message, operation)

    async def delete(
        self,
        path: FilePath,
        expect: _Expect = "",
        message: _Message = "",
        operation: _Operation = "",
    ) -> ChangeReply:
        """Delete a file, a submodule, or a directory with everything in it.

        It needs `expect`: the file's `blob` from `read`, or the `tree` or `commit` from `list`.
        """
        tool = Delete(normalize_entry_path(path), _parse_expect(expect))
        return await self._apply(tool, message, operation)

    async def _apply(self, tool: Tool, message: str, operation_id: str) -> ChangeReply:
        try:
            change = await self._applier.apply(tool, message, operation_id)
        except SettleqError as error:
            raise SettleqError(format_change_error(error, operation_id)) from None
        changed_paths: tuple[str, ...] = ()
        if not change.changed:
            lines = ["Nothing needed changing. A file keeps its line endings and encoding."]
        elif change.adopted:
            changed_paths = await self._list_changed_paths(get_tool_paths(tool), change.revision)
            lines = [_format_adoption(change, changed_paths)]
        else:
            lines = [f"Committed {change.commit}."]
        # Without `expect`, the result of an edit can hold changes that the agent has not seen.
        is_content_known = isinstance(tool, WriteText) or (isinstance(tool, Edit) and tool.expect)
        blob = change.blob if is_content_known and not changed_paths else None
        if blob:
            lines.append(f"[blob: {blob}]")
        if isinstance(tool, Edit | MultiEdit):
            lines.append(_truncate_diff(change))
        text = "\n".join(lines)
        return ChangeReply(
            text,
            change.commit,
            change.operation,
            change.changed,
            change.adopted,
            changed_paths,
            blob,
        )

    async def _list_changed_paths(self, paths: tuple[str, ...], revision: int) -> tuple[str, ...]:
        """Return those of `paths` whose entry at the head differs from that at `revision`."""
        changed_paths = set()
        for directory in {path.rpartition("/")[0] for path in paths}:
            entries = await self._list_entries(directory, revision)
            entries ^= await self._list_entries(directory, None)
            changed_paths |= {entry.path for entry in entries}
        return tuple(path for path in paths if path in changed_paths)

    async def _list_entries(self, directory: str, revision: int | None) -> set[Entry]:
        try:
            return set((await self._workspace.list(directory, revision=revision)).entries)
        except NoEffectError:  # It is not a directory at `revision`.
            return set()


def _build_edit(edit: FileEdit) -> Edit:
    return Edit(
        normalize_path(edit.path),
        edit.old_string,
        edit.new_string,
        edit.replace_all or None,
        _parse_expect(edit.expect),
    )


def _parse_expect(expect: str) -> str | None:
    if expect not in ("", "absent") and not re.match(str(OBJECT_ID_FORMAT.pattern), expect):
        raise ArgumentError(
            f"`expect` is {quote_truncated(expect)}, which is not a version, so this call did"
            " nothing. Pass all 40 digits of the `blob` from `read`, or of the `tree` from `list`."
        )
    return expect or None


def _format_adoption(change: Change, changed_paths: tuple[str, ...]) -> str:
    if changed_paths:
        names = ", ".join(map(quote_truncated, changed_paths[:_MAX_LISTED_PATHS]))
        others = " and others" if len(changed_paths) > _MAX_LISTED_PATHS else ""
        state = f"{names}{others} changed since, so `read` the current content."
    else:
        state = "What it touched is unchanged since."
    return (
        f"Already applied as {change.commit}. This call is a retry, so it adopted that commit and"
        f" changed nothing. {state} To repeat the change on purpose, call again with a new"
        " `operation`."
    )


def _truncate_diff(change: Change) -> str:
    diff = change.diff.encode()[:_MAX_DIFF_BYTES].decode(errors="ignore")
    is_complete = diff == change.diff and not change.truncated
    return diff if is_complete else f"{diff}\n[The diff is cut here. `read` shows the result.]"
