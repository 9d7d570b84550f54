"""The result of a successful tool: the new object ids and a Git diff, truncated to a size limit."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from stat import S_IFMT

import pygit2
from msgspec.structs import replace
from pygit2.enums import FileMode

from settleq.protocol import results
from settleq.protocol.canonical_json import encode_canonical
from settleq.protocol.file_text import decode_file, escape_undecodable
from settleq.protocol.path_quoting import quote_path
from settleq.protocol.reads import MAX_FILE_BYTES
from settleq.protocol.tools import ToolResult
from settleq.tools.entries import PathChange, TreeEntry

_BYTES_PER_OBJECT_ID = 40 + len('"",')
_EMPTY_RESULT_BYTES = len(encode_canonical(ToolResult((), "", truncated=False)))
_MAX_COMPARED_BYTES = 128 * 1024 * 1024
"""A bound on time: the total size of the files that one diff reads."""


def build_tool_result(
    changes: Sequence[PathChange], max_bytes: int, object_ids: Sequence[str | None]
) -> ToolResult:
    """Describe `changes`, which result in `object_ids`, in at most `max_bytes` of JSON.

    Object ids take priority over the diff, which is truncated at a line boundary.
    """
    remaining_bytes = max_bytes - _EMPTY_RESULT_BYTES
    blobs = tuple(object_ids[: remaining_bytes // _BYTES_PER_OBJECT_ID])
    remaining_bytes -= len(blobs) * _BYTES_PER_OBJECT_ID
    untruncated_diff, compared_bytes, is_truncated = "", 0, len(blobs) < len(object_ids)
    for change in _iter_file_changes(changes):
        if len(untruncated_diff) > remaining_bytes or compared_bytes > _MAX_COMPARED_BYTES:
            is_truncated = True
            break
        untruncated_diff += _format_file_diff(change)
        if not change.source_path:
            compared_bytes += sum(entry.size for entry in (change.old, change.new) if entry)
    diff = results.truncate_json_string(untruncated_diff, remaining_bytes)
    if diff != untruncated_diff:
        diff, is_truncated = diff[: diff.rfind("\n") + 1], True
    return ToolResult(blobs, diff, is_truncated)


def _iter_file_changes(changes: Sequence[PathChange]) -> Iterator[PathChange]:
    """Yield the changes that Git would show. Only a plain rename keeps its `source_path`."""
    deleted_modes = {c.path: c.old.mode for c in changes if c.old and not c.new}
    targets = {
        c.source_path: c.path
        for c in changes
        if c.new and not c.old and deleted_modes.get(c.source_path or "") == c.new.mode
    }
    for change in changes:
        if not change.is_effective or change.path in targets:
            continue
        old, new = change.old, change.new
        if change.source_path and targets.get(change.source_path) != change.path:
            change = replace(change, source_path=None)
        if old and new and S_IFMT(old.mode) != S_IFMT(new.mode):
            yield from (replace(change, new=None), replace(change, old=None))
        else:
            yield from change.iter_leaf_changes()


def _format_file_diff(change: PathChange) -> str:
    """Format `change` as a Git diff. libgit2's diff of two buffers lacks the header's modes."""
    path, old, new = change.path, change.old, change.new
    old_name, new_name = quote_path(f"a/{change.source_path or path}"), quote_path(f"b/{path}")
    header = f"diff --git {old_name} {new_name}\n"
    if change.source_path:
        return (
            f"{header}similarity index 100%\nrename from {quote_path(change.source_path)}\n"
            f"rename to {quote_path(path)}\n"
        )
    if old and new:
        if old.mode != new.mode:
            header += f"old mode {old.mode:o}\nnew mode {new.mode:o}\n"
        if old.object_id == new.object_id:
            return header
    elif new:
        header += f"new file mode {new.mode:o}\n"
        old_name = "/dev/null"
    elif old:
        header += f"deleted file mode {old.mode:o}\n"
        new_name = "/dev/null"
    if any(entry and entry.size > MAX_FILE_BYTES for entry in (old, new)):
        return f"{header}Files {old_name} and {new_name} differ\n"
    old_text, new_text = _read_displayable_text(old), _read_displayable_text(new)
    if old_text is None or new_text is None:
        return f"{header}Binary files {old_name} and {new_name} differ\n"
    _, separator, remainder = pygit2.Patch.create_from(old_text, new_text).data.partition(b"\n@@ ")
    if not separator:
        return header
    # libgit2 truncates a hunk's heading at a byte count, which can split a character.
    hunks = (separator[1:] + remainder).decode(errors="ignore")
    terminator = "\t" if " " in path else ""  # Git ends a name that contains a space with a tab.
    return f"{header}--- {old_name}{terminator}\n+++ {new_name}{terminator}\n{hunks}"


def _read_displayable_text(entry: TreeEntry | None) -> bytes | None:
    """Return the text of `entry` as UTF-8, with undecodable bytes escaped, or None if binary."""
    if entry and entry.mode == FileMode.COMMIT:
        return f"Subproject commit {entry.object_id}\n".encode()
    file = decode_file(entry.read_content() if entry else b"")
    return file and (BOM_UTF8 if file.bom else b"") + escape_undecodable(file.text).encode()
