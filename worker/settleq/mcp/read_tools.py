"""The MCP tools that read, list and search files."""

from contextlib import suppress
from typing import Annotated

from msgspec import Meta

from settleq.client import search_output
from settleq.client.workspace_reader import AsyncWorkspaceReader
from settleq.mcp.cursors import Cursor, attribute_errors_to_cursor
from settleq.mcp.file_pages import FilePage
from settleq.mcp.pages import MAX_PAGE_BYTES, format_page, take_fitting_lines
from settleq.mcp.tool import FilePath, McpTool, StructuredReply
from settleq.protocol.errors import NoEffectError
from settleq.protocol.paths import normalize_entry_path
from settleq.protocol.reads import MAX_CONTEXT_LINES, FileSlice

_DirectoryPath = Annotated[
    str, Meta(description="The directory's path from the repository's root. Omit it for the root")
]
_CursorText = Annotated[
    str, Meta(description="The cursor that the last reply ended with, to get the next page")
]


class ReadReply(StructuredReply, frozen=True, omit_defaults=True):
    """A page of a file."""

    blob: Annotated[str | None, Meta(description="The version, once all of it was shown")] = None
    cursor: Annotated[str | None, Meta(description="The cursor of the next page, if any")] = None


class ListReply(StructuredReply, frozen=True, omit_defaults=True):
    """A page of a directory's entries."""

    tree: Annotated[str | None, Meta(description="The version, once all of it was shown")] = None
    cursor: Annotated[str | None, Meta(description="The cursor of the next page, if any")] = None


def create_read_tools(workspace: AsyncWorkspaceReader) -> list[McpTool]:
    """Return the tools that read `workspace`."""
    tools = ReadTools(workspace)
    return [
        McpTool("read", tools.read, title="Read a file", read_only=True),
        McpTool("list", tools.list, title="List a directory", read_only=True),
        McpTool("glob", tools.glob, title="Find files by name", read_only=True),
        McpTool("grep", tools.grep, title="Search file contents", read_only=True),
    ]


class ReadTools:
    """The functions of the read tools. They keep no state between calls."""

    def __init__(self, workspace: AsyncWorkspaceReader) -> None:
        self._workspace = workspace

    async def read(
        self,
        path: FilePath,
        start_line: Annotated[
            int, Meta(description="The number of the first line to show. `cursor` overrides it")
        ] = 1,
        max_lines: Annotated[int, Meta(description="The most lines to show")] = 2000,
        cursor: _CursorText = "",
    ) -> ReadReply:
        """Read a file. Each line follows its number and a tab, which are not part of the file.

        A long file comes in pages: pass each reply's `cursor` to get the next. Once the entire file
        has been shown, the reply gives its `blob`, which `write` and `delete` need as `expect`. For
        a binary file it gives the size and `blob`, and for a symlink the target.
        """
        path = normalize_entry_path(path)
        if cursor:
            position = Cursor.parse(cursor)
            with attribute_errors_to_cursor(cursor):
                file = await self._workspace.read_slice(
                    path, offset=position.offset, revision=position.revision
                )
            position.validate_checksum(cursor, f"{file.blob} {path}")
            is_contiguous = position.is_contiguous
        else:
            file = await self._workspace.read_slice(path, start_line=max(start_line, 1))
            is_contiguous = start_line <= 1 or file.kind in ("binary", "too_large")

        page = FilePage.from_slice(file, max(max_lines, 1))
        notes = [*page.iter_content_notes()]
        blob = next_cursor = None
        if file.kind in ("text", "symlink") and not file.text and not is_contiguous:
            notes = [f"`start_line` is past the end of the file: it has {file.line_count} line(s)."]
        if not is_contiguous:
            notes.append(
                "To replace or delete this file, you need its version: read it from line 1, and"
                " follow each `cursor` to the end. `edit` needs no version."
            )
        if not page.is_last:
            position = Cursor(file.head.revision, page.end_offset, is_contiguous)
            next_cursor = position.format(f"{file.blob} {path}")
            notes.append(f'To continue, call `read` with the same path and cursor="{next_cursor}"')
        else:
            if cursor and await self._has_changed(file):
                notes.append(
                    "The file has changed since the first page. All pages show the older version,"
                    " so read it again before you replace or delete it."
                )
            if is_contiguous:
                blob = file.blob
                notes.append(f"blob: {blob}. Pass it as `expect` to replace or delete this file.")
        return ReadReply(format_page(page.lines, notes), blob, next_cursor)

    async def list(
        self,
        path: _DirectoryPath = "",
        recursive: Annotated[
            bool, Meta(description="List every file under the directory, at any depth")
        ] = False,
        cursor: _CursorText = "",
    ) -> ListReply:
        """List a directory. The path of a subdirectory ends with a slash.

        Once all entries have been shown, the reply gives the directory's `tree`, which `delete`
        needs as `expect`.
        """
        path = normalize_entry_path(path)
        position = Cursor.parse(cursor) if cursor else None
        with attribute_errors_to_cursor(cursor):
            listing = await self._workspace.list(
                path, recursive=recursive, revision=position.revision if position else None
            )
        subject = f"{listing.tree} {recursive} {path}"
        if position:
            position.validate_checksum(cursor, subject)
        offset = position.offset if position else 0
        lines = take_fitting_lines(map(search_output.format_entry, listing.entries[offset:]))
        end_offset = offset + len(lines)
        if end_offset < len(listing.entries):
            next_cursor = Cursor(listing.head.revision, end_offset, True).format(subject)
            note = (
                f"Shown: entries {offset + 1} to {end_offset} of {len(listing.entries)}. Use `glob`"
                f' to narrow them, or repeat this call with cursor="{next_cursor}"'
            )
            return ListReply(format_page(lines, [note]), cursor=next_cursor)
        notes = [] if listing.entries else ["The directory is empty."]
        if path and listing.tree:
            notes.append(f"tree: {listing.tree}. Pass it as `expect` to delete this directory.")
        elif path and listing.entries[0].kind == "submodule":
            notes.append(f"commit: {listing.entries[0].id}. Pass it as `expect` to delete it.")
        return ListReply(format_page(lines, notes), tree=listing.tree)

    async def glob(
        self,
        pattern: Annotated[
            str, Meta(description="A glob from `path`, such as **/*.py or src/*.{ts,tsx}")
        ],
        path: _DirectoryPath = "",
    ) -> str:
        """Find the files whose path matches a glob, hidden files included.

        `*`, `?` and `[...]` match within one name, `**/` matches any number of directories, and
        `{a,b}` either alternative. A backslash escapes. End with a slash to find directories.
        """
        entries = (await self._workspace.glob(pattern, normalize_entry_path(path))).entries
        if not entries:
            return search_output.format_empty_glob_notice(pattern)
        lines = take_fitting_lines(map(search_output.format_entry, entries))
        note = f"Shown: {len(lines)} of {len(entries)} paths. Narrow `pattern` or `path`."
        return format_page(lines, [note] if len(lines) < len(entries) else [])

    async def grep(
        self,
        pattern: Annotated[
            str, Meta(description="A regular expression in RE2 syntax, matched within each line")
        ],
        path: Annotated[
            str, Meta(description="The file or directory to search. Omit it for the repository")
        ] = "",
        ignore_case: Annotated[bool, Meta(description="Match case-insensitively")] = False,
        glob: Annotated[
            str,
            Meta(
                description="Search only the files that match, such as *.{js,ts} at any depth, or"
                " src/**/*.py. A leading ! excludes them"
            ),
        ] = "",
        context: Annotated[
            int,
            Meta(description=f"The lines to show around each match, up to {MAX_CONTEXT_LINES}"),
        ] = 0,
        files_only: Annotated[
            bool, Meta(description="Show only the paths of the files that match")
        ] = False,
    ) -> str:
        """Find the lines that match a regular expression, as `path:line:text`.

        Lines of context are `path-line-text`. Notes in brackets say what was skipped or truncated.
        """
        result = await self._workspace.grep(
            pattern,
            normalize_entry_path(path),
            ignore_case=ignore_case,
            glob=glob,
            context=context,
            files_only=files_only,
        )
        all_lines = [*search_output.iter_grep_lines(result, files_only=files_only)]
        notes = [*search_output.iter_grep_notices(result, pattern, files_only=files_only)]
        if not all_lines:
            summary = "No matches so far." if result.truncated else "No matches."
            return format_page([summary], notes).removesuffix("\n")
        lines = take_fitting_lines(all_lines, MAX_PAGE_BYTES - len(format_page([], notes).encode()))
        if len(lines) < len(all_lines):
            notes.append(
                f"Shown: {len(lines)} of {len(all_lines)} lines, the limit of one reply. Narrow"
                f" `pattern`, `path` or `glob`{'' if files_only else ', or pass `files_only`'}."
            )
        return format_page(lines, notes)

    async def _has_changed(self, file: FileSlice) -> bool:
        """Return whether the head has anything but the blob of `file` at its path."""
        with suppress(NoEffectError):
            entries = (await self._workspace.list(file.path)).entries
            return [(entry.path, entry.id) for entry in entries] != [(file.path, file.blob)]
        return True
