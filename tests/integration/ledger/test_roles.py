"""The PostgreSQL roles of compose/roles.sql."""

import hmac
import os
import re
import subprocess
from base64 import b64decode
from contextlib import closing
from hashlib import pbkdf2_hmac
from pathlib import Path

import psycopg
import pytest

from tests.support.commands import (
    build_admit,
    build_open,
    build_settle,
    build_upload,
    build_uploaded_admission,
)
from tests.support.ledger import (
    LedgerHarness,
    build_settlement,
    make_artifact_key,
    use_artifact_keys,
)
from tests.support.rq_jobs import enqueue_commands, wait_for_reply, wait_for_statuses
from tests.support.waiting import wait_until

ROLES_SCRIPT = Path(__file__).parents[3] / "compose" / "roles.sql"
ROLES = ("admin", "worker", "auditor")
PASSWORDS = {f"SETTLEQ_{role.upper()}_PASSWORD": f"it's \\ the {role}" for role in ROLES}
OLD_KEY, NEW_KEY = make_artifact_key("old"), make_artifact_key("new")

IMMUTABLE_COLUMNS = {"facts": "body", "artifacts": "digest", "bindings": "input_id", "store": "id"}
FORBIDDEN_TO_ALL = [
    statement
    for table, column in IMMUTABLE_COLUMNS.items()
    for statement in (
        f"UPDATE {table} SET {column} = {column}",
        f"DELETE FROM {table}",
        f"TRUNCATE {table} CASCADE",
    )
]
FORBIDDEN_TO_WORKER = [
    *FORBIDDEN_TO_ALL,
    "UPDATE artifacts SET body = NULL",
    "UPDATE dead_letters SET body = ''",
    "DELETE FROM dead_letters",
    "UPDATE chunks SET body = ''",
    "TRUNCATE chunks CASCADE",
    "UPDATE chunk_bindings SET digest = ''",
    "DELETE FROM chunk_bindings",
    "DELETE FROM workspaces",
    "DELETE FROM artifact_keys",
    "UPDATE checksums SET checksum = ''",
    "UPDATE settleq_version SET version_num = '9'",
    "DROP TRIGGER facts_refuses_update ON facts",
    "SET session_replication_role = replica",
    "CREATE TABLE extra (note text)",
]
FORBIDDEN_TO_AUDITOR = [
    *FORBIDDEN_TO_WORKER,
    "INSERT INTO facts SELECT * FROM facts",
    "DELETE FROM heads",
    "DELETE FROM chunks",
]


def run_roles_script(postgres, passwords, user="postgres"):
    command = [postgres.find_tool("psql"), "-X", "-f", ROLES_SCRIPT, postgres.build_url(user=user)]
    return subprocess.run(command, env=os.environ | passwords, capture_output=True, text=True)


def has_password(postgres, role, password):
    """Check `password` against the SCRAM verifier of `role`, since the server trusts everyone."""
    query = f"SELECT rolpassword FROM pg_authid WHERE rolname = 'settleq_{role}'"
    (verifier,) = postgres.execute_sql(query).fetchone()
    _, iteration_count, salt, _, server_key = re.split("[$:]", verifier)
    salted = pbkdf2_hmac("sha256", password.encode(), b64decode(salt), int(iteration_count))
    return hmac.digest(salted, b"Server Key", "sha256") == b64decode(server_key)


@pytest.fixture
def server(postgres):
    """The shared server, from which the test's database and roles are dropped afterwards."""
    yield postgres
    postgres.execute_sql("DROP DATABASE IF EXISTS settleq (FORCE)")
    postgres.execute_sql(
        "DROP ROLE IF EXISTS settleq_admin, settleq_worker, settleq_auditor, creator"
    )


@pytest.fixture
def role_urls(server):
    """The database URL of each role, as created by a user who is not a superuser."""
    server.execute_sql("CREATE ROLE creator LOGIN CREATEROLE CREATEDB")
    completed = run_roles_script(server, PASSWORDS, "creator")
    assert (completed.returncode, completed.stderr) == (0, "")
    return {role: server.build_url("settleq", f"settleq_{role}") for role in ROLES}


@pytest.fixture
def ledger(role_urls):
    with closing(LedgerHarness(role_urls["admin"])) as harness:
        yield harness


@pytest.mark.parametrize("attributes", ["SUPERUSER", "CREATEROLE", "CREATEROLE NOINHERIT"])
def test_roles_script_resumes_after_failure_and_changes_passwords(server, attributes):
    server.execute_sql(f"CREATE ROLE creator LOGIN {attributes}")
    first_run = run_roles_script(server, dict.fromkeys(PASSWORDS, "old"), "creator")
    assert ("permission denied to create database" in first_run.stderr) == (
        attributes != "SUPERUSER"
    )
    server.execute_sql("ALTER ROLE creator CREATEDB")
    assert run_roles_script(server, dict.fromkeys(PASSWORDS, "old"), "creator").returncode == 0
    admin_url = server.build_url("settleq", "settleq_admin")
    with psycopg.connect(admin_url) as connection:
        connection.execute("CREATE TABLE kept ()")

    rerun = run_roles_script(server, PASSWORDS, "creator")
    assert rerun.returncode == 0, rerun.stderr
    for role, password in zip(ROLES, PASSWORDS.values(), strict=True):
        assert has_password(server, role, password)
    with psycopg.connect(admin_url) as connection:
        connection.execute("SELECT FROM kept")
        query = "SELECT has_database_privilege('public', 'settleq', 'CONNECT')"
        assert connection.execute(query).fetchone() == (False,)


def test_roles_script_changes_nothing_when_password_is_missing_or_database_is_foreign(server):
    server.execute_sql("CREATE DATABASE settleq")
    for passwords, message in [
        (PASSWORDS | {"SETTLEQ_WORKER_PASSWORD": ""}, "Set SETTLEQ_ADMIN_PASSWORD"),
        (PASSWORDS, "owned by postgres, expected settleq_admin"),
    ]:
        failed = run_roles_script(server, passwords)
        assert failed.returncode != 0
        assert message in failed.stderr
    assert server.execute_sql("SELECT to_regrole('settleq_admin')").fetchone() == (None,)


def test_roles_can_do_their_work_but_cannot_rewrite_history(role_urls, deployment, ledger):
    def build_environment(role, artifact_keys=OLD_KEY):
        return {"SETTLEQ_DATABASE_URL": role_urls[role], "SETTLEQ_ARTIFACT_KEYS": artifact_keys}

    def run_as(role, *arguments, artifact_keys=OLD_KEY, expected_status=0):
        completed = deployment.run_cli(*arguments, env=build_environment(role, artifact_keys))
        output = completed.stdout + completed.stderr
        assert completed.returncode == expected_status, output
        return output

    def send_commands(*commands):
        job_ids = enqueue_commands(deployment.redis, *commands)
        return [wait_for_reply(deployment.redis, job_id) for job_id in job_ids]

    use_artifact_keys(ledger, OLD_KEY)
    deployment.start_worker(env=build_environment("worker"))
    for _ in range(2):  # The first inserts a dead letter, and the second updates it.
        assert send_commands(build_admit("x", "later"))[0]["code"] == "unknown_workspace"
    _, admitted, *_ = send_commands(build_open(), *map(build_admit, "abc"), build_open("later"))
    assert send_commands(build_settle("a", admitted))[0]["status"] == "settled"
    ledger.execute_sql("DELETE FROM lines")
    assert "1 workspace needed" in run_as("worker", "rebuild")
    run_as("worker", "dlq", "replay", ledger.list_dead_letters()[0].id)
    assert ledger.list_dead_letters() == []
    for operation_id in "bc":
        assert send_commands(build_settlement(ledger, operation_id))[0]["status"] == "settled"
    assert "rewrite facts" not in run_as("worker", "doctor")

    assert "administrator" in run_as("worker", "erase", "w", "a", expected_status=2)
    run_as("admin", "erase", "w", "a")
    run_as("admin", "reseal", artifact_keys=f"{NEW_KEY},{OLD_KEY}")
    assert run_as("auditor", "verify", artifact_keys=NEW_KEY).endswith("all sound.\n")

    for role, statements, expected_error in [
        ("admin", FORBIDDEN_TO_ALL, psycopg.errors.RestrictViolation),
        ("worker", FORBIDDEN_TO_WORKER, psycopg.errors.InsufficientPrivilege),
        ("auditor", FORBIDDEN_TO_AUDITOR, psycopg.errors.InsufficientPrivilege),
    ]:
        with psycopg.connect(role_urls[role], autocommit=True) as connection:
            for statement in statements:
                with pytest.raises(expected_error):
                    connection.execute(statement)


def test_worker_role_deletes_expired_chunks_but_not_admitted_ones(role_urls, deployment, ledger):
    ledger.send_batch(build_open(), build_upload("abandoned", b"abandoned"))
    ledger.execute_sql("UPDATE uploads SET expires_at = 0")
    deployment.start_worker(env={"SETTLEQ_DATABASE_URL": role_urls["worker"]})
    wait_until(lambda: not ledger.execute_sql("SELECT * FROM uploads"))
    assert ledger.execute_sql("SELECT * FROM chunks") == []

    job_ids = enqueue_commands(deployment.redis, *build_uploaded_admission("a", b"1", b"2"))
    assert wait_for_statuses(deployment.redis, job_ids) == ["uploaded", "uploaded", "admitted"]
    replace_bodies = (
        "WITH deleted AS (DELETE FROM chunks RETURNING *)"
        " INSERT INTO chunks SELECT workspace, operation, digest, size, key_id, '' FROM deleted"
    )
    with psycopg.connect(role_urls["worker"], autocommit=True) as connection:
        for statement in ("DELETE FROM chunks", replace_bodies):
            with pytest.raises(psycopg.IntegrityError, match="chunk_bindings_chunk"):
                connection.execute(statement)
