"""`settleq worker`, observed through raw jobs and through RQ's own library and command line."""

import json
import os
import pickle
import signal
import zlib
from pathlib import Path

import pytest
import rq
from rq.command import send_shutdown_command

from tests.support.commands import build_admit, build_get, build_open, build_settle, make_deadline
from tests.support.rq_jobs import (
    QUEUE_KEY,
    encode_job,
    enqueue_commands,
    list_queued_jobs,
    wait_for_reply,
    wait_for_statuses,
)
from tests.support.waiting import wait_until

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


@pytest.fixture
def redis(deployment):
    return deployment.redis


def run_rq_cli(deployment, *arguments):
    process = deployment.spawn("-m", "rq.cli", *arguments, "--url", deployment.redis_server.url)
    assert process.wait(60) == 0, process.log.read_text()
    return process.log.read_text()


def list_workers(redis):
    return rq.Worker.all(connection=redis, serializer="json")


def test_worker_applies_rq_and_raw_jobs_once(deployment, redis):
    deployment.start_worker()
    queue = rq.Queue("settleq", connection=redis, serializer="json")
    job = queue.enqueue("settleq.apply", json.dumps(build_open()))
    assert wait_until(job.return_value)["status"] == "opened"
    assert job.get_status() == "finished"
    assert job.id in queue.finished_job_registry
    job_ids = enqueue_commands(redis, build_admit("a"), build_admit("a"))
    first_reply, retry_reply = (wait_for_reply(redis, job_id) for job_id in job_ids)
    assert (first_reply["adopted"], retry_reply) == (False, first_reply | {"adopted": True})
    job_ids = enqueue_commands(redis, build_settle("a", first_reply))
    assert wait_for_statuses(redis, job_ids) == ["settled"]
    assert deployment.ledger.verify() == []


@sqlite_only
def test_rq_lists_suspends_and_stops_worker(deployment, redis):
    process = deployment.start_worker()
    (worker,) = list_workers(redis)
    run_rq_cli(deployment, "suspend")
    wait_until(lambda: list_workers(redis)[0].get_state() == "suspended")
    job_ids = enqueue_commands(redis, build_open())
    output = run_rq_cli(deployment, "info", "--raw")
    assert "queue settleq 1" in output
    assert worker.name in output
    assert list_queued_jobs(redis) == job_ids
    rq.suspension.resume(redis)
    assert wait_for_statuses(redis, job_ids) == ["opened"]
    redis.publish(worker.pubsub_channel_name, "malformed")
    send_shutdown_command(redis, worker.name)
    assert process.wait(30) == 0
    assert list_workers(redis) == []


def test_worker_rejects_malformed_jobs_without_executing_them(deployment, redis):
    marker_path = deployment.directory / "executed"

    class CreatesMarkerWhenUnpickled:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    pickle_data = pickle.dumps(CreatesMarkerWhenUnpickled())
    malformed_jobs = {
        b"empty": b"",
        b"pickle": pickle_data,
        b"compressed-pickle": zlib.compress(pickle_data),
        b"function": json.dumps(["os.mkdir", None, [str(marker_path)], {}]),
        b"object": json.dumps(["settleq.apply", None, [build_get()], {}]),
        b"truncated": zlib.compress(encode_job(build_get()))[:20],
        b"nested": b"[" * 100_000,
        b"nested-command": encode_job("[" * 100_000),
        b"\xff\x00 id": b"\xff\xfe",
        b"": b"null",
        b"oversized": zlib.compress(b'["settleq.apply",null,["' + b"a" * 64_000_000),
    }
    for job_id, data in malformed_jobs.items():
        redis.hset(b"rq:job:" + job_id, "data", data)
    redis.set("rq:job:string", "x")
    redis.rpush("rq:job:list", "x")
    redis.hset("rq:job:no-data", "origin", "settleq")
    redis.set("rq:results:no-data", "x")
    redis.set("rq:finished:settleq", "x")
    invalid_metadata = {"meta": pickle_data, "status": "?", "created_at": "+00:00"}
    redis.hset("rq:job:bad-metadata", mapping={"data": encode_job(build_open())} | invalid_metadata)
    job_ids = [*malformed_jobs, b"string", b"list", b"no-data"]
    redis.rpush(QUEUE_KEY, *job_ids, "bad-metadata")
    callback = rq.Callback("os.abort")
    callback_job = rq.Queue("settleq", connection=redis, serializer="json").enqueue(
        "settleq.apply", json.dumps(build_get()), on_success=callback, on_failure=callback
    )

    assert deployment.run_cli("worker", "--burst").returncode == 0
    replies = {job_id: wait_for_reply(redis, job_id) for job_id in job_ids}
    codes = {job_id: reply["code"] for job_id, reply in replies.items()}
    assert codes == dict.fromkeys(job_ids, "malformed") | {b"oversized": "too_large"}
    dead_letter_ids = {dead_letter.id for dead_letter in deployment.ledger.list_dead_letters()}
    assert {reply["dead_letter"] for reply in replies.values()} == dead_letter_ids
    assert wait_for_statuses(redis, ["bad-metadata", callback_job.id]) == ["opened", "current"]
    assert not marker_path.exists()
    assert all(redis.ttl(key) > 0 for key in redis.scan_iter("rq:job:*"))


@sqlite_only
def test_burst_drops_ids_whose_job_is_gone_and_drains_queue(deployment, redis):
    redis.rpush(QUEUE_KEY, "gone-1", "gone-2", "gone-3")
    job_ids = enqueue_commands(redis, build_open())
    assert "Dropped 2 queued" in deployment.run_cli("worker", "--burst", "--batch", 2).stderr
    assert wait_for_statuses(redis, job_ids) == ["opened"]
    assert redis.keys("*gone*") == deployment.ledger.list_dead_letters() == []


@sqlite_only
@pytest.mark.parametrize(("options", "expected_commit_count"), [((), 1), (("--batch", 1), 4)])
def test_batch_option_limits_commands_per_commit(deployment, redis, options, expected_commit_count):
    job_ids = enqueue_commands(redis, build_open(), *map(build_admit, "abc"))
    assert deployment.run_cli("worker", "--burst", *options).returncode == 0
    assert wait_for_statuses(redis, job_ids) == ["opened", "admitted", "waiting", "waiting"]
    commit_times = {entry["at"] for entry in deployment.ledger.list_log_entries()}
    assert len(commit_times) == expected_commit_count


def test_concurrent_workers_grant_each_workspace_once(deployment, redis):
    workspace_ids = [f"w{index}" for index in range(5)]
    deployment.ledger.send_batch(*map(build_open, workspace_ids))
    admissions = [
        build_admit(f"op{index}", workspace_id)
        for index in range(10)
        for workspace_id in workspace_ids
    ]
    job_ids = enqueue_commands(redis, *admissions, *admissions)
    assert deployment.run_cli("worker", "--burst", "--processes", 2, "--batch", 3).returncode == 0
    replies = [wait_for_reply(redis, job_id) for job_id in job_ids]
    recorded_statuses = sorted(reply["status"] for reply in replies if not reply["adopted"])
    assert recorded_statuses == ["admitted"] * 5 + ["waiting"] * 45
    assert deployment.ledger.verify() == []


@sqlite_only
def test_pool_replaces_killed_worker_and_stops_all_on_sigterm(deployment, redis):
    pool = deployment.start_worker("--processes", 2)
    try:
        wait_until(lambda: pool.count_log_matches("Listening on") == 2)
        wait_until(lambda: len(list_workers(redis)) == 2)
        os.kill(list_workers(redis)[0].pid, signal.SIGKILL)
        wait_until(lambda: pool.count_log_matches("Listening on") == 3)
        # The pool forks, so it must have no thread but the main one.
        assert [task.name for task in Path(f"/proc/{pool.pid}/task").iterdir()] == [str(pool.pid)]
    finally:
        pool.terminate()
        assert pool.wait(30) == 0
    assert len(list_workers(redis)) <= 1  # The killed worker is listed until its key expires.


@sqlite_only
def test_workers_exit_when_pool_is_killed(deployment, redis):
    pool = deployment.start_worker("--processes", 2)
    wait_until(lambda: pool.count_log_matches("Listening on") == 2)
    pool.kill()
    wait_until(lambda: not list_workers(redis))


def test_wake_ups_name_changed_operation_and_next_holder(deployment, redis):
    _, admitted, _ = deployment.ledger.send_batch(build_open(), build_admit("a"), build_admit("b"))
    subscription = redis.pubsub(ignore_subscribe_messages=True)
    subscription.subscribe("settleq:wake:w")
    wait_until(lambda: redis.pubsub_numsub("settleq:wake:w")[0][1])

    def receive_wake_up():
        wake_up = json.loads(wait_until(subscription.get_message)["data"])
        return wake_up["operation"], wake_up["status"]

    deployment.start_worker()
    for _ in ("recorded", "adopted"):
        enqueue_commands(redis, build_settle("a", admitted))
        assert [receive_wake_up(), receive_wake_up()] == [("a", "settled"), ("b", "admitted")]
    # This admission bypasses the queue, so only the sweep can publish its wake-up.
    reply = deployment.ledger.send(build_admit("c", deadline=make_deadline(1)))
    assert reply["status"] == "waiting"
    assert receive_wake_up() == ("c", "refused")


@sqlite_only
def test_worker_starts_and_drains_queue_when_redis_is_full(deployment, redis):
    job_ids = enqueue_commands(redis, build_open(), build_admit("a"))
    redis.config_set("maxmemory", 1)
    result = deployment.run_cli("worker", "--burst")
    assert result.returncode == 0, result.stderr
    assert wait_for_statuses(redis, job_ids) == ["opened", "admitted"]


@sqlite_only
def test_worker_reports_error_when_redis_is_unreachable(deployment):
    deployment.redis_server.stop()
    result = deployment.run_cli("worker")
    assert (result.returncode, "Redis is unavailable" in result.stderr) == (3, True)
