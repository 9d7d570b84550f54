"""Finding and walking the tree entries that a read request names."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

import pygit2
from pygit2.enums import FileMode

from settleq.git.lookup_errors import build_lookup_error
from settleq.git.trees import find_entry
from settleq.protocol import reads
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.path_quoting import decode_path, encode_path
from settleq.protocol.reads import Entry, EntryKind
from settleq.protocol.text import quote_truncated

_ENTRY_KINDS: frozendict[int | None, EntryKind] = frozendict(
    {
        FileMode.BLOB: "file",
        FileMode.BLOB_EXECUTABLE: "executable",
        FileMode.TREE: "directory",
        FileMode.LINK: "symlink",
        FileMode.COMMIT: "submodule",
    }
)


def strip_directory_suffix(path: str) -> str:
    """Return the `path` of a request for a directory with no trailing slash. The root is ""."""
    return "" if path in (".", "./") else path.removesuffix("/")


def get_entry(root: pygit2.Tree, path: str) -> pygit2.Object:
    """Return the entry at `path`, or `root` for "". Raises `WorkspaceError` if there is none."""
    with suppress(WorkspaceError):  # The error below also gives a symlink's target.
        if (entry := find_entry(root, decode_path(path)) if path else root) is not None:
            return entry
    raise build_lookup_error(root, path)


def iter_entries(
    start: pygit2.Object, path: str, should_descend: Callable[[str], bool]
) -> Iterator[Entry]:
    """Yield the entries of `start`, which is at `path`, or `start` itself unless it is a directory.

    A subdirectory whose path satisfies `should_descend` is replaced with its entries.
    """
    if not isinstance(start, pygit2.Tree):
        yield Entry(path, _ENTRY_KINDS[start.filemode], str(start.id))
        return
    prefix = f"{decode_path(path)}/" if path else ""
    for entry in start:
        entry_path = encode_path(prefix + (entry.raw_name or b"").decode(errors="surrogateescape"))
        if isinstance(entry, pygit2.Tree) and should_descend(entry_path):
            yield from iter_entries(entry, entry_path, should_descend)
        else:
            yield Entry(entry_path, _ENTRY_KINDS[entry.filemode], str(entry.id))


def collect_entries(entries: Iterable[Entry], path: str) -> tuple[Entry, ...]:
    """Return `entries`, which are under `path`. Raises `WorkspaceError` if there are too many."""
    collected = tuple(islice(entries, reads.MAX_LISTING_ENTRIES + 1))
    if len(collected) > reads.MAX_LISTING_ENTRIES:
        raise WorkspaceError(
            "too_large",
            f"The listing of `path` {quote_truncated(path)} exceeds the limit of"
            f" {reads.MAX_LISTING_ENTRIES:,} entries. Pass a subdirectory as `path`.",
        )
    return collected
