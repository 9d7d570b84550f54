"""`status`, `log --follow`, and a worker's logs, metrics and health checks."""

import re
import signal
import socket
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.commands import build_admit, build_cancel, build_get, build_open, build_pause
from tests.support.deployment import parse_json_lines
from tests.support.git import make_repository, run_git
from tests.support.ledger import build_queued_admissions
from tests.support.rq_jobs import enqueue_commands
from tests.support.waiting import wait_until

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


def test_status_reports_what_blocks_each_workspace(deployment, ledger):
    ledger.send_batch(*build_queued_admissions("ab"), build_open("x"), b"malformed")
    ledger.execute_unchecked_sql("DELETE FROM heads WHERE workspace = 'x'")
    enqueue_commands(deployment.redis, build_get())

    (report,) = parse_json_lines(deployment.run_cli("status", "--json").stdout)
    held_workspace, corrupt_workspace = report["workspaces"]
    assert (report["queue"]["depth"], report["queue"]["workers"]) == (1, 0)
    assert (held_workspace["holder"], held_workspace["waiting"]) == ("a", 1)
    assert held_workspace["held_seconds"] > 0
    assert held_workspace["problem"] is None
    assert "corrupt" in corrupt_workspace["problem"]
    assert report["dead_letters"] == {"malformed": 1}

    deployment.redis_server.stop()
    result = deployment.run_cli("status", "w")
    assert result.returncode == 3
    assert "Redis is unavailable" in result.stdout
    assert "w: revision 1" in result.stdout


@sqlite_only
def test_status_prints_holder_and_waiters_with_escaped_actors(deployment, ledger):
    ledger.send_batch(build_open(), build_pause("p", actor="Ada\x1b[2J"))
    ledger.send_batch(*(build_admit(f"e{index}", actor="Bob\u202e") for index in range(12)))
    holder, *waiters, remainder = deployment.run_cli("status").stdout.splitlines()[4:]
    assert re.fullmatch(r"  holding +[\d.]+ s  pause  p  by Ada\\x1b\[2J", holder)
    assert re.fullmatch(r"  waiting +[\d.]+ s  edit   e9  by Bob\\u202e", waiters[-1])
    assert remainder == "  waiting  2 more operations"


@sqlite_only
def test_status_watch_reports_owner_and_branch_drift(deployment, tmp_path):
    repository = make_repository(tmp_path / "app", {"a": "a"})
    deployment.start_worker()
    assert deployment.run_cli("owner", "--check", repository).returncode == 3
    owner = deployment.spawn("-m", "settleq", "owner", repository)
    owner.wait_for_log("Serving")
    watcher = deployment.spawn("-m", "settleq", "status", "--watch")
    watcher.wait_for_log(f"served from {repository}")
    assert deployment.run_cli("owner", "--check", repository).returncode == 0

    run_git(repository, "switch", "settleq/app")
    deployment.run_cli("write", "app", "b", input="b")
    watcher.wait_for_log("! The branch settleq/app is checked out")

    owner.send_signal(signal.SIGTERM)
    watcher.wait_for_log("! No Git owner is serving it")


def test_log_follow_skips_no_fact(deployment, ledger):
    ledger.send(build_open())
    follower = deployment.spawn("-m", "settleq", "log", "w", "--follow", "--json")
    follower.wait_for_log("\n")
    for start in range(0, 600, 20):
        ledger.send_batch(*(build_cancel(f"c{index}") for index in range(start, start + 20)))
    follower.wait_for_log("\n", match_count=601)
    entries = parse_json_lines(follower.log.read_text())
    assert [entry["position"] for entry in entries] == list(range(1, 602))
    follower.send_signal(signal.SIGINT)
    assert follower.wait(30) == 130


@sqlite_only
def test_worker_logs_json_and_serves_metrics_and_health_checks(deployment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        port_in_use = deployment.run_cli("worker", "--metrics-port", port)
    assert port_in_use.returncode == 2
    assert "--metrics-port" in port_in_use.stderr
    worker = deployment.start_worker("--metrics-port", port)
    opener = build_opener(ProxyHandler({}))

    def fetch_body_or_error_code(path):
        try:
            with opener.open(f"http://127.0.0.1:{port}{path}") as response:
                return response.read().decode()
        except HTTPError as error:
            with error:
                return error.code

    with deployment.create_client() as client:
        client.send_many([build_open(), build_admit("a"), '{"untrusted\\n": 1}'], validate=False)
    metric_lines = fetch_body_or_error_code("/metrics").splitlines()
    samples = dict(line.rsplit(" ", 1) for line in metric_lines if not line.startswith("#"))
    assert samples['settleq_commands_total{code="",status="admitted"}'] == "1.0"
    assert samples['settleq_dead_letters{code="malformed"}'] == "1.0"
    assert (samples["settleq_batch_size_sum"], samples["settleq_queue_depth"]) == ("3.0", "0.0")
    assert float(samples["settleq_oldest_reservation_seconds"]) > 0
    assert not any("untrusted" in sample_name for sample_name in samples)
    records = parse_json_lines(worker.log.read_text())
    assert [record["code"] for record in records if record["level"] == "warning"] == ["malformed"]

    assert fetch_body_or_error_code("/readyz") == "ok\n"
    assert fetch_body_or_error_code("/other") == 404
    deployment.redis_server.stop()
    wait_until(lambda: fetch_body_or_error_code("/readyz") == 503, ignored_exceptions=URLError)
    assert fetch_body_or_error_code("/healthz") == "ok\n"
    assert "settleq_ready 0.0" in fetch_body_or_error_code("/metrics")
