"""The operation ids of a submit, and the record of an accepted one in its checkout.

An attempt whose preconditions fail uses up its id. The next id of a caller's `operation` is derived
from it, so a retry finds the attempt that succeeded. Each is sent only after the previous one has
ended with no effect, so at most one applies.
"""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import count

from msgspec.structs import replace

from settleq.checkout.index import IndexCopy, edit_index
from settleq.checkout.progress import ignore_progress
from settleq.checkout.remote import fetch_commit, fetch_head
from settleq.checkout.repository import CheckoutRepository
from settleq.checkout.state import Base, PendingSubmit, Submission
from settleq.client.changes import Change, build_change
from settleq.client.sync_client import Workspace
from settleq.internal.retry import poll_until
from settleq.protocol import replies
from settleq.protocol.errors import NoEffectError, OutcomeUnknownError, UnavailableError

_PENDING_REF = "refs/settleq/pending"
_POLL_INTERVAL_SECONDS = 0.05


def iter_attempt_ids(operation_id: str) -> Iterator[str]:
    """Yield the id of each attempt of the caller's `operation_id`, starting with that id."""
    yield operation_id
    for number in count(2):
        digest = sha256(f"{number} {operation_id}".encode()).hexdigest()
        yield f"{operation_id[:100]}:retry-{digest[:16]}"


def fetch_outcome(workspace: Workspace, operation_id: str) -> Change | replies.Unknown | None:
    """Wait for the end of `operation_id`, and return its change, or None if it had no effect."""
    client = workspace.client
    reply: replies.OperationReply | replies.Unknown | None = None

    def has_ended() -> bool:
        nonlocal reply
        reply = client.get(workspace.name, operation_id)
        return not isinstance(reply, replies.Waiting | replies.Admitted)

    if not poll_until(has_ended, interval=_POLL_INTERVAL_SECONDS, timeout=client.timeout):
        raise OutcomeUnknownError(
            f"Operation {operation_id} of an earlier submit did not end within `timeout`"
            f" ({client.timeout:g} s). Run this command again."
        )
    if isinstance(reply, replies.Settled):
        with suppress(NoEffectError):
            return build_change(operation_id, replace(reply, adopted=True))
    return reply if isinstance(reply, replies.Unknown) else None


def save_pending_submit(
    repository: CheckoutRepository, operation_id: str, submission: Submission
) -> PendingSubmit:
    """Durably record that `submission` is about to be sent as `operation_id`."""
    trees, base = repository.trees, submission.base
    commit = trees.create_commit(submission.tree, [base.commit], f"Submit {operation_id}")
    pinned_commit = commit
    for tree in {submission.index_tree, submission.new_head_tree} - {base.tree, submission.tree}:
        pinned_commit = trees.create_commit(tree, [pinned_commit], "Protect a tree from `git gc`")
    repository.update_refs({_PENDING_REF: pinned_commit})
    repository.state.pending = pending = PendingSubmit(operation_id, submission, commit)
    repository.save_state()
    return pending


def resolve_pending_submit(
    workspace: Workspace, repository: CheckoutRepository, pending: PendingSubmit
) -> Change | None:
    """End `pending`, and return its change if it was accepted."""
    outcome = fetch_outcome(workspace, pending.operation)
    if isinstance(outcome, replies.Unknown):  # Its admission may still be in the queue.
        workspace.client.cancel(workspace.name, pending.operation)
        outcome = fetch_outcome(workspace, pending.operation)
    if isinstance(outcome, Change):
        record_accepted_submit(workspace, repository, pending, outcome)
        return outcome
    repository.state.pending = None
    repository.save_state()
    return None


def record_accepted_submit(
    workspace: Workspace,
    repository: CheckoutRepository,
    pending: PendingSubmit,
    change: Change,
    staged_index: IndexCopy | None = None,
) -> None:
    """Move the base, HEAD and the index to what `pending` sent. No file is written.

    A path that the user has staged or committed again since then keeps that newer version.
    """
    trees, submission = repository.trees, pending.submission
    new_base = _find_new_base(workspace, repository, pending, change)
    local_head = repository.read_head()
    head_changes = trees.diff_trees(submission.head_tree, submission.new_head_tree)

    if not (staged_index and _try_replace_index(repository, staged_index)):
        changes = {*trees.diff_trees(submission.base.tree, submission.tree), *head_changes}
        with edit_index(repository, local_head) as index:
            newer = {c.path for c in trees.diff_trees(submission.index_tree, index.original_tree)}
            sent = [change for change in changes if change.path not in newer]
            index.apply_changes(sent, index.iter_unmerged_records({c.path for c in sent}))

    tree = submission.new_head_tree
    if local_head.tree != submission.head_tree:
        newer = {c.path for c in trees.diff_trees(submission.head_tree, local_head.tree)}
        tree = trees.apply_changes(
            local_head.tree, [c for c in head_changes if c.path not in newer]
        )
    commit = new_base.commit
    if tree != new_base.tree:  # Local commits have changes that were not sent.
        message = f"Merge revision {change.revision}"
        commit = trees.create_commit(tree, [local_head.commit, commit], message)
    repository.record_base(new_base, local_head.commit, commit)


def _find_new_base(
    workspace: Workspace, repository: CheckoutRepository, pending: PendingSubmit, change: Change
) -> Base:
    """Return the accepted commit if it has exactly the submitted tree, or else the local one."""
    submission = pending.submission
    with suppress(UnavailableError):
        if (head := fetch_head(workspace, change.revision)).tree == submission.tree:
            fetch_commit(workspace, repository, head, ignore_progress, has_tree=True)
            return Base.from_head(head)
    return Base(pending.commit, submission.tree, submission.base.head)


def _try_replace_index(repository: CheckoutRepository, index: IndexCopy) -> bool:
    with repository.lock_index():
        if is_current := index.is_current:
            index.replace_user_index()
    return is_current
