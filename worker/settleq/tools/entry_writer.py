"""Applying the entries of a `Patch` or an `Apply`, whether they were inline or uploaded."""

from collections.abc import Iterable
from typing import NamedTuple

from pygit2.enums import FileMode

from settleq.protocol.errors import WorkspaceError
from settleq.protocol.path_quoting import decode_path
from settleq.protocol.paths import iter_ancestors
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import SUBMODULE_MODE, ApplyEntry, File
from settleq.tools.entries import BaseTree, PathChange, TreeEntry, validate_regular_file
from settleq.tools.preconditions import validate_expectation

MAX_SYMLINK_BYTES = 4095


class LoadedEntry(NamedTuple):
    """A validated `entry`, and the `blob` of its content if it has any."""

    entry: ApplyEntry
    blob: TreeEntry | None

    @classmethod
    def from_inline(cls, entry: ApplyEntry) -> LoadedEntry:
        """Load the content that `entry` contains."""
        content = entry.base64 if entry.text is None else entry.text.encode()
        blob = None if content is None else TreeEntry.from_content(content, FileMode.BLOB)
        return cls(entry, blob)

    @classmethod
    def from_file(cls, file: File) -> LoadedEntry:
        """Load `file` of a `Patch`."""
        assert isinstance(file.content, str | None)
        is_deleted = file.content is None
        return cls.from_inline(
            ApplyEntry(file.path, file.expect, is_deleted, file.mode, text=file.content)
        )


class EntryWriter:
    """Applies the `entries` of one change to `tree`. Their order has no effect."""

    def __init__(self, tree: BaseTree, entries: Iterable[LoadedEntry]) -> None:
        self._tree = tree
        self._deleted_paths = {decode_path(entry.path) for entry, _ in entries if entry.delete}

    def write_entry(self, entry: ApplyEntry, blob: TreeEntry | None) -> PathChange:
        """Return the change that `entry` makes with `blob`. Raises `WorkspaceError`."""
        path = decode_path(entry.path)
        old = self._find_replaced_entry(path, entry)
        validate_expectation(path, entry.expect, old)
        if entry.mode == SUBMODULE_MODE:
            return PathChange(path, old, TreeEntry(str(entry.id), FileMode.COMMIT))
        source_path = None if entry.source is None else decode_path(entry.source)
        if source_path is not None:
            blob = self._get_source_blob(source_path, entry.id)
        if blob is None:
            return PathChange(path, old, None)
        if entry.id not in (None, blob.object_id):
            raise WorkspaceError(
                "malformed",
                f"The content of {quote_truncated(path)} does not have the `id` {entry.id}. Send"
                " it again under a new operation id.",
            )
        new = blob.with_mode(int(entry.mode, 8) if entry.mode else (old or blob).mode)
        if new.mode == FileMode.LINK:
            _validate_symlink(path, new)
        return PathChange(path, old, new, source_path)

    def _find_replaced_entry(self, path: str, entry: ApplyEntry) -> TreeEntry | None:
        """Return the entry at `path`. A directory whose files the change deletes is absent."""
        try:
            old = self._tree.find_entry(path)
        except WorkspaceError:  # An ancestor is a symlink or a submodule.
            if self._deleted_paths.isdisjoint(iter_ancestors(path)):
                raise
            return None
        if old is None:
            return None
        if old.mode == FileMode.TREE:
            leaf_paths = (leaf_path for leaf_path, _ in old.iter_leaves(path))
            if not entry.delete and self._deleted_paths.issuperset(leaf_paths):
                return None
        elif entry.delete or entry.mode:
            return old
        validate_regular_file(path, old.mode)
        return old

    def _get_source_blob(self, path: str, object_id: str | None) -> TreeEntry:
        """Return the blob at `path`. It is never a submodule, whose id can name any object."""
        source = self._tree.find_entry(path)
        validate_expectation(path, object_id, source)
        if source is None:
            raise self._tree.build_not_found_error(path)
        if source.mode != FileMode.LINK:
            validate_regular_file(path, source.mode)
        return source


def _validate_symlink(path: str, symlink: TreeEntry) -> None:
    """Refuse a target with which every checkout of the commit would fail."""
    if not 0 < symlink.size <= MAX_SYMLINK_BYTES or b"\0" in symlink.read_content():
        raise WorkspaceError(
            "malformed",
            f"The target of the symlink {quote_truncated(path)} is invalid. Give 1 to"
            f" {MAX_SYMLINK_BYTES} bytes, with no NUL.",
        )
