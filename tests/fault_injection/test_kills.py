"""Workers that receive SIGKILL or SIGSTOP at each step of a command."""

import signal
from itertools import product

import pytest

from settleq.ledger.backends.base import DEFAULT_TIMEOUTS, DatabaseTimeouts
from settleq.protocol.tools import Edit
from tests.support.commands import build_admit, build_cancel, build_get, build_open
from tests.support.failpoints import (
    FAILPOINT_MESSAGE,
    IS_LONG_CAMPAIGN,
    Failpoint,
    run_owner,
    run_worker,
)
from tests.support.git import make_repository, run_git
from tests.support.ledger import (
    build_queued_admissions,
    build_settlement,
    dump_tables,
    summarize_reply,
)
from tests.support.rq_jobs import (
    LEASES_KEY,
    enqueue_commands,
    get_crash_count,
    list_queued_jobs,
    wait_for_reply,
)
from tests.support.waiting import wait_until

COMMAND_KINDS = ["admit", "successor", "no_workspace_change", "operation_failed_no_effect"]
"""An admission, and a settlement with each kind of outcome."""
PRE_COMMIT_FAILPOINTS = [Failpoint.AFTER_CLAIM, Failpoint.HOLDING_LOCK, Failpoint.BEFORE_COMMIT]
POST_COMMIT_FAILPOINTS = [Failpoint.AFTER_COMMIT, Failpoint.BEFORE_REPLY]
ALL_KILL_CASES = list(product(COMMAND_KINDS, PRE_COMMIT_FAILPOINTS + POST_COMMIT_FAILPOINTS))
DEFAULT_KILL_CASES = [
    ("admit", Failpoint.AFTER_CLAIM),
    *product(COMMAND_KINDS, [Failpoint.BEFORE_COMMIT, Failpoint.AFTER_COMMIT]),
    ("successor", Failpoint.BEFORE_REPLY),
]
LEASE_TTL_SECONDS = 0.1
SHORT_TIMEOUTS = DatabaseTimeouts(lock_timeout=0.3, idle_transaction_timeout=0.3)


def prepare_command(ledger, kind):
    """Set up `ledger` for a command of `kind` on operation `a`, and return that command.

    A settlement has the waiter `b` behind it, whose grant commits in the same transaction.
    """
    if kind == "admit":
        ledger.send(build_open())
        return build_admit("a")
    ledger.send_batch(*build_queued_admissions("ab"))
    return build_settlement(ledger, "a", kind=kind)


def assert_applied_once(ledger, kind):
    reply_a, reply_b, state = ledger.send_batch(build_get("a"), build_get("b"), build_get())
    actual = reply_a["status"], reply_a.get("kind"), reply_b["status"], state["reserved_by"]
    if kind == "admit":
        assert actual == ("admitted", None, "unknown", "a")
    else:
        assert actual == ("settled", kind, "admitted", "b")
        assert reply_b["base"] == state["head"]
    assert state["head"]["revision"] == (2 if kind == "successor" else 1)
    assert ledger.verify() == ledger.list_dead_letters() == []


def start_stopping_worker(deployment, failpoint, lease_ttl=LEASE_TTL_SECONDS, **options):
    """Start a worker that raises SIGSTOP at `failpoint`."""
    return deployment.spawn_function(
        run_worker,
        failpoint=failpoint,
        signal_number=signal.SIGSTOP,
        lease_ttl=lease_ttl,
        **options,
    )


def run_burst_worker(deployment, **options):
    deployment.spawn_function(run_worker, burst=True, **options).wait_for_exit()


def resume_and_wait_for_lease_loss(deployment, worker):
    worker.resume()
    # The worker reads the result of its reply with its next claim, which blocks on an empty queue.
    enqueue_commands(deployment.redis, build_get())
    worker.wait_for_log("The lease expired")


def send_through_queue(redis, command):
    return summarize_reply(wait_for_reply(redis, *enqueue_commands(redis, command)))


@pytest.mark.parametrize(
    ("kind", "failpoint"), ALL_KILL_CASES if IS_LONG_CAMPAIGN else DEFAULT_KILL_CASES
)
def test_command_is_atomic_and_redelivered_when_worker_is_killed(deployment, kind, failpoint):
    ledger, redis = deployment.ledger, deployment.redis
    is_committed = failpoint in POST_COMMIT_FAILPOINTS
    command = prepare_command(ledger, kind)
    rows_before_kill = dump_tables(ledger)
    (job_id,) = enqueue_commands(redis, command)
    worker = deployment.spawn_function(
        run_worker, failpoint=failpoint, signal_number=signal.SIGKILL, lease_ttl=LEASE_TTL_SECONDS
    )
    worker.wait_for_log(FAILPOINT_MESSAGE).wait_for_exit()
    assert not redis.exists(f"rq:results:{job_id}")
    rows_after_kill = dump_tables(ledger)
    if is_committed:
        assert_applied_once(ledger, kind)
    else:
        assert rows_after_kill == rows_before_kill

    run_burst_worker(deployment)
    assert wait_for_reply(redis, job_id) == ledger.send(command) | {"adopted": is_committed}
    assert_applied_once(ledger, kind)
    assert (dump_tables(ledger) == rows_after_kill) == is_committed
    assert (list_queued_jobs(redis), redis.zcard(LEASES_KEY)) == ([], 0)


@pytest.mark.parametrize("kind", COMMAND_KINDS if IS_LONG_CAMPAIGN else ["successor"])
@pytest.mark.parametrize("failpoint", [Failpoint.AFTER_CLAIM, Failpoint.BEFORE_REPLY])
def test_worker_changes_nothing_when_resumed_after_lease_expiry(deployment, kind, failpoint):
    ledger, redis = deployment.ledger, deployment.redis
    (job_id,) = enqueue_commands(redis, prepare_command(ledger, kind))
    stopped_worker = start_stopping_worker(deployment, failpoint).wait_until_stopped()
    run_burst_worker(deployment)
    reply = wait_for_reply(redis, job_id)
    assert reply["adopted"] == (failpoint in POST_COMMIT_FAILPOINTS)
    assert_applied_once(ledger, kind)
    holder_id = "a" if kind == "admit" else "b"
    assert summarize_reply(ledger.send(build_settlement(ledger, holder_id))) == "settled"
    rows_before_resume = dump_tables(ledger)

    resume_and_wait_for_lease_loss(deployment, stopped_worker)
    assert dump_tables(ledger) == rows_before_resume
    assert wait_for_reply(redis, job_id) == reply
    assert get_crash_count(redis, job_id) == 0
    assert send_through_queue(redis, build_admit("c")) == "admitted"


@pytest.mark.parametrize("dialect", ["postgresql"])
@pytest.mark.parametrize(
    "timeouts",
    [
        pytest.param(SHORT_TIMEOUTS, id="short_timeouts"),
        *([pytest.param(DEFAULT_TIMEOUTS, id="default_timeouts")] if IS_LONG_CAMPAIGN else []),
    ],
)
@pytest.mark.parametrize(
    "failpoint",
    [
        Failpoint.BEFORE_COMMIT,
        Failpoint.DURING_STATEMENT,
        *([Failpoint.HOLDING_LOCK] if IS_LONG_CAMPAIGN else []),
    ],
)
def test_postgresql_releases_lock_when_its_holder_is_stopped(deployment, failpoint, timeouts):
    ledger, redis = deployment.ledger, deployment.redis
    (job_id,) = enqueue_commands(redis, prepare_command(ledger, "successor"))
    stopped_worker = start_stopping_worker(deployment, failpoint, database_timeouts=timeouts)
    stopped_worker.wait_until_stopped()
    run_burst_worker(deployment, database_timeouts=timeouts)
    assert summarize_reply(wait_for_reply(redis, job_id)) == "settled"
    rows_before_resume = dump_tables(ledger)

    resume_and_wait_for_lease_loss(deployment, stopped_worker)
    assert dump_tables(ledger) == rows_before_resume
    assert_applied_once(ledger, "successor")
    assert send_through_queue(redis, build_admit("c")) == "waiting"


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_sqlite_worker_waits_and_logs_error_when_lock_holder_is_stopped(deployment):
    ledger, redis = deployment.ledger, deployment.redis
    (job_id,) = enqueue_commands(redis, prepare_command(ledger, "successor"))
    initial_rows = dump_tables(ledger)
    stopped_worker = start_stopping_worker(deployment, Failpoint.BEFORE_COMMIT).wait_until_stopped()
    blocked_worker = deployment.spawn_function(run_worker, database_timeouts=SHORT_TIMEOUTS)
    blocked_worker.wait_for_log("Resume it or end it")
    assert dump_tables(ledger) == initial_rows

    stopped_worker.resume()
    assert summarize_reply(wait_for_reply(redis, job_id)) == "settled adopted"
    assert_applied_once(ledger, "successor")


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"] if IS_LONG_CAMPAIGN else ["sqlite"])
def test_owner_resends_same_settlement_when_reply_is_delayed(deployment, tmp_path):
    ledger = deployment.ledger
    repository = make_repository(tmp_path / "app", {"log": "end"})
    worker = start_stopping_worker(deployment, Failpoint.AFTER_SETTLEMENT_CLAIM, lease_ttl=600)
    deployment.spawn_function(run_owner, repository, request_timeout=0.5).wait_for_log("Serving")
    with deployment.create_client() as client:
        client.admit("app", "a", Edit("log", "end", "a end"))
    worker.wait_until_stopped()
    # After this cancellation a second run would fail, and its settlement would conflict.
    assert ledger.send(build_cancel("a", "app"))["cancel_requested"]
    deployment.spawn_function(run_worker)
    wait_until(lambda: ledger.send(build_get("a", "app"))["status"] == "settled")

    worker.resume()
    wait_until(lambda: deployment.redis.zcard(LEASES_KEY) == 0)
    assert ledger.list_dead_letters() == []
    wait_until(lambda: run_git(repository, "show", "settleq/app:log") == "a end")
