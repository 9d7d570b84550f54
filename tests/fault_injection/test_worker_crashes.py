"""Workers that are terminated, killed, stopped, or disconnected from their servers."""

import signal
import zlib

import pytest
import rq

from settleq.broker.consumer import Consumer
from settleq.internal.batching import DEFAULT_BATCH_SIZE
from settleq.ledger import tables
from tests.support.commands import build_admit, build_get, build_open
from tests.support.faulty_worker import (
    FAULT_MARKER,
    OUTAGE_MESSAGE,
    Fault,
    clear_fault,
    run_memory_limited_worker,
    start_faulty_worker,
    wait_for_fault,
)
from tests.support.rq_jobs import (
    LEASES_KEY,
    encode_job,
    enqueue_commands,
    get_crash_count,
    list_queued_jobs,
    wait_for_reply,
    wait_for_statuses,
)
from tests.support.waiting import wait_until

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])

FAULTY_ADMISSION = build_admit(FAULT_MARKER)


@pytest.fixture
def redis(deployment):
    deployment.ledger.send(build_open())
    return deployment.redis


def get_lease_expiry_ms(redis):
    ((_, expiry_ms),) = redis.zrange(LEASES_KEY, 0, -1, withscores=True)
    return expiry_ms


def wait_for_requeued_job(redis):
    (job,) = wait_until(lambda: Consumer(redis, "settleq", "next", 60).claim_jobs(9).jobs)
    return job


@sqlite_only
def test_worker_finishes_batch_and_claims_no_more_on_sigterm(deployment, redis):
    leased_job_ids = enqueue_commands(redis, FAULTY_ADMISSION, build_admit("b"))
    worker = start_faulty_worker(deployment, Fault.BLOCK)
    wait_for_fault(redis)
    queued_job_ids = enqueue_commands(redis, build_admit("c"))
    worker.terminate()
    worker.wait_for_log("warm shut down")
    clear_fault(redis)
    assert worker.wait(30) == 0
    assert wait_for_statuses(redis, leased_job_ids) == ["admitted", "waiting"]
    assert list_queued_jobs(redis) == queued_job_ids


@pytest.mark.parametrize(
    ("fault", "is_adopted"), [(Fault.KILL_BEFORE_COMMIT, False), (Fault.KILL_AFTER_COMMIT, True)]
)
def test_batch_is_applied_once_when_worker_is_killed(deployment, redis, fault, is_adopted):
    job_ids = enqueue_commands(redis, FAULTY_ADMISSION, build_admit("b"))
    # The lease outlasts the start of the next worker, whose burst must wait for its expiry.
    assert start_faulty_worker(deployment, fault, lease_ttl=0.6).wait(30) == -signal.SIGKILL
    assert list_queued_jobs(redis) == []
    assert deployment.run_cli("worker", "--burst").returncode == 0
    replies = [wait_for_reply(redis, job_id) for job_id in job_ids]
    outcomes = [(reply["status"], reply["adopted"]) for reply in replies]
    assert outcomes == [("admitted", is_adopted), ("waiting", is_adopted)]
    assert [get_crash_count(redis, job_id) for job_id in job_ids] == [0, 0]
    assert deployment.ledger.verify() == deployment.ledger.list_dead_letters() == []


@pytest.mark.parametrize(
    ("dialect", "fault"), [("postgresql", Fault.KILL_BEFORE_COMMIT), ("sqlite", Fault.EXCEPTION)]
)
def test_poison_command_is_isolated_and_dead_lettered(deployment, redis, fault):
    job_ids = enqueue_commands(redis, build_admit("a"), FAULTY_ADMISSION, build_admit("c"))
    crashes = [start_faulty_worker(deployment, fault, burst=True).wait(60) != 0 for _ in range(5)]
    assert crashes == [True] * 4 + [False]  # One crash in the batch, and three in isolation.
    assert wait_for_statuses(redis, job_ids) == ["admitted", "rejected", "waiting"]
    (dead_letter,) = deployment.ledger.list_dead_letters()
    assert dead_letter.code == "poison"
    assert dead_letter.id == wait_for_reply(redis, job_ids[1])["dead_letter"]
    assert deployment.ledger.send(FAULTY_ADMISSION)["status"] == "waiting"
    assert deployment.ledger.list_dead_letters() == []


@pytest.mark.parametrize(
    ("dialect", "headroom_bytes", "encode"),
    [("sqlite", 4_000_000, bytes), ("postgresql", 16_000_000, zlib.compress)],
)
def test_large_command_is_dead_lettered_when_it_exhausts_memory(
    deployment, redis, headroom_bytes, encode
):
    job_ids = enqueue_commands(redis, "", build_admit("next"))
    command = build_admit("large") | {"args": {"path": "a.txt", "content": "x" * 7_800_000}}
    redis.hset(f"rq:job:{job_ids[0]}", "data", encode(encode_job(command)))
    assert any(
        deployment.spawn_function(run_memory_limited_worker, headroom_bytes).wait(60) == 0
        for _ in range(5)
    )
    assert wait_for_statuses(redis, job_ids) == ["rejected", "admitted"]
    (letter,) = deployment.ledger.list_dead_letters()
    assert (letter.code, letter.workspace, letter.replayable) == ("poison", "w", False)
    assert deployment.ledger.verify() == []
    with deployment.ledger.database.begin_read() as (connection, _):
        assert connection.execute(tables.dead_letters.select()).one().subject == "large"


@sqlite_only
def test_resumed_worker_sends_no_reply_and_reverts_crash_attribution(deployment, redis):
    (job_id,) = enqueue_commands(redis, FAULTY_ADMISSION)
    stopped_worker = start_faulty_worker(deployment, Fault.BLOCK)
    wait_for_fault(redis)
    stopped_worker.send_signal(signal.SIGSTOP)
    deployment.start_worker()
    assert wait_for_reply(redis, job_id)["adopted"] is False
    assert get_crash_count(redis, job_id) == 1
    clear_fault(redis)
    stopped_worker.resume()
    stopped_worker.wait_for_log("lease expired")
    assert wait_for_reply(redis, job_id)["adopted"] is False
    assert get_crash_count(redis, job_id) == 0


@sqlite_only
@pytest.mark.parametrize(
    "stop_signal", [signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"]
)
def test_crash_count_stays_zero_when_worker_exits_in_outage(deployment, redis, stop_signal):
    enqueue_commands(redis, FAULTY_ADMISSION)
    worker = start_faulty_worker(deployment, Fault.OUTAGE).wait_for_log(OUTAGE_MESSAGE)
    worker.send_signal(stop_signal)
    worker.wait(30)
    assert wait_for_requeued_job(redis).crash_count == 0


@sqlite_only
def test_crash_count_of_prefetched_job_stays_zero_when_worker_exits_in_outage(deployment, redis):
    enqueue_commands(redis, *[build_get("a")] * DEFAULT_BATCH_SIZE, build_admit("prefetched"))
    start_faulty_worker(deployment, Fault.SWEEP_OUTAGE).wait_for_log(OUTAGE_MESSAGE).kill()
    assert wait_for_requeued_job(redis).crash_count == 0


@pytest.mark.parametrize("dialect", ["postgresql"])
def test_worker_renews_lease_and_retries_in_database_outage(deployment, redis, postgres):
    job_ids = enqueue_commands(redis, FAULTY_ADMISSION, build_admit("b"))
    worker = start_faulty_worker(deployment, Fault.BLOCK)
    wait_for_fault(redis)
    deployment.ledger.database.close()
    postgres.stop()
    try:
        clear_fault(redis)
        worker.wait_for_log("database is unavailable")
        initial_expiry_ms = get_lease_expiry_ms(redis)
        wait_until(lambda: get_lease_expiry_ms(redis) > initial_expiry_ms + 500)
    finally:
        postgres.start()
    assert wait_for_statuses(redis, job_ids) == ["admitted", "waiting"]
    assert deployment.ledger.list_dead_letters() == []


@sqlite_only
def test_worker_reconnects_and_registers_again_when_redis_restarts(deployment, redis):
    worker = deployment.start_worker()
    deployment.redis_server.stop(signal.SIGKILL)
    worker.wait_for_log("Redis is unavailable")
    deployment.redis_server.start()
    assert wait_for_statuses(redis, enqueue_commands(redis, build_admit("a"))) == ["admitted"]
    (registered_worker,) = wait_until(lambda: rq.Worker.all(connection=redis))
    assert registered_worker.pid == worker.pid


def test_worker_exits_and_requeues_jobs_when_schema_is_migrated(deployment, redis):
    (job_id,) = enqueue_commands(redis, FAULTY_ADMISSION)
    worker = start_faulty_worker(deployment, Fault.BLOCK)
    wait_for_fault(redis)
    deployment.ledger.execute_unchecked_sql(
        f"UPDATE {tables.version_table.name} SET version_num = '9999'"
    )
    clear_fault(redis)
    assert worker.wait(30) != 0
    assert "Upgrade settleq" in worker.log.read_text()
    assert (list_queued_jobs(redis), get_crash_count(redis, job_id)) == ([job_id], 0)
    assert deployment.run_cli("worker", "--burst").returncode == 2
    assert list_queued_jobs(redis) == [job_id]
