"""Validation of paths that Git interprets, where arbitrary text would corrupt the repository."""

import re

from pygit2.enums import FileMode

from settleq.git.attributes import ATTRIBUTES_FILE_NAME
from settleq.git.submodules import GITMODULES_FILE_NAME
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.paths import casefold_name, find_size_violation
from settleq.protocol.text import quote_truncated
from settleq.tools.entries import REGULAR_FILE_MODES, PathChange, TreeEntry

_MAX_LINE_BYTES = 2047
"""Git skips a longer line of an attributes file, and `git fsck` reports it as an error."""
_MAX_ATTRIBUTES_BYTES = 64 * 1024
"""A bound on matching time: every later operation matches its paths against the whole file."""
_SHORT_NAME_PREFIXES = frozendict(
    {
        GITMODULES_FILE_NAME: "gi7eba",
        ATTRIBUTES_FILE_NAME: "gi7d29",
        ".gitignore": "gi250a",
        ".mailmap": "maba30",
    }
)
"""The files that `git fsck` checks, each with the hash from which NTFS derives a short name."""
_SHORT_NAME = re.compile(r"(?=.{8}\Z)([^~]*)~([1-9][0-9]*)")
_NAME_TERMINATOR = re.compile("[:\ufffe\uffff\udc80-\udcff]")
"""What Git takes for the end of a name on NTFS or HFS+."""
_MAYBE_RESERVED = re.compile(r"\.git|\.mailmap|~|[^\0-\x7f]", re.IGNORECASE)


def validate_new_paths(change: PathChange) -> None:
    """Validate the paths and the attributes file that `change` adds. A deletion is always valid.

    Raises `WorkspaceError`: `reserved_path` if Git reserves a component of the path, and
    `too_large` for an attributes file or a moved file's path that exceeds a limit.
    """
    if change.new is None:
        return
    *directory_names, name = change.path.split("/")
    if _MAYBE_RESERVED.search(change.path) and (
        _is_reserved(name, change.new.mode)
        or any(_is_reserved(directory_name, FileMode.TREE) for directory_name in directory_names)
    ):
        raise WorkspaceError(
            "reserved_path",
            f"Path {quote_truncated(change.path)} contains a name that Git reserves, or allows only"
            " for a regular file. Choose another name.",
        )
    if name == ATTRIBUTES_FILE_NAME:
        _validate_attributes_size(change.path, change.new)
    if change.new.mode == FileMode.TREE:
        for path, _ in change.new.iter_leaves(change.path):
            if violation := find_size_violation(path):
                raise WorkspaceError("too_large", f"The path {quote_truncated(path)} {violation}.")


def _is_reserved(name: str, mode: int) -> bool:
    """Return whether an entry with `mode` must not be called `name`."""
    for segment in name.split("\\"):
        stem = casefold_name(_NAME_TERMINATOR.split(segment, 1)[0]).rstrip(". ")
        if stem in (".git", "git~1"):
            return True
        file_name = _resolve_short_name(stem)
        if file_name in (GITMODULES_FILE_NAME, ATTRIBUTES_FILE_NAME):
            # Only the exact name has its content validated.
            if name != file_name or mode not in REGULAR_FILE_MODES:
                return True
        elif file_name in _SHORT_NAME_PREFIXES and mode == FileMode.LINK:
            return True
    return False


def _resolve_short_name(name: str) -> str:
    """Return the file that `git fsck` checks of which `name` is an NTFS short name, or `name`."""
    if match := _SHORT_NAME.fullmatch(name):
        prefix, number = match[1], int(match[2])
        for file_name, hash_prefix in _SHORT_NAME_PREFIXES.items():
            if hash_prefix.startswith(prefix) or (prefix == file_name[1:7] and number <= 4):
                return file_name
    return name


def _validate_attributes_size(path: str, entry: TreeEntry) -> None:
    if entry.size > _MAX_ATTRIBUTES_BYTES:
        raise WorkspaceError(
            "too_large",
            f"File {quote_truncated(path)} would be {entry.size} bytes, over the limit of"
            f" {_MAX_ATTRIBUTES_BYTES} for an attributes file. Shorten it.",
        )
    if (line_bytes := max(map(len, entry.read_content().split(b"\n")))) > _MAX_LINE_BYTES:
        raise WorkspaceError(
            "too_large",
            f"File {quote_truncated(path)} would have a line of {line_bytes} bytes, over the limit"
            f" of {_MAX_LINE_BYTES} for an attributes file. Shorten the line.",
        )
