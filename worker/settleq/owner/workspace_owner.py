"""The Git owner's state for one workspace, and the stages that an operation goes through.

1. Build: make the candidate commit in memory.
2. Flush: write its objects, pin it, and wait until both are durable.
3. Settle: sign the outcome and send it. The reply carries the next holder's grant.

The branch is published only after that, once the ledger has accepted the commit.

While the repository cannot be written, the operation stays admitted and runs again after each poll.
Each run reads its grant anew, and so notices a cancellation or a passed deadline.
"""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pygit2

from settleq.broker.presence import PresencePublisher
from settleq.client.sync_client import Client
from settleq.git.conversion import ContentConverter
from settleq.git.objects import limit_mapped_memory
from settleq.git.partial_clone import ObjectFetcher
from settleq.git.repository import Repository
from settleq.git.temporary_files import TemporaryFileWriter
from settleq.owner import commit_builder
from settleq.owner.branch_publisher import BranchPublisher
from settleq.owner.commit_builder import InMemoryCommit
from settleq.owner.journal import Journal
from settleq.owner.move_directory import clean_up_killed_moves
from settleq.owner.operation import Candidate, Operation, Unchanged, Work
from settleq.owner.settlement import SettlementSender
from settleq.owner.storage_errors import find_transient_cause, format_storage_error
from settleq.owner.warning_logger import WarningLogger
from settleq.protocol.errors import (
    ArgumentError,
    NoEffectError,
    RejectedError,
    SetupError,
    UnavailableError,
    UnsettledError,
    WorkspaceError,
)
from settleq.protocol.replies import Admitted, Current, Settled
from settleq.protocol.values import Head, OperationId, OwnerId, WorkspaceId

log = logging.getLogger(__name__)

MAX_BUILD_ATTEMPTS = 3
_BACKOFF_STEP_SECONDS = 0.1
_MAX_OBSOLETE_FILES_WHEN_IDLE = 64


class WorkspaceOwner:
    """One workspace's head, branch and pending operation.

    It has no loop, connection or thread: its caller decides when to poll and when to run. The
    caller must hold the lock of `journal`. `owner_ids` are the owners whose keys `client` has.
    """

    def __init__(
        self,
        repository: Repository,
        workspace_id: WorkspaceId,
        journal: Journal,
        *,
        owner_ids: Collection[OwnerId],
        client: Client,
        sender: SettlementSender,
        presence: PresencePublisher,
        warnings: WarningLogger,
    ) -> None:
        limit_mapped_memory()
        self._repository = repository
        self._workspace_id = workspace_id
        self._journal = journal
        self._owner_ids = owner_ids
        self._client = client
        self._sender = sender
        self._presence = presence
        self._warnings = warnings
        state_directory = repository.get_state_directory(workspace_id)
        self._file_writer = TemporaryFileWriter(state_directory / "scratch", repository.permissions)
        self._converter = ContentConverter(repository, state_directory / "conversion")
        self._fetcher = ObjectFetcher(repository)
        self._branch = BranchPublisher(repository, workspace_id, journal, self._file_writer)
        self._validated_head: Head | None = None
        self._pending_operation: Operation | None = None
        self._storage_error: str | None = None
        """Why the last write to the repository failed, until one succeeds."""

    def poll_workspace(self) -> OperationId | None:
        """Read the workspace state, publish its head, and return the admitted operation's id.

        A workspace that does not exist is opened at the repository's HEAD. Raises `SetupError` if
        this owner must not serve the workspace, and `UnavailableError` during an outage.
        """
        current = self._fetch_or_open_workspace()
        with self._report_storage_errors():
            self._validate_ownership(current)
            if current.paused:
                clean_up_killed_moves(self._client, self._repository, self._workspace_id)
            self._publish_head(current.head)
            if current.reserved_by is None:  # Otherwise the pin may protect an in-flight candidate.
                self._pin_head(current.head)
        return None if current.paused else current.reserved_by

    def set_pending(self, operation_id: OperationId, admitted: Admitted | None = None) -> None:
        """Make `operation_id` the next to run. Its grant, `admitted`, saves a request if known."""
        self._pending_operation = Operation(
            self._client, self._workspace_id, operation_id, sender=self._sender, admitted=admitted
        )

    def run_pending(self) -> bool:
        """Build, flush, settle and publish the pending operation.

        Returns whether its settlement granted another operation, which is then pending. After an
        exception, or if the repository cannot be written, nothing is pending. `SetupError` means
        that a retry cannot help.
        """
        operation, self._pending_operation = self._pending_operation, None
        if operation is None:
            return False
        with self._report_storage_errors():
            settled = self._run_operation(operation)
            next_grant = self._sender.pop_next_grant()
            if operation.won and settled.committed_successor:
                self._validated_head = settled.committed_successor
                self._publish_head(settled.committed_successor)
            if next_grant and next_grant.input:
                self.set_pending(next_grant.input["operation"], next_grant)
        return self._pending_operation is not None

    def close(self) -> None:
        """End the Git process that this owner has started."""
        self._converter.close()

    @contextmanager
    def _report_storage_errors(self) -> Iterator[None]:
        """Advertise a storage error from the block, or raise it if no head is known yet."""
        try:
            yield
        except Exception as error:
            if self._validated_head is None or not _is_storage_error(error):
                raise
            self._storage_error = format_storage_error(self._repository.common_directory, error)
            self._publish_head(self._validated_head)

    def _fetch_or_open_workspace(self) -> Current:
        try:
            return self._client.current(self._workspace_id)
        except RejectedError as error:
            if error.code != "unknown_workspace":
                raise
        self._open_workspace()
        return self._client.current(self._workspace_id)

    def _open_workspace(self) -> None:
        baseline = self._repository.get_head_commit()
        published_head = self._branch.find_published_head()
        if published_head and published_head.commit != str(baseline.id):
            raise self._build_branch_ahead_error()
        try:
            self._client.open(
                self._workspace_id,
                repository=self._repository.load_id(),
                commit=str(baseline.id),
                tree=str(baseline.tree_id),
            )
        except RejectedError as error:
            if error.code != "conflict":  # A conflict means that another owner opened it first.
                raise SetupError(str(error)) from None

    def _validate_ownership(self, current: Current) -> None:
        if current.owner not in self._owner_ids:
            raise ArgumentError(
                f"Workspace {self._workspace_id} belongs to owner {current.owner}. Add that"
                " owner's key to SETTLEQ_OWNER_KEYS, or choose another `workspace`.",
                parameter="workspace",
            )
        if current.repository != self._repository.load_id():
            raise ArgumentError(
                f"Workspace {self._workspace_id} was opened from another repository or clone."
                " Serve that repository, or choose another `workspace`. If this repository"
                f" replaces it, write {current.repository} into {self._repository.id_file}.",
                parameter="workspace",
            )
        self._presence.validate_single_owner()

    def _publish_head(self, head: Head) -> None:
        """Move the branch to `head` and advertise it. A head from elsewhere is validated first."""
        if head != self._validated_head:
            self._validate_head(head)
            self._validated_head = head
        branch_error = self._branch.publish_head(head)
        publish_error = self._storage_error or branch_error
        self._presence.publish(head.revision, publish_error)
        self._warnings.log_once(publish_error)

    def _pin_head(self, head: Head) -> None:
        """Pin `head`. After a storage error, that also tests whether the error has ended."""
        try:
            self._branch.delete_obsolete_ref_files(threshold=_MAX_OBSOLETE_FILES_WHEN_IDLE)
            self._branch.pin_commit(head.commit, force=self._storage_error is not None)
        except OSError as error:  # Whatever the error, reads can continue.
            self._storage_error = format_storage_error(self._repository.common_directory, error)
        else:
            self._storage_error = None

    def _validate_head(self, head: Head) -> None:
        """Raise `SetupError` unless Git has `head` and the ledger has the published head."""
        self._repository.get_accepted_commit(head.commit)
        published_head = self._branch.find_published_head()
        if (
            published_head is not None
            and published_head.commit != head.commit
            and self._client.head(self._workspace_id, published_head.revision) != published_head
        ):
            raise self._build_branch_ahead_error()

    def _build_branch_ahead_error(self) -> SetupError:
        branch_name = self._branch.name
        return SetupError(
            f"The branch {branch_name} has commits that are not in the ledger, so the database was"
            f" probably restored or replaced. Keep them with `git branch -m {branch_name} saved`,"
            " then start the owner again."
        )

    def _run_operation(self, operation: Operation) -> Settled:
        """Run and settle `operation`. If it stays unsettled, raise the underlying error."""
        try:
            return operation.run(self._prepare_candidate)
        except UnsettledError as error:
            cause = error.__cause__
            if isinstance(cause, RejectedError) and cause.code != "not_admitted":
                raise SetupError(str(cause)) from None
            raise cause or error from None

    def _prepare_candidate(self, work: Work) -> Candidate | Unchanged:
        """Build and flush the candidate for `work`, in at most `MAX_BUILD_ATTEMPTS` attempts.

        The journal counts the attempts, so one that crashes the process counts too. A candidate
        has no effect, so an input that keeps failing can safely be settled as a failure. A storage
        error or an outage is no fault of the input, so it is raised and not counted.
        """
        dispatch = work.admitted.dispatch
        if work.admitted.base != self._validated_head:
            self._publish_head(work.admitted.base)
        failure_reason = "the process exited each time"
        for attempt_index in range(self._journal.get_attempt_count(dispatch), MAX_BUILD_ATTEMPTS):
            try:
                self._journal.record_attempt_start(dispatch, attempt_index + 1)
                commit = self._build_commit(work)
                if isinstance(commit, Unchanged):
                    return commit
                self._flush_commit(commit, work.admitted)
                return commit.candidate
            except NoEffectError, SetupError, UnavailableError:
                raise
            except Exception as error:
                if _is_storage_error(error):
                    raise
                failure_reason = f"the last attempt raised {type(error).__name__}"
                log.exception("Building operation %s failed.", work.admission.operation)
                time.sleep(_BACKOFF_STEP_SECONDS * attempt_index)
            finally:
                self._journal.record_attempt_end()
        raise WorkspaceError(
            "owner_failed",
            f"The owner made {MAX_BUILD_ATTEMPTS} attempts to build this commit, and"
            f" {failure_reason}. See its log, or try a smaller change under a new operation id.",
        )

    def _build_commit(self, work: Work) -> InMemoryCommit | Unchanged:
        try:
            return self._fetcher.call_with_objects(
                lambda: commit_builder.build_commit(
                    self._repository, self._converter, self._file_writer, work
                ),
                lambda: self._fetcher.iter_path_ids(work.admitted.base.tree, work.admitted.paths),
            )
        except (KeyError, pygit2.GitError) as error:
            if isinstance(error, KeyError) or "object not found" in str(error):
                raise self._repository.build_missing_object_error(
                    f"objects of {work.admitted.base.commit}"
                ) from None
            raise

    def _flush_commit(self, commit: InMemoryCommit, admitted: Admitted) -> None:
        with self._branch.pin_after_write(commit.candidate.commit):
            pending_fsync = commit_builder.write_commit(
                self._repository, self._file_writer, commit, admitted
            )
        pending_fsync.wait()
        self._storage_error = None


def _is_storage_error(error: Exception) -> bool:
    """Return whether `error` ends by itself, or once an operator corrects a file's permissions."""
    return isinstance(error, PermissionError) or find_transient_cause(error) is not None
