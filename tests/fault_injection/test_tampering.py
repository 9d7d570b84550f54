"""Update, delete and insert a row in each table with the triggers disabled.

`verify` must report each modification, and other workspaces must keep working.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
from sqlalchemy.exc import IntegrityError

from settleq.ledger import tables
from settleq.ledger.chunk_deletion import sweep_uploads
from settleq.ledger.dead_letters import load_bodies
from settleq.ledger.key_rotation import register_artifact_key
from settleq.ledger.schema import validate_schema
from settleq.protocol.errors import CorruptError, SetupError
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_open,
    build_transition,
    build_upload,
    build_uploaded_admission,
)
from tests.support.ledger import (
    LedgerHarness,
    build_queued_admissions,
    build_settlement,
    dump_tables,
    make_artifact_key,
    send_and_summarize,
    use_artifact_keys,
)

ALL_ROWS = "true"
IN_WORKSPACE = "workspace = 'w'"


class TamperingCase(NamedTuple):
    statement: str
    expected_location: str
    """The workspace and the part of every finding."""
    expected_problem: str
    """A substring of the first finding's problem."""
    assert_effect: Callable[[LedgerHarness], None] | None = None
    """An assertion on the behaviour of the modified ledger."""


def assert_workspace_rejects_commands(ledger):
    summaries = send_and_summarize(ledger, build_admit("z"), build_cancel("c"), build_get())
    assert summaries == ["rejected corrupt"] * 3


def assert_waiter_is_refused(ledger):
    ledger.send(build_settlement(ledger, "b"))
    summaries = send_and_summarize(ledger, build_get("c"), build_get("d"))
    assert summaries == ["refused evidence_unavailable", "admitted"]


def assert_waiter_is_not_granted(ledger):
    summaries = send_and_summarize(ledger, build_settlement(ledger, "b"), build_get("c"))
    assert summaries == ["rejected corrupt", "waiting"]


def assert_dead_letter_is_unreadable(ledger):
    with pytest.raises(CorruptError):
        load_bodies(ledger.database, [dead_letter.id for dead_letter in ledger.list_dead_letters()])


def assert_schema_is_invalid(ledger):
    with pytest.raises(SetupError):
        validate_schema(ledger.database)


def expect_rejection(command):
    def assert_rejected(ledger):
        assert send_and_summarize(ledger, command) == ["rejected corrupt"]

    return assert_rejected


def expect_unavailable(operation_id, part):
    def assert_unavailable(ledger):
        assert ledger.send(build_get(operation_id, input=True))["unavailable"] == [part]

    return assert_unavailable


def list_column_names(table_name):
    return tables.metadata.tables[table_name].c.keys()


def build_condition(column_name, value):
    return f"{IN_WORKSPACE} AND {column_name} = {value!r}"


def build_update(table_name, assignment, condition=IN_WORKSPACE):
    return f"UPDATE {table_name} SET {assignment} WHERE {condition}"


def build_delete(table_name, condition=IN_WORKSPACE):
    return f"DELETE FROM {table_name} WHERE {condition}"


def build_insert(table_name, condition=IN_WORKSPACE, **overrides):
    """Build a statement that copies the rows matching `condition`, with SQL `overrides`."""
    values = ", ".join(overrides.get(column, column) for column in list_column_names(table_name))
    return f"INSERT INTO {table_name} SELECT {values} FROM {table_name} WHERE {condition}"


def build_projection_case(table_name, statement, assert_effect=assert_workspace_rejects_commands):
    return TamperingCase(statement, "w projections", table_name, assert_effect)


def build_orphan_projection_case(table_name):
    return TamperingCase(
        build_insert(table_name, workspace="'unopened'"),
        "unopened projections",
        table_name,
        expect_rejection(build_open("unopened")),
    )


CASES = [
    TamperingCase(build_update("store", "id = 'other'", ALL_ROWS), "* store", "does not match"),
    TamperingCase(
        build_delete("store", ALL_ROWS), "* store", "missing", expect_rejection(build_open("new"))
    ),
    TamperingCase(
        build_update("checksums", "checksum = 'x'", ALL_ROWS),
        "* schema",
        "0001",
        assert_schema_is_invalid,
    ),
    TamperingCase(
        build_delete("checksums", ALL_ROWS), "* schema", "0001", assert_schema_is_invalid
    ),
    TamperingCase(
        build_insert("checksums", ALL_ROWS, migration="migration || 'x'"),
        "* schema",
        "0001x",
        assert_schema_is_invalid,
    ),
    TamperingCase(
        build_update("artifact_keys", "id = 'other'", ALL_ROWS), "* keys", "not in artifact_keys"
    ),
    TamperingCase(build_delete("artifact_keys", ALL_ROWS), "* keys", "not in artifact_keys"),
    TamperingCase(
        build_update("workspaces", "position = 99"),
        "w facts",
        "99 were recorded",
        assert_workspace_rejects_commands,
    ),
    TamperingCase(
        build_insert("workspaces", workspace="'unopened'"),
        "unopened facts",
        "were recorded",
        expect_rejection(build_open("unopened")),
    ),
    TamperingCase(
        build_update("facts", "stage = 'x'", build_condition("position", 3)),
        "w facts",
        "position 3",
    ),
    TamperingCase(
        build_update("facts", "thread = 'w/x'", build_condition("position", 3)),
        "w facts",
        "position 3",
    ),
    TamperingCase(
        build_update("facts", "id = 'x'", build_condition("position", 2)),
        "w facts",
        "position 2",
        expect_rejection(build_admit("z", episode="e")),
    ),
    TamperingCase(
        build_delete("facts", build_condition("subject", "b")),
        "w facts",
        "missing",
        assert_workspace_rejects_commands,
    ),
    TamperingCase(
        build_insert("facts", build_condition("position", 3), position="99", subject="'z'"),
        "w facts",
        "columns",
        assert_workspace_rejects_commands,
    ),
    TamperingCase(
        build_insert("facts", build_condition("position", 1), workspace="'unopened'"),
        "unopened facts",
        "position 1",
        expect_rejection(build_admit("z", "unopened")),
    ),
    TamperingCase(
        build_update("artifacts", "body = substr(body, 2)", build_condition("id", "a/result")),
        "w evidence",
        "a/result",
        expect_unavailable("a", "result"),
    ),
    TamperingCase(
        build_update("artifacts", "key_id = NULL", build_condition("id", "b/input")),
        "w evidence",
        "b/input",
        expect_unavailable("b", "input"),
    ),
    TamperingCase(
        build_update("artifacts", "key_id = 'x'", build_condition("id", "b/input")),
        "* keys",
        "artifacts uses",
        expect_unavailable("b", "input"),
    ),
    TamperingCase(
        build_delete("artifacts", build_condition("id", "c/input")),
        "w evidence",
        "c/input",
        assert_waiter_is_refused,
    ),
    TamperingCase(
        build_insert("artifacts", build_condition("id", "a/input"), id="'z/input'"),
        "w evidence",
        "no fact refers to",
    ),
    TamperingCase(
        build_update("bindings", "admitted_at = 1", build_condition("operation", "b")),
        "w evidence",
        "binding of b",
        expect_unavailable("b", "binding"),
    ),
    TamperingCase(
        build_delete("bindings", build_condition("operation", "b")),
        "w evidence",
        "binding of b",
        expect_unavailable("b", "binding"),
    ),
    TamperingCase(
        build_insert("bindings", build_condition("operation", "b"), operation="'c'"),
        "w evidence",
        "no fact refers to",
        assert_waiter_is_not_granted,
    ),
    build_projection_case("heads", build_update("heads", "epoch = 2")),
    build_projection_case("heads", build_update("heads", "event = 'x'")),
    build_orphan_projection_case("heads"),
    build_orphan_projection_case("reservations"),
    build_projection_case("reservations", build_update("reservations", "operation = 'c'")),
    build_projection_case("lines", build_update("lines", "episode = 'e'"), assert_effect=None),
    build_projection_case(
        "lines",
        build_insert("lines", build_condition("operation", "c"), operation="'unknown'"),
        assert_effect=None,
    ),
    build_orphan_projection_case("lines"),
    TamperingCase(
        build_update("dead_letters", "body = substr(body, 2)"),
        "w dead letters",
        "altered",
        assert_dead_letter_is_unreadable,
    ),
    TamperingCase(
        build_update("dead_letters", "digest = 'x'"),
        "w dead letters",
        "altered",
        assert_dead_letter_is_unreadable,
    ),
    TamperingCase(build_update("dead_letters", "replayable = false"), "w dead letters", "altered"),
    TamperingCase(
        build_insert("dead_letters", id="'x'"),
        "w dead letters",
        "altered",
        assert_dead_letter_is_unreadable,
    ),
    *(
        TamperingCase(statement, "w evidence", "of e is missing or altered")
        for statement in (
            build_update("chunks", "body = substr(body, 2)", build_condition("operation", "e")),
            build_delete("chunks", build_condition("operation", "e")),
            build_update("chunk_bindings", "digest = 'x'"),
            build_delete("chunk_bindings"),
        )
    ),
    TamperingCase(build_insert("chunk_bindings", digest="'x'"), "w evidence", "no fact refers to"),
    *(
        TamperingCase(statement, "w evidence", "neither a binding nor an expiry time")
        for statement in (
            build_insert("chunks", build_condition("operation", "e"), operation="'x'"),
            build_update("uploads", "operation = 'x'", build_condition("operation", "f")),
            build_delete("uploads"),
        )
    ),
]
COVERED_BY_OTHER_TESTS = {
    # In tests/integration/ledger/test_corruption.py.
    *(("DELETE", table_name) for table_name in ("heads", "reservations", "lines", "workspaces")),
    # In this module.
    ("INSERT", "store"),
    ("INSERT", "artifact_keys"),
    ("DELETE", "dead_letters"),
    ("INSERT", "uploads"),
}


@pytest.fixture
def populated_ledger(ledger):
    """An encrypted ledger with the workspaces `w` and `other`.

    In `w`, `a` is settled, `b` is admitted, and `c`, `d` and `e` are waiting. `e` has a chunk, and
    so has `f`, which is not requested. It also has an episode and a dead letter.
    """
    use_artifact_keys(ledger, make_artifact_key("key"))
    register_artifact_key(ledger.database)
    ledger.send_batch(
        build_open(),
        build_transition("open"),
        *build_queued_admissions("abcd"),
        *build_uploaded_admission("e", b"bound"),
        build_upload("f", b"unbound"),
        *build_queued_admissions("a", "other"),
    )
    ledger.send_batch(build_settlement(ledger, "a"), build_admit("a", actor="other"))
    return ledger


def restore_tables(ledger, snapshot):
    """Restore the tables that differ from `snapshot`. This is faster than a new database."""
    for table_name, current_rows in dump_tables(ledger).items():
        if current_rows == snapshot[table_name]:
            continue
        if current_rows:
            ledger.execute_unchecked_sql(f"DELETE FROM {table_name}")
        columns = list_column_names(table_name)
        placeholders, parameters = [], {}
        for index, row in enumerate(snapshot[table_name]):
            parameter_names = [f"{column}_{index}" for column in columns]
            placeholders.append(f"(:{', :'.join(parameter_names)})")
            parameters.update(zip(parameter_names, row, strict=True))
        statement = f"INSERT INTO {table_name} VALUES {', '.join(placeholders)}"
        ledger.execute_unchecked_sql(statement, **parameters)


def test_cases_cover_update_delete_and_insert_on_every_table():
    covered = set(COVERED_BY_OTHER_TESTS)
    for case in CASES:
        verb, *words = case.statement.split()
        table_name = words[0] if verb == "UPDATE" else words[1]
        covered.add((verb, table_name))
    verbs = "UPDATE", "DELETE", "INSERT"
    assert covered == {(verb, table) for verb in verbs for table in tables.metadata.tables}


def test_verify_reports_tampering_and_other_workspace_keeps_working(populated_ledger, subtests):
    ledger = populated_ledger
    snapshot = dump_tables(ledger)
    for case in CASES:
        with subtests.test(case.statement):
            ledger.execute_unchecked_sql(case.statement)
            findings = ledger.verify()
            locations = {f"{finding.workspace} {finding.part}" for finding in findings}
            assert locations == {case.expected_location}
            assert case.expected_problem in findings[0].problem
            if case.assert_effect:
                case.assert_effect(ledger)
            other_commands = build_admit("b", "other"), build_settlement(ledger, "a", "other")
            assert send_and_summarize(ledger, *other_commands) == ["waiting", "settled"]
        restore_tables(ledger, snapshot)
    assert ledger.verify() == []


def test_store_table_refuses_second_row(ledger):
    with pytest.raises(IntegrityError):
        ledger.execute_unchecked_sql("INSERT INTO store VALUES (2, 'other')")


def test_verify_and_key_registration_fail_when_fingerprint_is_altered(populated_ledger):
    """An altered fingerprint is indistinguishable from a wrong key."""
    ledger = populated_ledger
    ledger.execute_unchecked_sql("UPDATE artifact_keys SET fingerprint = 'x'")
    for action in (ledger.verify, lambda: register_artifact_key(ledger.database)):
        with pytest.raises(SetupError, match="artifact key key does not match"):
            action()


def test_inserted_key_is_reported_as_missing_and_not_as_corruption(populated_ledger):
    """An unused key is valid, because a worker registers its key before it encrypts a body."""
    ledger = populated_ledger
    ledger.execute_unchecked_sql("INSERT INTO artifact_keys VALUES ('added', 'x')")
    assert register_artifact_key(ledger.database) == ["added"]
    assert ledger.verify() == []


def test_deleted_dead_letter_is_not_corruption_and_changes_no_outcome(populated_ledger):
    """`erase` also deletes dead letters, and no fact refers to one."""
    ledger = populated_ledger
    ledger.execute_unchecked_sql("DELETE FROM dead_letters")
    assert ledger.verify() == []
    assert send_and_summarize(ledger, build_admit("a", actor="other")) == ["rejected conflict"]


def test_inserted_upload_is_not_corruption_and_is_swept(populated_ledger):
    """An upload with no chunks is valid, because only a later sweep may find that it has none."""
    ledger = populated_ledger
    ledger.execute_unchecked_sql("INSERT INTO uploads VALUES ('unopened', 'x', 0)")
    assert ledger.verify() == []
    assert [sweep_uploads(ledger.database) for _ in range(2)] == [True, False]


def test_verify_reports_dropped_trigger_and_other_corruption(populated_ledger, dialect):
    ledger = populated_ledger
    table_clause = " ON facts" if dialect == "postgresql" else ""
    ledger.execute_sql(f"DROP TRIGGER facts_refuses_update{table_clause}")
    ledger.execute_sql(build_update("facts", "id = 'x'", build_condition("position", 3)))
    trigger_finding, fact_finding = ledger.verify()
    assert trigger_finding.problem == "trigger facts_refuses_update is missing"
    assert fact_finding.part == "facts"


def test_verify_reports_dropped_table(populated_ledger):
    ledger = populated_ledger
    ledger.execute_sql("DROP TABLE heads")
    assert [finding.problem for finding in ledger.verify()] == ["table heads is missing"]
