"""Staging a working tree in a copy of the index, and editing the user's index under Git's lock."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from settleq.checkout.repository import CheckoutRepository, LocalHead
from settleq.checkout.trees import (
    Entry,
    TreeChange,
    iter_conflict_records,
    parse_index_records,
    read_changes,
    read_fields,
    select_index,
    write_index_changes,
)
from settleq.git.command import GitCommand, GitError

_MAX_ADD_ATTEMPTS = 10
_CONCURRENT_CHANGE = re.compile(r"No such file|short read|unstable object|failed to insert|\A\Z")
"""Git's errors for a file that changes. If one that it has mapped shrinks, it dies silently."""


class IndexCopy:
    """A private copy of the index of `repository`, with its stat cache, where HEAD is `local_head`.

    An unmerged path has one of its versions here, so that it stays tracked and a tree can be
    written.
    """

    def __init__(self, repository: CheckoutRepository, local_head: LocalHead) -> None:
        self._repository = repository
        self._index_file = repository.git_directory / "index"
        self._original_file = repository.trees.allocate_path()
        self._file = repository.trees.allocate_path()
        self.git = select_index(repository.git, self._file)
        # Git never writes an index in place. A link keeps its timestamp, by which Git knows which
        # of the cached stats it can trust.
        try:
            self._original_file.hardlink_to(self._index_file)
        except FileNotFoundError:
            select_index(repository.git, self._original_file).run("read-tree", local_head.tree)
        self._file.hardlink_to(self._original_file)

        staged_changes = read_changes(self.git, "diff-index", "--cached", local_head.tree, "--")
        self.staged_paths = {change.path for change in staged_changes}
        self._unmerged: dict[str, dict[int, Entry]] = {}
        self.original_tree = local_head.tree
        if staged_changes:
            self._unmerged = parse_index_records(read_fields(self.git, "ls-files", "--unmerged"))
            self.apply_changes(
                TreeChange(path, None, stages[max(stages)])
                for path, stages in self._unmerged.items()
            )
            self.original_tree = self.write_tree()
        self.unmerged_paths = set(self._unmerged)

    @property
    def is_current(self) -> bool:
        """Whether the user's index is still the one that was copied."""
        with suppress(FileNotFoundError):
            return self._index_file.samefile(self._original_file)
        return False

    def apply_changes(
        self, changes: Iterable[TreeChange], extra_records: Iterable[str] = ()
    ) -> None:
        write_index_changes(self.git, changes, extra_records)

    def add_files(self, git: GitCommand, *arguments: str, ok_statuses: Container[int]) -> None:
        """Run `git add --all` with `git`, and again if a file is saved or deleted under it."""
        for remaining_count in reversed(range(_MAX_ADD_ATTEMPTS)):
            try:
                git.run("add", "--all", *arguments, ok_statuses=ok_statuses)
                return
            except GitError as error:
                if not remaining_count or not _CONCURRENT_CHANGE.search(error.stderr):
                    raise
                self._file.with_suffix(".lock").unlink(missing_ok=True)

    def iter_unmerged_records(self, resolved_paths: set[str]) -> Iterator[str]:
        """Yield the records that restore the unmerged paths, apart from `resolved_paths`."""
        for path in self.unmerged_paths - resolved_paths:
            yield from iter_conflict_records(path, self._unmerged[path])

    def write_tree(self) -> str:
        return self.git.read_text("write-tree")

    def find_entries(self, paths: set[str]) -> dict[str, Entry]:
        """Return the entries of those `paths` that are present."""
        stages = parse_index_records(read_fields(self.git, "ls-files", "--stage")) if paths else {}
        return {path: stages[path][0] for path in paths & stages.keys()}

    def refresh(self) -> None:
        """Cache the stat of each file that matches its entry."""
        self.git.run("update-index", "-q", "--unmerged", "--refresh", ok_statuses=(0, 1))

    def replace_user_index(self) -> None:
        """Make this the user's index. The caller holds its lock."""
        self._file.replace(self._index_file)


@contextmanager
def edit_index(repository: CheckoutRepository, local_head: LocalHead) -> Iterator[IndexCopy]:
    """Yield a copy of the index, which atomically replaces the index after the block."""
    with repository.lock_index():
        index = IndexCopy(repository, local_head)
        yield index
        index.refresh()
        index.replace_user_index()


def restore_deleted_entries(root: Path, index: IndexCopy, changes: Sequence[TreeChange]) -> None:
    """Put the entries that `changes` delete back in `index`, unless they exist under `root`.

    `git add` refuses a pathspec that matches nothing, and removes these entries again.
    """
    index.apply_changes(
        change.invert()
        for change in changes
        if change.new is None and not os.path.lexists(root / change.path)
    )
