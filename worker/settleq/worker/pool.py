"""The entry point of workers: one in the calling process, or several under RQ's worker pool.

The pool forks, at start-up and whenever it replaces a worker, so its own process must never start
a thread. Each worker starts its threads and opens its connections after the fork.
"""

import gc
import logging
import os
import signal
import sys
import threading
from multiprocessing import get_context, parent_process
from multiprocessing.process import BaseProcess
from typing import NamedTuple, override

from rq.worker_pool import WorkerData, WorkerPool

from settleq.broker.connection import (
    Redis,
    RedisError,
    build_unavailable_error,
    connect_redis,
    translate_redis_errors,
)
from settleq.internal.retry import retry_call
from settleq.ledger.ledger import Ledger
from settleq.protocol.errors import SetupError, UnavailableError
from settleq.settings import Settings
from settleq.worker import startup
from settleq.worker.batch_worker import BatchWorker
lazy from settleq.worker.metrics import WorkerMetrics, start_metrics_server

log = logging.getLogger(__name__)

_STARTUP_RETRY_INTERVAL_SECONDS = 2
_GC_THRESHOLD = 50_000


class WorkerOptions(NamedTuple):
    """The options that all workers of a pool share."""

    batch_size: int
    """The maximum number of commands in one commit."""
    burst: bool
    """Whether to exit when no job remains."""
    metrics_address: tuple[str, int] | None = None
    """The host and the port of the metrics server. A pool uses consecutive ports."""


def run_workers(settings: Settings, options: WorkerOptions, process_count: int) -> None:
    """Run `process_count` workers with `settings` and `options` until they exit.

    Raises `SetupError` for an invalid setting, schema or metrics port. Raises `UnavailableError` if
    Redis is unreachable at start-up. A burst also raises it if the database is unreachable at
    start-up, or if a worker of the pool crashes.
    """
    redis = connect_redis(settings.redis_url)
    ledger = startup.open_ledger(settings)
    with translate_redis_errors():
        redis.ping()
        if options.burst:
            startup.validate_ledger(ledger)
        else:
            _wait_for_valid_ledger(ledger)
        ledger.database.close()  # A child must not inherit a database connection.
        if process_count == 1:
            _run_worker(settings, options)
        else:
            _BatchWorkerPool(settings, redis, process_count, options).run_until_exit()


def _wait_for_valid_ledger(ledger: Ledger) -> None:
    interval = _STARTUP_RETRY_INTERVAL_SECONDS
    retry_call(
        lambda: startup.validate_ledger(ledger),
        UnavailableError,
        on_error=lambda error: log.error("%s Retrying in %d s.", error, interval),
        interval=interval,
    )


def _run_worker(
    settings: Settings, options: WorkerOptions, worker_name: str | None = None, port_offset: int = 0
) -> None:
    ledger = startup.open_ledger(settings)
    redis = connect_redis(settings.redis_url)
    # The objects that exist at this point are permanent, and a batch allocates many objects but
    # few reference cycles.
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        worker = BatchWorker(
            redis, settings.queue, ledger, name=worker_name, batch_size=options.batch_size
        )
        if options.metrics_address:
            host, port = options.metrics_address
            start_metrics_server(WorkerMetrics(worker, ledger.database), host, port + port_offset)
        worker.work(options.burst)
    finally:
        ledger.database.close()


class _BatchWorkerPool(WorkerPool):
    """RQ's supervisor, with `BatchWorker` processes. A `SetupError` in one stops them all."""

    def __init__(
        self, settings: Settings, redis: Redis, process_count: int, options: WorkerOptions
    ) -> None:
        super().__init__([settings.queue], redis, process_count)
        self._settings = settings
        self._options = options
        self._port_offsets: dict[str, int] = {}
        """The offset of each worker's metrics port, by worker name."""
        self._exit_statuses: set[int | None] = set()

    def run_until_exit(self) -> None:
        self.start(self._options.burst)
        if SetupError.exit_status in self._exit_statuses:
            raise SetupError("A worker exited with a configuration error. See the log above.")
        if self._options.burst and self._exit_statuses != {0}:
            raise UnavailableError(
                "A worker crashed, so commands may remain in the queue. Run the burst again."
            )

    @override
    def get_worker_process(
        self, name: str, burst: bool, _sleep: float = 0, logging_level: str = "INFO"
    ) -> BaseProcess:
        free_offsets = set(range(self.num_workers)) - set(self._port_offsets.values())
        self._port_offsets[name] = min(free_offsets)
        return get_context("fork").Process(target=self._run_child, args=(name,))

    @override
    def handle_dead_worker(self, worker_data: WorkerData) -> None:
        super().handle_dead_worker(worker_data)
        self._port_offsets.pop(worker_data.name, None)
        self._exit_statuses.add(worker_data.process.exitcode)
        if worker_data.process.exitcode == SetupError.exit_status:
            self.request_stop()  # type: ignore[no-untyped-call]

    def _run_child(self, worker_name: str) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_DFL)
        threading.Thread(target=_terminate_on_parent_exit, daemon=True).start()
        try:
            _run_worker(self._settings, self._options, worker_name, self._port_offsets[worker_name])
        except SetupError as error:
            log.error("%s", error)
            sys.exit(SetupError.exit_status)
        except RedisError as error:
            log.error("%s", build_unavailable_error(error))
            sys.exit(1)


def _terminate_on_parent_exit() -> None:
    """Send SIGTERM to this process when the pool exits, so that a killed pool leaves no orphans."""
    if pool_process := parent_process():
        pool_process.join()
        os.kill(os.getpid(), signal.SIGTERM)
