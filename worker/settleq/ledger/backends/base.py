"""The interface between the ledger and a database, which `sqlite` and `postgres` implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec
from sqlalchemy import ClauseElement, ColumnElement, Connection, Engine, Select, Table, tuple_
from sqlalchemy.exc import DBAPIError

from settleq.ledger.encryption import ArtifactCipher
from settleq.ledger.queries import KeysTable, Queries
from settleq.ledger.tables import REVISION
from settleq.protocol.diagnostics import Diagnostic
from settleq.protocol.errors import SettleqError, SetupError, UnavailableError
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import TimestampMicros, WorkspaceId

type Row = tuple[Any, ...]
type WriteAction = Literal["insert", "upsert", "delete"]
type RowChanges = Mapping[tuple[WriteAction, Table], Sequence[Row]]
"""Complete rows in column order, or primary keys to delete. No two affect the same row."""
type Clock = Callable[[], TimestampMicros]
type Statement = ClauseElement | str
type ParameterValues = Mapping[str, str | int | bytes]
type BoundStatement = tuple[Statement, ParameterValues]
"""A long-lived statement, whose compiled form is cached, and the values of its parameters."""

NO_VALUES: ParameterValues = frozendict()

_PAGE_SIZE = 256
_get_dialect_queries = cache(Queries)


class DatabaseTimeouts(NamedTuple):
    """The limits, in seconds, that keep a frozen process from blocking other writers."""

    lock_timeout: float = 15
    """How long a writer waits for a lock."""
    idle_transaction_timeout: float = 10
    """How long PostgreSQL lets an unresponsive writer keep its locks."""


DEFAULT_TIMEOUTS = DatabaseTimeouts()


class TransactionStart(NamedTuple):
    """The result of `Database.start_transaction`."""

    clock: Clock
    """The database's clock, which takes no further round trip to read."""
    locked_ids: Collection[str]
    """The workspaces that no other writer can change. An unopened one may be absent."""
    result_sets: list[list[Any]]
    """The rows of each statement in `reads`."""


class RoleDeniedError(UnavailableError):
    """The database role lacks a privilege. A worker waits for it, as it does for an outage."""

    exit_status = SetupError.exit_status


class RefusedWriteError(SettleqError):
    """The database refused the data itself, so a later retry would fail too."""


class SchemaVersionError(SetupError):
    """The schema's `version` is not `REVISION`. None means that there is no schema."""

    def __init__(self, version: str | None) -> None:
        if version is None:
            message = "The database has no settleq schema. Run `settleq migrate`."
        elif version < REVISION:
            message = f"The schema is at {version}, expected {REVISION}. Run `settleq migrate`."
        else:
            message = (
                f"The schema is at {quote_truncated(version)}, newer than {REVISION}."
                " Upgrade settleq."
            )
        super().__init__(message)


class QueryExecutor(ABC):
    """The part of a database that `SqlLedgerReader` needs. A dry run's overlay has only this."""

    cipher: ArtifactCipher

    @cached_property
    def queries(self) -> Queries:
        return _get_dialect_queries(self.build_keys_table)

    @staticmethod
    @abstractmethod
    def build_keys_table(column_count: int) -> KeysTable:
        """Return the parameter from `bind_keys` as a table of `column_count` text columns."""

    @abstractmethod
    def execute_all(
        self, connection: Connection, statements: Sequence[BoundStatement]
    ) -> Iterator[list[Any]]:
        """Return an iterator over the rows of each of `statements`, as plain tuples.

        The iterator raises the driver's error on reaching a statement that failed. Statements are
        compiled once and run directly on the driver, because SQLAlchemy's execution would be a
        quarter of the cost of a single command.
        """

    def execute(
        self, connection: Connection, statement: Statement, values: ParameterValues = NO_VALUES
    ) -> list[Any]:
        """Run `statement` with `values` as `execute_all` does, and return its rows."""
        return next(self.execute_all(connection, [(statement, values)]))


class Database(QueryExecutor):
    """The transactions and connections of one ledger. Threads may share an instance."""

    def __init__(self, engine: Engine, timeouts: DatabaseTimeouts) -> None:
        self.timeouts = timeouts
        self.engine = engine
        self.cipher = ArtifactCipher()

    def begin_write(self) -> AbstractContextManager[tuple[Connection, Clock]]:
        """Begin a durable transaction, and yield its connection and the database's clock.

        Raises what `begin_transaction` and `start_transaction` raise.
        """
        return self._begin_and_start(write=True)

    def begin_read(self) -> AbstractContextManager[tuple[Connection, Clock]]:
        """Begin a transaction as `begin_write` does, but on a snapshot that blocks no writer."""
        return self._begin_and_start(write=False)

    @contextmanager
    def begin_transaction(self, *, write: bool) -> Iterator[Connection]:
        """Yield a connection for one transaction, without checking the schema's version.

        Pass `write` unless it only reads. Raises `RefusedWriteError` if the database refuses the
        data, and `UnavailableError` for any other error of the driver.
        """
        try:
            with self.engine.connect() as connection:
                try:
                    with self._manage_transaction(connection, write):
                        yield connection
                except BaseException:
                    if connection.invalidated:  # The other connections are probably broken too.
                        self.close()
                    raise
        except (DBAPIError, self.engine.dialect.loaded_dbapi.Error) as error:
            raise self._convert_driver_error(get_driver_error(error)) from None

    def commit_changes(self, connection: Connection, changes: RowChanges) -> None:
        """Write `changes` as the last of a transaction. A backend may commit in the same step."""
        self.write_changes(connection, changes)

    def checkpoint_wal(self) -> None:
        """Checkpoint the write-ahead log if the backend needs that. Call this while idle."""

    def iter_pages(self, query: Select[Any], *order: ColumnElement[Any]) -> Iterator[Sequence[Any]]:
        """Yield the rows of `query` in pages, sorted by the columns `order`, which must be unique.

        Each page has its own snapshot, so that a slow consumer keeps no transaction open.
        """
        page_query = query = query.order_by(*order).limit(_PAGE_SIZE)
        while True:
            with self.begin_read() as (connection, _):
                rows = connection.execute(page_query).all()
            if rows:
                yield rows
            if len(rows) < _PAGE_SIZE:
                return
            last_key = tuple(rows[-1]._mapping[column] for column in order)
            page_query = query.where(tuple_(*order) > last_key)

    def iter_rows(self, query: Select[Any], *order: ColumnElement[Any]) -> Iterator[Any]:
        """Yield the rows of `iter_pages(query, *order)` one at a time."""
        return chain.from_iterable(self.iter_pages(query, *order))

    def close(self) -> None:
        """Close the idle connections. A later transaction reconnects."""
        self.engine.dispose()

    @abstractmethod
    def begin_migration(self) -> AbstractContextManager[Connection]:
        """Begin a transaction that excludes workers and other migrations."""

    @abstractmethod
    def start_transaction(
        self,
        connection: Connection,
        *,
        write: bool,
        lock: Collection[WorkspaceId] = (),
        reads: Sequence[BoundStatement] = (),
    ) -> TransactionStart:
        """Check the schema's version, lock the workspaces in `lock`, and then run `reads`.

        Call this first inside `begin_transaction`, with the same `write`. Raises
        `SchemaVersionError` unless the version is `REVISION`.
        """

    @abstractmethod
    def write_changes(self, connection: Connection, changes: RowChanges) -> None:
        """Write `changes` without committing."""

    @abstractmethod
    def build_insert(self, table: Table) -> Any:
        """Return the dialect's INSERT for `table`, which supports ON CONFLICT."""

    @abstractmethod
    def list_triggers(self, connection: Connection) -> set[str]:
        """Return the names of settleq's triggers that are enabled and unmodified."""

    @abstractmethod
    def iter_diagnostics(self, connection: Connection) -> Iterator[Diagnostic]:
        """Yield a diagnostic for each database setting that puts the ledger at risk."""

    @abstractmethod
    def purge_deleted_data(self) -> None:
        """Remove the old versions of rows that the database may still have on disk."""

    @abstractmethod
    def grant_privileges(self, connection: Connection) -> None:
        """Grant the worker and auditor roles, if they exist, the privileges that they need."""

    @abstractmethod
    def _manage_transaction(
        self, connection: Connection, write: bool
    ) -> AbstractContextManager[None]:
        """Begin a transaction on `connection`, and commit it unless the block raises."""

    @abstractmethod
    def _is_data_error(self, error: Exception) -> bool:
        """Return whether the written data caused the driver's `error`, as opposed to an outage."""

    @contextmanager
    def _begin_and_start(self, *, write: bool) -> Iterator[tuple[Connection, Clock]]:
        with self.begin_transaction(write=write) as connection:
            yield connection, self.start_transaction(connection, write=write).clock

    def _convert_driver_error(self, error: Exception) -> SettleqError:
        # Later lines of the message can quote a row, and with it a producer's secrets.
        cause = str(error).partition("\n")[0]
        if self._is_data_error(error):
            return RefusedWriteError(cause)
        if cause.startswith("permission denied"):
            return RoleDeniedError(
                f"The database refused this role ({cause}). `migrate`, `erase` and `reseal` need"
                " the administrator role, and other writes need the worker role. `migrate`"
                " restores their grants."
            )
        return UnavailableError(
            f"The database is unavailable ({cause}). Check the server and SETTLEQ_DATABASE_URL."
        )


def get_driver_error(error: Exception) -> Exception:
    """Return the driver's exception that SQLAlchemy wrapped in `error`, or else `error` itself."""
    return getattr(error, "orig", error)


def validate_schema_version(rows: Sequence[Row]) -> None:
    """Raise `SchemaVersionError` unless `rows`, read from the version table, hold `REVISION`."""
    version = rows[0][0] if rows else None
    if version != REVISION:
        raise SchemaVersionError(version)


def bind_keys(keys: Collection[Sequence[str]]) -> dict[str, str]:
    """Encode `keys` as the one parameter with which a statement looks up many rows."""
    return {"keys": msgspec.json.encode(list(keys)).decode()}


def build_upsert(insert: Any, table: Table) -> Any:
    """Make `insert` update the row of `table` that has the same primary key."""
    new_values = {
        column.name: insert.excluded[column.name] for column in table.c if not column.primary_key
    }
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=new_values)
