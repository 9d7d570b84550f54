"""That each mutation applies to the source, and tests of safeguards that another would mask."""

import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import make_url
from sqlalchemy.exc import IntegrityError, OperationalError

from tests.fault_injection.mutations import MUTATIONS, PACKAGE_DIRECTORY
from tests.support.commands import build_admit, build_open
from tests.support.processes import PROJECT_ROOT


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_matches_source_and_names_existing_tests(name):
    mutation = MUTATIONS[name]
    mutated_source = mutation.apply_to((PACKAGE_DIRECTORY / mutation.file).read_text())
    if mutation.file.endswith(".py"):
        compile(mutated_source, mutation.file, "exec")
    for test_id in mutation.test_ids:
        file, function = test_id.partition("[")[0].split("::")
        assert f"def {function}(" in (PROJECT_ROOT / "tests" / file).read_text()


def test_workspace_is_locked_before_any_write(ledger, dialect):
    def lock_from_other_connection():
        if dialect == "postgresql":
            ledger.execute_sql("SELECT 1 FROM workspaces FOR NO KEY UPDATE NOWAIT")
            return
        with closing(sqlite3.connect(make_url(ledger.url).database, timeout=0)) as connection:
            connection.execute("BEGIN IMMEDIATE")

    ledger.send(build_open())
    lock_errors = (OperationalError, sqlite3.OperationalError)
    with ledger.instance.lock_workspaces(["w"]), pytest.raises(lock_errors, match="lock"):
        lock_from_other_connection()
    lock_from_other_connection()


def test_commit_is_synchronous(ledger, dialect):
    query, expected = "PRAGMA synchronous", 2
    if dialect == "postgresql":
        query, expected = "SHOW synchronous_commit", "on"
        ledger.execute_sql(
            f'ALTER DATABASE "{make_url(ledger.url).database}" SET synchronous_commit = off'
        )
        ledger.database.close()
    with ledger.database.begin_write() as (connection, _):
        assert connection.exec_driver_sql(query).scalar() == expected


INSERT_FACT = (
    "facts (workspace, position, subject, stage, id, body)"
    " SELECT workspace, {}, {}, stage, 'other', body FROM facts WHERE position = 3"
)
DUPLICATE_ROWS = {
    "stage": INSERT_FACT.format(4, "subject"),
    "position": INSERT_FACT.format(3, "'b'"),
    "holder": "reservations VALUES ('w', 'b')",
}


@pytest.mark.parametrize("row", DUPLICATE_ROWS)
def test_database_refuses_duplicate_row(ledger, row):
    ledger.send_batch(build_open(), build_admit("a"))
    with pytest.raises(IntegrityError, match=r"(?i)unique"):
        ledger.execute_sql(f"INSERT INTO {DUPLICATE_ROWS[row]}")


def test_facts_are_immutable(ledger):
    ledger.send(build_open())
    for statement in ("UPDATE facts SET id = 'other'", "DELETE FROM facts"):
        with pytest.raises(IntegrityError, match="append-only"):
            ledger.execute_sql(statement)
