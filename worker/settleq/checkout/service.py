"""The entry points: each locks a checkout, and first finishes what an interrupted run has left."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from settleq.checkout.discovery import build_not_checkout_error, find_checkout, validate_root
from settleq.checkout.manifest import read_manifest, upgrade_checkout
from settleq.checkout.operations import resolve_pending_submit
from settleq.checkout.progress import ProgressReporter, ignore_progress
from settleq.checkout.remote import fetch_commit, fetch_head, fetch_rules
from settleq.checkout.repository import (
    CheckoutBusyError,
    CheckoutRepository,
    lock_repository,
    read_state,
)
from settleq.checkout.rules import install_rules
from settleq.checkout.state import PendingSubmit, PendingUpdate, State
from settleq.checkout.submit import SubmitOptions, SubmitResult, Submitter
from settleq.checkout.update import CheckoutResult, CheckoutUpdater
from settleq.client.sync_client import Workspace
from settleq.git.command import GitError
from settleq.internal.deadline import Deadline
from settleq.protocol.errors import SettleqError, SetupError, UnavailableError
from settleq.protocol.reads import StagingRules

_POLL_INTERVAL_SECONDS = 0.25
_REFRESH_INTERVAL_SECONDS = 5.0


def update_checkout(
    workspace: Workspace,
    directory: Path,
    revision: int | None = None,
    report_progress: ProgressReporter = ignore_progress,
) -> CheckoutResult:
    """Create the checkout `directory`, or merge `revision`, by default the head, into it.

    Files that a new checkout finds in `directory` are kept as local changes. Raises `SetupError` if
    `directory` belongs to another workspace or Git repository.
    """
    root = directory.resolve()
    validate_root(root, workspace.name)
    rules = fetch_rules(workspace)
    if revision:
        fetch_head(workspace, revision)  # An unknown revision creates no directory.
    with _open_checkout(workspace, root, rules, report_progress) as (repository, resumed_count):
        if isinstance(pending := repository.state.pending, PendingSubmit):
            resolve_pending_submit(workspace, repository, pending)
        head = fetch_head(workspace, revision)
        fetch_commit(workspace, repository, head, report_progress)
        result = CheckoutUpdater(repository, report_progress).update_to_head(head)
        result.updated += resumed_count
        if result.updated:
            repository.collect_garbage()
        return result


def follow_head(
    workspace: Workspace,
    directory: Path,
    on_error: Callable[[SettleqError], None],
    report_progress: ProgressReporter = ignore_progress,
    *,
    poll_interval: float = _POLL_INTERVAL_SECONDS,
    refresh_interval: float = _REFRESH_INTERVAL_SECONDS,
) -> Iterator[CheckoutResult]:
    """Keep the checkout `directory` at the head, and yield each result that differs from the last.

    Every `refresh_interval` seconds, it also renews the rules and retries the skipped paths. After
    the first update, an error that may be transient goes to `on_error`.
    """
    result = update_checkout(workspace, directory, None, report_progress)
    yield result
    revision, refresh_deadline, last_message = result.revision, Deadline(refresh_interval), None
    while True:
        time.sleep(poll_interval)
        try:
            head = fetch_head(workspace)
            if head.revision == revision and not refresh_deadline.is_expired:
                continue
            previous, result = result, update_checkout(workspace, directory)
        except (UnavailableError, CheckoutBusyError, GitError) as error:
            if str(error) != last_message:
                on_error(error)
            last_message = str(error)
            continue
        revision, last_message = max(head.revision, result.revision), None
        refresh_deadline.reset()
        if result.updated or replace(previous, updated=0) != result:
            yield result


def submit_changes(
    workspace: Workspace,
    directory: Path,
    options: SubmitOptions,
    report_progress: ProgressReporter = ignore_progress,
) -> SubmitResult:
    """Send the local changes of the checkout that contains `directory` as one commit, or nothing.

    The `paths` of `options` are relative to `directory`.
    """
    root, _ = find_checkout(directory)
    validate_root(root, workspace.name)
    rules = fetch_rules(workspace)
    with _open_checkout(workspace, root, rules, report_progress) as (repository, _):
        if repository.state.base is None:
            raise build_not_checkout_error(directory)
        result = Submitter(
            workspace, repository, directory.resolve(), rules, options, report_progress
        ).submit_changes()
        if result.change:
            repository.collect_garbage()
        return result


@contextmanager
def _open_checkout(
    workspace: Workspace, root: Path, rules: StagingRules, report_progress: ProgressReporter
) -> Iterator[tuple[CheckoutRepository, int]]:
    """Yield the locked repository, and the number of files in an update that had to be finished."""
    repository_id = workspace.client.current(workspace.name).repository
    with lock_repository(root, workspace.client.timeout) as repository:
        saved_state = read_state(root)
        state = repository.state = saved_state or State(workspace.name, repository_id)
        if (state.workspace, state.repository) != (workspace.name, repository_id):
            raise SetupError(
                f"{root} is a checkout of the repository {state.repository}, but workspace"
                f" {workspace.name} here serves {repository_id}. Check the settings, or use another"
                " directory."
            )
        if saved_state is None:
            repository.initialize()
        repository.validate_idle()
        install_rules(repository, rules)
        if saved_state is None:
            if manifest := read_manifest(root):
                upgrade_checkout(workspace, repository, manifest, report_progress)
            else:
                repository.save_state()
        resumed_count = 0
        if isinstance(pending := state.pending, PendingUpdate):
            resumed_count = (
                CheckoutUpdater(repository, report_progress).resume_update(pending).updated
            )
        yield repository, resumed_count
