"""The owner's second thread, which responds to read requests and sends the presence heartbeat."""

import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import override

from settleq.broker.presence import PresencePublisher
from settleq.broker.read_requests import ReadRequestConsumer
from settleq.client.sync_client import Client
from settleq.git.partial_clone import find_missing_id
from settleq.git.reads import TreeReader, TreeRequest, build_failure
from settleq.git.repository import Repository
from settleq.owner.checkout_server import CheckoutServer
from settleq.owner.search_pool import SearchPool
from settleq.protocol.errors import NoEffectError, SettleqError, UnavailableError
from settleq.protocol.reads import (
    FetchPack,
    FetchRules,
    ReadFailure,
    ReadRequest,
    ReadResponse,
    SearchRequest,
)
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import Head, WorkspaceId

_HEAD_REQUEST_TIMEOUT_SECONDS = 3
_JOIN_TIMEOUT_SECONDS = 1.0


class ReadServer(threading.Thread):
    """A daemon thread that serves `requests` from the repository at `repository_path`.

    It blocks for at most `poll_timeout` seconds at a time while it waits for a request. It passes
    searches to a `SearchPool` and the requests of checkouts to a `CheckoutServer`, so that they
    delay no other request.
    """

    def __init__(
        self,
        repository_path: Path,
        workspace_id: WorkspaceId,
        *,
        client: Client,
        requests: ReadRequestConsumer,
        presence: PresencePublisher,
        poll_timeout: float,
    ) -> None:
        super().__init__(daemon=True)
        # A pygit2 handle belongs to one thread.
        repository = Repository(repository_path)
        self._git = repository.git
        self._reader = TreeReader(repository.git)
        self._checkouts = CheckoutServer(repository, requests.send_response)
        self._searches = SearchPool(repository_path, requests.send_response)
        self._workspace_id = workspace_id
        self._client = client
        self._requests = requests
        self._presence = presence
        self._poll_timeout = poll_timeout
        self._stop_event = threading.Event()

    @property
    def is_started(self) -> bool:
        return self.ident is not None

    @override
    def run(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._serve_batch()
            except SettleqError:  # The main thread reports the outage, and clients retry.
                self._stop_event.wait(self._poll_timeout)

    def stop(self) -> None:
        """Tell the thread to stop, and wait a bounded time for its current batch."""
        self._stop_event.set()
        if self.is_started:
            self.join(_JOIN_TIMEOUT_SECONDS)
        self._searches.close()
        self._checkouts.close()

    def _serve_batch(self) -> None:
        self._presence.send_heartbeat()
        self._searches.release_idle_resources()
        self._checkouts.end_idle_transfers()
        requests = self._requests.receive_requests(self._poll_timeout)
        # Heads are fetched after the requests arrive, so an agent always reads its own writes.
        fetch_head = cache(
            partial(self._client.head, self._workspace_id, timeout=_HEAD_REQUEST_TIMEOUT_SECONDS)
        )
        for request in requests:
            if response := self._serve_request(request, fetch_head):
                self._requests.send_response(request.id, response)
            self._presence.send_heartbeat()  # Slow reads must not let the presence key expire.

    def _serve_request(
        self, request: ReadRequest, fetch_head: Callable[[int | None], Head | None]
    ) -> ReadResponse | None:
        """Return the response to `request`, or None if another thread will send it."""
        try:
            if isinstance(request, FetchRules):
                return self._checkouts.request_rules(request)
            if isinstance(request, FetchPack) and self._checkouts.is_started(request):
                return self._checkouts.request_piece(request)
            head = fetch_head(request.revision)
            if head is None:
                return ReadFailure(
                    "unknown_revision",
                    f"`revision` {quote_truncated(str(request.revision))} is after the head of"
                    f" workspace {self._workspace_id}. Request a lower revision.",
                )
            if isinstance(request, SearchRequest):
                return self._searches.submit_search(head, request)
            if isinstance(request, FetchPack):
                have = request.have
                is_usable = have and have == fetch_head(have.revision) and have.tree in self._git
                return self._checkouts.start_transfer(request, head, have if is_usable else None)
            return self._execute_read(head, request)
        except NoEffectError as error:
            return build_failure(error)
        except UnavailableError as error:
            return ReadFailure("outage", str(error))
        except SettleqError as error:
            return ReadFailure("unavailable", str(error))
        except Exception as error:  # Nothing would restart this thread.
            return build_failure(error)

    def _execute_read(self, head: Head, request: TreeRequest) -> ReadResponse | None:
        try:
            return self._reader.execute_read(head, request)
        except Exception as error:
            if find_missing_id(error) is None:
                raise
        return self._searches.submit_search(head, request)  # A fetch must delay no other read.
