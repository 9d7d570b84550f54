"""Merging an accepted head into a checkout's files, its index and its local commits."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from msgspec import Struct

from settleq.checkout.index import IndexCopy, edit_index
from settleq.checkout.merge import find_unresolved_paths, merge_trees, rebase_tree
from settleq.checkout.progress import ProgressReporter
from settleq.checkout.repository import CheckoutRepository, LocalHead
from settleq.checkout.state import Base, PendingUpdate
from settleq.checkout.trees import (
    EMPTY_TREE,
    TreeChange,
    format_path,
    iter_conflict_records,
)
from settleq.checkout.update_plan import INDEX_NAME, plan_first_update, plan_updates
from settleq.checkout.working_tree import RESCUE_DIRECTORY, SAVED_REASON, WorkingTreeWriter
from settleq.protocol.paths import iter_ancestors
from settleq.protocol.values import Head

CONFLICT_REASON = (
    "it has a conflict. Edit it to its final version, or delete it, and run `git add` on it"
)
_MAX_ATTEMPTS = 3
_UPDATES_DIRECTORY_NAME = "updates"


class CheckoutResult(Struct):
    revision: int
    updated: int
    skipped: dict[str, str]
    """Each path that was not updated or has a conflict, with the reason."""
    conflicts: list[str] = []


class CheckoutUpdater:
    """Updates `repository`, which already has the objects of the heads that it is given."""

    def __init__(self, repository: CheckoutRepository, report_progress: ProgressReporter) -> None:
        self._repository = repository
        self._state = repository.state
        self._trees = repository.trees
        self._report_progress = report_progress
        self._updates_directory = repository.state_directory / _UPDATES_DIRECTORY_NAME

    def update_to_head(self, head: Head) -> CheckoutResult:
        """Merge `head` into the local work, and again for the files that were saved meanwhile."""
        shutil.rmtree(self._updates_directory, ignore_errors=True)
        result = self._run_attempt(head)
        for _ in range(_MAX_ATTEMPTS - 1):
            if result.conflicts or SAVED_REASON not in result.skipped.values():
                break
            previous, result = result, self._run_attempt(head)
            result.updated += previous.updated
            result.skipped |= {
                path: reason
                for path, reason in previous.skipped.items()
                if RESCUE_DIRECTORY in reason
            }
        return result

    def resume_update(self, update: PendingUpdate) -> CheckoutResult:
        """Finish the `update` of a run that was interrupted."""
        skipped = self._write_files(update)
        if update.base:
            # The user may have discarded the half of the update that was written.
            _, tree = self._stage_working_tree(self._repository.read_head())
            changed_paths = {path for path, *_ in self._trees.diff_trees(update.base.tree, tree)}
            accepted_paths = {
                path for path, *_ in self._trees.diff_trees(update.base.tree, update.head.tree)
            }
            for file in update.files:
                if file.path in accepted_paths and file.path not in changed_paths:
                    skipped.setdefault(file.path, SAVED_REASON)
        return self._finish_update(update, skipped)

    def _run_attempt(self, head: Head) -> CheckoutResult:
        directory = self._updates_directory / uuid4().hex
        directory.mkdir(parents=True)
        update: PendingUpdate | CheckoutResult
        if self._state.base is None:
            with self._report_progress("Writing files", None):
                files = plan_first_update(self._repository, head.tree, directory)
            update = PendingUpdate(None, head, directory.name, files)
        else:
            with self._report_progress("Merging", None):
                update = self._plan_merge(head, directory)
        if isinstance(update, CheckoutResult):
            return update
        self._state.pending = update
        self._repository.save_state()
        return self._finish_update(update, self._write_files(update))

    def _plan_merge(self, head: Head, directory: Path) -> PendingUpdate | CheckoutResult:
        """Return the update to `head`, or the result if there is nothing that can be done."""
        repository = self._repository
        local_head = repository.read_head()
        base = repository.find_base(local_head)
        is_current = base == Base.from_head(head)
        if is_current and not self._state.conflicts:
            return CheckoutResult(head.revision, 0, {})
        index, tree = self._stage_working_tree(local_head)
        if unresolved_paths := find_unresolved_paths(repository, index, tree):
            return _build_result(base.head, 0, {}, unresolved_paths)
        if index.unmerged_paths:
            entries = index.find_entries(index.unmerged_paths)
            with edit_index(repository, local_head) as user_index:
                user_index.apply_changes(
                    TreeChange(path, None, entries.get(path)) for path in index.unmerged_paths
                )
        merged = merge_trees(repository, base, tree, head.tree)
        changes = self._trees.diff_trees(tree, merged.tree)
        index.apply_changes(changes)
        changed_paths = {path for path, *_ in self._trees.diff_trees(base.tree, tree)}
        files, skipped = plan_updates(repository, index.git, changes, changed_paths, directory)
        return PendingUpdate(base, head, directory.name, files, skipped, merged.conflicts)

    def _stage_working_tree(self, local_head: LocalHead) -> tuple[IndexCopy, str]:
        """Stage what Git can. A file that it cannot read stays in the way of an update."""
        index = IndexCopy(self._repository, local_head)
        git = index.git.derive(config={"core.safecrlf": "false"})
        index.add_files(git, "--ignore-errors", ok_statuses=(0, 1))
        return index, index.write_tree()

    def _write_files(self, update: PendingUpdate) -> dict[str, str]:
        directory = self._updates_directory / update.directory_name
        writer = WorkingTreeWriter(self._repository, directory)
        with self._report_progress("Updating files", len(update.files)) as advance:
            return writer.apply_updates(update.files, update.skipped, advance)

    def _finish_update(self, update: PendingUpdate, skipped: dict[str, str]) -> CheckoutResult:
        """Bring the index, HEAD and the base in line with the files that `update` has written."""
        new_base = self._build_base(update, skipped.keys())
        conflicts = {
            path: conflict for path, conflict in update.conflicts.items() if path not in skipped
        }
        self._state.conflicts = {path: conflict.result for path, conflict in conflicts.items()}
        self._state.has_had_conflicts |= bool(update.conflicts)
        if update.base is None:
            updated_count = self._install_first_index(update, new_base)
            self._repository.record_base(new_base, None, new_base.commit)
        else:
            updated_count = sum(file.path not in skipped for file in update.files)
            local_head = self._repository.read_head()
            with edit_index(self._repository, local_head) as index:
                tree = rebase_tree(self._repository, update.base, index.original_tree, new_base)
                changes = self._trees.diff_trees(index.original_tree, tree)
                records = [*iter_conflict_records(path, c.stages) for path, c in conflicts.items()]
                index.apply_changes(changes, records)
            commit = self._merge_local_commits(local_head, update.base, new_base)
            self._repository.record_base(new_base, local_head.commit, commit)
        shutil.rmtree(self._updates_directory, ignore_errors=True)
        return _build_result(update.head, updated_count, skipped, conflicts)

    def _build_base(self, update: PendingUpdate, skipped_paths: Collection[str]) -> Base:
        """Return the new base, in which the files that lack the update have their old versions."""
        head = update.head
        if not skipped_paths:
            return Base.from_head(head)
        changes = self._trees.diff_trees(update.base.tree if update.base else EMPTY_TREE, head.tree)
        paths = set(skipped_paths)
        if paths - {change.path for change in changes}:
            # The user has renamed a file, so its accepted change is listed under its old path.
            written_paths = {file.path for file in update.files}
            paths |= {
                path
                for path, old, new in changes
                if old and new and path not in written_paths
                if not (self._repository.root / path).exists(follow_symlinks=False)
            }
        reverts = [
            change.invert()
            for change in changes
            if not paths.isdisjoint([change.path, *iter_ancestors(change.path)])
        ]
        if (tree := self._trees.apply_changes(head.tree, reverts)) == head.tree:
            return Base.from_head(head)
        message = f"Revert the paths that are not yet at revision {head.revision}"
        return Base(self._trees.create_commit(tree, [head.commit], message), tree, head)

    def _install_first_index(self, update: PendingUpdate, base: Base) -> int:
        """Install the index that has the stats of the new files, and return their number."""
        repository = self._repository
        index_file = self._updates_directory / update.directory_name / INDEX_NAME
        with suppress(FileNotFoundError), repository.lock_index():
            index_file.replace(repository.git_directory / "index")
        # This also renews the stats of the top-level files, which their move has changed.
        with edit_index(repository, LocalHead(update.head.commit, update.head.tree)) as index:
            index.apply_changes(self._trees.diff_trees(update.head.tree, base.tree))
        return repository.git.run("ls-files", "-z").stdout.count(0)

    def _merge_local_commits(self, local_head: LocalHead, base: Base, new_base: Base) -> str:
        """Return the commit for HEAD, which keeps the commits that the user has made on `base`."""
        tree = rebase_tree(self._repository, base, local_head.tree, new_base)
        if tree == new_base.tree:
            return new_base.commit
        if new_base == base:
            return local_head.commit
        revision = new_base.head.revision
        if revision < base.head.revision:  # `base` must not remain an ancestor.
            message = f"Apply the local commits to revision {revision}"
            return self._trees.create_commit(tree, [new_base.commit], message)
        parents = [local_head.commit, new_base.commit]
        return self._trees.create_commit(tree, parents, f"Merge revision {revision}")


def _build_result(
    head: Head, updated_count: int, skipped: dict[str, str], conflict_paths: Collection[str]
) -> CheckoutResult:
    reasons = skipped | dict.fromkeys(conflict_paths, CONFLICT_REASON)
    return CheckoutResult(
        head.revision,
        updated_count,
        {format_path(path): reason for path, reason in sorted(reasons.items())},
        sorted(map(format_path, conflict_paths)),
    )
