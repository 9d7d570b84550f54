"""Conversion of new content to the blobs that `git add` would store.

Git does each conversion. This module only selects the files whose content it might change, so that
an ordinary edit starts no process.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import override

import pygit2
from msgspec.structs import replace

from settleq.git.attributes import (
    ATTRIBUTES_FILE_NAME,
    MATCH_TIMEOUT_SECONDS,
    SET,
    UNSET,
    UNSPECIFIED,
    AttributeFinder,
    Attributes,
)
from settleq.git.command import GitError
from settleq.git.config import GitConfig
from settleq.git.encodings import validate_attributes_encoding
from settleq.git.isolated_index import NewFile, convert_files
from settleq.git.objects import ObjectBuffer
from settleq.git.repository import Repository
from settleq.git.trees import rebuild_tree
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.reads import MAX_FILE_BYTES
from settleq.protocol.text import quote_truncated
from settleq.tools.entries import REGULAR_FILE_MODES, PathChange, TreeEntry

_EXPANDED_IDENT = b"$Id:"
_SIGN_OF_BINARY = re.compile(rb"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)")
"""Git takes content without a match for text."""


class ContentConverter:
    """Applies the attributes of `repository` to changes, with temporary files in `directory`.

    Git has `timeout` seconds to match a batch of paths. Each method raises `WorkspaceError`
    (`too_large`) after that, and `OSError` if Git fails.
    """

    def __init__(
        self, repository: Repository, directory: Path, timeout: float = MATCH_TIMEOUT_SECONDS
    ) -> None:
        self._repository = repository
        self._index_directory = directory / "index"
        self._finder = AttributeFinder(repository, directory / "attributes", timeout)

    def validate_unfiltered(self, tree: pygit2.Tree, paths: Collection[str]) -> None:
        """Raise `WorkspaceError` (`filtered_path`) if a filter applies to `paths` in `tree`."""
        with _translate_git_errors():
            attributes = self._finder.find_attributes(self._repository.load_config(), tree, paths)
        for path in paths:
            _validate_no_filter(path, attributes[path])

    def convert_changes(
        self, base_tree: pygit2.Tree, objects: ObjectBuffer, changes: Sequence[PathChange]
    ) -> list[PathChange]:
        """Return `changes` to `base_tree`, in order, with the entries that `git add` would store.

        Pass a whole operation's changes at once, and none that a checkout's Git has cleaned.
        The content of a new file is read only if an attribute may convert it, and then up to
        twice. The caller stores files. The new objects of a moved directory go to `objects`.
        Raises `WorkspaceError` for a filtered path, or content that its encoding cannot hold.
        """
        if not any(change.new for change in changes):
            return list(changes)
        with _translate_git_errors():
            config = self._repository.load_config()
            files = list(self._iter_convertible_files(config, base_tree, changes))
            if not files:
                return list(changes)
            entries = convert_files(self._repository, config, self._index_directory, files)
        return [_replace_entries(objects, change, entries) for change in changes]

    def close(self) -> None:
        """End the Git process, and delete the temporary files."""
        self._finder.close()

    def _iter_convertible_files(
        self, config: GitConfig, base_tree: pygit2.Tree, changes: Sequence[PathChange]
    ) -> Iterator[NewFile]:
        leaves, attributes_files = [], {}
        for change in changes:
            for leaf in change.iter_leaf_changes():
                if leaf.path.endswith(ATTRIBUTES_FILE_NAME):
                    attributes_files[leaf.path] = leaf.new
                if leaf.new and leaf.new.mode in REGULAR_FILE_MODES:
                    leaves.append(leaf)
        find_attributes = self._finder.find_attributes
        source_paths = [leaf.source_path for leaf in leaves if leaf.source_path]
        old_attributes = find_attributes(config, base_tree, source_paths) if source_paths else {}
        new_attributes = find_attributes(
            config, base_tree, [leaf.path for leaf in leaves], attributes_files
        )
        has_autocrlf = config.is_enabled("core.autocrlf")
        for leaf in leaves:
            attributes = new_attributes[leaf.path]
            if leaf.source_path is None:
                _validate_no_filter(leaf.path, attributes)
            elif attributes.filter_name != old_attributes[leaf.source_path].filter_name:
                raise WorkspaceError(
                    "filtered_path",
                    f"Path {quote_truncated(leaf.path)} would use another Git filter than"
                    f" {quote_truncated(leaf.source_path)}. Move it in a checkout, or with Git.",
                )
            elif attributes.filter_name or attributes == old_attributes[leaf.source_path]:
                continue
            if attributes.encoding and leaf.path.rpartition("/")[2] == ATTRIBUTES_FILE_NAME:
                validate_attributes_encoding(leaf.path, attributes.encoding)
            assert leaf.new is not None
            old = leaf.old if leaf.old and leaf.old.mode in REGULAR_FILE_MODES else None
            file = NewFile(leaf.path, attributes, leaf.new, old)
            if attributes.encoding or _may_convert(file, has_autocrlf):
                yield file


@contextmanager
def _translate_git_errors() -> Iterator[None]:
    """Raise `OSError` for a `GitError`, which as a `SetupError` would stop the owner."""
    try:
        yield
    except GitError as error:
        raise OSError(str(error)) from None


def _validate_no_filter(path: str, attributes: Attributes) -> None:
    """The blob of a filtered file is not its text, but for example an LFS pointer."""
    if attributes.filter_name:
        raise WorkspaceError(
            "filtered_path",
            f"Path {quote_truncated(path)} uses the Git filter"
            f" {quote_truncated(attributes.filter_name)}, which the owner does not run. Change it"
            " in a checkout, or with Git.",
        )


def _may_convert(file: NewFile, has_autocrlf: bool) -> bool:
    """Return False if Git is certain to keep the content of `file`, which has no encoding."""
    attributes = file.attributes
    is_unspecified = attributes.text == attributes.crlf == attributes.eol == UNSPECIFIED
    keeps_line_endings = attributes.text == UNSET or (is_unspecified and not has_autocrlf)
    if keeps_line_endings and attributes.ident != SET:
        return False
    substrings = _find_substrings(file.entry.iter_content(), (_EXPANDED_IDENT, b"\r\n", b"\0"))
    if attributes.ident == SET and _EXPANDED_IDENT in substrings:
        return True
    if keeps_line_endings or b"\r\n" not in substrings:
        return False
    is_auto = attributes.text == "auto" or is_unspecified
    return not (is_auto and (b"\0" in substrings or _is_crlf_text(file.old_entry)))


def _find_substrings(pieces: Iterable[bytes], substrings: Sequence[bytes]) -> set[bytes]:
    overlap = max(map(len, substrings))
    found: set[bytes] = set()
    window = b""
    for piece in pieces:
        window = window[-overlap:] + piece
        found.update(substring for substring in substrings if substring in window)
    return found


def _is_crlf_text(entry: TreeEntry | None) -> bool:
    """Return True only if `entry` is certain to be text with a CRLF, by Git's heuristic."""
    if entry is None or entry.size > MAX_FILE_BYTES:
        return False
    content = entry.read_content()
    return b"\r\n" in content and not _SIGN_OF_BINARY.search(content)


def _replace_entries(
    objects: ObjectBuffer, change: PathChange, entries: Mapping[str, TreeEntry]
) -> PathChange:
    """Return `change` with the converted `entries` that are at or under its path."""
    if change.new is None:
        return change
    if not change.is_directory:
        if not (converted := entries.get(change.path)):
            return change
        return replace(
            change, new=converted, source_path=None, converted_source_path=change.source_path
        )
    prefix = f"{change.path}/"
    files = {path: entry for path, entry in entries.items() if path.startswith(prefix)}
    if not files:
        return change
    new_entries = {}
    for path, entry in files.items():
        objects.add_blob(entry)
        new_entries[path.removeprefix(prefix)] = entry.object_id, entry.mode
    tree_id = str(rebuild_tree(objects, change.new.object_id, new_entries))
    return replace(change, new=_MovedTree(tree_id, change.new), converted_files=files)


class _MovedTree(TreeEntry):
    """The tree `object_id`, which is not in the repository yet, with the children of `source`."""

    __slots__ = ("_source",)

    def __init__(self, object_id: str, source: TreeEntry) -> None:
        super().__init__(object_id, source.mode)
        self._source = source

    @override
    def list_children(self) -> Iterable[tuple[str, TreeEntry]]:
        return self._source.list_children()
