"""Server outages under clients, workers and a Git owner. `pytest -s` prints each recovery time."""

import asyncio
import signal
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import count

import pytest

from settleq import AsyncClient, AsyncWorkspace, Workspace
from settleq.broker.consumer import LEASE_TTL_SECONDS
from settleq.owner.service import REQUEST_TIMEOUT_SECONDS
from tests.support.commands import build_get
from tests.support.deployment import Deployment
from tests.support.failover import fail_over
from tests.support.failpoints import IS_LONG_CAMPAIGN, run_owner, run_worker
from tests.support.git import assert_fsck_passes, make_repository, run_git
from tests.support.ledger import LedgerHarness
from tests.support.poll_intervals import shorten_client_poll_intervals
from tests.support.servers import PostgresServer, RedisServer, get_database_name
from tests.support.waiting import wait_until

CLIENT_TIMEOUT_SECONDS = 90
DETECTION_TIMEOUT_SECONDS = 60
# The long campaign measures the documented recovery times, so it uses the default.
OWNER_REQUEST_TIMEOUT_SECONDS = REQUEST_TIMEOUT_SECONDS if IS_LONG_CAMPAIGN else 1
DIALECTS = ["sqlite", "postgresql"] if IS_LONG_CAMPAIGN else ["sqlite"]
ROUND_COUNT = 2 if IS_LONG_CAMPAIGN else 1
IS_PROLONGED_CASES = [False, True] if IS_LONG_CAMPAIGN else [False]
"""Whether an outage lasts until a request of the owner has timed out."""


@pytest.fixture(autouse=True)
def _shorten_poll_intervals(monkeypatch):
    if not IS_LONG_CAMPAIGN:
        shorten_client_poll_intervals(monkeypatch.setattr)


class AgentThread(threading.Thread):
    """A loop that calls `edit_file`, unless it is None, and `read_file`. The client retries."""

    def __init__(self, name, edit_file, read_file):
        super().__init__(name=name, daemon=True)
        self._edit_file = edit_file
        self._read_file = read_file
        self.acknowledged_changes = {}
        """The result of each edit, by its operation id."""
        self.last_iteration_start_time = 0
        """The start time of the last iteration that completed."""
        self.is_stop_requested = False
        self.error = None

    def run(self):
        try:
            for index in count():
                self._run_iteration(f"{self.name}-{index}")
                if self.is_stop_requested:
                    return
        except Exception as error:
            self.error = error

    def wait_for_iteration(self, since):
        """Wait for an iteration that starts after the time `since`, or raise the thread's error."""
        wait_until(
            lambda: self.last_iteration_start_time > since or self.error, CLIENT_TIMEOUT_SECONDS
        )
        if self.error:
            raise self.error

    def _run_iteration(self, operation_id):
        start_time = time.monotonic()
        if self._edit_file:
            self.acknowledged_changes[operation_id] = self._edit_file(
                "log", "end", f"{operation_id} end", operation=operation_id
            )
        assert self.acknowledged_changes.keys() <= set(self._read_file("log").text.split())
        self.last_iteration_start_time = start_time


class Workload:
    """Two workers, an owner and four agents in `deployment`. Closing `stack` stops them all."""

    def __init__(self, deployment, stack):
        self._ledger = deployment.ledger
        self._repository = make_repository(deployment.directory / "app", {"log": "end"})
        stack.callback(deployment.close)
        self._workers = [deployment.spawn_function(run_worker) for _ in range(2)]
        self._owner = deployment.spawn_function(
            run_owner, self._repository, request_timeout=OWNER_REQUEST_TIMEOUT_SECONDS
        ).wait_for_log("Serving")

        client = stack.enter_context(deployment.create_client(timeout=CLIENT_TIMEOUT_SECONDS))
        workspace = Workspace("app", client)
        self._agents = [
            AgentThread("a", workspace.edit, workspace.read),
            AgentThread("b", workspace.edit, workspace.read),
            AgentThread("reader", None, workspace.read),
            create_async_agent("c", deployment.redis_server.url, stack),
        ]
        for agent in self._agents:
            agent.start()
        stack.callback(self._stop_agents)
        self.wait_for_progress()

    def wait_for_progress(self):
        """Wait until every agent has completed a new iteration, and return the elapsed seconds."""
        start_time = time.monotonic()
        for agent in self._agents:
            agent.wait_for_iteration(since=start_time)
        return time.monotonic() - start_time

    def wait_for_recovery(self, outage_label):
        dialect = self._ledger.url.partition(":")[0]
        print(f"\n{outage_label} on {dialect}: recovered in {self.wait_for_progress():.1f} s")

    @contextmanager
    def expect_logged_error(self, text, is_prolonged=False):
        """After the block, wait until a worker has logged `text` again.

        With `is_prolonged`, also wait until a request of the owner has timed out.
        """
        with ExitStack() as stack:
            if is_prolonged:
                stack.enter_context(expect_new_log_match([self._owner], "No reply came"))
            stack.enter_context(expect_new_log_match(self._workers, text))
            yield

    def assert_edits_applied_once(self):
        """Stop the agents, and compare their acknowledged edits with the ledger and the branch."""
        self._stop_agents()
        assert {(agent.is_alive(), agent.error) for agent in self._agents} == {(False, None)}
        edits = [*agent.acknowledged_changes.items() for agent in self._agents]
        operation_ids, changes = zip(*sorted(edits, key=lambda edit: edit[1].revision), strict=True)
        commit_ids = [change.commit for change in changes]
        assert [change.revision for change in changes] == list(range(2, len(changes) + 2))

        *replies, state = self._ledger.send_batch(
            *(build_get(operation_id, "app") for operation_id in operation_ids),
            build_get(None, "app"),
        )
        assert [reply["committed_successor"]["commit"] for reply in replies] == commit_ids
        assert state["head"]["commit"] == commit_ids[-1]
        assert (state["reserved_by"], state["waiting"]) == (None, 0)
        assert self._ledger.verify() == self._ledger.list_dead_letters() == []

        repository = self._repository
        wait_until(lambda: run_git(repository, "rev-parse", "settleq/app") == commit_ids[-1])
        assert (
            run_git(repository, "rev-list", "--reverse", "main..settleq/app").split() == commit_ids
        )
        assert run_git(repository, "show", "settleq/app:log").split() == [*operation_ids, "end"]
        assert_fsck_passes(repository)
        for process in (self._owner, *self._workers):
            assert (process.poll(), process.count_log_matches("Traceback")) == (None, 0)

    def _stop_agents(self):
        for agent in self._agents:
            agent.is_stop_requested = True
        for agent in self._agents:
            agent.join(CLIENT_TIMEOUT_SECONDS)


def create_async_agent(name, redis_url, stack):
    """Create an agent that uses `AsyncClient` on its own event loop, which `stack` closes."""
    loop = stack.enter_context(closing(asyncio.new_event_loop()))
    client = AsyncClient(redis_url, timeout=CLIENT_TIMEOUT_SECONDS)
    stack.callback(lambda: loop.run_until_complete(client.close()))
    workspace = AsyncWorkspace("app", client)

    def make_blocking(method):
        return lambda *arguments, **options: loop.run_until_complete(method(*arguments, **options))

    return AgentThread(name, make_blocking(workspace.edit), make_blocking(workspace.read))


@contextmanager
def expect_new_log_match(processes, text):
    def count_matches():
        return sum(process.count_log_matches(text) for process in processes)

    initial_count = count_matches()
    yield
    wait_until(lambda: count_matches() > initial_count, DETECTION_TIMEOUT_SECONDS)


@contextmanager
def run_workload(deployment):
    """Run a `Workload` during the block, and then assert that each edit was applied once."""
    with ExitStack() as stack:
        workload = Workload(deployment, stack)
        yield workload
        workload.assert_edits_applied_once()


@contextmanager
def run_synchronous_standby(primary):
    standby = PostgresServer()
    options = ("-h", primary.directory, "-U", "postgres", "-R", "-c", "fast", "--no-sync")
    assert (
        standby.spawn(standby.find_tool("pg_basebackup"), "-D", standby.data, *options).wait() == 0
    )
    with standby:
        primary.execute_sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.execute_sql("SELECT pg_reload_conf()")
        query = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"
        wait_until(lambda: primary.execute_sql(query).rowcount)
        yield standby


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("is_prolonged", IS_PROLONGED_CASES)
@pytest.mark.parametrize(
    "persistence", ["none", "stale_snapshot", *(["append_only_file"] if IS_LONG_CAMPAIGN else [])]
)
def test_workload_recovers_when_redis_restarts(ledger, tmp_path, persistence, is_prolonged):
    with (
        RedisServer("--appendonly", "yes" if persistence == "append_only_file" else "no") as server,
        run_workload(Deployment(server, ledger, tmp_path)) as workload,
    ):
        for round_index in range(ROUND_COUNT):
            if persistence == "stale_snapshot":
                server.client.save()
                workload.wait_for_progress()
            with workload.expect_logged_error("Redis is unavailable"):
                server.stop(signal.SIGKILL)
            if is_prolonged and round_index == 0:
                time.sleep(LEASE_TTL_SECONDS)  # While Redis is down, no signal shows lease expiry.
            server.start()
            workload.wait_for_recovery(f"Redis restart (persistence: {persistence})")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_workload_recovers_when_redis_is_flushed(deployment):
    with run_workload(deployment) as workload:
        for _ in range(8 if IS_LONG_CAMPAIGN else 1):
            deployment.redis.flushall()
            workload.wait_for_recovery("Redis FLUSHALL")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_workload_recovers_when_redis_primary_is_demoted(deployment):
    with ExitStack() as stack, run_workload(deployment) as workload:
        new_primary = stack.enter_context(fail_over(deployment.redis_server))
        workload.wait_for_recovery("Redis failover")
        # The workers' control channels and the owner's wake-ups move too.
        wait_until(lambda: len(new_primary.client.pubsub_channels("rq:pubsub:*")) == 2)
        wait_until(lambda: not deployment.redis.pubsub_channels("settleq:wake:*"))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_workload_recovers_when_redis_is_out_of_memory(deployment):
    redis = deployment.redis

    def count_oom_errors():
        return redis.info("errorstats").get("errorstat_OOM", {"count": 0})["count"]

    def exhaust_memory(error_count):
        expected_count = count_oom_errors() + error_count
        redis.config_set("maxmemory", redis.info("memory")["used_memory"] + 8_000_000)
        redis.setrange("padding", 16_000_000, "x")
        wait_until(lambda: count_oom_errors() >= expected_count, DETECTION_TIMEOUT_SECONDS)
        redis.delete("padding")

    with run_workload(deployment) as workload:
        for _ in range(ROUND_COUNT):
            exhaust_memory(error_count=100 if IS_LONG_CAMPAIGN else 20)
            workload.wait_for_recovery("Redis out of memory")


@pytest.mark.parametrize("dialect", ["postgresql"])
@pytest.mark.parametrize("is_prolonged", [False, True] if IS_LONG_CAMPAIGN else [True])
@pytest.mark.parametrize("signal_name", ["SIGQUIT", "SIGINT"] if IS_LONG_CAMPAIGN else ["SIGQUIT"])
def test_workload_recovers_when_postgresql_restarts(
    deployment, postgres, signal_name, is_prolonged
):
    deployment.ledger.database.close()
    with run_workload(deployment) as workload:
        for round_index in range(ROUND_COUNT):
            try:
                with workload.expect_logged_error(
                    "database is unavailable", is_prolonged and round_index == 0
                ):
                    postgres.stop(signal.Signals[signal_name])
            finally:
                postgres.start()
            workload.wait_for_recovery(f"PostgreSQL restart after {signal_name}")


@pytest.mark.parametrize("is_prolonged", IS_PROLONGED_CASES)
@pytest.mark.parametrize(
    "hosts_format", ["host={}&host={}", *(["host={},{}"] if IS_LONG_CAMPAIGN else [])]
)
def test_workload_recovers_when_synchronous_standby_is_promoted(
    redis_server, tmp_path, hosts_format, is_prolonged
):
    with PostgresServer() as primary, run_synchronous_standby(primary) as standby:
        # The standby is listed first, so that connections must skip it until it is promoted.
        hosts = hosts_format.format(standby.directory, primary.directory)
        ledger = LedgerHarness(
            f"postgresql://postgres@/postgres?{hosts}&target_session_attrs=read-write"
        )
        ledger.database.close()
        with (
            closing(ledger.database),
            run_workload(Deployment(redis_server, ledger, tmp_path)) as workload,
        ):
            with workload.expect_logged_error("database is unavailable", is_prolonged):
                primary.stop(signal.SIGQUIT)
            standby.execute_sql("SELECT pg_promote()")
            workload.wait_for_recovery("Standby promotion")


@pytest.mark.parametrize("dialect", ["postgresql"])
def test_worker_replaces_connection_when_it_is_read_only(deployment, postgres):
    """After a failover, a host name can briefly resolve to the demoted server."""
    database_name = get_database_name(deployment.ledger.url)
    deployment.ledger.database.close()
    with run_workload(deployment) as workload:
        with workload.expect_logged_error("read-only transaction"):
            postgres.execute_sql(
                f"ALTER DATABASE {database_name} SET default_transaction_read_only = on"
            )
            postgres.execute_sql(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                f" WHERE datname = '{database_name}'"
            )
        postgres.execute_sql(f"ALTER DATABASE {database_name} RESET default_transaction_read_only")
        workload.wait_for_recovery("Read-only database")
