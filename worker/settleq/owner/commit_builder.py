"""Building, validating and writing the candidate commit of an admitted operation.

A candidate has no effect on the workspace until its settlement commits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import pygit2
from pygit2.enums import FileMode, ObjectType

from settleq.git import trees
from settleq.git.commit_titles import build_title
from settleq.git.commits import encode_candidate_commit
from settleq.git.conversion import ContentConverter
from settleq.git.fsync import PendingFsync
from settleq.git.objects import ObjectBuffer
from settleq.git.repository import Repository
from settleq.git.reserved_paths import validate_new_paths
from settleq.git.submodules import GITMODULES_FILE_NAME, GitmodulesEditor
from settleq.git.temporary_files import TemporaryFileWriter
from settleq.git.trees import FileEntry
from settleq.owner.operation import Candidate, Unchanged, Work
from settleq.owner.uploaded_entries import iter_loaded_entries
from settleq.protocol.commands import Successor
from settleq.protocol.errors import ArgumentError, WorkspaceError
from settleq.protocol.path_quoting import decode_path
from settleq.protocol.paths import is_path_covered
from settleq.protocol.profile import FIRST_PROFILE, PROFILES
from settleq.protocol.replies import Admitted
from settleq.protocol.tools import Apply, Delete, Edit, MultiEdit, Rename, get_tool_upload
from settleq.tools.diffs import build_tool_result
from settleq.tools.entries import PathChange
from settleq.tools.transforms import apply_tool


class InMemoryCommit(NamedTuple):
    """A candidate, and the buffer of its objects, which are not yet in the repository."""

    candidate: Candidate
    objects: ObjectBuffer


def build_commit(
    repository: Repository,
    converter: ContentConverter,
    file_writer: TemporaryFileWriter,
    work: Work,
) -> InMemoryCommit | Unchanged:
    """Apply the tool of `work` to its base commit, without adding an object to `repository`.

    `file_writer` holds the content of an upload. Returns `Unchanged` if no file would change.
    Raises `NoEffectError` if the tool fails or a path cannot be written, and `KeyError` or
    `pygit2.GitError` if an object of the base is missing.
    """
    git, admission, admitted = repository.git, work.admission, work.admitted
    tool = admission.args
    base_tree = git[admitted.base.tree].peel(pygit2.Tree)
    base, objects = trees.GitTree(git, base_tree), ObjectBuffer(git)
    gitmodules = GitmodulesEditor(repository.common_directory, file_writer)
    convert_changes = partial(converter.convert_changes, base_tree, objects)
    with _refuse_filtered_edits(converter, base_tree, work):
        tool_changes = apply_tool(
            tool,
            base,
            has_base=admission.base is not None,
            uploaded_entries=iter_loaded_entries(work, file_writer)
            if get_tool_upload(tool)
            else (),
            convert_changes=list if isinstance(tool, Apply) and tool.cleaned else convert_changes,
        )
    changes = [change for change in tool_changes if change.is_effective]
    _validate_admitted(changes, admitted)
    if not changes:
        return Unchanged(_build_result(work, objects, admitted.base.tree, tool_changes, changes))

    update_verb = "edit" if isinstance(tool, Edit | MultiEdit) else "update"
    message = (admission.message or "").strip() or build_title(changes, base, update_verb)
    if isinstance(tool, Rename | Delete):
        changes += gitmodules.follow_submodules(base, changes)
    _validate_changes(changes, gitmodules)
    tree_id = _build_tree(objects, admitted.base.tree, changes)
    encoded_commit = encode_candidate_commit(tree_id, admission, admitted, message)
    commit_id = objects.write(ObjectType.COMMIT, encoded_commit)
    result = _build_result(work, objects, tree_id, tool_changes, changes)
    return InMemoryCommit(Candidate(commit_id, tree_id, result), objects)


def write_commit(
    repository: Repository,
    file_writer: TemporaryFileWriter,
    in_memory_commit: InMemoryCommit,
    admitted: Admitted,
) -> PendingFsync:
    """Write `in_memory_commit` to `repository` through `file_writer`, and read it back.

    libgit2 must parse it as a commit of the candidate's tree on the base of `admitted`. It is
    durable once the returned `fsync` completes. Raises `OSError` if a write fails.
    """
    candidate, objects = in_memory_commit
    pending_fsync = objects.install_objects(file_writer, repository.common_directory)
    commit = repository.git[candidate.commit].peel(pygit2.Commit)
    if not _is_child_of_base(commit, admitted) or str(commit.tree.id) != candidate.tree:
        raise AssertionError(f"The candidate commit {candidate.commit} is not the admitted change.")
    return pending_fsync


def validate_recovery_commit(
    repository_path: Path, commit_name: str, admitted: Admitted
) -> Successor:
    """Return the outcome that settles `admitted` with `commit_name`, an externally made commit.

    Raises `ArgumentError` if `repository_path` has no such commit, or if the commit is not a child
    of the admitted base that changes only the admitted paths.
    """
    repository = Repository(repository_path)
    commit = repository.resolve_commit(commit_name)
    if not _is_child_of_base(commit, admitted) or not _changes_only_admitted_paths(
        repository, commit, admitted
    ):
        raise ArgumentError(
            f"Commit {commit.id} is not a child of {admitted.base.commit} that changes only the"
            " admitted paths. Specify another commit, or recover with no effect.",
            parameter="commit",
        )
    return admitted.successor(str(commit.id), str(commit.tree_id))


@contextmanager
def _refuse_filtered_edits(
    converter: ContentConverter, base_tree: pygit2.Tree, work: Work
) -> Iterator[None]:
    """Raise `filtered_path` if the block edits a filtered blob, which is not the file's text."""
    tool = work.admission.args
    if isinstance(tool, MultiEdit):  # One of its edits could remove the filter.
        converter.validate_unfiltered(base_tree, work.admitted.paths)
    try:
        yield
    except WorkspaceError:
        if isinstance(tool, Edit):  # If it succeeds, its conversion finds the filter.
            converter.validate_unfiltered(base_tree, work.admitted.paths)
        raise


def _validate_admitted(changes: Sequence[PathChange], admitted: Admitted) -> None:
    admitted_paths = set(map(decode_path, admitted.paths))
    if not all(is_path_covered(change.path, admitted_paths) for change in changes):
        raise AssertionError("The tool's result is not the admitted change.")


def _validate_changes(changes: Sequence[PathChange], gitmodules: GitmodulesEditor) -> None:
    """Raise `WorkspaceError` if `changes` add anything that `git fsck --strict` rejects."""
    gitmodules_files = []
    for change in changes:
        validate_new_paths(change)
        if change.new and change.path.rpartition("/")[2] == GITMODULES_FILE_NAME:
            gitmodules_files.append((change.path, change.new))
    if gitmodules_files:
        gitmodules.validate_content(gitmodules_files)


def _build_tree(objects: ObjectBuffer, base_tree_id: str, changes: Sequence[PathChange]) -> str:
    """Write the blobs and the trees of `changes` to `objects`, and return the new root's id."""
    new_entries = {change.path: _stage_change(objects, change) for change in changes}
    tree_id = str(trees.rebuild_tree(objects, base_tree_id, new_entries))
    # The tree will be signed, so it is verified by code that is independent of `rebuild_tree`.
    directory_paths = {change.path for change in changes if change.is_directory}
    differences = trees.iter_differences(objects, base_tree_id, tree_id, "", directory_paths)
    if any(new_entries.pop(path, ()) != entry for path, entry in differences) or new_entries:
        raise AssertionError(f"The candidate tree {tree_id} is not the admitted change.")
    return tree_id


def _stage_change(objects: ObjectBuffer, change: PathChange) -> FileEntry | None:
    """Add any new blob of `change` to `objects`, and return its entry, or None for a deletion."""
    if change.new is None:
        return None
    if change.source_path is None and change.new.is_blob:
        objects.add_blob(change.new)
    return change.new.object_id, change.new.mode


def _build_result(
    work: Work,
    objects: ObjectBuffer,
    tree_id: str,
    tool_changes: Sequence[PathChange],
    effective_changes: Sequence[PathChange],
) -> object:
    """Describe `effective_changes`, with the object id in `tree_id` of each admitted path."""
    paths = map(decode_path, work.admitted.paths)
    if get_tool_upload(work.admission.args):
        object_ids = trees.find_object_ids(objects, tree_id, paths)
    else:
        entries = {change.path: change.new for change in tool_changes}
        object_ids = [entry.object_id if entry else None for entry in map(entries.get, paths)]
    return msgspec.to_builtins(
        build_tool_result(effective_changes, work.max_result_bytes, object_ids)
    )


def _is_child_of_base(commit: pygit2.Commit, admitted: Admitted) -> bool:
    return list(map(str, commit.parent_ids)) == [admitted.base.commit]


def _changes_only_admitted_paths(
    repository: Repository, commit: pygit2.Commit, admitted: Admitted
) -> bool:
    """Return whether `commit` changes only what a tool with the paths of `admitted` can change."""
    objects, base_id, tree_id = (
        ObjectBuffer(repository.git),
        admitted.base.tree,
        str(commit.tree_id),
    )
    old_entries = dict(trees.iter_differences(objects, tree_id, base_id))
    admitted_paths = set(map(decode_path, admitted.paths))
    if PROFILES.get(admitted.profile) == FIRST_PROFILE:  # Its tools name each file.
        return old_entries.keys() <= admitted_paths
    if any(entry and entry[1] == FileMode.COMMIT for entry in old_entries.values()):
        old_entries.pop(GITMODULES_FILE_NAME, None)
    return all(is_path_covered(path, admitted_paths) for path in old_entries)
