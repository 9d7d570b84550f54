"""Several live callers of one operation id, in threads and in processes."""

import ctypes
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from settleq import (
    Candidate,
    Client,
    FailedNoEffect,
    Operation,
    OutcomeUnknownError,
    RejectedError,
    Unchanged,
    UnsettledError,
    Write,
)
from settleq.broker.run_lease import RunLease
from tests.support.waiting import wait_until

TOOL = Write("a.txt", "A")
HEARTBEAT_INTERVAL_SECONDS = 0.05
LEASE_KEY = "settleq:run:w:op"


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def worker(deployment):
    return deployment.start_worker()


@pytest.fixture
def client(deployment, worker, monkeypatch):
    monkeypatch.setattr(RunLease, "heartbeat_interval", HEARTBEAT_INTERVAL_SECONDS)
    with deployment.create_client() as client:
        monkeypatch.setattr(client.session, "poll_interval", 0.1)
        client.open("w", repository="r", commit="a" * 40, tree="b" * 40)
        yield client


@pytest.fixture
def executor():
    executor = ThreadPoolExecutor(40)
    yield executor
    executor.shutdown(wait=False)


@pytest.fixture
def start_twin(client, executor, monkeypatch):
    """A function that runs `op` in a thread, and returns its future once it is waiting."""
    failed_attempts, original_try_acquire = [], RunLease.try_acquire

    def try_acquire(lease):
        return original_try_acquire(lease) or failed_attempts.append(lease)

    def start(*, attempt_count=1):
        future = executor.submit(Operation(client, "w", "op").run, lambda work: Unchanged("twin"))
        wait_until(lambda: len(failed_attempts) >= attempt_count or future.done())
        assert not future.done()
        return future

    monkeypatch.setattr(RunLease, "try_acquire", try_acquire)
    return start


def run_until_resumed(directory, holds_gil):
    """Run `op` with a transform that blocks until the FIFO `resume` in `directory` is opened."""
    RunLease.heartbeat_interval = HEARTBEAT_INTERVAL_SECONDS
    libc = (ctypes.PyDLL if holds_gil else ctypes.CDLL)(None)

    def transform(work):
        print("Running", flush=True)
        libc.open(bytes(Path(directory, "resume")), os.O_RDONLY)
        return Unchanged("first")

    Operation.admit(Client(), "w", "op", TOOL).run(transform)


@pytest.fixture
def start_first_run(deployment, client, tmp_path):
    def start(*, holds_gil=False):
        os.mkfifo(tmp_path / "resume")
        process = deployment.spawn_function(run_until_resumed, tmp_path, holds_gil)
        return process.wait_for_log("Running")

    return start


def resume_first_run(tmp_path):
    (tmp_path / "resume").write_bytes(b"")


def test_run_calls_transform_once_when_each_id_has_two_live_callers(client, executor):
    run_indexes, barriers = [], [threading.Barrier(2, timeout=60) for _ in range(20)]

    def admit_and_run(index):
        def transform(work):
            run_indexes.append(index)
            return Candidate(f"{index:040x}", f"{index:040x}", index)

        with Operation.admit(client, "w", f"op{index}", TOOL, timeout=30) as operation:
            barriers[index].wait()
            return operation.run(transform).result, operation.won

    outcomes = list(executor.map(admit_and_run, [*range(20)] * 2))
    assert sorted(run_indexes) == [*range(20)]
    assert sorted(outcomes) == [(index, won) for index in range(20) for won in (False, True)]


def test_twin_takes_over_when_first_run_is_killed(start_first_run, start_twin):
    first_run, twin = start_first_run(), start_twin()
    first_run.kill()
    assert twin.result(30).result == "twin"


def test_twin_takes_over_when_first_run_ends_unsettled(client, start_twin):
    twins = []
    with pytest.raises(UnsettledError):
        Operation.admit(client, "w", "op", TOOL).run(lambda work: twins.append(start_twin()))
    assert twins[0].result(30).result == "twin"


def test_twin_waits_when_first_run_holds_gil_and_redis_is_flushed(
    deployment, start_first_run, start_twin, tmp_path
):
    start_first_run(holds_gil=True)
    wait_until(lambda: not deployment.redis.exists(LEASE_KEY))
    deployment.redis.flushall()
    twin = start_twin(attempt_count=20)
    resume_first_run(tmp_path)
    assert twin.result(30).result == "first"


def test_twin_waits_when_redis_restarts(
    deployment, start_first_run, start_twin, tmp_path, monkeypatch
):
    start_first_run()
    monkeypatch.setattr(RunLease, "heartbeat_interval", 10)  # The holder may be slow to reconnect.
    twin = start_twin()
    deployment.redis_server.stop(signal.SIGKILL)
    deployment.redis_server.start()
    deployment.redis.flushall()
    wait_until(lambda: deployment.redis.exists(LEASE_KEY))
    wait_until(lambda: deployment.redis.pubsub_channels(f"*{LEASE_KEY}*"))
    resume_first_run(tmp_path)
    assert twin.result(30).result == "first"


def test_twin_returns_recovery_when_first_run_hangs(client, start_first_run, start_twin):
    start_first_run()
    twin = start_twin()
    client.settle("w", "op", client.get("w", "op").dispatch, FailedNoEffect(), "recovered")
    assert twin.result(30).result == "recovered"


def test_twin_neither_cancels_nor_releases_when_it_gives_up(
    client, worker, start_first_run, tmp_path, monkeypatch
):
    first_run = start_first_run()
    Operation.admit(client, "w", "op", TOOL).close()
    with pytest.raises(RejectedError, match="conflict"):
        Operation.admit(client, "w", "op", Write("a.txt", "other"))

    worker.send_signal(signal.SIGSTOP)
    worker.wait_until_stopped()
    with pytest.raises(OutcomeUnknownError):
        Operation.admit(client, "w", "op", TOOL, timeout=0.05)
    worker.resume()

    original_send = client.session.producer.send_and_wait

    async def send_and_interrupt(*arguments, **options):
        monkeypatch.setattr(client.session.producer, "send_and_wait", original_send)
        await original_send(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(client.session.producer, "send_and_wait", send_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Operation.admit(client, "w", "op", TOOL)

    assert client.get("w", "op").cancel_requested is False
    resume_first_run(tmp_path)
    assert first_run.wait_for_exit().returncode == 0
    assert client.get("w", "op").result == "first"
