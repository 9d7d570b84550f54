"""`erase` and `dlq purge` remove content from Redis and its files, or say why they cannot."""

import json
import secrets
from base64 import b64encode
from contextlib import closing

import pytest
import rq
from redis import Redis

from settleq.broker.persistence import rewrite_files
from settleq.local_stack import LocalStack
from tests.support.commands import (
    KEYS,
    build_admit,
    build_admit_stored,
    build_cancel,
    build_download,
    build_get,
    build_open,
    build_settle,
    build_store,
    build_upload,
    build_uploaded_admission,
    build_write,
)
from tests.support.deployment import Deployment, run_cli
from tests.support.rq_jobs import enqueue_commands, list_queued_jobs, wait_for_reply
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("dialect", ["sqlite"])

SECRET = secrets.token_urlsafe(48)
RETRY_COMMAND = "`settleq erase --redis-only`"


@pytest.fixture
def deployment(ledger, tmp_path):
    """A deployment whose Redis has an append-only file and snapshots."""
    with (
        RedisServer("--appendonly", "yes", "--appendfsync", "always", "--save", "3600 1") as server,
        closing(Deployment(server, ledger, tmp_path)) as deployment,
    ):
        yield deployment


def list_secret_encodings():
    """Return `SECRET` as it appears in JSON, and at each alignment of base64."""
    secret = SECRET.encode()
    return [secret, *(b64encode(secret[offset : offset + 60]) for offset in range(3))]


def find_copies(directory, *other_encodings):
    """Return the files that hold `SECRET`. LZF splits a literal, so fragments are searched."""
    fragments = [
        encoding[start : start + 12]
        for encoding in (*list_secret_encodings(), *other_encodings)
        for start in range(0, len(encoding) - 12, 6)
    ]
    contents = {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return {name for name, content in contents.items() if any(map(content.__contains__, fragments))}


def send_commands(redis, *commands):
    return [wait_for_reply(redis, job_id) for job_id in enqueue_commands(redis, *commands)]


def record_secret_in_ledger_and_queue(deployment):
    """Cancel the operation `a`, and leave a duplicate delivery of its admission in the queue."""
    admission = build_write("a", SECRET)
    deployment.ledger.send_batch(build_open(), build_admit("holder"), admission, build_cancel("a"))
    enqueue_commands(deployment.redis, admission)


def test_erase_leaves_no_copy_in_home_of_local_stack(dialect, tmp_path, monkeypatch):
    monkeypatch.setenv("SETTLEQ_OWNER_KEYS", KEYS)
    home = tmp_path / "home"
    with LocalStack(home) as stack, Redis.from_url(stack.settings.redis_url, protocol=2) as redis:
        send_commands(redis, build_open())
        queue = rq.Queue("settleq", connection=redis, serializer="json")
        job = queue.enqueue("settleq.apply", json.dumps(build_write("a", SECRET)))
        admitted = wait_for_reply(redis, job.id)
        compressed_data = redis.hget(job.key, "data")
        send_commands(
            redis, build_get(holder=True, input=True), build_settle("a", admitted, result=SECRET)
        )
        redis.rpush("settleq:read:request", SECRET)
        assert rewrite_files(redis) == []
        assert any(name.endswith(".rdb") for name in find_copies(home))
        assert run_cli("erase", "w", "a").returncode == 0
        assert find_copies(home, compressed_data) == set()

        (admitted,) = send_commands(redis, build_write("b", SECRET))
        send_commands(redis, build_settle("b", admitted))
    assert any(name.endswith(".aof") for name in find_copies(home))
    erasure_when_stopped = run_cli("erase", "w", "b", env={"SETTLEQ_QUEUE": "other"})
    assert erasure_when_stopped.returncode == 0, erasure_when_stopped.stderr
    assert find_copies(home) == set()


def test_erase_leaves_no_copy_of_uploaded_chunks(deployment):
    redis, directory, chunk = deployment.redis, deployment.redis_server.directory, SECRET.encode()
    worker = deployment.start_worker()
    *_, admitted = send_commands(redis, build_open(), *build_uploaded_admission("a", chunk))
    send_commands(
        redis,
        build_download("a", chunk),
        build_upload("a", chunk + b"conflicting"),
        build_upload("a", chunk, extra="malformed"),
        build_settle("a", admitted),
    )
    worker.terminate()
    worker.wait()
    enqueue_commands(redis, build_upload("a", chunk))
    reply_encodings = [b64encode(b64encode(chunk)[offset : offset + 60]) for offset in range(3)]
    assert find_copies(directory, *reply_encodings)

    assert deployment.run_cli("erase", "w", "a").returncode == 0
    assert find_copies(directory, *reply_encodings) == set()
    assert find_copies(deployment.directory) == set()


@pytest.mark.parametrize(
    "command_lines",
    [
        pytest.param(["erase w a", "erase w rejected"], id="by-operation"),
        pytest.param(["erase --older-than 0s --yes", "dlq purge --all --yes"], id="in-bulk"),
    ],
)
def test_erasure_deletes_only_the_jobs_with_erased_content(deployment, command_lines):
    redis, directory = deployment.redis, deployment.redis_server.directory
    worker = deployment.start_worker()
    holder_job_id = enqueue_commands(redis, build_open(), build_admit("holder"))[1]
    (stored,) = send_commands(redis, build_store("s", content=SECRET))
    job_ids = enqueue_commands(
        redis,
        *(build_admit_stored(operation_id, stored["stored"]) for operation_id in "ab"),
        *map(build_cancel, "ab"),
        build_get("a", input=True),
        build_get("b", input=True),
        build_write("rejected", SECRET, ".."),
    )
    wait_for_reply(redis, job_ids[-1])
    worker.terminate()
    worker.wait()
    redis.delete(f"rq:job:{job_ids[4]}")  # Its reply outlives it.
    _, *other_job_ids = enqueue_commands(
        redis, build_store("s", content=SECRET), build_admit("new"), build_get("a")
    )
    other_keys = {b"rq:job:\xff": "not a hash", b"rq:results:other": "not a stream"}
    redis.mset(other_keys)
    redis.save()
    assert "dump.rdb" in find_copies(directory)

    for command_line in command_lines:
        result = deployment.run_cli(*command_line.split())
        assert result.returncode == 0, result.stderr
    assert find_copies(directory) == set()
    assert list_queued_jobs(redis) == other_job_ids
    kept_keys = [f"rq:job:{job_id}" for job_id in other_job_ids] + [f"rq:results:{holder_job_id}"]
    assert all(map(redis.exists, [*kept_keys, *other_keys]))


def test_erase_rewrites_again_when_a_rewrite_is_running(deployment):
    record_secret_in_ledger_and_queue(deployment)
    redis = deployment.redis
    redis.config_set("rdb-key-save-delay", 200_000)
    redis.bgrewriteaof()
    redis.config_set("rdb-key-save-delay", 0)
    assert deployment.run_cli("erase", "w", "a").returncode == 0
    assert find_copies(deployment.redis_server.directory) == set()


def test_rewrite_reports_timeout_and_failure(deployment):
    redis = deployment.redis
    (deployment.redis_server.directory / "dump.rdb").mkdir()
    (problem,) = rewrite_files(redis)
    assert "BGSAVE failed" in problem
    redis.config_set("stop-writes-on-bgsave-error", "no")
    redis.set("key", "value")
    redis.config_set("rdb-key-save-delay", 500_000)
    assert "BGREWRITEAOF did not finish within 0.01 s" in rewrite_files(redis, timeout=0.01)[0]


@pytest.mark.parametrize("denied_command", ["bgrewriteaof", "scan", "del"])
def test_erase_names_denied_command_and_finishes_when_repeated(deployment, denied_command):
    record_secret_in_ledger_and_queue(deployment)
    deployment.redis.execute_command("ACL", "SETUSER", "default", f"-{denied_command}")
    denied = deployment.run_cli("erase", "w", "a")
    assert denied.returncode == 1
    assert f"'{denied_command}'" in denied.stderr
    assert RETRY_COMMAND in denied.stderr
    assert SECRET not in denied.stderr

    deployment.redis.execute_command("ACL", "SETUSER", "default", "+@all")
    assert deployment.run_cli("erase", "w", "a").returncode == 0
    assert find_copies(deployment.redis_server.directory) == set()


def test_erase_by_age_finishes_when_repeated_after_outage(deployment):
    record_secret_in_ledger_and_queue(deployment)
    server, arguments = deployment.redis_server, ("erase", "--older-than", "0s", "--yes")
    server.stop()
    outage = deployment.run_cli(*arguments)
    assert (outage.returncode, outage.stdout) == (3, "Erased 1 operation.\n")
    assert "Redis is unavailable" in outage.stderr
    server.start()
    assert deployment.run_cli(*arguments).returncode == 0
    assert find_copies(server.directory) == set()


def test_erase_reports_remaining_copies_when_no_redis_url_is_set(deployment):
    record_secret_in_ledger_and_queue(deployment)
    environment = {"SETTLEQ_REDIS_URL": ""}
    erasure = deployment.run_cli("erase", "w", "a", env=environment)
    assert erasure.returncode == 0
    assert "Copies in Redis remain" in erasure.stderr
    assert RETRY_COMMAND in erasure.stderr
    assert deployment.run_cli("erase", "--redis-only", env=environment).returncode == 2
    assert deployment.run_cli("erase", "--redis-only").returncode == 0
    assert find_copies(deployment.redis_server.directory) == set()


def test_erase_reports_replicas(deployment):
    record_secret_in_ledger_and_queue(deployment)
    # PSYNC registers this connection as a replica, which needs no TCP port.
    with closing(Redis.from_url(deployment.redis_server.url, protocol=2)) as replica:
        deployment.redis.config_set("repl-diskless-sync-delay", 0)
        replica.connection_pool.get_connection().send_command("PSYNC", "?", -1)
        wait_until(lambda: deployment.redis.info("replication")["connected_slaves"])
        erasure = deployment.run_cli("erase", "w", "a")
    assert erasure.returncode == 1
    assert "1 replica(s)" in erasure.stderr
    assert find_copies(deployment.redis_server.directory) == set()
