"""Migration, and the detection of a schema that differs from the declared one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import inspect

from settleq.ledger import tables
from settleq.ledger.backends.factory import connect_database
from settleq.ledger.schema import list_differences, migrate_schema, validate_schema
from settleq.protocol.errors import SetupError
from tests.support.commands import build_open
from tests.support.ledger import build_queued_admissions, dump_tables


def build_sqlite_edit(object_name, old_sql, new_sql):
    """Return statements that replace `old_sql` in the stored definition of `object_name`."""
    return [
        "PRAGMA writable_schema = ON",
        f"UPDATE sqlite_master SET sql = replace(sql, '{old_sql}', '{new_sql}')"
        f" WHERE name = '{object_name}'",
    ]


def build_trigger_replacement(trigger_name, event):
    return [
        f"CREATE OR REPLACE TRIGGER {trigger_name} BEFORE {event} ON facts"
        " FOR EACH STATEMENT EXECUTE FUNCTION settleq_refuse()"
    ]


ALTERATIONS_BY_DIALECT = {
    "sqlite": {
        "facts_refuses_delete": build_sqlite_edit(
            "facts_refuses_delete", "BEFORE DELETE", "BEFORE INSERT"
        ),
        "check facts_start_at_one": build_sqlite_edit("facts", "position > 0", "position > -9"),
        "key bindings_input": build_sqlite_edit("bindings", "CONSTRAINT bindings_input ", "-- "),
    },
    "postgresql": {
        "bindings_refuses_update": ["ALTER TABLE bindings DISABLE TRIGGER bindings_refuses_update"],
        "facts_refuses_delete": build_trigger_replacement("facts_refuses_delete", "DELETE"),
        "facts_refuses_update": build_trigger_replacement("facts_refuses_update", "UPDATE OF id"),
        "check facts_start_at_one": ["ALTER TABLE facts DROP CONSTRAINT facts_start_at_one"],
        "primary key of heads": ["ALTER TABLE heads DROP CONSTRAINT heads_key"],
        "key bindings_input": ["ALTER TABLE bindings DROP CONSTRAINT bindings_input"],
        "facts.body has been changed": ["ALTER TABLE facts ALTER body DROP NOT NULL"],
    },
}
"""Each expected error fragment, and the statements that cause it."""


def reflect_schema(connection):
    """Return the live schema, with the collations and index conditions that Alembic ignores."""
    inspector = inspect(connection)
    getters = (
        inspector.get_columns,
        inspector.get_indexes,
        inspector.get_foreign_keys,
        inspector.get_check_constraints,
    )

    def format_value(value):
        if isinstance(value, dict):
            return str({key: format_value(item) for key, item in value.items()})
        return str(value)

    return {
        table_name: [sorted(map(format_value, getter(table_name))) for getter in getters]
        for table_name in tables.metadata.tables
    }


def test_migrations_build_the_declared_schema(ledger):
    assert list_differences(ledger.database) == []
    with ledger.database.begin_migration() as connection:
        migrated_schema = reflect_schema(connection)
        tables.metadata.drop_all(connection)
        tables.metadata.create_all(connection)
        assert reflect_schema(connection) == migrated_schema


def test_migrate_changes_nothing_when_schema_is_current(ledger):
    ledger.send_batch(*build_queued_admissions("ab"))
    initial_rows = dump_tables(ledger)
    assert migrate_schema(ledger.database) is False
    assert dump_tables(ledger) == initial_rows


def test_migrate_applies_once_when_run_concurrently(database_url):
    def connect_and_migrate(url):
        with closing(connect_database(url)) as database:
            return migrate_schema(database)

    with ThreadPoolExecutor() as executor:
        assert sorted(executor.map(connect_and_migrate, [database_url] * 3)) == [False, False, True]


def test_schema_is_refused_when_database_is_empty_or_has_colliding_table(database_url):
    with closing(connect_database(database_url)) as database:
        with pytest.raises(SetupError, match="settleq migrate"):
            validate_schema(database)
        with database.begin_migration() as connection:
            connection.exec_driver_sql("CREATE TABLE facts (unrelated text)")
        with pytest.raises(SetupError, match="already has a table named facts"):
            migrate_schema(database)


@pytest.mark.parametrize(("version", "message"), [("9999", "newer"), ("0000", "schema is at")])
def test_schema_is_refused_everywhere_when_version_differs(ledger, version, message):
    ledger.execute_sql("UPDATE settleq_version SET version_num = :version", version=version)
    for action in (validate_schema, migrate_schema, lambda _: ledger.send(build_open())):
        with pytest.raises(SetupError, match=message):
            action(ledger.database)
    assert ledger.execute_sql("SELECT * FROM dead_letters") == []


def test_validate_schema_names_missing_objects_and_allows_added_ones(ledger, dialect):
    ledger.execute_sql("CREATE INDEX operator_index ON facts (id)")
    ledger.execute_sql("CREATE TABLE operator_notes (note text)")
    validate_schema(ledger.database)
    on_table = " ON facts" if dialect == "postgresql" else ""
    for statement, object_name in [
        (f"DROP TRIGGER facts_refuses_update{on_table}", "facts_refuses_update"),
        ("DROP INDEX facts_once_per_stage", "facts_once_per_stage"),
        ("ALTER TABLE heads DROP COLUMN tree_id", "tree_id"),
        ("DROP TABLE reservations", "reservations"),
    ]:
        ledger.execute_sql(statement)
        with pytest.raises(SetupError, match=f"{object_name} is missing"):
            validate_schema(ledger.database)


@pytest.mark.filterwarnings("ignore:.*SQL-parsed foreign key")
def test_validate_schema_names_altered_objects(ledger, dialect):
    alterations = {
        "migration '0001'": ["UPDATE checksums SET checksum = 'x'"],
        **ALTERATIONS_BY_DIALECT[dialect],
        "index facts_once_per_stage": [
            "DROP INDEX facts_once_per_stage",
            "CREATE INDEX facts_once_per_stage ON facts (workspace, subject, stage)",
        ],
        "column heads.note is unexpected": ["ALTER TABLE heads ADD COLUMN note text"],
    }
    for expected_fragment, statements in alterations.items():
        assert expected_fragment not in str(list_differences(ledger.database))
        for statement in statements:
            ledger.execute_sql(statement)
        ledger.database.close()  # SQLite reads an edited schema only when it connects.
        with pytest.raises(SetupError, match=expected_fragment):
            validate_schema(ledger.database)


@pytest.mark.parametrize(
    "url", ["", "sqlite://", "mysql://me:hunter2@db", "postgresql://me:hunter2@db:x"]
)
def test_connect_database_rejects_invalid_url_without_quoting_it(url):
    with pytest.raises(SetupError) as error_info:
        connect_database(url)
    assert "hunter2" not in str(error_info.value)


def test_connect_database_does_not_import_psycopg_when_url_is_sqlite(tmp_path):
    source = (
        "import sys; from settleq.ledger.backends.factory import connect_database;"
        " connect_database('sqlite:///ledger.db'); assert 'psycopg' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True)
