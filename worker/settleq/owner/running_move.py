"""The steps that all moves share: lock, create a commit, flush and pin it, and send the command."""

import errno
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import pygit2

from settleq.client.sync_client import Client
from settleq.git import commits
from settleq.git.command import GitError
from settleq.git.refs import Ref, RefFile
from settleq.git.repository import Repository
from settleq.git.staging_repository import StagingRepository
from settleq.git.temporary_files import TemporaryFileWriter
from settleq.internal.file_lock import FileLock
from settleq.internal.retry import poll_until
from settleq.owner.ledger_queries import fetch_validated_state
from settleq.owner.move_directory import MoveDirectory
from settleq.owner.move_retries import MoveRequest
from settleq.owner.storage_errors import find_transient_cause
from settleq.protocol.commands import Move, Rebase
from settleq.protocol.errors import RefusedError, SettleqError, SetupError, UnavailableError
from settleq.protocol.replies import Current, Moved, Refused
from settleq.protocol.values import Head

_LOCK_TIMEOUT_SECONDS = 30
_LOCK_POLL_INTERVAL_SECONDS = 0.02
_PAUSE_HINT = "Run `settleq pause`, which waits for the reservation, and pass its token as `token`."
_REFUSAL_MESSAGES = frozendict(
    busy=f"An edit or another pause holds the workspace. {_PAUSE_HINT}",
    stale_base=f"The head moved while this move was being prepared. {_PAUSE_HINT}",
)


class TargetCommit(NamedTuple):
    """The commit to move to. A staged one has `source_ids`, the commits that it is made from."""

    id: str
    source_ids: tuple[str, ...] = ()


class RunningMove:
    """One move of `workspace_id` by `actor`, which keeps its temporary files in `directory`."""

    def __init__(
        self,
        client: Client,
        repository: Repository,
        workspace_id: str,
        actor: str,
        directory: MoveDirectory,
    ) -> None:
        self.staging = StagingRepository(repository, directory.path)
        self._client = client
        self._repository = repository
        self._workspace_id = workspace_id
        self._actor = actor
        self._directory = directory
        self._state_directory = repository.get_state_directory(workspace_id)

    def hold_pause(self, timeout: float | None) -> AbstractContextManager[str]:
        """Pause the workspace for a block, within `timeout` seconds, and yield the token."""
        return self._directory.hold_pause(self._client, self._actor, timeout)

    @contextmanager
    def acquire_lock(self, request: MoveRequest, *, wait: bool = False) -> Iterator[Current]:
        """Exclude other movers, and yield the workspace state.

        The state is read under the lock, because a move from an older head would unpin a newer
        move's commit. A repeatable `request` waits for the lock even without `wait`, since its own
        first attempt may hold it, and raises `RejectedError` (`conflict`) if its id is then used.
        """
        timeout = _LOCK_TIMEOUT_SECONDS if wait or request.is_repeatable else 0
        with FileLock(self._state_directory / "mover", mode=0o666) as lock:
            self._repository.permissions.apply(lock.descriptor)
            if not poll_until(
                lock.try_acquire, interval=_LOCK_POLL_INTERVAL_SECONDS, timeout=timeout
            ):
                raise RefusedError(
                    "busy",
                    f"Another move of workspace {self._workspace_id} is in progress. Try again"
                    " after it has finished.",
                )
            request.validate_id_unused()
            yield fetch_validated_state(self._client, self._repository, self._workspace_id)

    def create_commit(
        self,
        request: MoveRequest,
        tree_id: str,
        parent_ids: list[str],
        message: str,
        trailers: Mapping[str, str | None] = frozendict(),
    ) -> TargetCommit:
        """Stage the commit of `request`, whose `trailers` follow those that identify it."""
        trailers = {"Workspace": self._workspace_id, "Operation": request.operation_id, **trailers}
        content = commits.encode_commit(
            tree_id, parent_ids, self._actor, int(time.time()), message, trailers
        )
        return TargetCommit(self.staging.write_commit(content), tuple(parent_ids))

    def create_restore_commit(
        self, request: MoveRequest, head: Head, target: Head, message: str
    ) -> TargetCommit:
        """Stage a child of `head` that has the tree of `target`."""
        tree_id = str(self._repository.get_accepted_commit(target.commit).tree_id)
        commit = self.create_commit(request, tree_id, [head.commit], message)
        return commit._replace(source_ids=(head.commit, tree_id))

    def send(
        self,
        request: MoveRequest,
        build_command: Callable[..., Move],
        head: Head,
        commit: TargetCommit,
        token: str | None,
    ) -> Moved:
        """Flush and pin `commit`, and send the command that moves from `head` to it.

        The caller must hold the lock.
        """
        command = build_command(
            workspace=self._workspace_id,
            operation=request.operation_id,
            head=head,
            commit=commit.id,
            tree=self.staging.get_tree_id(commit.id),
            token=token,
            proof="",
        )
        keep_reason = f"settleq move of {self._workspace_id}"
        with (
            self.staging.install_commit(commit.id, commit.source_ids, keep_reason)
            if commit.source_ids
            else nullcontext()
        ):
            self._repository.get_accepted_commit(commit.id)
            self._pin_commits(command)
        reply = self._client.move(command)
        if isinstance(reply, Refused):
            raise RefusedError(reply.code, _REFUSAL_MESSAGES.get(reply.code, reply.message))
        return reply

    def _pin_commits(self, command: Move) -> None:
        """Protect the commits that `command` needs from `git gc`."""
        state_directory = self._state_directory
        file_writer = TemporaryFileWriter(state_directory / "targets", self._repository.permissions)

        def pin_commit(namespace: str, ref_suffix: str, commit_id: str) -> None:
            ref_name = f"refs/settleq/{namespace}/{ref_suffix}"
            ref = Ref(self._repository, ref_name, state_directory / namespace)
            ref.move(RefFile(file_writer, commit_id))

        if isinstance(command, Rebase):
            # The new epoch may not contain the old one, whose revisions must stay readable.
            pin_commit("epochs", f"{self._workspace_id}/{command.head.epoch}", command.head.commit)
        pin_commit("moves", self._workspace_id, command.commit)


@contextmanager
def translate_git_errors(repository: Repository) -> Iterator[None]:
    """Turn a failure in `repository` into `UnavailableError` if a retry can help.

    Any other failure becomes `SetupError`.
    """
    try:
        yield
    except (OSError, pygit2.GitError, GitError) as error:
        if isinstance(error, GitError) and "promisor remote" in error.stderr:
            raise UnavailableError(
                f"{repository.path} is a partial clone, and cannot fetch the objects that this move"
                f" needs. Retry once its remote is reachable. {error}"
            ) from None
        if isinstance(error, SettleqError) and not isinstance(error, GitError):
            raise  # `TimedOutError` is also an `OSError`.
        if cause := _find_storage_cause(error):
            raise UnavailableError(
                f"Cannot write to {repository.common_directory}, so the head has not moved:"
                f" {cause}. Retry once it can be written."
            ) from None
        reason = str(error).removesuffix(".")
        raise SetupError(f"Git failed in {repository.path}: {reason}.") from None


def _find_storage_cause(error: Exception) -> str | None:
    if isinstance(error, GitError):  # Git prints the text of `errno`, except when it writes a pack.
        error = OSError(error.stderr.replace("Out of diskspace", os.strerror(errno.ENOSPC)))
    return find_transient_cause(error)
