"""The tree entries that tools read, and the changes that they return."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from typing import Protocol, override

from msgspec import Struct
from pygit2.enums import FileMode

from settleq.protocol.canonical_json import compute_blob_id
from settleq.protocol.errors import NoEffectCode, WorkspaceError
from settleq.protocol.text import quote_truncated

REGULAR_FILE_MODES = frozenset({FileMode.BLOB, FileMode.BLOB_EXECUTABLE})
_NON_FILE_ERRORS: frozendict[int, tuple[NoEffectCode, str]] = frozendict(
    {
        FileMode.LINK: ("symlink", "Use the path of its target."),
        FileMode.COMMIT: ("submodule", "Serve that repository as a separate workspace."),
        FileMode.TREE: ("directory", "Specify a file inside it."),
    }
)
"""The error code and the hint for each mode that is not a regular file's."""


class TreeEntry:
    """A file, symlink, submodule or directory. A subclass loads its content or its children."""

    __slots__ = ("mode", "object_id")

    def __init__(self, object_id: str, mode: int) -> None:
        self.object_id = object_id
        self.mode = mode

    @staticmethod
    def from_content(content: bytes, mode: int) -> TreeEntry:
        """Build the entry of a new file."""
        return _MemoryBlob(content, mode)

    @staticmethod
    def from_pieces(
        object_id: str, mode: int, size: int, read_pieces: Callable[[], Iterator[bytes]]
    ) -> TreeEntry:
        """Build the entry of a new file whose content is not in memory."""
        return _StreamedBlob(object_id, mode, size, read_pieces)

    @property
    def is_blob(self) -> bool:
        """Whether this is a file or a symlink."""
        return self.mode not in (FileMode.TREE, FileMode.COMMIT)

    @property
    def size(self) -> int:
        """The size of the content in bytes."""
        return 0

    def read_content(self) -> bytes:
        """Return the content of a file, or the target of a symlink."""
        return b""

    def iter_content(self) -> Iterator[bytes]:
        """Yield the content in pieces."""
        yield self.read_content()

    def list_children(self) -> Iterable[tuple[str, TreeEntry]]:
        """Return the name and the entry of each child of a directory."""
        return ()

    def with_mode(self, mode: int) -> TreeEntry:
        """Return this entry with `mode`."""
        if mode == self.mode:
            return self
        entry = copy(self)
        entry.mode = mode
        return entry

    def iter_leaves(self, path: str) -> Iterator[tuple[str, TreeEntry]]:
        """Yield the path and the entry of each non-directory at or under this entry's `path`."""
        if self.mode != FileMode.TREE:
            yield path, self
        for name, child in self.list_children():
            yield from child.iter_leaves(f"{path}/{name}")


class _MemoryBlob(TreeEntry):
    __slots__ = ("_content",)

    def __init__(self, content: bytes, mode: int) -> None:
        super().__init__(compute_blob_id(content), mode)
        self._content = content

    @property
    @override
    def size(self) -> int:
        return len(self._content)

    @override
    def read_content(self) -> bytes:
        return self._content


class _StreamedBlob(TreeEntry):
    __slots__ = ("_read_pieces", "_size")

    def __init__(
        self, object_id: str, mode: int, size: int, read_pieces: Callable[[], Iterator[bytes]]
    ) -> None:
        super().__init__(object_id, mode)
        self._size = size
        self._read_pieces = read_pieces

    @property
    @override
    def size(self) -> int:
        return self._size

    @override
    def read_content(self) -> bytes:
        return b"".join(self._read_pieces())

    @override
    def iter_content(self) -> Iterator[bytes]:
        return self._read_pieces()


class PathChange(Struct, frozen=True, gc=False):
    """The entries at `path` in the base commit and in the new one. None means absent."""

    path: str
    old: TreeEntry | None
    new: TreeEntry | None
    source_path: str | None = None
    """The path of the base from which `new` was moved or copied."""
    converted_files: Mapping[str, TreeEntry] = frozendict()
    """By path, the files of a moved directory that its new attributes convert. The id of `new`
    includes them, but it lists its children as they were."""
    converted_source_path: str | None = None
    """The former `source_path` of a file that its new attributes convert to another blob."""

    @property
    def is_effective(self) -> bool:
        """Whether the new entry differs from the old one."""
        if self.old is None or self.new is None:
            return self.old is not self.new
        return (self.old.object_id, self.old.mode) != (self.new.object_id, self.new.mode)

    @property
    def is_directory(self) -> bool:
        """Whether a whole directory is moved or deleted."""
        entry = self.new or self.old
        return entry is not None and entry.mode == FileMode.TREE

    def iter_leaf_changes(self) -> Iterator[PathChange]:
        """Yield this change or, for a moved or deleted directory, the change of each leaf."""
        if self.new is None and self.old is not None:
            for path, entry in self.old.iter_leaves(self.path):
                yield PathChange(path, entry, None)
        elif self.new and self.is_directory and self.source_path is not None:
            for suffix, entry in self.new.iter_leaves(""):
                if converted := self.converted_files.get(self.path + suffix):
                    yield PathChange(self.source_path + suffix, entry, None)
                    yield PathChange(self.path + suffix, None, converted)
                else:
                    yield PathChange(self.path + suffix, None, entry, self.source_path + suffix)
        else:
            yield self


class BaseTree(Protocol):
    """The tree of the base commit."""

    def find_entry(self, path: str, /) -> TreeEntry | None:
        """Return the entry at `path`, if any. Raises `NoEffectError` if it is unreachable."""

    def build_not_found_error(self, path: str, /) -> WorkspaceError:
        """Build the error for `path`, which has no entry."""


def validate_regular_file(path: str, mode: int) -> None:
    """Raise `WorkspaceError` unless `mode`, of the entry at `path`, is that of a regular file."""
    if error := _NON_FILE_ERRORS.get(mode):
        code, hint = error
        raise WorkspaceError(code, f"Path {quote_truncated(path)} is a {code}. {hint}")
