"""The PostgreSQL backend: many writers on many hosts, each locking the workspaces it changes."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, override

from psycopg.errors import (
    InvalidSqlStatementName,
    LockNotAvailable,
    ReadOnlySqlTransaction,
    UndefinedTable,
)
from sqlalchemy import (
    URL,
    ClauseElement,
    Connection,
    Table,
    create_engine,
    event,
    func,
    make_url,
    select,
)
from sqlalchemy.dialects import postgresql

from settleq.ledger import tables
from settleq.ledger.backends.base import (
    NO_VALUES,
    BoundStatement,
    Database,
    DatabaseTimeouts,
    ParameterValues,
    RowChanges,
    SchemaVersionError,
    Statement,
    TransactionStart,
    bind_keys,
    get_driver_error,
    validate_schema_version,
)
from settleq.ledger.backends.postgres_bulk import build_bulk_write, build_json_table
from settleq.ledger.backends.postgres_pipeline import Pipeline, PositionalStatement
from settleq.ledger.queries import KeysTable
from settleq.protocol.diagnostics import Diagnostic
from settleq.protocol.errors import UnavailableError
from settleq.protocol.values import TimestampMicros, WorkspaceId

_DEFAULT_CONNECTION_OPTIONS = frozendict(
    application_name="settleq",
    client_encoding="utf8",
    connect_timeout="5",
    keepalives_idle="5",
    keepalives_interval="2",
    tcp_user_timeout="10000",
)
# Every query is a few index lookups. A plan that was made while a table was nearly empty is cached
# and would always scan it, so every other kind of plan is disabled.
_PLANNER_SETTINGS = frozendict(
    enable_seqscan="off",
    enable_bitmapscan="off",
    enable_hashjoin="off",
    enable_mergejoin="off",
    enable_material="off",
    jit="off",
    plan_cache_mode="force_generic_plan",
)
_BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
_BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY"
_SELECT_TIME = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
# The server's own timeout misses a worker that froze while it sent a statement or read its rows.
_TERMINATE_FROZEN_SESSIONS = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    " WHERE datname = current_database() AND usename = current_user"
    " AND application_name = current_setting('application_name')"
    " AND backend_xid IS NOT NULL AND wait_event IN ('ClientRead', 'ClientWrite')"
    " AND state_change < now() - make_interval(secs => %s)"
)
# psycopg logs a failed pipeline, whose error is also raised and reported.
logging.getLogger("psycopg").setLevel(logging.ERROR)

_WRITE_GRANTS_BY_ROLE: frozendict[str, dict[str, str]] = frozendict(
    settleq_worker={
        "INSERT": (
            "facts, artifacts, bindings, chunk_bindings, artifact_keys, workspaces, dead_letters"
        ),
        "INSERT, UPDATE, DELETE": ", ".join(table.name for table in tables.PROJECTIONS),
        "UPDATE (position)": "workspaces",
        "INSERT, DELETE": "chunks, uploads",
        "UPDATE (expires_at)": "uploads",
        "UPDATE (code, message, count, last_seen, resolved_at)": "dead_letters",
    },
    settleq_auditor={},
)
_BEFORE, _DELETE, _UPDATE, _TRUNCATE = 2, 8, 16, 32
"""The bits of `pg_trigger.tgtype`."""
_POSITIONAL_DIALECT = make_url("postgresql+psycopg://").get_dialect()(paramstyle="numeric_dollar")  # type: ignore[call-arg]
_MIGRATION_LOCK_ID = int.from_bytes(b"settleq")
_DATA_ERROR_CLASSES = ("22", "23", "54")
"""The SQLSTATE classes for data exceptions, integrity violations and exceeded limits."""


class PostgresDatabase(Database):
    """The ledger in the PostgreSQL database at `url`."""

    def __init__(self, url: URL, timeouts: DatabaseTimeouts) -> None:
        options = {**_DEFAULT_CONNECTION_OPTIONS, **url.query}
        engine = create_engine(
            url.set(drivername="postgresql+psycopg", query=options),
            connect_args={"prepare_threshold": None},
            isolation_level="READ COMMITTED",
            hide_parameters=True,
            max_overflow=-1,
        )
        super().__init__(engine, timeouts)
        self._configure_statement = _build_configure_statement(timeouts)
        event.listen(engine, "connect", _attach_pipeline)

    @override
    @contextmanager
    def begin_migration(self) -> Iterator[Connection]:
        with self.begin_transaction(write=True) as connection:
            connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK_ID)))
            if connection.scalar(select(func.to_regclass(tables.version_table.name))):
                # Every transaction reads this table first, so this waits for those in progress.
                connection.exec_driver_sql(f"LOCK TABLE {tables.version_table.name}")
            yield connection

    @override
    def start_transaction(
        self,
        connection: Connection,
        *,
        write: bool,
        lock: Collection[WorkspaceId] = (),
        reads: Sequence[BoundStatement] = (),
    ) -> TransactionStart:
        statements: list[BoundStatement] = [
            (_BEGIN_WRITE if write else _BEGIN_READ, NO_VALUES),
            (self._configure_statement, NO_VALUES),
        ]
        if lock:
            keys = [(workspace_id,) for workspace_id in sorted(lock)]
            statements.append((_LOCK_WORKSPACES, bind_keys(keys)))
        result_sets = self.execute_all(connection, [*statements, *reads, (_SELECT_TIME, NO_VALUES)])
        receive_time = time.monotonic_ns() // 1000
        next(result_sets)
        try:
            validate_schema_version(next(result_sets))
        except UndefinedTable:
            raise SchemaVersionError(None) from None
        locked_ids = {workspace_id for (workspace_id,) in next(result_sets)} if lock else ()
        *read_results, [(server_time,)] = result_sets
        clock_offset = server_time - receive_time
        return TransactionStart(
            lambda: TimestampMicros(clock_offset + time.monotonic_ns() // 1000),
            locked_ids,
            read_results,
        )

    @override
    def execute_all(
        self, connection: Connection, statements: Sequence[BoundStatement]
    ) -> Iterator[list[Any]]:
        positional_statements = [_bind_positionally(*statement) for statement in statements]
        pipeline: Pipeline = connection.info[Pipeline]
        try:
            return pipeline.execute_all(positional_statements)
        except BaseException:
            connection.invalidate()
            raise

    @override
    @staticmethod
    def build_keys_table(column_count: int) -> KeysTable:
        return build_json_table("keys", column_count)

    @override
    def write_changes(self, connection: Connection, changes: RowChanges) -> None:
        self.execute(connection, *build_bulk_write(changes))

    @override
    def commit_changes(self, connection: Connection, changes: RowChanges) -> None:
        list(self.execute_all(connection, [build_bulk_write(changes), ("COMMIT", NO_VALUES)]))

    @override
    def build_insert(self, table: Table) -> Any:
        return postgresql.insert(table)

    @override
    def list_triggers(self, connection: Connection) -> set[str]:
        query = (
            "SELECT tgname FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid"
            " WHERE tgenabled IN ('O', 'A') AND tgqual IS NULL AND pg_table_is_visible(tgrelid)"
            " AND (tgattr = '' OR tgrelid = to_regclass('artifacts'))"
            " AND tgname = tgrelid::regclass::text || CASE tgtype"
            f" WHEN {_BEFORE | _UPDATE} THEN '_refuses_update'"
            f" WHEN {_BEFORE | _DELETE | _TRUNCATE} THEN '_refuses_delete' END"
            " AND starts_with(prosrc, ' BEGIN RAISE EXCEPTION ')"
        )
        return set(connection.exec_driver_sql(query).scalars())

    @override
    def iter_diagnostics(self, connection: Connection) -> Iterator[Diagnostic]:
        for setting in ("fsync", "full_page_writes"):
            if connection.scalar(select(func.current_setting(setting))) != "on":
                yield Diagnostic(
                    "problem",
                    f"PostgreSQL has {setting} off, so a power failure can lose commits. Set it"
                    " to on.",
                )
        if connection.scalar(select(func.pg_is_in_recovery())):
            yield Diagnostic("problem", "This PostgreSQL is a standby. Use the primary's URL.")
        if connection.scalar(select(func.has_table_privilege("facts", "UPDATE"))):
            yield Diagnostic(
                "warning",
                "This role can drop the triggers and rewrite facts. Run workers as settleq_worker,"
                " from compose/roles.sql.",
            )

    @override
    def purge_deleted_data(self) -> None:
        with self.begin_transaction(write=True) as connection:
            # VACUUM cannot run in a transaction block, and only `start_transaction` sends BEGIN.
            self.execute(connection, "VACUUM artifacts, chunks, dead_letters")

    @override
    def grant_privileges(self, connection: Connection) -> None:
        all_tables = ", ".join([*tables.metadata.tables, tables.version_table.name])
        for role, write_grants in _WRITE_GRANTS_BY_ROLE.items():
            if connection.scalar(select(func.to_regrole(role))):
                for privileges, table_names in {"SELECT": all_tables, **write_grants}.items():
                    connection.exec_driver_sql(f"GRANT {privileges} ON {table_names} TO {role}")

    @override
    @contextmanager
    def _manage_transaction(self, connection: Connection, write: bool) -> Iterator[None]:
        connection.begin()
        try:
            yield
        except Exception as error:
            match get_driver_error(error):
                case LockNotAvailable():
                    connection.rollback()
                    idle_timeout = self.timeouts.idle_transaction_timeout
                    connection.exec_driver_sql(_TERMINATE_FROZEN_SESSIONS, (idle_timeout,))
                case ReadOnlySqlTransaction():
                    # After a failover, a new connection may reach the primary.
                    connection.invalidate()
                case InvalidSqlStatementName():
                    connection.invalidate()
                    raise UnavailableError(
                        "The database session lost a prepared statement. Connect directly, or"
                        " through a pooler that supports prepared statements."
                    ) from None
            raise
        connection.commit()

    @override
    def _is_data_error(self, error: Exception) -> bool:
        return (getattr(error, "sqlstate", None) or "").startswith(_DATA_ERROR_CLASSES)


def _attach_pipeline(driver_connection: Any, connection_record: Any) -> None:
    connection_record.info[Pipeline] = Pipeline(driver_connection)


def _bind_positionally(statement: Statement, values: ParameterValues) -> PositionalStatement:
    sql, parameters = _compile_statement(statement)
    return sql, [values.get(name, default) for name, default in parameters]


@lru_cache(256)
def _compile_statement(statement: Statement) -> tuple[str, list[tuple[str, Any]]]:
    """Return the SQL of `statement`, and the name and default value of each parameter in order."""
    if isinstance(statement, str):
        return statement, []
    compiled: Any = statement.compile(dialect=_POSITIONAL_DIALECT)
    return str(compiled), [(name, compiled.params[name]) for name in compiled.positiontup]


def _build_configure_statement(timeouts: DatabaseTimeouts) -> str:
    """Return a query that reads the schema's version and applies the settings and `timeouts`.

    The settings are local to the transaction, which makes them safe behind PgBouncer.
    """
    expressions = {
        **{name: f"'{value}'" for name, value in _PLANNER_SETTINGS.items()},
        "lock_timeout": f"'{timeouts.lock_timeout}s'",
        # A reply promises durability, so a commit waits for the disk whatever the server's default.
        "synchronous_commit": "replace(current_setting('synchronous_commit'), 'off', 'on')",
        "idle_in_transaction_session_timeout": (
            "CASE current_setting('transaction_read_only') WHEN 'on' THEN '0'"
            f" ELSE '{timeouts.idle_transaction_timeout}s' END"
        ),
    }
    calls = (f"set_config('{name}', {value}, true)" for name, value in expressions.items())
    return f"SELECT version_num, {', '.join(calls)} FROM {tables.version_table.name}"


def _build_lock_statement() -> ClauseElement:
    """Return a query that locks workspaces in the order of its keys.

    Each row has its own subquery, so no plan can reorder the locks.
    """
    keys, (key,) = build_json_table("keys", 1)
    column = tables.workspaces.c.workspace
    lock_row = select(column).where(column == key).with_for_update(key_share=True).correlate(keys)
    return select(lock_row.scalar_subquery()).select_from(keys)


_LOCK_WORKSPACES = _build_lock_statement()
