"""The child processes in which an owner runs searches, so that a slow one delays nothing else."""

import logging
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import Empty, LifoQueue
from typing import NamedTuple

import msgspec

from settleq.git import search_process
from settleq.git.partial_clone import FETCH_TIMEOUT_SECONDS
from settleq.git.reads import TreeRequest
from settleq.git.search_process import SearchOutcome, SearchTask
from settleq.internal.deadline import Deadline
from settleq.protocol.errors import UnavailableError
from settleq.protocol.reads import ReadFailure, ReadResponse, SearchRequest
from settleq.protocol.values import Head

log = logging.getLogger(__name__)

SEARCH_TIMEOUT_SECONDS = 3.0
_KILL_GRACE_SECONDS = 10.0 + FETCH_TIMEOUT_SECONDS
"""The time, beyond a search's timeout, that its process has to start, fetch and respond."""
_MAX_PROCESS_COUNT = 16
_MAX_PENDING_COUNT = 256
_START_DELAY_SECONDS = 0.05
"""How long a search waits for a busy process. Most finish sooner than a new process starts."""
_IDLE_TIMEOUT_SECONDS = 60.0
_RESPONSE_RETENTION_SECONDS = 2.0
"""How long a response is kept, for a resent request that crossed it."""


class _SearchProcess:
    def __init__(self, repository_path: Path) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                # Without -P, it would import from the working directory, which agents may write.
                [sys.executable, "-P", "-m", search_process.__name__, repository_path],
                stdin=child_connection.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches only the owner.
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def execute_task(self, task: SearchTask) -> SearchOutcome:
        """Raises `EOFError` or `OSError` if the process has exited or does not respond."""
        self._connection.send_bytes(msgspec.msgpack.encode(task))
        if not self._connection.poll(task.timeout + _KILL_GRACE_SECONDS):
            raise TimeoutError
        return msgspec.msgpack.decode(self._connection.recv_bytes(), type=SearchOutcome)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class _FinishedSearch(NamedTuple):
    response: ReadResponse
    retention: Deadline


class SearchPool:
    """Runs searches of the repository at `repository_path`, each for up to `timeout` seconds.

    Another thread passes each request's id and response to `send_response`. Processes start on
    demand, and are reused.
    """

    def __init__(
        self,
        repository_path: Path,
        send_response: Callable[[str, ReadResponse], None],
        timeout: float = SEARCH_TIMEOUT_SECONDS,
    ) -> None:
        self._repository_path = repository_path
        self._send_response = send_response
        self._timeout = timeout
        self._executor = ThreadPoolExecutor(_MAX_PROCESS_COUNT, "search")
        self._idle_processes: LifoQueue[_SearchProcess] = LifoQueue()
        self._idle_deadline = Deadline(_IDLE_TIMEOUT_SECONDS)
        self._acquire_lock = threading.Lock()
        self._lock = threading.Lock()  # It guards the attributes below.
        self._processes: set[_SearchProcess] = set()
        self._pending: set[SearchRequest | TreeRequest] = set()
        self._finished: dict[SearchRequest | TreeRequest, _FinishedSearch] = {}
        self._is_closed = False

    def submit_search(
        self, head: Head, request: SearchRequest | TreeRequest
    ) -> ReadResponse | None:
        """Start `request` at `head`, unless it was resent. Return its response if that is known."""
        with self._lock:
            if finished := self._finished.get(request):
                return finished.response
            if self._is_closed or request in self._pending:
                return None
            if len(self._pending) >= _MAX_PENDING_COUNT:
                return ReadFailure("outage", "The owner has too many searches queued. Try again.")
            self._pending.add(request)
            self._idle_deadline.reset()
            self._executor.submit(self._run_search, SearchTask(head, request, self._timeout))
        return None

    def release_idle_resources(self) -> None:
        """Drop the expired responses and, after a period with no search, all but one process."""
        with self._lock:
            while self._finished:
                oldest_request, oldest = next(iter(self._finished.items()))
                if not oldest.retention.is_expired:
                    break
                del self._finished[oldest_request]
        with suppress(Empty):
            while self._idle_deadline.is_expired and self._idle_processes.qsize() > 1:
                self._discard_process(self._idle_processes.get_nowait())

    def close(self) -> None:
        """Kill the processes. Unfinished searches get no response, so their clients resend them."""
        with self._lock:
            self._is_closed = True
            for process in self._processes:
                process.kill()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _run_search(self, task: SearchTask) -> None:
        try:
            response = self._execute_task(task)
        except (EOFError, OSError) as error:
            if self._is_closed:
                return
            log.error("A search process failed with %r.", error)
            response = ReadFailure(
                "unavailable", "The owner's search process failed. Try again, with a narrower path."
            )
        with self._lock:
            self._pending.remove(task.request)
            retention = Deadline(_RESPONSE_RETENTION_SECONDS)
            self._finished[task.request] = _FinishedSearch(response, retention)
        with suppress(UnavailableError):  # The client resends its request.
            self._send_response(task.request.id, response)

    def _execute_task(self, task: SearchTask) -> ReadResponse:
        process = self._acquire_process()
        try:
            outcome = process.execute_task(task)
        except BaseException:
            self._discard_process(process)
            raise
        if outcome.is_timed_out:
            self._discard_process(process)
        else:
            self._idle_processes.put(process)
        return outcome.response

    def _acquire_process(self) -> _SearchProcess:
        # One search waits at a time, so that a burst starts few processes.
        with self._acquire_lock:
            with suppress(Empty):
                while self._processes:
                    process = self._idle_processes.get(timeout=_START_DELAY_SECONDS)
                    if process.is_running:
                        return process
                    self._discard_process(process)
            with self._lock:
                if self._is_closed:
                    raise EOFError
                process = _SearchProcess(self._repository_path)
                self._processes.add(process)
                return process

    def _discard_process(self, process: _SearchProcess) -> None:
        process.kill()
        with self._lock:
            self._processes.discard(process)
