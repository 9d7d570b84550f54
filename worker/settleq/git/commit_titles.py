"""The default title of a commit, which says what its changes do."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

from pygit2.enums import FileMode

from settleq.protocol.path_quoting import quote_path
from settleq.tools.entries import REGULAR_FILE_MODES, BaseTree, PathChange

type _Renames = dict[str, str]
"""The new path of each renamed path."""


def build_title(changes: Sequence[PathChange], tree: BaseTree, update_verb: str) -> str:
    """Describe the effective `changes` to `tree`. `update_verb` is that of a changed file."""
    renames = _find_renames(changes)
    renamed_paths = {*renames, *renames.values()}
    changes = [change for change in changes if change.path not in renamed_paths]
    if not changes and (rename := _find_single_rename(renames, tree)):
        return "Rename {} to {}".format(*map(quote_path, rename))
    counts = Counter(_get_verb(change, update_verb) for change in changes)
    counts["rename"] = len(renames)
    (verb, count), *other_counts = (
        (verb, counts[verb]) for verb in (update_verb, "add", "delete", "rename") if counts[verb]
    )
    if not other_counts:
        subject = quote_path(changes[0].path) if count == 1 else f"{count:,} files"
        modes = set(map(_find_changed_mode, changes))
        if modes in ({FileMode.BLOB}, {FileMode.BLOB_EXECUTABLE}):
            return f"Make {subject} {'non-' if FileMode.BLOB in modes else ''}executable"
        return f"{verb.capitalize()} {subject}"
    clauses = [f"{verb.capitalize()} {count:,} file{'' if count == 1 else 's'}"]
    clauses += [f"{other_verb} {other_count:,}" for other_verb, other_count in other_counts]
    return f"{', '.join(clauses[:-1])} and {clauses[-1]}"


def _find_renames(changes: Sequence[PathChange]) -> _Renames:
    """Pair each added path with its deleted source, or else a deleted path of the same content."""
    deleted_ids = {c.path: c.old.object_id for c in changes if c.old and not c.new}
    additions = [
        (c.path, c.source_path or c.converted_source_path, c.new.object_id)
        for c in changes
        if c.new and not c.old
    ]
    renames = {source: path for path, source, _ in additions if source and source in deleted_ids}
    unpaired_paths = defaultdict(list)
    for path, object_id in reversed(deleted_ids.items()):
        if path not in renames:
            unpaired_paths[object_id].append(path)
    for path, source, object_id in additions:
        if renames.get(source or "") != path and (paths := unpaired_paths.get(object_id)):
            renames[paths.pop()] = path
    return renames


def _find_single_rename(renames: _Renames, tree: BaseTree) -> tuple[str, str] | None:
    """Return the one file or whole directory that `renames` move, and its new path."""
    if len(renames) == 1:
        return next(iter(renames.items()))
    source, target = _get_common_directory(*renames), _get_common_directory(*renames.values())
    # Files with equal content can be paired in any order, so only the sets of names are compared.
    names = {path.removeprefix(source) for path in renames}
    if not source or not target or names != {p.removeprefix(target) for p in renames.values()}:
        return None
    directory = tree.find_entry(source)
    has_other_files = directory and any(islice(directory.iter_leaves(source), len(names), None))
    return None if has_other_files else (source, target)


def _get_common_directory(*paths: str) -> str:
    return posixpath.commonpath(map(posixpath.dirname, (min(paths), max(paths))))


def _get_verb(change: PathChange, update_verb: str) -> str:
    if change.old and change.new:
        return update_verb
    return "add" if change.new else "delete"


def _find_changed_mode(change: PathChange) -> int | None:
    """Return the new mode of a regular file of which `change` changes nothing else."""
    old, new = change.old, change.new
    if old and new and old.object_id == new.object_id and old.mode in REGULAR_FILE_MODES:
        return new.mode
    return None
