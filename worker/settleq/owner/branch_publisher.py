"""A workspace's two refs.

The branch `settleq/NAME` is a projection of the accepted head. The pin `refs/settleq/pins/NAME`
protects the latest candidate from `git gc`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import pygit2

from settleq.git.refs import BROKEN_REF, Ref, RefFile
from settleq.git.repository import Repository
from settleq.git.temporary_files import TemporaryFileWriter
from settleq.owner.journal import Journal
from settleq.owner.storage_errors import format_storage_error
from settleq.protocol.errors import ArgumentError
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import NAME_FORMAT, Head, WorkspaceId, is_valid_name

_MAX_OBSOLETE_FILES = 8192
_HEAD_FILE_NAMES = ("HEAD", "rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")
"""The files in which a working tree names its branch, also during a rebase or a bisection."""


def get_branch_name(workspace_id: str) -> str:
    """Return the branch of `workspace_id`. Raise `ArgumentError` if settleq or Git forbids it."""
    if not is_valid_name(workspace_id):
        raise ArgumentError(
            f"`workspace` {quote_truncated(workspace_id)} is not a valid name. Use"
            f" {NAME_FORMAT.description}.",
            parameter="workspace",
        )
    branch_name = f"settleq/{workspace_id}"
    if not pygit2.reference_is_valid_name(f"refs/heads/{branch_name}"):
        raise ArgumentError(
            f"{branch_name} is not a valid Git branch name. Choose another `workspace`.",
            parameter="workspace",
        )
    return branch_name


class BranchPublisher:
    """The writer of one workspace's branch and pin. The caller must hold the lock of `journal`."""

    def __init__(
        self,
        repository: Repository,
        workspace_id: WorkspaceId,
        journal: Journal,
        file_writer: TemporaryFileWriter,
    ) -> None:
        state_directory = repository.get_state_directory(workspace_id)
        self.name = get_branch_name(workspace_id)
        self._workspace_id = workspace_id
        self._repository = repository
        self._journal = journal
        self._file_writer = file_writer
        self._branch_ref = Ref(
            repository, f"refs/heads/{self.name}", state_directory / "branch", defer_fsync=True
        )
        self._pin_ref = Ref(
            repository, f"refs/settleq/pins/{workspace_id}", state_directory / "pin"
        )
        self._pinned_ref_file: RefFile | None = None
        self._obsolete_file_count = 0
        common_directory = repository.common_directory
        is_bare = pygit2.Repository(common_directory).is_bare
        self._main_head_files = [] if is_bare else _list_head_files(common_directory)
        self._worktrees_directory = common_directory / "worktrees"

    def pin_commit(self, commit: str, *, force: bool = False) -> None:
        """Protect `commit` from `git gc`, or raise `OSError`.

        One pin is enough, because each candidate descends from the head. With `force`, the pin is
        written even if it already names `commit`.
        """
        if force or self._pin_ref.read() != commit:
            with self.pin_after_write(commit):
                pass

    @contextmanager
    def pin_after_write(self, commit: str) -> Iterator[None]:
        """Pin `commit` after the `with` block has written it, or raise `OSError`.

        The ref file is created before the block, so that the disk can flush both together.
        """
        self.delete_obsolete_ref_files(threshold=_MAX_OBSOLETE_FILES)
        try:
            ref_file = self._create_ref_file(commit)
            yield
            self._pin_ref.move(ref_file)
        except OSError:
            self._delete_temporary_files()  # The disk may be full.
            raise
        self._pinned_ref_file = ref_file

    def delete_obsolete_ref_files(self, threshold: int) -> None:
        """Delete the temporary files of earlier ref moves, if there are more than `threshold`.

        Deleting one for each edit would make edits on ext4 a fifth slower.
        """
        if self._obsolete_file_count > threshold:
            self._delete_temporary_files()

    def find_published_head(self) -> Head | None:
        """Return the head that an owner last published, if the branch still points to it."""
        head = self._journal.published_head
        return head if head and self._branch_ref.read() == head.commit else None

    def publish_head(self, head: Head) -> str | None:
        """Move the branch to `head`. If that is not possible, return the reason and the remedy."""
        try:
            if self._branch_ref.read() != head.commit:
                if publish_error := self._find_publish_error(head):
                    return publish_error
                ref_file = self._pinned_ref_file
                if ref_file is None or ref_file.commit != head.commit:
                    ref_file = self._create_ref_file(head.commit)
                if not self._branch_ref.move(ref_file, lambda: not self._is_externally_moved(head)):
                    return self._find_publish_error(head)
            if self._journal.published_head != head:
                self._journal.record_published_head(head)
        except OSError as error:  # The pin protects the commits, so edits can continue.
            return format_storage_error(self._repository.common_directory, error)
        return None

    def _create_ref_file(self, commit: str) -> RefFile:
        self._obsolete_file_count += 1
        return RefFile(self._file_writer, commit)

    def _delete_temporary_files(self) -> None:
        self._pinned_ref_file, self._obsolete_file_count = None, 0
        self._file_writer.delete_files()

    def _is_externally_moved(self, head: Head) -> bool:
        """Return whether moving the branch to `head` would overwrite another program's move."""
        branch_commit, published_head = self._branch_ref.read(), self._journal.published_head
        if branch_commit is None or (published_head and branch_commit == published_head.commit):
            return False
        # A crash can lose the journal's record of the last moves, and a new epoch may contain
        # external commits. Both allow only a fast-forward, never a move back to the head of a
        # restored database.
        is_descendant = self._repository.git.descendant_of
        with suppress(KeyError, ValueError, pygit2.GitError):
            if branch_commit == self._pin_ref.read() or (
                published_head
                and (
                    head.epoch > published_head.epoch
                    or is_descendant(branch_commit, published_head.commit)
                )
            ):
                return not is_descendant(head.commit, branch_commit)
        return True

    def _find_publish_error(self, head: Head) -> str | None:
        branch_commit = self._branch_ref.read()
        if branch_commit == BROKEN_REF:
            ref_path = self._repository.common_directory / self._branch_ref.name
            return (
                f"The branch {self.name} is a broken ref. Remove {ref_path}, and the owner will"
                " recreate it."
            )
        if self._is_externally_moved(head):
            return (
                f"The branch {self.name} was moved externally, so it is not updated. Keep its"
                f" commits with `git branch -m {self.name} saved`, and the owner will recreate it,"
                f" or merge them with `settleq sync {self._workspace_id} {self.name}`."
            )
        if self._is_checked_out():
            return (
                f"The branch {self.name} is checked out, so it is not updated. Run"
                " `git switch --detach` in that working tree, and the owner will update it."
            )
        if branch_commit is None and (conflicting_name := self._find_conflicting_branch()):
            return (
                f"The branch {conflicting_name} conflicts with the name {self.name}. Rename it"
                " with `git branch -m`."
            )
        return None

    def _find_conflicting_branch(self) -> str | None:
        """Return a branch whose ref path is a parent or a child of this branch's."""
        child_prefix = f"{self.name}/".encode()
        for branch_name in self._repository.git.raw_listall_branches():
            if branch_name == b"settleq" or branch_name.startswith(child_prefix):
                return branch_name.decode(errors="replace")
        return None

    def _is_checked_out(self) -> bool:
        # BISECT_START ends with the short name, and the other files with the full name.
        last_words = [self._branch_ref.name.encode()], [self.name.encode()]
        # Most of these paths do not exist, and `os.access` is much faster than an exception.
        has_worktrees = os.access(self._worktrees_directory, os.F_OK)
        git_directories = self._worktrees_directory.glob("*") if has_worktrees else ()
        for path in chain(self._main_head_files, *map(_list_head_files, git_directories)):
            with suppress(OSError):
                if os.access(path, os.F_OK) and path.read_bytes().split()[-1:] in last_words:
                    return True
        return False


def _list_head_files(git_directory: Path) -> list[Path]:
    return [git_directory / file_name for file_name in _HEAD_FILE_NAMES]
