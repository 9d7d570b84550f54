"""The Node.js example owner, which shares no code with the product."""

import json
import os
import subprocess
from contextlib import closing, contextmanager

import pytest

from tests.end_to_end.deployment.common import find_free_ports
from tests.support.commands import KEYS, build_admit, build_settle
from tests.support.deployment import Deployment
from tests.support.processes import PROJECT_ROOT
from tests.support.rq_jobs import enqueue_commands, wait_for_reply
from tests.support.servers import RedisServer, find_program

pytestmark = pytest.mark.parametrize("dialect", ["sqlite"])

EXIT_TIMEOUT_SECONDS = 60


@contextmanager
def start_example(redis_url, *arguments, owner_keys=KEYS):
    with subprocess.Popen(
        [find_program("node"), PROJECT_ROOT / "docs/examples/owner.mjs", *arguments],
        env=os.environ | {"SETTLEQ_REDIS_URL": redis_url, "SETTLEQ_OWNER_KEYS": owner_keys},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_final_reply(process):
    """Wait until `process` exits successfully, and return the reply that it printed."""
    stdout, stderr = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def test_example_resends_lost_delivery_adopts_on_rerun_and_waits_for_reservation(deployment):
    redis_url, redis, ledger = deployment.redis_server.url, deployment.redis, deployment.ledger
    with start_example(redis_url) as process:
        assert redis.blpop("rq:queue:settleq", 8), "the example enqueued no job"
        deployment.start_worker()
        assert "sending it again" in process.stderr.readline()
        first_reply = read_final_reply(process)
    assert (first_reply["status"], first_reply["committed_successor"]["revision"]) == ("settled", 2)

    fact_count = len(ledger.list_log_entries("node"))
    with start_example(redis_url) as process:
        assert read_final_reply(process) == first_reply | {"adopted": True}
    assert len(ledger.list_log_entries("node")) == fact_count

    admitted = ledger.send(build_admit("holder", "node"))
    with start_example(redis_url, "node", "op-2") as process:
        assert process.stderr.readline() == "Waiting for the reservation.\n"
        (job,) = enqueue_commands(redis, build_settle("holder", admitted, "node"))
        expected_base = wait_for_reply(redis, job)["committed_successor"]
        assert read_final_reply(process)["base"] == expected_base
    assert (ledger.verify(), ledger.list_dead_letters()) == ([], [])


def test_example_connects_over_tcp_with_password_and_reports_wrong_key(ledger, tmp_path):
    (port,) = find_free_ports(1)
    redis_url = f"redis://:p%40ss@127.0.0.1:{port}/3"
    other_secret = "x" * 32
    with (
        RedisServer("--port", str(port), "--bind", "127.0.0.1") as server,
        closing(Deployment(server, ledger, tmp_path)) as deployment,
    ):
        server.client.config_set("requirepass", "p@ss")
        deployment.start_worker(env={"SETTLEQ_REDIS_URL": redis_url})
        with start_example(redis_url, owner_keys=f"{KEYS},other:{other_secret}") as process:
            assert read_final_reply(process)["result"] == {"bytes": 16}
        with start_example(redis_url, "second", owner_keys=f"acme:{other_secret}") as process:
            _, stderr = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
        assert process.returncode == 1
        assert "bad_proof" in stderr
