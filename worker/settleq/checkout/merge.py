"""Three-way merges through `git merge-tree`, and the detection of unresolved conflicts."""

from collections.abc import Collection
from itertools import batched, takewhile
from typing import NamedTuple

from settleq.checkout.index import IndexCopy
from settleq.checkout.repository import CheckoutRepository
from settleq.checkout.state import Base, Conflict
from settleq.checkout.trees import parse_index_records, split_fields

LOCAL_LABEL, HEAD_LABEL = "settleq/local", "settleq/head"
"""The names of the two sides, as refs and in conflict markers."""
_OWN_MARKER = f"^(<+ {LOCAL_LABEL}|>+ {HEAD_LABEL})"
_ANY_MARKER = "^(<{7,}|>{7,}) "
_MAX_ARGUMENT_COUNT = 200


class MergeResult(NamedTuple):
    """A merged tree, in which a text conflict has markers."""

    tree: str
    conflicts: dict[str, Conflict]


def merge_trees(
    repository: CheckoutRepository, base: Base, local_tree: str, head_tree: str
) -> MergeResult:
    """Merge the changes from `base` to `local_tree` with those from `base` to `head_tree`."""
    if local_tree in (base.tree, head_tree):
        return MergeResult(head_tree, {})
    if head_tree == base.tree:
        return MergeResult(local_tree, {})
    # Git 2.39 takes no merge base, so both sides become its children. The reflog of the local side
    # is a backup of all local work.
    trees = repository.trees
    repository.update_refs(
        {
            f"refs/{LOCAL_LABEL}": trees.create_commit(local_tree, [base.commit], "Local changes"),
            f"refs/{HEAD_LABEL}": trees.create_commit(head_tree, [base.commit], "Accepted changes"),
        }
    )
    arguments = ("merge-tree", "--write-tree", "-z", LOCAL_LABEL, HEAD_LABEL)
    process = repository.git.run(*arguments, ok_statuses=(0, 1))
    tree, *fields = split_fields(process.stdout)
    if not process.returncode:
        return MergeResult(tree, {})
    records = list(takewhile(bool, fields))
    results = trees.list_entries(tree)
    conflicts = {
        path: Conflict(stages, results.get(path))
        for path, stages in parse_index_records(records).items()
    }
    if not conflicts:  # An ambiguous directory rename has only a message, after its first path.
        paths = _parse_conflict_paths(fields[1:])
        conflicts = {path: Conflict({}, results.get(path)) for path in paths}
    return MergeResult(tree, conflicts)


def rebase_tree(repository: CheckoutRepository, base: Base, tree: str, new_base: Base) -> str:
    """Move the changes from `base` to `tree` onto `new_base`, apart from those that conflict."""
    merged = merge_trees(repository, base, tree, new_base.tree)
    if not merged.conflicts:
        return merged.tree
    changes = repository.trees.diff_trees(merged.tree, new_base.tree)
    return repository.trees.apply_changes(
        merged.tree, [change for change in changes if change.path in merged.conflicts]
    )


def find_unresolved_paths(repository: CheckoutRepository, index: IndexCopy, tree: str) -> set[str]:
    """Return the unmerged paths that the user has not resolved in `tree`, which `index` holds.

    A conflict that `checkout` left is resolved once its file has changed and has no markers. One
    that another Git command left is resolved only by `git add`.
    """
    entries, results = index.find_entries(index.unmerged_paths), repository.state.conflicts
    edited_paths = {
        path for path in index.unmerged_paths & results.keys() if entries.get(path) != results[path]
    }
    marked_paths = _grep_paths(repository, tree, edited_paths, _ANY_MARKER)
    return (index.unmerged_paths - edited_paths) | marked_paths


def find_marked_paths(repository: CheckoutRepository, base: Base, tree: str) -> set[str]:
    """Return the paths at which `tree` adds markers of a `checkout` to `base`, even staged ones."""
    if not repository.state.has_had_conflicts:
        return set()
    changes = repository.trees.diff_trees(base.tree, tree, "--text", f"-G{_OWN_MARKER}")
    return _grep_paths(repository, tree, [change.path for change in changes], _OWN_MARKER)


def _grep_paths(
    repository: CheckoutRepository, tree: str, paths: Collection[str], pattern: str
) -> set[str]:
    matches = set()
    for batch in batched(paths, _MAX_ARGUMENT_COUNT, strict=False):
        pathspecs = (f":(literal){path}" for path in batch)
        arguments = ("grep", "--no-color", "-Elaz", pattern, tree, "--", *pathspecs)
        output = repository.git.run(*arguments, ok_statuses=(0, 1)).stdout
        matches |= {name.removeprefix(f"{tree}:") for name in split_fields(output)}
    return matches


def _parse_conflict_paths(fields: list[str]) -> list[str]:
    """Return the first path of each conflict among messages: a count, paths, a type and a text."""
    paths, index = [], 0
    while index < len(fields):
        type_index = index + 1 + int(fields[index])
        if fields[type_index].startswith("CONFLICT"):
            paths.append(fields[index + 1])
        index = type_index + 2
    return paths
