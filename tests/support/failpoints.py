"""Failpoints, and the worker, owner and rebuild entry points for `Deployment.spawn_function`.

A failpoint wraps product code from outside, and sends a signal to its own process at one step.
"""

import logging
import os
import signal
import threading
from enum import StrEnum, auto
from functools import partial
from itertools import count
from typing import assert_never

from redis import Redis

from settleq import Client
from settleq.broker.connection import connect_redis
from settleq.broker.consumer import LEASE_TTL_SECONDS, Consumer
from settleq.internal.batching import DEFAULT_BATCH_SIZE
from settleq.ledger.audit import rebuild
from settleq.ledger.backends.base import DEFAULT_TIMEOUTS
from settleq.owner.service import POLL_INTERVAL_SECONDS, REQUEST_TIMEOUT_SECONDS, OwnerService
from settleq.settings import Settings
from settleq.worker.batch_worker import RETRY_INTERVAL_SECONDS, BatchWorker
from settleq.worker.startup import open_ledger
from tests.support.poll_intervals import SHORT_POLL_INTERVAL_SECONDS, shorten_client_poll_intervals

IS_LONG_CAMPAIGN = os.environ.get("CAMPAIGN") == "long"
"""The long campaign runs more cases, and keeps the product's default poll intervals."""
FAILPOINT_MESSAGE = "The failpoint was triggered."
CLEAN_REBUILD_MESSAGE = "Rebuilt workspaces: []. Findings: []."
_BARRIER_TIMEOUT_SECONDS = 120


class Failpoint(StrEnum):
    """A step in a worker's processing of a batch."""

    AFTER_CLAIM = auto()
    AFTER_SETTLEMENT_CLAIM = auto()
    HOLDING_LOCK = auto()
    DURING_STATEMENT = auto()
    """PostgreSQL only: the lock is held, and the server is blocked on sending a result."""
    BEFORE_COMMIT = auto()
    AFTER_COMMIT = auto()
    BEFORE_REPLY = auto()


def run_worker(
    *,
    failpoint=None,
    signal_number=signal.SIGKILL,
    worker_name=None,
    lease_ttl=LEASE_TTL_SECONDS,
    database_timeouts=DEFAULT_TIMEOUTS,
    barrier_size=0,
    burst=False,
):
    """Run a worker that raises `signal_number` the first time that it reaches `failpoint`.

    With a `barrier_size`, it claims one command at a time, and applies it only when that many
    workers have claimed one.
    """
    _configure_logging()
    settings = Settings()
    ledger = open_ledger(settings, database_timeouts)
    if failpoint:
        _install_failpoint(ledger, failpoint, _build_trigger(signal_number))
    if barrier_size:
        redis = Redis.from_url(settings.redis_url, protocol=2, socket_timeout=None)
        _install_hook(ledger, "apply_batch", before=lambda _: _wait_at_barrier(redis, barrier_size))
    worker = BatchWorker(
        connect_redis(settings.redis_url),
        settings.queue,
        ledger,
        name=worker_name,
        batch_size=1 if barrier_size else DEFAULT_BATCH_SIZE,
        lease_ttl=lease_ttl,
        retry_interval=RETRY_INTERVAL_SECONDS if IS_LONG_CAMPAIGN else SHORT_POLL_INTERVAL_SECONDS,
    )
    worker.work(burst)


def run_owner(repository, *, request_timeout=REQUEST_TIMEOUT_SECONDS):
    """Serve `repository`, as the workspace named after its directory, until killed.

    `request_timeout` also caps the read server's own timeout for head lookups, so that an outage
    which outlasts `request_timeout` fails both kinds of request.
    """
    fetch_head = Client.head

    def fetch_head_with_capped_timeout(*arguments, timeout=request_timeout):
        return fetch_head(*arguments, timeout=min(timeout, request_timeout))

    Client.head = fetch_head_with_capped_timeout
    if not IS_LONG_CAMPAIGN:
        shorten_client_poll_intervals()
    OwnerService(
        Settings(),
        repository,
        None,
        threading.Event(),
        request_timeout=request_timeout,
        poll_interval=POLL_INTERVAL_SECONDS if IS_LONG_CAMPAIGN else SHORT_POLL_INTERVAL_SECONDS,
    ).serve()


def run_rebuild(*, stop_before_repair=False, repeat=False):
    """Rebuild the projections once, or until killed with `repeat`, and log each page's result.

    With `stop_before_repair`, raise SIGSTOP between the snapshot read and the first write.
    """
    database = open_ledger(Settings()).database
    if stop_before_repair:
        _install_hook(rebuild, "_repair_projections", before=_build_trigger(signal.SIGSTOP))
    while True:
        for page in rebuild.rebuild_projections(database):
            logging.info(
                "Rebuilt workspaces: %s. Findings: %s.", page.rebuilt_workspaces, page.findings
            )
        if not repeat:
            return


def _configure_logging():
    """Add the level to each log line, so that a test can assert that there is no ERROR."""
    log_format = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(level=logging.INFO, format=log_format, force=True)


def _install_failpoint(ledger, failpoint, trigger):
    database = ledger.database

    def trigger_on_settlement(deliveries):
        if any(b'"settle"' in delivery.text for delivery in deliveries):
            trigger()

    def write_and_trigger(connection, changes):
        database.write_changes(connection, changes)
        trigger()

    match failpoint:
        case Failpoint.AFTER_CLAIM:
            _install_hook(ledger, "apply_batch", before=trigger)
        case Failpoint.AFTER_SETTLEMENT_CLAIM:
            _install_hook(ledger, "apply_batch", before=trigger_on_settlement)
        case Failpoint.HOLDING_LOCK:
            _install_lock_hook(database, trigger)
        case Failpoint.DURING_STATEMENT:
            _install_lock_hook(
                database, _limit_to_first_call(partial(_trigger_during_statement, trigger))
            )
        case Failpoint.BEFORE_COMMIT:
            assert hasattr(database, "commit_changes")
            database.commit_changes = write_and_trigger
        case Failpoint.AFTER_COMMIT:
            _install_hook(ledger, "apply_batch", after=trigger)
        case Failpoint.BEFORE_REPLY:
            _install_hook(Consumer, "finish_batch", before=trigger)
        case _:
            assert_never(failpoint)


def _build_trigger(signal_number):
    def raise_signal(*_):
        logging.info(FAILPOINT_MESSAGE)
        signal.raise_signal(signal_number)

    return _limit_to_first_call(raise_signal)


def _limit_to_first_call(function):
    call_indexes = count()

    def wrapper(*arguments):
        if next(call_indexes) == 0:
            function(*arguments)

    return wrapper


def _trigger_during_statement(trigger, connection):
    """Call `trigger` while a result that overflows the socket buffer of `connection` is unread."""
    libpq_connection = connection.connection.driver_connection.pgconn
    libpq_connection.send_query(b"SELECT repeat('x', 1000000) FROM generate_series(1, 16)")
    trigger()
    while libpq_connection.get_result():
        pass


def _install_lock_hook(database, hook):
    """Call `hook` with the connection whenever a transaction of `database` locks a workspace."""
    start_transaction = database.start_transaction

    def wrapper(connection, **options):
        transaction_start = start_transaction(connection, **options)
        if transaction_start.locked_ids:
            hook(connection)
        return transaction_start

    database.start_transaction = wrapper


def _install_hook(target, method_name, *, before=None, after=None):
    """Call `before` and `after` with the positional arguments of each call of `method_name`."""
    original = getattr(target, method_name)

    def wrapper(*arguments, **options):
        if before:
            before(*arguments)
        result = original(*arguments, **options)
        if after:
            after(*arguments)
        return result

    setattr(target, method_name, wrapper)


def _wait_at_barrier(redis, party_count):
    """Block until `party_count` processes have called this. The barrier is reusable."""
    generation, index = divmod(redis.incr("barrier:arrivals") - 1, party_count)
    release_key = f"barrier:release:{generation}"
    if index == party_count - 1:
        redis.rpush(release_key, *range(party_count))
    assert redis.blpop([release_key], _BARRIER_TIMEOUT_SECONDS)
