"""The Git owner's process: its connections, its threads, its main loop and its shutdown."""

import logging
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pygit2

from settleq.broker.notifications import WakeUpSubscriber
from settleq.broker.presence import PresencePublisher
from settleq.broker.read_requests import ReadRequestConsumer
from settleq.client.sync_client import Client
from settleq.git.repository import Repository
from settleq.internal.retry import poll_until
from settleq.owner.branch_publisher import get_branch_name
from settleq.owner.journal import Journal
from settleq.owner.read_server import ReadServer
from settleq.owner.settlement import SettlementSender
from settleq.owner.storage_errors import find_transient_cause, format_storage_error
from settleq.owner.warning_logger import WarningLogger
from settleq.owner.workspace_owner import WorkspaceOwner
from settleq.protocol.errors import (
    CorruptError,
    OperationStateError,
    RejectedError,
    SetupError,
    UnavailableError,
)
from settleq.protocol.values import WorkspaceId
from settleq.settings import Settings

log = logging.getLogger(__name__)

REQUEST_TIMEOUT_SECONDS = 5.0
POLL_INTERVAL_SECONDS = 1.0
_STANDBY_POLL_INTERVAL_SECONDS = 0.1
_RETRYABLE_ERRORS = (UnavailableError, CorruptError, OperationStateError, OSError, RejectedError)


def serve_workspace(
    settings: Settings,
    path: str | Path,
    workspace: str | None,
    stop: threading.Event,
    *,
    request_timeout: float = REQUEST_TIMEOUT_SECONDS,
) -> None:
    """Serve `workspace` from the repository at `path` until `stop` is set.

    See `OwnerService` for the parameters and the exceptions.
    """
    OwnerService(settings, path, workspace, stop, request_timeout=request_timeout).serve()


class OwnerService:
    """The process that serves `workspace` from the repository at `path` until `stop` is set.

    `workspace` defaults to the name of the repository's directory. `request_timeout` limits each
    request to the ledger. An idle owner polls the ledger every `poll_interval` seconds, in case a
    wake-up was lost, so that is also how long it can take to notice `stop`.

    Raises `SetupError` if `path` is no repository, and `ArgumentError` if `workspace` is invalid.
    """

    def __init__(
        self,
        settings: Settings,
        path: str | Path,
        workspace: str | None,
        stop: threading.Event,
        *,
        request_timeout: float = REQUEST_TIMEOUT_SECONDS,
        poll_interval: float = POLL_INTERVAL_SECONDS,
    ) -> None:
        self._settings = settings
        self._repository = Repository(path)
        self._workspace_id = WorkspaceId(workspace or self._repository.get_default_workspace_id())
        self._branch_name = get_branch_name(self._workspace_id)
        self._stop = stop
        self._request_timeout = request_timeout
        self._poll_interval = poll_interval
        self._warnings = WarningLogger()

    def serve(self) -> None:
        """Serve until `stop` is set. While another owner has this repository, stand by for it.

        Raises `UnavailableError` if Redis is unreachable at start-up. A later outage is logged and
        retried, and so is a transient storage error at any time. Raises `SetupError` if the keys,
        the repository and the ledger do not match.
        """
        while not self._stop.is_set():
            try:
                state_directory = self._repository.get_state_directory(self._workspace_id)
                with closing(
                    Journal(state_directory / "journal", self._repository.permissions)
                ) as journal:
                    if self._wait_for_lock(journal):
                        self._connect_and_run(journal)
            except (OSError, pygit2.GitError) as error:
                if find_transient_cause(error) is None:
                    raise SetupError(
                        f"Cannot write to {self._repository.common_directory}: {error}."
                    ) from None
                self._wait_before_retry(error)

    def _wait_before_retry(self, error: Exception) -> None:
        """Log `error` unless it is the previous one, and wait for half of the poll interval."""
        if find_transient_cause(error):
            self._warnings.log_once(format_storage_error(self._repository.common_directory, error))
        else:
            self._warnings.log_once(str(error))
        self._stop.wait(self._poll_interval / 2)

    def _wait_for_lock(self, journal: Journal) -> bool:
        """Acquire the lock of `journal`. Return False if `stop` is set during the wait."""
        if journal.try_lock():
            return True
        log.warning(
            "Another owner is serving %s as workspace %s. Standing by until that owner stops.",
            self._repository.path,
            self._workspace_id,
        )
        poll_until(
            lambda: self._stop.is_set() or journal.try_lock(),
            interval=_STANDBY_POLL_INTERVAL_SECONDS,
        )
        return not self._stop.is_set()

    def _connect_and_run(self, journal: Journal) -> None:
        settings, repository, workspace_id = self._settings, self._repository, self._workspace_id
        owner_ids = settings.load_owner_keys().owner_ids
        with ExitStack() as resources:
            client = resources.enter_context(Client.from_settings(settings, self._request_timeout))
            presence = PresencePublisher(
                settings.redis_url,
                settings.queue,
                workspace_id,
                repository_copy_id=journal.repository_copy_id,
                repository_path=str(repository.path),
            )
            resources.callback(presence.close)
            wake_ups = WakeUpSubscriber(settings.redis_url, settings.queue, workspace_id)
            resources.callback(wake_ups.close)
            read_requests = ReadRequestConsumer(settings.redis_url, settings.queue, workspace_id)
            resources.callback(read_requests.close)

            sender = SettlementSender(
                client, self._request_timeout, self._stop, on_retry=self._warnings.log_once
            )
            owner = WorkspaceOwner(
                repository,
                workspace_id,
                journal,
                owner_ids=owner_ids,
                client=client,
                sender=sender,
                presence=presence,
                warnings=self._warnings,
            )
            resources.callback(owner.close)
            read_server = ReadServer(
                repository.path,
                workspace_id,
                client=client,
                requests=read_requests,
                presence=presence,
                poll_timeout=self._poll_interval / 2,
            )
            resources.callback(read_server.stop)

            presence.check_connection()
            self._run_loop(owner, wake_ups, read_server)

    def _run_loop(
        self, owner: WorkspaceOwner, wake_ups: WakeUpSubscriber, read_server: ReadServer
    ) -> None:
        holder_id = None
        while not self._stop.is_set():
            try:
                if holder_id is None:
                    wake_ups.subscribe()  # First, so that a grant after the poll is not missed.
                    holder_id = owner.poll_workspace()
                # The first successful poll has shown that this repository is the workspace's.
                if not read_server.is_started:
                    read_server.start()
                    log.info("Serving %s as %s.", self._repository.path, self._branch_name)
                if holder_id is not None:
                    owner.set_pending(holder_id)
                    while not self._stop.is_set() and owner.run_pending():
                        # Each settlement's reply names the next holder, sooner than a wake-up.
                        wake_ups.unsubscribe()
                holder_id = wake_ups.wait_for_holder(self._poll_interval, ignored_id=holder_id)
            except _RETRYABLE_ERRORS as error:
                holder_id = None
                self._wait_before_retry(error)
