from hashlib import sha256

import pytest

from settleq.admin.fact_log import fetch_log_page
from settleq.cli.log_entries import format_log_entry
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_open,
    build_settle,
    build_store,
    build_write,
)
from tests.support.deployment import parse_json_lines
from tests.support.git import make_repository, run_git
from tests.support.ledger import (
    build_queued_admissions,
    build_settlement,
    find_files_containing,
    make_artifact_key,
)
from tests.support.rq_jobs import enqueue_commands, wait_for_reply, wait_for_statuses
from tests.support.waiting import wait_until

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


@sqlite_only
def test_inspect_prints_digests_and_reports_missing_evidence(deployment, ledger):
    ledger.send_batch(
        build_open(), build_write("a", "password = hunter2"), build_write("z", "", "..")
    )
    ledger.send(build_settlement(ledger, "a"))
    complete = deployment.run_cli("inspect", "w", "a")
    body = deployment.run_cli("inspect", "w", "a", "--body", "input").stdout
    assert complete.returncode == 0
    assert f"input: ok  sha256 {sha256(body.encode()).hexdigest()}" in complete.stdout
    assert "hunter2" in body
    assert "hunter2" not in complete.stdout

    ledger.execute_unchecked_sql("DELETE FROM bindings")
    incomplete = deployment.run_cli("inspect", "w", "a", "--json")
    assert incomplete.returncode == 1
    (report,) = parse_json_lines(incomplete.stdout)
    assert list(report) == ["status", "facts", "evidence", "dead_letters"]
    assert "missing" in report["evidence"]["binding"]
    assert "It is dead letter" in deployment.run_cli("inspect", "w", "z").stderr


@sqlite_only
def test_erase_removes_secret_from_database_files_when_worker_is_running(deployment, tmp_path):
    secret, redis = "plum walrus at dusk", deployment.redis
    worker = deployment.start_worker()
    job_ids = enqueue_commands(
        redis,
        build_open(),
        build_write("a", f"{secret} " * 2000),
        build_write("a", secret),
        build_write("a", secret, ".."),
    )
    admitted = wait_for_reply(redis, job_ids[1])
    job_ids = enqueue_commands(redis, build_settle("a", admitted, result=secret))
    assert wait_for_statuses(redis, job_ids) == ["settled"]
    assert find_files_containing(tmp_path, "ledger.db*", secret.encode())

    assert deployment.run_cli("erase", "w", "a").returncode == 0
    assert find_files_containing(tmp_path, "ledger.db*", secret.encode()) == []
    assert wait_for_statuses(redis, enqueue_commands(redis, build_admit("b"))) == ["admitted"]
    assert secret not in worker.log.read_text()


def test_erase_by_age_shows_counts_and_asks_for_confirmation(deployment, ledger):
    ledger.send_batch(
        build_admit("a"),
        *build_queued_admissions("abc"),
        build_cancel("b"),
        build_cancel("c"),
        build_store("s"),
    )
    declined = deployment.run_cli("erase", "--older-than", "0s", input="n\n")
    assert declined.returncode == 1
    assert "2 operations and 1 stored input permanently?" in declined.stderr
    assert ledger.execute_sql("SELECT id FROM artifacts WHERE body IS NULL") == []
    assert len(ledger.execute_sql("SELECT id FROM dead_letters")) == 1
    (latest_entry,) = fetch_log_page(ledger.database, "w", limit=1, newest_first=True).entries
    assert "stored/s" in format_log_entry(latest_entry)

    confirmed = deployment.run_cli("erase", "--older-than", "0s", input="y\n")
    assert confirmed.returncode == 0
    assert "Erased 2 operations and 1 stored input." in confirmed.stdout
    assert len(ledger.execute_sql("SELECT id FROM artifacts WHERE body IS NULL")) == 6
    assert ledger.execute_sql("SELECT id FROM dead_letters") == ledger.verify() == []


@sqlite_only
def test_reseal_leaves_no_plaintext_and_makes_workers_require_the_key(deployment, ledger, tmp_path):
    ledger.send_batch(build_open(), build_write("a", "plum walrus"), b"plum walrus")
    reseal = deployment.run_cli("reseal", env={"SETTLEQ_ARTIFACT_KEYS": make_artifact_key("k")})
    assert (reseal.returncode, reseal.stdout) == (0, "Encrypted 3 rows with the key k.\n")
    assert find_files_containing(tmp_path, "ledger.db*", b"plum walrus") == []

    worker_without_key = deployment.run_cli("worker", "--burst")
    assert worker_without_key.returncode == 2
    assert "the key k" in worker_without_key.stderr


def test_owner_fails_operation_and_releases_workspace_when_evidence_is_corrupt(
    deployment, ledger, tmp_path
):
    repository = make_repository(tmp_path / "app", {"README": "start"})
    owner_arguments = "-m", "settleq", "owner", repository, "--workspace", "w"
    deployment.start_worker()
    owner = deployment.spawn(*owner_arguments).wait_for_log("Serving")
    owner.terminate()
    assert owner.wait(60) == 0
    ledger.send_batch(*map(build_admit, "abc"))
    ledger.execute_unchecked_sql("DELETE FROM bindings")
    ledger.execute_sql("UPDATE artifacts SET body = :body WHERE id = 'b/input'", body=b"{}")

    deployment.spawn(*owner_arguments)
    wait_until(lambda: ledger.send(build_get("c"))["status"] == "settled")
    *failures, success = ledger.send_batch(*map(build_get, "abc"))
    assert [reply["result"]["code"] for reply in failures] == ["evidence_unavailable"] * 2
    successor = success["committed_successor"]
    assert successor["revision"] == 2
    assert run_git(repository, "show", f"{successor['commit']}:a.txt") == "from c"
