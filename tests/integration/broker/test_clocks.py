"""Deadlines, when the clocks of the client, Redis and the database differ."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import rq

from settleq import Admitted, Write
from settleq.broker.keys import load_script
from settleq.broker.producer import DEADLINE_PLACEHOLDER
from settleq.settings import Settings
from settleq.worker.pool import WorkerOptions, run_workers
from tests.support.commands import build_open
from tests.support.rq_jobs import list_queued_jobs
from tests.support.waiting import wait_until

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


def run_worker_with_fast_clock(offset_seconds):
    """Run a worker on SQLite, whose database clock is that of the process."""
    read_clock = time.time_ns
    time.time_ns = lambda: read_clock() + offset_seconds * 10**9
    run_workers(Settings(), WorkerOptions(batch_size=8, burst=False), 1)


@sqlite_only
def test_admit_takes_deadline_and_enqueue_time_from_redis(deployment):
    redis = deployment.redis
    content = json.dumps({"deadline": DEADLINE_PLACEHOLDER}, separators=(",", ":"))
    deployment.ledger.send(build_open())
    with deployment.create_client() as client, ThreadPoolExecutor() as pool:
        future = pool.submit(client.admit, "w", "a", Write("a.json", content), timeout=100)
        (job_id,) = wait_until(lambda: list_queued_jobs(redis))
        job = rq.job.Job.fetch(job_id, redis, serializer="json")
        deployment.start_worker()
        assert isinstance(future.result(), Admitted)
    command = json.loads(job.args[0])
    delay = datetime.fromisoformat(command["deadline"]) - job.enqueued_at
    assert timedelta(seconds=73) < delay <= timedelta(seconds=103)
    assert command["args"]["content"] == content


@sqlite_only
def test_admit_is_granted_when_database_clock_is_ahead_of_client_and_redis(deployment):
    deployment.ledger.send(build_open())
    deployment.spawn_function(run_worker_with_fast_clock, 3600)
    wait_until(lambda: deployment.redis.exists("settleq:clock-offset"))
    with deployment.create_client() as client:
        assert isinstance(client.admit("w", "a", Write("a.txt", "")), Admitted)


def test_script_formats_time_as_datetime_does(redis_server):
    script = f"""{load_script("time")}
        local times = {{}}
        server_time = {{ARGV[2], 999999}}
        for i = 0, 1499 do times[i + 1] = format_server_time(i * 86461.5) end
        return times"""
    for year in (1998, 2026, 2098):
        start_time = datetime(year, 12, 31, 23, 59, 59, 999999, UTC)
        times = redis_server.client.eval(script, 0, "settleq", int(start_time.timestamp()))
        assert [text.decode() for text in times] == [
            f"{start_time + timedelta(seconds=index * 86461.5):%Y-%m-%dT%H:%M:%S.%fZ}"
            for index in range(1500)
        ]
