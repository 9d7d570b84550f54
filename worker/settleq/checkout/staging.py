"""Staging what a submit sends, as `git add --all` would, and refusing what must not be sent."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import Struct

from settleq.checkout.filters import FilterValidator
from settleq.checkout.index import IndexCopy, restore_deleted_entries
from settleq.checkout.merge import find_marked_paths, find_unresolved_paths
from settleq.checkout.repository import CheckoutRepository
from settleq.checkout.state import Base, Submission
from settleq.checkout.trees import (
    GITLINK_MODE,
    TreeChange,
    format_path,
    read_changes,
    read_fields,
    split_fields,
)
from settleq.git.command import GitCommand, GitError
from settleq.protocol.errors import ArgumentError, WorkspaceError
from settleq.protocol.paths import iter_ancestors
from settleq.protocol.text import quote_paths

_MAX_LISTED_PATH_COUNT = 10
_EMPTY_REPOSITORY_ERROR = re.compile(r"'(.+)/' does not have a commit checked out")


class StagedChanges(Struct, frozen=True):
    submission: Submission
    index: IndexCopy
    is_index_final: bool
    """Whether `index` is what the user should have afterwards, which saves editing another."""


def stage_changes(
    repository: CheckoutRepository,
    directory: Path,
    pathspecs: Sequence[str],
    filters: FilterValidator,
) -> StagedChanges:
    """Stage the `pathspecs`, relative to `directory`, or else the whole working tree.

    Raises `ArgumentError` if one matches nothing, and `WorkspaceError` for an unresolved conflict,
    a nested repository or a filter that cannot run.
    """
    trees = repository.trees
    local_head = repository.read_head()
    base = repository.find_base(local_head)
    index = IndexCopy(repository, local_head)
    git = filters.require_filters(index.git.derive(directory=directory))

    def diff_index(tree: str) -> list[TreeChange]:
        return read_changes(git, "diff-index", "--cached", tree, "--", *pathspecs)

    unmerged_paths = index.unmerged_paths
    if pathspecs:
        matched_paths = _list_matches(git, base, pathspecs)
        unmerged_paths = unmerged_paths.intersection(matched_paths)
        restore_deleted_entries(repository.root, index, diff_index(base.tree))
    try:
        # The status is 1 if a pathspec also matches an ignored directory, which is not added.
        index.add_files(git, "--", *pathspecs, ok_statuses=(0, 1) if pathspecs else (0,))
    except GitError as error:
        if paths := _EMPTY_REPOSITORY_ERROR.findall(error.stderr):
            raise _build_nested_repository_error(paths) from None
        raise
    filters.clean_again(index, lambda: diff_index(base.tree))
    tree = new_head_tree = index.write_tree()
    unresolved_paths = find_unresolved_paths(repository, index, tree) & unmerged_paths
    if pathspecs:
        tree = new_head_tree = trees.apply_changes(base.tree, diff_index(base.tree))
        if local_head.tree != base.tree:
            new_head_tree = trees.apply_changes(local_head.tree, diff_index(local_head.tree))

    if unresolved_paths := unresolved_paths | find_marked_paths(repository, base, tree):
        raise WorkspaceError(
            "merge_conflict",
            f"Nothing was sent, because of unresolved conflicts in"
            f" {format_paths(unresolved_paths)}. Edit each file to its final version, without"
            " markers, or delete it. Then run `git add --all`, and submit again.",
        )
    changes = trees.diff_trees(base.tree, tree)
    _validate_nested_repositories(repository, tree, changes)
    submission = Submission(base, tree, local_head.tree, index.original_tree, new_head_tree)
    is_index_final = not pathspecs and index.staged_paths <= {change.path for change in changes}
    return StagedChanges(submission, index, is_index_final)


def format_paths(paths: Collection[str]) -> str:
    """Quote the first few of `paths`, for a message."""
    return quote_paths([format_path(path) for path in sorted(paths)], _MAX_LISTED_PATH_COUNT)


def _list_matches(git: GitCommand, base: Base, pathspecs: Sequence[str]) -> list[str]:
    """Return what `pathspecs` match in `base`, in the index, or among the files not ignored."""
    options = ["--cached", "--others", "--exclude-standard", f"--with-tree={base.tree}"]
    try:
        return read_fields(
            git, "ls-files", *options, "--error-unmatch", "--full-name", "--", *pathspecs
        )
    except GitError as error:
        reason = error.stderr.partition("\n")[0].partition(": ")[2]
        raise ArgumentError(
            f"Nothing was sent: {reason}. Each of `paths` is relative to {git.directory}, and must"
            " match a file that is not ignored.",
            parameter="paths",
        ) from None


def _validate_nested_repositories(
    repository: CheckoutRepository, tree: str, changes: Sequence[TreeChange]
) -> None:
    """Refuse a nested repository that `changes` add, unless `tree` declares it as a submodule."""
    gitlink_paths = {
        path
        for path, old, new in changes
        if new and new[0] == GITLINK_MODE and not (old and old[0] == GITLINK_MODE)
    }
    if gitlink_paths:
        arguments = (f"--blob={tree}:.gitmodules", "-z", "--get-regexp", r"^submodule\..*\.path$")
        output = repository.git.run("config", *arguments, ok_statuses=(0, 1, 128)).stdout
        gitlink_paths -= {item.partition("\n")[2] for item in split_fields(output)}
    # Git adds the files of a repository whose directory is already tracked.
    directories = {parent for path, old, _ in changes if not old for parent in iter_ancestors(path)}
    swallowed_paths = {path for path in directories if (repository.root / path / ".git").exists()}
    if paths := gitlink_paths | swallowed_paths:
        raise _build_nested_repository_error(paths)


def _build_nested_repository_error(paths: Collection[str]) -> WorkspaceError:
    return WorkspaceError(
        "submodule",
        f"Nothing was sent, because of a nested Git repository at {format_paths(paths)}. To"
        " send a pointer, use `git submodule add` and include .gitmodules. To send its files,"
        " move its .git away. Or add it to .gitignore. If it is staged, first run `git rm"
        " --cached -f` on it.",
    )
