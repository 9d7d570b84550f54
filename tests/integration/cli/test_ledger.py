import os

import pytest

from settleq.broker.health import iter_redis_diagnostics
from tests.support.commands import build_admit, build_get, build_open, build_settle, build_write
from tests.support.deployment import parse_json_lines, run_cli
from tests.support.processes import ForkedProcess, run_python
from tests.support.rq_jobs import enqueue_commands, list_queued_jobs


def test_migrate_is_required_once_and_idempotent(database_url):
    results = [
        run_cli(command, "--database-url", database_url)
        for command in ("verify", "migrate", "migrate")
    ]
    assert [result.returncode for result in results] == [2, 0, 0]
    assert "settleq migrate" in results[0].stderr
    assert "already" in results[2].stdout


def test_migrate_creates_schema_once_when_run_concurrently(database_url, tmp_path):
    arguments = ["-m", "settleq", "migrate", "--database-url", database_url]
    processes = [
        ForkedProcess(run_python, arguments, dict(os.environ), tmp_path / f"migrate-{index}.log")
        for index in range(2)
    ]
    outputs = [process.wait_for_exit().log.read_text() for process in processes]
    assert sorted(output.split()[3] for output in outputs) == ["already", "now"]


@pytest.mark.parametrize(
    ("url_template", "exit_status"),
    [
        pytest.param("mysql://me:hunter2@/db?unix_socket={directory}/none", 2, id="unsupported"),
        pytest.param("me:hunter2", 2, id="no-scheme"),
        pytest.param("sqlite://", 2, id="no-path"),
        pytest.param("postgresql://me:hunter2@/db?host={directory}", 3, id="unreachable"),
    ],
)
def test_migrate_hides_password_when_url_is_unusable(url_template, exit_status, tmp_path):
    result = run_cli("migrate", "--database-url", url_template.format(directory=tmp_path))
    assert result.returncode == exit_status
    assert result.stderr.startswith("settleq: ")
    assert "hunter2" not in result.stderr


def test_worker_exits_and_leaves_jobs_queued_when_schema_becomes_newer(deployment, ledger):
    worker = deployment.start_worker()
    assert "No worker" not in str(list(iter_redis_diagnostics(deployment.redis, "settleq")))
    ledger.execute_sql("UPDATE settleq_version SET version_num = '9999'")
    job_ids = enqueue_commands(deployment.redis, build_open(), "not a command")
    assert worker.wait(60) == 2
    assert "Upgrade settleq" in worker.log.read_text()
    assert list_queued_jobs(deployment.redis) == job_ids
    assert ledger.execute_sql("SELECT id FROM facts UNION SELECT id FROM dead_letters") == []


def test_log_redacts_secrets_and_escapes_control_characters(deployment, ledger):
    path, content = "a\u202e.txt", "\x1b[2J\x9b password = hunter2"
    _, admitted = ledger.send_batch(build_open(), build_write("a", content, path))
    ledger.send(build_settle("a", admitted))

    text_output = deployment.run_cli("log", "w").stdout
    json_output = deployment.run_cli("log", "w", "--json").stdout
    entries = parse_json_lines(json_output)
    assert [(entry["position"], entry["type"], entry.get("operation")) for entry in entries] == [
        (1, "opened", None),
        (2, "requested", "a"),
        (3, "admitted", "a"),
        (4, "settled", "a"),
    ]
    assert entries[2]["id"] == admitted["dispatch"]
    assert entries[1]["paths"] == [path]
    assert "password = [redacted]" in text_output
    for output in (text_output, json_output):
        assert output.replace("\n", "").isprintable()
        assert "hunter2" not in output
    assert deployment.run_cli("log", "other").returncode == 1


def test_verify_rebuild_and_replay_repair_a_corrupt_projection(deployment, ledger):
    _, admitted = ledger.send_batch(build_open(), build_admit("a"))
    ledger.execute_unchecked_sql("DELETE FROM reservations")
    assert ledger.send(build_settle("a", admitted))["code"] == "corrupt"

    verification = deployment.run_cli("verify")
    assert verification.returncode == 1
    assert "w: projections: reservations" in verification.stdout
    assert "Run `settleq rebuild`" in verification.stdout
    for arguments in (["rebuild"], ["verify"], ["dlq", "replay", "--all", "--yes"]):
        assert deployment.run_cli(*arguments).returncode == 0
    assert ledger.send(build_get("a"))["status"] == "settled"
