"""Many rows in one PostgreSQL statement. They are sent as JSON, which is faster than arrays."""

from collections.abc import Sequence
from functools import cache
from io import BytesIO
from typing import Any

import msgspec
from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    FromClause,
    Integer,
    LargeBinary,
    Table,
    Text,
    any_,
    bindparam,
    cast,
    func,
    literal_column,
    select,
)
from sqlalchemy.dialects import postgresql

from settleq.ledger.backends.base import BoundStatement, Row, RowChanges, WriteAction, build_upsert

_encode_json = msgspec.json.Encoder().encode
_BODIES_PARAMETER = bindparam("bodies", type_=LargeBinary)


def build_json_table(
    parameter_name: str, column_count: int
) -> tuple[FromClause, list[ColumnElement[str]]]:
    """Return the JSON array of arrays in `parameter_name` as `column_count` columns of text."""
    array = cast(bindparam(parameter_name, type_=Text), postgresql.JSONB)
    rows = func.jsonb_array_elements(array).table_valued("value")
    get_field = rows.c.value.op("->>", return_type=Text)
    return rows, [get_field(literal_column(str(index))) for index in range(column_count)]


def build_bulk_write(changes: RowChanges) -> BoundStatement:
    """Return one statement that writes all `changes`. Foreign keys are checked at its end."""
    bodies = BytesIO()
    values = {
        _format_change_name(action, table): _encode_json(
            _extract_bodies(rows, bodies) if _has_body(table) else rows
        )
        for (action, table), rows in changes.items()
    }
    return _build_statement(tuple(changes)), values | {"bodies": bodies.getvalue()}


def _extract_bodies(rows: Sequence[Row], bodies: BytesIO) -> list[Row]:
    """Append each row's body to `bodies`, and replace it with its 1-based offset and its length."""
    return [(*row[:-1], bodies.tell() + 1, bodies.write(row[-1])) for row in rows]


@cache
def _has_body(table: Table) -> bool:
    return isinstance(list(table.c)[-1].type, LargeBinary)


def _format_change_name(action: WriteAction, table: Table) -> str:
    """Return the name of both the parameter and the CTE for `action` on `table`."""
    return f"{action}_{table.name}"


@cache
def _build_statement(changes: tuple[tuple[WriteAction, Table], ...]) -> ClauseElement:
    writes = (_build_write(*change).cte(_format_change_name(*change)) for change in changes)
    return select(literal_column("1")).add_cte(*writes)


def _build_write(action: WriteAction, table: Table) -> Any:
    columns = list(table.primary_key if action == "delete" else table.c)
    # One more field than columns, because a body is sent as an offset and a length.
    rows, fields = build_json_table(_format_change_name(action, table), len(columns) + 1)
    values: list[ColumnElement[Any]] = [
        cast(field, column.type) for column, field in zip(columns, fields, strict=False)
    ]
    if action == "delete":
        return _build_delete(table, rows, values)
    if _has_body(table):
        offset, length = (cast(field, Integer) for field in fields[-2:])
        values[-1] = func.substr(cast(_BODIES_PARAMETER, LargeBinary), offset, length)
    insert = postgresql.insert(table).from_select(columns, select(*values).select_from(rows))
    return build_upsert(insert, table) if action == "upsert" else insert


def _build_delete(table: Table, keys: FromClause, key_values: list[ColumnElement[Any]]) -> Any:
    """Delete by the `ctid` of each of `keys`, because a join could be planned to scan `table`."""
    target = table.alias("target")
    conditions = (
        target.c[column.name] == value
        for column, value in zip(table.primary_key, key_values, strict=True)
    )
    ctid: Any = select(literal_column("target.ctid")).select_from(target).where(*conditions)
    ctids = select(ctid.correlate(keys).scalar_subquery()).select_from(keys)
    return table.delete().where(literal_column("ctid") == any_(func.array(ctids.scalar_subquery())))
