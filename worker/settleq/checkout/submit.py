"""Sending a checkout's local changes as one operation, merged with the current head."""

import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from settleq.checkout.filters import FilterValidator
from settleq.checkout.merge import merge_trees
from settleq.checkout.operations import (
    fetch_outcome,
    iter_attempt_ids,
    record_accepted_submit,
    resolve_pending_submit,
    save_pending_submit,
)
from settleq.checkout.progress import ProgressReporter
from settleq.checkout.remote import fetch_commit, fetch_head
from settleq.checkout.repository import CheckoutRepository, format_checkout_command
from settleq.checkout.staging import StagedChanges, format_paths, stage_changes
from settleq.checkout.state import PendingSubmit, Submission
from settleq.checkout.trees import GITLINK_MODE, TreeChange, format_path
from settleq.client.changes import Change
from settleq.client.entries import EntryUpdate, validate_entries
from settleq.client.sync_client import Workspace
from settleq.internal.deadline import Deadline
from settleq.protocol import replies
from settleq.protocol.errors import (
    NoEffectError,
    RefusedError,
    RejectedError,
    TimedOutError,
    WorkspaceError,
)
from settleq.protocol.generated_ids import generate_operation_id
from settleq.protocol.reads import StagingRules
from settleq.protocol.values import Head

_MIN_ATTEMPT_COUNT = 5
"""A large change gets this many attempts, even if they take longer than the timeout."""
_BACKOFF_STEP_SECONDS = 0.02
_MAX_BACKOFF_SECONDS = 0.5
_RACE_CODES = (
    "directory",
    "file_changed",
    "name_collision",
    "not_a_directory",
    "not_found",
    "submodule",
    "symlink",
)
"""How an operation fails if another has changed its paths since the merge."""


class SubmitOptions(Struct, frozen=True, kw_only=True):
    paths: Sequence[str] = ()
    """Git pathspecs. Without any, the whole working tree is sent."""
    message: str | None = None
    operation_id: str | None = None
    """The caller's own id. A retry with it adopts the change that it made."""
    dry_run: bool = False
    if_head: bool = False
    """Apply only on the head that is checked out, and never merge."""


class SubmitResult(Struct):
    change: Change | None
    sent: list[str]
    """The paths that were sent, or that a dry run would send."""
    unsent: dict[str, str] = {}
    """The changed paths that an adopted operation does not include, with the reason."""


class Submitter:
    """One submit from `directory`, which is in `repository`, to `workspace`."""

    def __init__(
        self,
        workspace: Workspace,
        repository: CheckoutRepository,
        directory: Path,
        rules: StagingRules,
        options: SubmitOptions,
        report_progress: ProgressReporter,
    ) -> None:
        self._workspace = workspace
        self._repository = repository
        self._trees = repository.trees
        self._directory = directory
        self._filters = FilterValidator(repository, rules.filters)
        self._options = options
        self._report_progress = report_progress

    def submit_changes(self) -> SubmitResult:
        """Resolve the operation of an interrupted submit, and then send what remains."""
        operation_id = self._find_operation()
        pending = self._repository.state.pending
        adopted = SubmitResult(None, [])
        if isinstance(pending, PendingSubmit) and self._must_resolve(pending, operation_id):
            if change := resolve_pending_submit(self._workspace, self._repository, pending):
                changes = self._trees.diff_trees(
                    pending.submission.base.tree, pending.submission.tree
                )
                adopted = SubmitResult(change, [format_path(change.path) for change in changes])
            operation_id = self._find_operation()
        if isinstance(operation_id, Change):
            paths = adopted.sent if adopted.change == operation_id else list(operation_id.blobs)
            return SubmitResult(operation_id, paths, self._list_unsent_paths(operation_id))
        result = self._send_with_retries(self._stage_changes(), operation_id)
        return result if result.sent else adopted

    def _find_operation(self) -> str | Change:
        """Return the id for the next attempt, or the change that the caller's id has made."""
        if self._options.operation_id is None:
            return generate_operation_id()
        for attempt_id in iter_attempt_ids(self._options.operation_id):
            match fetch_outcome(self._workspace, attempt_id):
                case Change() as change:
                    return change
                case replies.Unknown():
                    return attempt_id
        raise AssertionError("The ids are endless.")

    def _must_resolve(self, pending: PendingSubmit, operation_id: str | Change) -> bool:
        if self._options.dry_run:  # It cancels nothing.
            return not isinstance(
                fetch_outcome(self._workspace, pending.operation), replies.Unknown
            )
        # An exact retry can reuse an id that the ledger has not seen: either delivery will do.
        return (
            pending.operation != operation_id
            or pending.submission != self._stage_changes().submission
        )

    def _stage_changes(self) -> StagedChanges:
        with self._report_progress("Staging files", None):
            return stage_changes(
                self._repository, self._directory, self._options.paths, self._filters
            )

    def _list_unsent_paths(self, change: Change) -> dict[str, str]:
        submission = self._stage_changes().submission
        if submission.tree == submission.base.tree:
            return {}
        head = fetch_head(self._workspace, change.revision)
        changes = self._trees.diff_trees(submission.base.tree, submission.tree)
        if head.revision > submission.base.head.revision:  # Another checkout may have sent them.
            fetch_commit(self._workspace, self._repository, head, self._report_progress)
            tree = merge_trees(self._repository, submission.base, submission.tree, head.tree).tree
            if tree == head.tree:
                return {}
        reason = (
            f"Operation {self._options.operation_id} was already accepted without this change."
            " Submit it under another id."
        )
        return {format_path(change.path): reason for change in changes}

    def _send_with_retries(self, staged: StagedChanges, operation_id: str) -> SubmitResult:
        if staged.submission.tree == staged.submission.base.tree:
            return SubmitResult(None, [])
        deadline, attempt_count = Deadline(self._workspace.client.timeout), 1
        while (result := self._run_attempt(staged, operation_id)) is None:
            if attempt_count >= _MIN_ATTEMPT_COUNT and deadline.is_expired:
                raise TimedOutError(
                    f"Nothing was sent: in each of {attempt_count} attempts, another operation came"
                    " first. Submit again."
                )
            max_delay = min(_BACKOFF_STEP_SECONDS * attempt_count, _MAX_BACKOFF_SECONDS)
            time.sleep(random.uniform(0, max_delay))
            if isinstance(next_id := self._find_operation(), Change):
                return SubmitResult(next_id, list(next_id.blobs), self._list_unsent_paths(next_id))
            operation_id, attempt_count = next_id, attempt_count + 1
        return result

    def _run_attempt(self, staged: StagedChanges, operation_id: str) -> SubmitResult | None:
        """Merge and send `staged`. Return None if another operation has come first."""
        workspace, repository, submission = self._workspace, self._repository, staged.submission
        head = fetch_head(workspace)
        updates = self._build_updates(staged, head, self._merge_with_head(submission, head))
        paths = [format_path(update.path) for update in updates]
        if self._options.dry_run or not updates:
            return SubmitResult(None, paths)
        pending = save_pending_submit(repository, operation_id, submission)
        try:
            change = self._send_updates(updates, head, operation_id)
        except (NoEffectError, RefusedError) as error:
            is_race = error.code in _RACE_CODES and fetch_head(workspace) != head
            if is_race or error.code in ("busy", "stale_base"):
                return None
            raise
        except RejectedError as error:
            if error.code != "conflict":
                raise
            # The delivery of an interrupted run, which was merged with an older head, came first.
            adopted_change = resolve_pending_submit(workspace, repository, pending)
            return SubmitResult(adopted_change, paths) if adopted_change else None
        final_index = staged.index if staged.is_index_final else None
        record_accepted_submit(workspace, repository, pending, change, final_index)
        return SubmitResult(change, paths)

    def _send_updates(self, updates: list[EntryUpdate], head: Head, operation_id: str) -> Change:
        with self._report_progress(
            "Sending bytes", sum(update.size for update in updates)
        ) as advance:
            return self._workspace.apply_entries(
                updates,
                self._read_contents,
                is_cleaned=True,
                on_progress=advance,
                operation=operation_id,
                message=self._options.message,
                base=head if self._options.if_head else None,
            )

    def _merge_with_head(self, submission: Submission, head: Head) -> str:
        """Return the tree that `head` should have after `submission`, or raise `WorkspaceError`."""
        base = submission.base
        command = format_checkout_command(self._workspace.name, self._repository.root)
        if self._options.if_head and (base.head, base.tree) != (head, head.tree):
            raise RefusedError(
                "stale_base",
                f"Nothing was sent, because of `if_head`: the head is revision {head.revision},"
                f" which this checkout does not have in full. Run `{command}`, test again, and"
                " submit.",
            )
        if head.tree == base.tree:
            return submission.tree
        fetch_commit(self._workspace, self._repository, head, self._report_progress)
        merged = merge_trees(self._repository, base, submission.tree, head.tree)
        if merged.conflicts:
            raise WorkspaceError(
                "merge_conflict",
                f"Nothing was sent, because revision {head.revision} conflicts with your changes to"
                f" {format_paths(merged.conflicts)}. Run `{command}`, resolve the conflicts that it"
                " leaves, run `git add --all`, and submit again.",
            )
        return merged.tree

    def _build_updates(self, staged: StagedChanges, head: Head, tree: str) -> list[EntryUpdate]:
        """Return the validated updates from `head` to `tree`."""
        changes = self._trees.diff_trees(head.tree, tree)
        source_paths = _find_source_paths(changes)
        self._filters.validate_changes(staged.index, tree, changes, source_paths)
        blob_ids = {
            path: new[1]
            for path, _, new in changes
            if new and new[0] != GITLINK_MODE and path not in source_paths
        }
        sizes = self._trees.read_sizes(list(blob_ids.values()))
        updates = [
            EntryUpdate(
                path, old, new, sizes.get(blob_ids.get(path, ""), 0), source_paths.get(path)
            )
            for path, old, new in changes
        ]
        validate_entries(updates)
        return updates

    def _read_contents(self, updates: Sequence[EntryUpdate]) -> Iterator[bytes]:
        return self._trees.iter_contents(update.new[1] for update in updates if update.new)


def _find_source_paths(changes: Sequence[TreeChange]) -> dict[str, str]:
    """Return the old path of each new blob that one of `changes` moves, or gives another mode."""
    paths_by_id = {old[1]: path for path, old, _ in changes if old and old[0] != GITLINK_MODE}
    return {
        path: path if old and old[1] == new[1] else paths_by_id[new[1]]
        for path, old, new in changes
        if new and new[0] != GITLINK_MODE and new[1] in paths_by_id
    }
