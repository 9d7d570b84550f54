"""Lookup, rebuilding and comparison of Git trees.

Only the trees along the affected paths are read, so the cost is independent of the repository size.
A raw tree entry is an octal mode, a space, a name, a NUL and a 20-byte object id.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cache
from typing import override

import pygit2
from pygit2.enums import FileMode, ObjectType

from settleq.git.lookup_errors import build_lookup_error
from settleq.git.objects import ObjectStore
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.paths import casefold_name
from settleq.protocol.text import quote_truncated
from settleq.tools.entries import TreeEntry, validate_regular_file

type FileEntry = tuple[str, int]
"""The object id and the mode of a tree entry."""

_RAW_ENTRY = re.compile(rb"[0-7]+ [^\0]+\0.{20}", re.DOTALL)
_RAW_ENTRY_AND_NAME = re.compile(rb"0*([0-7]+ ([^\0]+)\0.{20})", re.DOTALL)
"""Drops the zero with which some old tools padded a mode, as Git does when it rewrites a tree."""
_RAW_TREE_PREFIX = b"40000 "


def find_child(tree: pygit2.Object | None, name: str) -> pygit2.Object | None:
    """Return the entry `name` of `tree`, or None if there is none or `tree` is not a tree.

    Raises `KeyError` or `pygit2.GitError` if the tree object is missing from the repository.
    """
    if not isinstance(tree, pygit2.Tree) or "\0" in name:
        return None
    # pygit2 encodes a key with the locale's encoding, but names are UTF-8 in every locale.
    key = os.fsdecode(name.encode(errors="surrogateescape"))
    # Catching `KeyError` would confuse a missing tree object with a missing entry.
    return tree[key] if key in tree else None


def find_entry(tree: pygit2.Tree, path: str) -> pygit2.Object | None:
    """Return the entry of any kind at `path` in `tree`, or None if there is none.

    Raises `WorkspaceError` if an ancestor is a symlink or a submodule. Neither is ever followed.
    """
    *directory_names, base_name = path.split("/")
    parent: pygit2.Object | None = tree
    for depth, name in enumerate(directory_names, 1):
        parent = find_child(parent, name)
        if parent is not None and parent.filemode != FileMode.TREE:
            validate_regular_file("/".join(directory_names[:depth]), parent.filemode or 0)
    return find_child(parent, base_name)


class GitTree:
    """The `BaseTree` of the tools, for `tree` in the repository `git`."""

    def __init__(self, git: pygit2.Repository, tree: pygit2.Tree) -> None:
        self._reader = _ObjectReader(git)
        self._tree = tree
        # libgit2 does not cache a large tree, and would parse it again for each of its paths.
        self._directories: dict[str, pygit2.Object | None] = {"": tree}

    def find_entry(self, path: str) -> TreeEntry | None:
        """Return the entry of any kind at `path`. It raises like the function `find_entry`."""
        directory_path, _, name = path.rpartition("/")
        entry = find_child(self._find_directory(directory_path), name)
        return None if entry is None else _StoredEntry(self._reader, entry)

    def build_not_found_error(self, path: str) -> WorkspaceError:
        """Build the error for `path`, which has no entry."""
        return build_lookup_error(self._tree, path)

    def _find_directory(self, path: str) -> pygit2.Object | None:
        if path not in self._directories:
            parent_path, _, name = path.rpartition("/")
            entry = find_child(self._find_directory(parent_path), name)
            if entry is not None and entry.filemode != FileMode.TREE:
                validate_regular_file(path, entry.filemode or 0)
            self._directories[path] = entry
        return self._directories[path]


class _ObjectReader:
    """Reads the objects of `git`. It keeps the latest blob, which an edit's diff reads again."""

    def __init__(self, git: pygit2.Repository) -> None:
        self.git = git
        self._latest_blob = "", b""

    def read_blob(self, blob_id: str) -> bytes:
        if self._latest_blob[0] != blob_id:
            self._latest_blob = blob_id, self.git.odb.read(blob_id)[1]
        return self._latest_blob[1]


class _StoredEntry(TreeEntry):
    """An entry of the repository. It keeps no object, because a loaded one holds its content."""

    __slots__ = ("_reader", "_size")

    def __init__(self, reader: _ObjectReader, entry: pygit2.Object) -> None:
        super().__init__(str(entry.id), entry.filemode or 0)
        self._reader = reader
        self._size = None if self.is_blob else 0

    @property
    @override
    def size(self) -> int:
        if self._size is None:
            self._size = self._reader.git.odb.read_header(self.object_id)[1]
        return self._size

    @override
    def read_content(self) -> bytes:
        return self._reader.read_blob(self.object_id) if self.is_blob else b""

    @override
    def list_children(self) -> Iterator[tuple[str, TreeEntry]]:
        if self.mode == FileMode.TREE:
            for child in self._reader.git[self.object_id].peel(pygit2.Tree):
                name = (child.raw_name or b"").decode(errors="surrogateescape")
                yield name, _StoredEntry(self._reader, child)


def rebuild_tree(
    objects: ObjectStore, tree_id: str | None, changes: Mapping[str, FileEntry | None]
) -> str | None:
    """Apply `changes` to `tree_id`, write the new trees to `objects`, and return the new tree id.

    `changes` maps a path to its new entry, or to None for a deletion. A `tree_id` of None is an
    empty tree. Raises `WorkspaceError`: `not_a_directory` for a path under a file, and
    `name_collision` for a new name that differs from a sibling's only in case or Unicode form.
    """
    return _rebuild_subtree(objects, tree_id, dict(changes), "")


def _rebuild_subtree(
    objects: ObjectStore, tree_id: str | None, changes: dict[str, FileEntry | None], prefix: str
) -> str | None:
    """Do `rebuild_tree` at the path `prefix`, and return None if a subtree becomes empty.

    It empties `changes`, so that memory does not grow with the depth.
    """
    raw_tree = objects.read(tree_id) if tree_id else b""
    raw_entries = {
        raw_name: raw_entry for raw_entry, raw_name in _RAW_ENTRY_AND_NAME.findall(raw_tree)
    }

    new_entries: dict[str, FileEntry | None] = {}
    subtree_changes: dict[str, dict[str, FileEntry | None]] = defaultdict(dict)
    for path, entry in changes.items():
        name, _, subpath = path.partition("/")
        if subpath:
            subtree_changes[name][subpath] = entry
        else:
            new_entries[name] = entry
    changes.clear()

    for name, nested_changes in subtree_changes.items():
        raw_entry = raw_entries.get(name.encode(errors="surrogateescape"))
        entry = new_entries.get(name, _parse_entry(raw_entry)[1] if raw_entry else None)
        if entry and entry[1] != FileMode.TREE:
            if name in new_entries and not any(nested_changes.values()):
                continue  # A file replaces a directory, whose files are deleted.
            raise WorkspaceError(
                "not_a_directory",
                f"Path {quote_truncated(prefix + name)} is a file, so it cannot be the parent"
                " directory of another path. Choose another path.",
            )
        subtree_id = _rebuild_subtree(
            objects, entry[0] if entry else None, nested_changes, f"{prefix}{name}/"
        )
        new_entries[name] = (subtree_id, FileMode.TREE) if subtree_id else None

    added_names = []
    for name, entry in new_entries.items():
        raw_name = name.encode(errors="surrogateescape")
        if entry is None:
            raw_entries.pop(raw_name, None)
            continue
        if raw_name not in raw_entries:
            added_names.append(name)
        object_id, mode = entry
        raw_entries[raw_name] = b"%o %b\0%b" % (mode, raw_name, bytes.fromhex(object_id))

    if prefix and not raw_entries:
        return None
    if added_names:
        all_names = [raw_name.decode(errors="surrogateescape") for raw_name in raw_entries]
        _validate_no_name_collision(all_names, added_names, prefix)
    return objects.write(ObjectType.TREE, _encode_tree(raw_entries))


def find_object_ids(objects: ObjectStore, tree_id: str, paths: Iterable[str]) -> list[str | None]:
    """Return the id of the entry at each of `paths` in `tree_id`, or None where there is none."""

    @cache
    def list_directory(path: str) -> dict[str, FileEntry]:
        subtree_id = _classify_entry(find_file_entry(path))[0] if path else tree_id
        raw_tree = objects.read(subtree_id) if subtree_id else b""
        return dict(map(_parse_entry, _RAW_ENTRY.findall(raw_tree)))

    def find_file_entry(path: str) -> FileEntry | None:
        directory_path, _, name = path.rpartition("/")
        return list_directory(directory_path).get(name)

    return [entry[0] if entry else None for entry in map(find_file_entry, paths)]


def iter_differences(
    objects: ObjectStore,
    old_tree_id: str | None,
    new_tree_id: str | None,
    prefix: str = "",
    whole_paths: Container[str] = (),
) -> Iterator[tuple[str, FileEntry | None]]:
    """Yield each file path at which two trees of `objects` differ, with its entry in the new one.

    The entry is None for a deletion. An id of None is an empty tree. Paths start with `prefix`.
    A directory in `whole_paths` is yielded as one entry. libgit2's diff is not used, because it
    walks identical subtrees too.
    """
    old_entries = set(_RAW_ENTRY.findall(objects.read(old_tree_id) if old_tree_id else b""))
    new_entries = set(_RAW_ENTRY.findall(objects.read(new_tree_id) if new_tree_id else b""))
    removed = dict(map(_parse_entry, old_entries - new_entries))
    added = dict(map(_parse_entry, new_entries - old_entries))
    for name in removed.keys() | added.keys():
        if prefix + name in whole_paths:
            yield prefix + name, added.get(name)
            continue
        old_subtree_id, old_file = _classify_entry(removed.get(name))
        new_subtree_id, new_file = _classify_entry(added.get(name))
        if old_subtree_id != new_subtree_id:
            yield from iter_differences(
                objects, old_subtree_id, new_subtree_id, f"{prefix}{name}/", whole_paths
            )
        if old_file != new_file:
            yield prefix + name, new_file


def _validate_no_name_collision(all_names: list[str], added_names: list[str], prefix: str) -> None:
    name_counts = Counter(map(casefold_name, all_names))
    for name in sorted(added_names):
        casefolded_name = casefold_name(name)
        if name_counts[casefolded_name] > 1:
            colliding_name = next(
                other_name
                for other_name in all_names
                if other_name != name and casefold_name(other_name) == casefolded_name
            )
            raise WorkspaceError(
                "name_collision",
                f"Path {quote_truncated(prefix + name)} collides with"
                f" {quote_truncated(colliding_name)} on macOS and Windows. Use that exact name, or"
                " a distinct one.",
            )


def _encode_tree(raw_entries: Mapping[bytes, bytes]) -> bytes:
    # Git sorts a directory as if its name ended with a slash.
    entries_by_sort_key = {
        raw_name + b"/" if raw_entry.startswith(_RAW_TREE_PREFIX) else raw_name: raw_entry
        for raw_name, raw_entry in raw_entries.items()
    }
    return b"".join(map(entries_by_sort_key.__getitem__, sorted(entries_by_sort_key)))


def _parse_entry(raw_entry: bytes) -> tuple[str, FileEntry]:
    raw_mode, _, raw_name = raw_entry[:-21].partition(b" ")
    return raw_name.decode(errors="surrogateescape"), (raw_entry[-20:].hex(), int(raw_mode, 8))


def _classify_entry(entry: FileEntry | None) -> tuple[str | None, FileEntry | None]:
    """Return `(tree id, None)` if `entry` is a subtree, and `(None, entry)` otherwise."""
    return (entry[0], None) if entry and entry[1] == FileMode.TREE else (None, entry)
