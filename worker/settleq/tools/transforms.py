"""The built-in tools, as pure functions from the base commit's entries to changes."""

from collections.abc import Callable, Iterable, Sequence
from typing import assert_never

from pygit2.enums import FileMode

from settleq.protocol.errors import WorkspaceError
from settleq.protocol.path_quoting import decode_path
from settleq.protocol.reads import MAX_FILE_BYTES, validate_file_size
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import (
    Apply,
    Delete,
    Edit,
    MultiEdit,
    Patch,
    Rename,
    Tool,
    Write,
    WriteText,
)
from settleq.tools.entries import BaseTree, PathChange, TreeEntry, validate_regular_file
from settleq.tools.entry_writer import EntryWriter, LoadedEntry
from settleq.tools.preconditions import validate_expectation, validate_nothing_discarded
from settleq.tools.text_conventions import encode_like
from settleq.tools.text_replace import replace_text

MAX_MULTI_EDIT_BYTES = 128 * 1024 * 1024
"""A bound on time and memory: the total size of the file that each edit produces."""


def apply_tool(
    tool: Tool,
    tree: BaseTree,
    *,
    has_base: bool,
    uploaded_entries: Iterable[LoadedEntry] = (),
    convert_changes: Callable[[Sequence[PathChange]], list[PathChange]] = list,
) -> list[PathChange]:
    """Return the change that `tool` makes to each of its paths in `tree`, in path order.

    `has_base` is true if the admission named its base: its producer has then seen the whole tree,
    so it may replace files without `expect`. `uploaded_entries` are those in the upload of `tool`.
    `convert_changes` replaces the new entries with those that Git would store. Raises
    `NoEffectError` if the tool cannot be applied.
    """
    transform = _Transform(tree, has_base)
    match tool:
        case Edit():
            changes = [transform.edit_file(tool)]
        case MultiEdit():
            changes = transform.edit_files(tool.edits)
        case Write() | WriteText():
            changes = [transform.write_file(tool)]
        case Patch():
            files = sorted(tool.files, key=lambda file: file.path)
            changes = transform.write_entries(list(map(LoadedEntry.from_file, files)))
        case Apply():
            inline_entries = map(LoadedEntry.from_inline, tool.entries or ())
            changes = transform.write_entries([*inline_entries, *uploaded_entries])
        case Rename():
            changes = transform.rename_entry(tool)
        case Delete():
            changes = [transform.delete_entry(tool)]
        case _:
            assert_never(tool)
    changes = convert_changes(sorted(changes, key=lambda change: change.path))
    for change in changes:
        if change.path in transform.unguarded_paths:
            validate_nothing_discarded(change)
    return changes


class _Transform:
    def __init__(self, tree: BaseTree, has_base: bool) -> None:
        self._tree = tree
        self._has_base = has_base
        self.unguarded_paths: set[str] = set()
        """The replaced or deleted paths whose content the producer may not have seen."""

    def write_entries(self, entries: Sequence[LoadedEntry]) -> list[PathChange]:
        writer = EntryWriter(self._tree, entries)
        return [
            self._replace_entry(writer.write_entry(entry, blob), entry.expect)
            for entry, blob in entries
        ]

    def write_file(self, write: Write | WriteText) -> PathChange:
        old = self._find_file(write.path, write.expect)
        if isinstance(write, WriteText) and old and old.size <= MAX_FILE_BYTES:
            content = encode_like(write.path, write.content, old.read_content())
            validate_file_size("The written file", len(content))
        else:
            content = write.content.encode()
        new = TreeEntry.from_content(content, old.mode if old else FileMode.BLOB)
        return self._replace_entry(PathChange(write.path, old, new), write.expect)

    def edit_file(self, edit: Edit, earlier_change: PathChange | None = None) -> PathChange:
        """Apply `edit` to its file, as the `earlier_change` of the same tool left it."""
        old = self._find_file(edit.path, edit.expect)
        file = earlier_change.new if earlier_change else old
        if file is None:
            raise self._tree.build_not_found_error(edit.path)
        validate_file_size(quote_truncated(edit.path), file.size)
        content = replace_text(file.read_content(), edit)
        validate_file_size("The edited file", len(content))
        return PathChange(edit.path, old, TreeEntry.from_content(content, file.mode))

    def edit_files(self, edits: tuple[Edit, ...]) -> list[PathChange]:
        changes: dict[str, PathChange] = {}
        total_bytes = 0
        for number, edit in enumerate(edits, 1):
            try:
                change = changes[edit.path] = self.edit_file(edit, changes.get(edit.path))
            except WorkspaceError as error:
                raise WorkspaceError(
                    error.code,
                    f"Edit {number} of {len(edits)}, in {quote_truncated(edit.path)}, failed, so"
                    f" none was applied. {error.message}",
                ) from None
            total_bytes += change.new.size if change.new else 0
            if total_bytes > MAX_MULTI_EDIT_BYTES:
                raise WorkspaceError(
                    "too_large",
                    f"The first {number} edits rewrite {total_bytes} bytes in total, over the limit"
                    f" of {MAX_MULTI_EDIT_BYTES}. Send fewer edits in each change.",
                )
        return list(changes.values())

    def delete_entry(self, delete: Delete) -> PathChange:
        path = decode_path(delete.path)
        old = self._tree.find_entry(path)
        validate_expectation(path, delete.expect, old)
        return self._replace_entry(PathChange(path, old, None), delete.expect)

    def rename_entry(self, rename: Rename) -> list[PathChange]:
        path = decode_path(rename.path)
        entry = self._tree.find_entry(path)
        validate_expectation(path, rename.expect, entry)
        if entry is None:
            raise self._tree.build_not_found_error(path)
        if entry.mode == FileMode.TREE and rename.to.startswith(f"{path}/"):
            raise WorkspaceError(
                "directory",
                f"The directory {quote_truncated(path)} cannot move into itself. Choose a path"
                " outside it.",
            )
        validate_expectation(rename.to, "absent", self._tree.find_entry(rename.to))
        return [PathChange(path, entry, None), PathChange(rename.to, None, entry, source_path=path)]

    def _find_file(self, path: str, expect: str | None) -> TreeEntry | None:
        if entry := self._tree.find_entry(path):
            validate_regular_file(path, entry.mode)
        validate_expectation(path, expect, entry)
        return entry

    def _replace_entry(self, change: PathChange, expect: str | None) -> PathChange:
        """Return `change`, and record its path if neither `expect` nor a base guards it."""
        if expect is not None:
            return change
        if change.old is None and change.new is None:
            raise self._tree.build_not_found_error(change.path)
        if not self._has_base:
            self.unguarded_paths.add(change.path)
        return change
