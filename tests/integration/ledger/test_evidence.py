"""The storage, immutability and verification of artifacts and bindings."""

import hashlib
import json

import pytest
from sqlalchemy.exc import IntegrityError

from settleq.ledger.audit import verify
from settleq.ledger.audit.replay import iter_workspace_pages
from tests.support.commands import build_admit, build_get, build_open
from tests.support.ledger import build_queued_admissions, build_settlement, dump_tables

INSERT_ORPHAN_ARTIFACT = "INSERT INTO artifacts VALUES ('w', 'orphan', 'x', NULL, NULL)"


@pytest.fixture(autouse=True)
def _populate_ledger(ledger):
    """Record three operations: `a` is settled, `b` is admitted and `c` is waiting."""
    ledger.send_batch(*build_queued_admissions("abc"))
    ledger.send(build_settlement(ledger, "a", result="the result"))


def test_content_is_stored_only_in_artifacts_and_bound_to_its_admission(ledger):
    artifacts = {row.id: row for row in ledger.execute_sql("SELECT * FROM artifacts")}
    input_artifact_ids = {
        f"{operation_id}/{part}" for operation_id in "abc" for part in ("input", "preview")
    }
    assert artifacts.keys() == input_artifact_ids | {"a/result"}
    assert all(hashlib.sha256(row.body).hexdigest() == row.digest for row in artifacts.values())
    assert json.loads(artifacts["a/input"].body) == build_admit("a")
    fact_bodies = b"".join(row.body for row in ledger.execute_sql("SELECT body FROM facts"))
    assert b"from a" not in fact_bodies
    assert b"the result" not in fact_bodies

    bindings = ledger.execute_sql("SELECT * FROM bindings ORDER BY position")
    grants = [
        (entry["operation"], entry["position"])
        for entry in ledger.list_log_entries()
        if entry["type"] == "admitted"
    ]
    assert [(row.operation, row.position) for row in bindings] == grants == [("a", 3), ("b", 7)]
    for row in bindings:
        assert row.input_digest == artifacts[f"{row.operation}/input"].digest
        assert row.preview_digest == artifacts[f"{row.operation}/preview"].digest


def test_database_refuses_statements_that_rewrite_history(ledger, dialect):
    snapshot = dump_tables(ledger)
    protected_tables = ("store", "workspaces", "facts", "artifacts", "bindings")
    insert_binding = (
        "INSERT INTO bindings SELECT workspace, 'z', {}, input_id, {}, preview_id, {}, admitted_at"
        " FROM bindings WHERE operation = 'a'"
    )
    for statement in [
        *(f"DELETE FROM {table}" for table in protected_tables),
        *(f"TRUNCATE {table} CASCADE" for table in protected_tables if dialect == "postgresql"),
        "UPDATE store SET id = 'x'",
        "UPDATE facts SET body = body",
        "UPDATE artifacts SET digest = 'x' WHERE id = 'a/result'",
        "UPDATE bindings SET admitted_at = 0",
        "INSERT INTO store VALUES (2, 'x')",
        "INSERT INTO reservations VALUES ('w', 'c')",
        "INSERT INTO facts SELECT workspace, 9, subject, stage, NULL, id, body FROM facts LIMIT 1",
        "INSERT INTO facts SELECT workspace, position, 'z', '', NULL, id, body FROM facts LIMIT 1",
        insert_binding.format(99, "input_digest", "preview_digest"),
        insert_binding.format("position", "'x'", "preview_digest"),
        insert_binding.format("position", "input_digest", "'x'"),
    ]:
        with pytest.raises(IntegrityError):
            ledger.execute_sql(statement)
    assert dump_tables(ledger) == snapshot


def test_get_reports_body_as_unavailable_when_missing_or_altered(ledger):
    ledger.execute_sql("UPDATE artifacts SET body = NULL WHERE id = 'a/input'")
    ledger.execute_sql("UPDATE artifacts SET body = :body WHERE id = 'a/result'", body=b'"forged"')
    reply = ledger.send(build_get("a", input=True))
    assert (reply["status"], reply["result"], reply.get("input")) == ("settled", None, None)
    assert sorted(reply["unavailable"]) == ["input", "result"]


def test_verify_reports_each_kind_of_corrupt_evidence(ledger):
    assert ledger.verify() == []
    for statement, expected_problem in [
        (INSERT_ORPHAN_ARTIFACT, "no fact refers to"),
        ("UPDATE artifacts SET body = NULL WHERE id = 'a/result'", "a/result"),
        ("DELETE FROM artifacts WHERE id = 'c/input'", "c/input"),
        ("UPDATE bindings SET admitted_at = 0 WHERE operation = 'a'", "binding of a"),
        ("DELETE FROM bindings WHERE operation = 'b'", "binding of b"),
    ]:
        ledger.execute_unchecked_sql(statement)
        parts = [finding.part for finding in ledger.verify() if expected_problem in finding.problem]
        assert parts == ["evidence"]


def test_verify_reports_orphan_row_when_workspace_was_never_opened(ledger):
    ledger.execute_sql("INSERT INTO artifacts VALUES ('unopened', 'a/input', 'x', NULL, NULL)")
    assert [(finding.workspace, finding.problem) for finding in ledger.verify()] == [
        ("unopened", "artifacts has 1 row(s) that no fact refers to")
    ]


@pytest.mark.parametrize("orphan_count", [0, 1])
def test_verify_counts_orphan_rows_exactly_when_commands_run_concurrently(
    ledger, monkeypatch, orphan_count
):
    def send_commands_and_iter_pages(database):
        ledger.send_batch(build_open("new"), build_admit("late", "new"), build_admit("late"))
        return iter_workspace_pages(database)

    if orphan_count:
        ledger.execute_sql(INSERT_ORPHAN_ARTIFACT)
    monkeypatch.setattr(verify, "iter_workspace_pages", send_commands_and_iter_pages)
    assert len(ledger.verify()) == orphan_count
