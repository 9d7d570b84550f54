"""Schema migration, and the comparison of the live schema with the declared one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import CheckConstraint, Connection, inspect

from settleq.ledger import tables
from settleq.ledger.backends.base import Database, SchemaVersionError
from settleq.ledger.tables import REVISION, metadata
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.errors import SetupError
from settleq.protocol.text import quote_truncated

MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")


def migrate_schema(database: Database) -> bool:
    """Upgrade `database` to `REVISION` in one transaction, and return whether its version changed.

    Raises `SetupError` if its version is newer or unknown, or if it has no version and already has
    a table with the name of one of settleq's.
    """
    with database.begin_migration() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
        current_revision = _create_migration_context(connection).get_current_revision()
        if current_revision is None:
            _validate_table_names_unused(connection)
        else:
            _validate_revision_upgradable(current_revision, config)
        command.upgrade(config, REVISION)
        for revision, checksum in _compute_checksums().items():
            if revision > (current_revision or ""):
                row = {"migration": revision, "checksum": checksum}
                connection.execute(tables.checksums.insert(), row)
        database.grant_privileges(connection)
    return current_revision != REVISION


def validate_schema(database: Database) -> None:
    """Raise `SetupError` if the schema of `database` is older, newer or corrupt."""
    if differences := list_differences(database):
        raise SetupError(
            f"The schema is corrupt: {'; '.join(differences)}. Restore those objects, or restore"
            " the database from a backup."
        )


def list_differences(database: Database) -> list[str]:
    """Describe each difference between the schema of `database` and the declared one.

    Raises `SchemaVersionError` if its version is not `REVISION`.
    """
    expected_triggers = {
        f"{table_name}_refuses_{event}"
        for table_name, events in tables.TRIGGERS.items()
        for event in events
    }
    with database.begin_read() as (connection, _):
        operations = compare_metadata(_create_migration_context(connection), metadata)
        differences = [_describe_difference(operation) for operation in operations]
        if not differences:  # These checks would raise on a table that is not as declared.
            differences += _iter_missing_constraints(connection)
            differences += _iter_changed_migrations(connection)
        missing_triggers = sorted(expected_triggers - database.list_triggers(connection))
    return differences + [f"trigger {name} is missing" for name in missing_triggers]


def is_readable(database: Database) -> bool:
    """Return whether `database` has every declared column, regardless of other differences."""
    with database.begin_read() as (connection, _):
        reflected = inspect(connection).get_multi_columns(filter_names=list(metadata.tables))
    live_columns = {
        (table_name, column["name"])
        for (_, table_name), columns in reflected.items()
        for column in columns
    }
    return all(
        (table_name, column.name) in live_columns
        for table_name, table in metadata.tables.items()
        for column in table.c
    )


def _validate_table_names_unused(connection: Connection) -> None:
    if colliding_names := metadata.tables.keys() & inspect(connection).get_table_names():
        raise SetupError(
            f"The database already has a table named {min(colliding_names)}. Give settleq a"
            " database of its own."
        )


def _validate_revision_upgradable(revision: str, config: Config) -> None:
    if revision > REVISION:
        raise SchemaVersionError(revision)
    scripts = ScriptDirectory.from_config(config).walk_revisions()
    if revision not in {script.revision for script in scripts}:
        raise SetupError(
            f"The schema is at {quote_truncated(revision)}, which is not a known version. Restore"
            f" the table {tables.version_table.name} from a backup."
        )


def _create_migration_context(connection: Connection) -> MigrationContext:
    """Return an Alembic context that ignores the tables and indexes that an operator has added."""

    def should_include_name(name: str | None, kind: str, _: object) -> bool:
        return kind != "table" or name in metadata.tables

    def should_include_object(
        _: object, name: str | None, kind: str, is_reflected: bool, declared: object
    ) -> bool:
        return not (kind == "index" and is_reflected and declared is None)

    options = {
        "version_table": tables.version_table.name,
        "include_name": should_include_name,
        "include_object": should_include_object,
    }
    return MigrationContext.configure(connection, opts=options)


def _describe_difference(operation: Any) -> str:
    """Describe the defect that the Alembic `operation` would repair."""
    if isinstance(operation, list):
        return f"column {operation[0][2]}.{operation[0][3]} has been changed"
    verb, _, kind = operation[0].partition("_")
    kind = "foreign key" if kind == "fk" else kind
    name = f"{operation[2]}.{operation[3].name}" if kind == "column" else operation[-1].name
    return f"{kind} {name} is {'missing' if verb == 'add' else 'unexpected'}"


def _iter_missing_constraints(connection: Connection) -> Iterator[str]:
    """Describe each missing primary key and check constraint, which Alembic does not compare."""
    inspector = inspect(connection)
    for table_name, table in metadata.tables.items():
        live_key = inspector.get_pk_constraint(table_name)["constrained_columns"]
        if live_key != table.primary_key.columns.keys():
            yield f"the primary key of {table_name} is missing"
        live_checks = {
            check["name"]: check["sqltext"].replace('"', "")
            for check in inspector.get_check_constraints(table_name)
        }
        for constraint in table.constraints:
            live_condition = live_checks.get(str(constraint.name))
            if isinstance(constraint, CheckConstraint) and live_condition != str(
                constraint.sqltext
            ):
                yield f"check {constraint.name} is missing"


def _compute_checksums() -> dict[str, str]:
    """Map each migration's revision to the digest of its text, with line endings normalized."""
    return {
        path.name.partition("_")[0]: compute_digest(path.read_text("utf-8").encode())
        for path in (MIGRATIONS_DIRECTORY / "versions").glob("[0-9]*.py")
    }


def _iter_changed_migrations(connection: Connection) -> Iterator[str]:
    rows = connection.execute(tables.checksums.select())
    applied_checksums = {row.migration: row.checksum for row in rows}
    mismatches = applied_checksums.items() ^ _compute_checksums().items()
    for revision in sorted({revision for revision, _ in mismatches}):
        yield f"migration {quote_truncated(revision)} is not the one that was applied"
