"""Statement execution on the `sqlite3` driver, for the SQLite backend and a dry run's overlay."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

from sqlalchemy import Connection, Table, bindparam, func, literal_column
from sqlalchemy.dialects import sqlite

from settleq.ledger import tables
from settleq.ledger.backends.base import (
    BoundStatement,
    RowChanges,
    Statement,
    WriteAction,
    build_upsert,
)
from settleq.ledger.queries import KeysTable


def build_keys_table(column_count: int) -> KeysTable:
    """Return the JSON parameter `keys` as a table of `column_count` text columns."""
    rows = func.json_each(bindparam("keys")).table_valued("value")
    text_type = tables.facts.c.id.type
    paths = [literal_column(f"'$[{index}]'", text_type) for index in range(column_count)]
    return rows, [func.json_extract(rows.c.value, path) for path in paths]


def execute_all(
    connection: Connection, statements: Sequence[BoundStatement]
) -> Iterator[list[Any]]:
    """Yield the rows of each of `statements`, which runs when the iterator reaches it."""
    driver: Any = connection.connection.driver_connection
    for statement, values in statements:
        sql, default_values = _compile_statement(statement)
        yield driver.execute(sql, {**default_values, **values}).fetchall()


def write_changes(connection: Connection, changes: RowChanges) -> None:
    """Write `changes` in order, with one `executemany` for each action and table."""
    driver: Any = connection.connection.driver_connection
    for (action, table), rows in changes.items():
        driver.executemany(_compile_write(action, table), rows)


@lru_cache(256)
def _compile_statement(statement: Statement) -> tuple[str, dict[str, Any]]:
    """Return the SQL of `statement` with named parameters, and the values already bound in it."""
    if isinstance(statement, str):
        return statement, {}
    compiled = statement.compile(dialect=sqlite.dialect(paramstyle="named"))
    return str(compiled), compiled.params or {}


@cache
def _compile_write(action: WriteAction, table: Table) -> str:
    """Return SQL with positional parameters, which avoids building a dict for each row."""
    statement: Any = sqlite.insert(table)
    if action == "upsert":
        statement = build_upsert(statement, table)
    elif action == "delete":
        conditions = (column == bindparam(column.name) for column in table.primary_key)
        statement = table.delete().where(*conditions)
    return str(statement.compile(dialect=sqlite.dialect()))
