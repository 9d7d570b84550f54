"""The reuse, loss and interruption of PostgreSQL connections."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from settleq import UnavailableError
from tests.support.commands import build_admit, build_open
from tests.support.waiting import wait_until

FROM_LEDGER_SESSIONS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'settleq'"
)


@pytest.fixture
def dialect():
    return "postgresql"


@pytest.fixture
def fetch_rows(ledger):
    """A function that runs a query outside the ledger's connection pool."""
    with psycopg.connect(ledger.url, autocommit=True) as connection:
        yield lambda query: connection.execute(query).fetchall()


def test_pool_keeps_few_connections_and_replaces_all_when_one_fails(ledger, fetch_rows):
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(ledger.database.begin_read())
    wait_until(lambda: len(fetch_rows(f"SELECT pid {FROM_LEDGER_SESSIONS}")) < 10)
    assert len(fetch_rows(f"SELECT pg_terminate_backend(pid, 5000) {FROM_LEDGER_SESSIONS}")) > 1
    with pytest.raises(UnavailableError):
        ledger.send(build_open())
    with ledger.database.begin_read():
        assert ledger.send(build_open())["status"] == "opened"


def test_pipeline_reports_and_prepares_again_when_statements_are_deallocated(ledger):
    with ledger.database.begin_read() as (connection, _):
        connection.exec_driver_sql("DEALLOCATE ALL")
    with pytest.raises(UnavailableError, match="pooler"):
        ledger.send(build_open())
    assert ledger.send(build_open())["status"] == "opened"


def test_pipeline_cancels_lock_wait_when_interrupted(ledger, fetch_rows):
    def is_waiting_for_lock():
        return fetch_rows(f"SELECT pid {FROM_LEDGER_SESSIONS} AND wait_event_type = 'Lock'")

    def interrupt_main_thread():
        wait_until(is_waiting_for_lock)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    ledger.send(build_open())
    with psycopg.connect(ledger.url) as lock_holder, ThreadPoolExecutor() as executor:
        lock_holder.execute("SELECT FROM workspaces FOR UPDATE")
        executor.submit(interrupt_main_thread)
        with pytest.raises(KeyboardInterrupt):
            ledger.send(build_admit("a"))
        wait_until(lambda: not is_waiting_for_lock(), 10)  # The server's `lock_timeout` is 15 s.
