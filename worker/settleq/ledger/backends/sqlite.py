"""The SQLite backend: one writer at a time, on one host."""

import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, override

from sqlalchemy import URL, Connection, Table, create_engine, event, select
from sqlalchemy.dialects import sqlite

from settleq.internal.file_lock import FileLock
from settleq.internal.retry import poll_until
from settleq.ledger import tables
from settleq.ledger.backends import sqlite_statements
from settleq.ledger.backends.base import (
    BoundStatement,
    Database,
    DatabaseTimeouts,
    RowChanges,
    SchemaVersionError,
    TransactionStart,
    validate_schema_version,
)
from settleq.protocol.diagnostics import Diagnostic
from settleq.protocol.errors import SetupError, UnavailableError
from settleq.protocol.values import TimestampMicros, WorkspaceId

_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",
    "foreign_keys = ON",
    "secure_delete = ON",
    "cache_size = -32768",
    # A batch rewrites many of the previous batch's index pages. With a longer write-ahead log, a
    # checkpoint copies each of them only once.
    "wal_autocheckpoint = 16384",
    "journal_size_limit = 134217728",
)
_WRITES_PER_CHECKPOINT = 256
_LOCK_POLL_INTERVAL_SECONDS = 0.0005
_SELECT_VERSION = select(tables.version_table.c.version_num)


class SqliteDatabase(Database):
    """The ledger in the file that `url` names. Raises `SetupError` if it names none."""

    build_keys_table = staticmethod(sqlite_statements.build_keys_table)

    def __init__(self, url: URL, timeouts: DatabaseTimeouts) -> None:
        if url.database in (None, "", ":memory:"):
            raise SetupError(
                "SETTLEQ_DATABASE_URL names an in-memory database, but a ledger needs a file. Use"
                " a URL such as sqlite:///ledger.db."
            )
        self.path = Path(str(url.database)).expanduser().resolve()
        engine = create_engine(
            url.set(database=str(self.path)),
            connect_args={"isolation_level": None, "timeout": timeouts.lock_timeout},
            hide_parameters=True,
            max_overflow=-1,
        )
        super().__init__(engine, timeouts)
        self._lock_path = f"{self.path}.lock"
        self._writes_since_checkpoint = 0
        event.listen(engine, "do_connect", self._validate_file_exists)
        event.listen(engine, "connect", _set_pragmas)

    @override
    @contextmanager
    def begin_migration(self) -> Iterator[Connection]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():  # Closing a second descriptor would drop SQLite's locks.
                self.path.touch(mode=0o600)
        except OSError as error:
            raise SetupError(f"Cannot create {self.path}: {error.strerror}.") from None
        with self.begin_transaction(write=True) as connection:
            # The journal mode can change only between transactions. The file lock is still held.
            for statement in ("COMMIT", "PRAGMA journal_mode = WAL", "BEGIN IMMEDIATE"):
                connection.exec_driver_sql(statement).close()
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
        try:
            validate_schema_version(self.execute(connection, _SELECT_VERSION))
        except sqlite3.OperationalError as error:
            if "no such table" in str(error):
                raise SchemaVersionError(None) from None
            raise
        # A writer has locked the whole database, and with it every workspace in `lock`.
        return TransactionStart(_get_host_time, lock, list(self.execute_all(connection, reads)))

    @override
    def execute_all(
        self, connection: Connection, statements: Sequence[BoundStatement]
    ) -> Iterator[list[Any]]:
        return sqlite_statements.execute_all(connection, statements)

    @override
    def write_changes(self, connection: Connection, changes: RowChanges) -> None:
        self._writes_since_checkpoint += 1
        sqlite_statements.write_changes(connection, changes)

    @override
    def build_insert(self, table: Table) -> Any:
        return sqlite.insert(table)

    @override
    def list_triggers(self, connection: Connection) -> set[str]:
        query = (
            "SELECT name FROM sqlite_master WHERE type = 'trigger'"
            " AND sql LIKE '% ON ' || tbl_name || ' BEGIN SELECT RAISE(ABORT, %'"
            " AND sql LIKE '% BEFORE ' || substr(name, -6) || ' %'"
            " AND name LIKE tbl_name || '_refuses_%'"
        )
        return set(connection.exec_driver_sql(query).scalars())

    @override
    def iter_diagnostics(self, connection: Connection) -> Iterator[Diagnostic]:
        if connection.exec_driver_sql("PRAGMA journal_mode").scalar() != "wal":
            yield Diagnostic(
                "warning",
                "SQLite is not in WAL mode, so readers block workers. Run `settleq migrate`.",
            )
        if self.path.stat().st_mode & 0o007:
            yield Diagnostic("warning", f"Any user can open {self.path}. Run `chmod 600` on it.")

    @override
    def purge_deleted_data(self) -> None:
        """Truncate the write-ahead log, which keeps old copies of what `secure_delete` zeroed.

        Raises `UnavailableError` if a read transaction prevents that.
        """
        with self.begin_transaction(write=True) as connection:
            connection.exec_driver_sql("COMMIT")
            is_blocked = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            if is_blocked:
                raise UnavailableError(
                    f"A long read transaction keeps deleted data in {self.path}-wal. Run this"
                    " again after it ends."
                )

    @override
    def checkpoint_wal(self) -> None:
        """Let SQLite reuse the write-ahead log, since a commit that grows it takes 50% longer.

        Nothing is done while another connection writes.
        """
        if self._writes_since_checkpoint > _WRITES_PER_CHECKPOINT:
            with (
                suppress(UnavailableError, sqlite3.Error),
                self._hold_write_lock(timeout=0),
                self.engine.connect() as connection,
            ):
                self.execute(connection, "PRAGMA wal_checkpoint(PASSIVE)")
                self._writes_since_checkpoint = 0

    @override
    def grant_privileges(self, connection: Connection) -> None:
        """Do nothing, because SQLite has no roles."""

    @override
    @contextmanager
    def _manage_transaction(self, connection: Connection, write: bool) -> Iterator[None]:
        with (
            self._hold_write_lock(self.timeouts.lock_timeout) if write else nullcontext(),
            connection.begin(),
        ):
            self.execute(connection, "BEGIN IMMEDIATE" if write else "BEGIN")
            if write:
                self._drop_statistics(connection)
            yield

    @override
    def _is_data_error(self, error: Exception) -> bool:
        return isinstance(error, sqlite3.IntegrityError | sqlite3.DataError)

    @contextmanager
    def _hold_write_lock(self, timeout: float) -> Iterator[None]:
        """Serialize commits and checkpoints. Raises `UnavailableError` after `timeout` seconds.

        Before SQLite 3.51.3, a checkpoint that races another connection's write can lose a commit.
        """
        try:
            lock = FileLock(self._lock_path)
        except OSError as error:
            raise UnavailableError(f"Cannot lock {self.path}: {error.strerror}.") from None
        with lock:
            if not lock.try_acquire() and not poll_until(
                lock.try_acquire, interval=_LOCK_POLL_INTERVAL_SECONDS, timeout=timeout
            ):
                raise UnavailableError(
                    f"Another process has held {self._lock_path} for {timeout} s."
                    " Resume it or end it."
                )
            yield

    def _drop_statistics(self, connection: Connection) -> None:
        """Undo an ANALYZE, which some database browsers run automatically.

        Nothing would update its statistics, so a table that was small then would always be scanned.
        """
        query = "SELECT name FROM sqlite_master WHERE name IN ('sqlite_stat1', 'sqlite_stat4')"
        for (table_name,) in self.execute(connection, query):
            self.execute(connection, f"DROP TABLE {table_name}")
            self.execute(connection, "PRAGMA writable_schema = RESET")  # Reloads the schema.

    def _validate_file_exists(self, *_: object) -> None:
        if not self.path.exists():
            raise SetupError(
                f"There is no ledger at {self.path}. Run `settleq up` or `settleq migrate`, or set"
                " SETTLEQ_DATABASE_URL."
            )


def _set_pragmas(connection: sqlite3.Connection, _: object) -> None:
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _get_host_time() -> TimestampMicros:
    """Return the time of the clock that SQLite itself uses, but truncates to milliseconds."""
    return TimestampMicros(time.time_ns() // 1000)
