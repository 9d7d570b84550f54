"""Read requests against the tree of an accepted head. No other commit is reachable through them."""

import logging
from collections.abc import Sequence
from typing import assert_never

import pygit2
from pygit2.enums import FileMode

from settleq.git.entries import collect_entries, get_entry, iter_entries, strip_directory_suffix
from settleq.git.file_ranges import RangeReader
from settleq.git.file_slices import FileSlicer
from settleq.git.lookup_errors import build_lookup_error, build_submodule_error
from settleq.git.trees import find_entry
from settleq.internal.batching import MAX_BATCH_BYTES
from settleq.protocol import reads
from settleq.protocol.errors import NoEffectError, WorkspaceError
from settleq.protocol.reads import (
    Blobs,
    Fetch,
    FileText,
    ListFiles,
    Listing,
    ReadFailure,
    ReadFile,
    ReadRange,
    ReadResponse,
    ReadSlice,
)
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import Head

log = logging.getLogger(__name__)

TreeRequest = ReadFile | ReadSlice | ReadRange | ListFiles | Fetch


class TreeReader:
    """Executes the requests that are not searches, in the repository `git`."""

    def __init__(self, git: pygit2.Repository) -> None:
        self._git = git
        self._slicer = FileSlicer(git)
        self._range_reader = RangeReader(git)

    def execute_read(self, head: Head, request: TreeRequest) -> ReadResponse:
        """Execute `request` against the tree of `head`.

        Raises `WorkspaceError` if a path is missing or of the wrong kind, or the response would
        exceed a limit, and `KeyError` or `pygit2.GitError` if an object is missing.
        """
        tree = self._git[head.tree].peel(pygit2.Tree)
        match request:
            case ReadFile():
                return _read_file(self._git, head, tree, request.path)
            case ReadSlice():
                return self._slicer.read_slice(head, _get_blob(tree, request.path), request)
            case ReadRange():
                return self._range_reader.read_range(head, _get_blob(tree, request.path), request)
            case ListFiles():
                return _list_files(head, tree, request)
            case Fetch():
                return _fetch_blobs(self._git, head, tree, request.paths)
            case _:
                assert_never(request)


def build_failure(error: Exception) -> ReadFailure:
    """Build the response to a request that raised `error` while it read the repository."""
    if isinstance(error, NoEffectError):
        return ReadFailure(error.code, error.message)
    log.error("A read failed with %s.", type(error).__name__)
    return ReadFailure(
        "unavailable",
        "The owner cannot read the requested objects. Try again. If that fails, ask its operator"
        " to run `git fsck` in its repository.",
    )


def _get_blob(tree: pygit2.Tree, path: str) -> pygit2.Object:
    """Return the file or the symlink at `path`. Raises `WorkspaceError` if there is none."""
    entry = get_entry(tree, path)
    if isinstance(entry, pygit2.Tree):
        raise WorkspaceError(
            "directory",
            f"Path {quote_truncated(path or '.')} is a directory. List it, and read a file in it.",
        )
    if entry.filemode == FileMode.COMMIT:
        raise build_submodule_error(path)
    return entry


def _read_file(git: pygit2.Repository, head: Head, tree: pygit2.Tree, path: str) -> FileText:
    entry = _get_blob(tree, path)
    remedy = "Get its bytes with `read_bytes` or a checkout, or its blob id with `list`."
    if (size := git.odb.read_header(entry.id)[1]) > reads.MAX_FILE_BYTES:
        raise WorkspaceError(
            "too_large",
            f"{quote_truncated(path)} is {size} bytes, over the limit of {reads.MAX_FILE_BYTES}."
            f" {remedy}",
        )
    return FileText(
        head,
        path,
        reads.decode_text(path, entry.read_raw(), remedy),
        str(entry.id),
        executable=entry.filemode == FileMode.BLOB_EXECUTABLE,
        symlink=entry.filemode == FileMode.LINK,
    )


def _list_files(head: Head, tree: pygit2.Tree, request: ListFiles) -> Listing:
    path = strip_directory_suffix(request.path)
    entry = get_entry(tree, path)
    entries = iter_entries(entry, path, should_descend=lambda _: request.recursive)
    tree_id = str(entry.id) if isinstance(entry, pygit2.Tree) else None
    return Listing(head, collect_entries(entries, path), tree_id)


def _fetch_blobs(
    git: pygit2.Repository, head: Head, tree: pygit2.Tree, paths: Sequence[str]
) -> Blobs:
    """Return the blobs of as many leading `paths` as fit in one response, and at least one."""
    blobs: list[bytes] = []
    total_bytes = 0
    for path in paths:
        entry = find_entry(tree, path)
        size = git.odb.read_header(entry.id)[1] if isinstance(entry, pygit2.Blob) else None
        if entry is not None and size is not None and total_bytes + size <= reads.MAX_FETCH_BYTES:
            blobs.append(entry.read_raw())
            total_bytes += size
        elif blobs:
            break  # `path` is first in the client's next request, which reports any error.
        elif size is None:
            raise build_lookup_error(tree, path)
        else:
            raise WorkspaceError(
                "too_large",
                f"File {quote_truncated(path)} is {size} bytes, over the fetch limit of"
                f" {reads.MAX_FETCH_BYTES}. Read it with Git.",
            )
        if total_bytes > MAX_BATCH_BYTES:
            break
    return Blobs(head, tuple(blobs))
