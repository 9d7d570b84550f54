"""Several prepared statements in one round trip to PostgreSQL.

This drives libpq through `psycopg.pq`. psycopg's own pipeline creates a cursor for each statement,
which takes longer than the server takes to run it.
"""

import secrets
import select
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from psycopg import Connection, OperationalError
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ConnStatus, ExecStatus, Format
from psycopg.pq.abc import PGresult

_CANCEL_TIMEOUT_SECONDS = 2

type PositionalStatement = tuple[str, Sequence[str | int | bytes]]
"""SQL with `$1`-style parameters, and their values. A `bytes` value is `bytea` or UTF-8 text."""


class Pipeline:
    """The prepared statements of `connection`.

    psycopg must not prepare statements on it too, or its rollback would deallocate these.
    """

    def __init__(self, connection: Connection[Any]) -> None:
        self._connection = connection
        self._pgconn = connection.pgconn
        self._transformer = Transformer(connection)
        self._prepared_names: dict[str, bytes] = {}
        self._poller = select.poll()

    def execute_all(self, statements: Sequence[PositionalStatement]) -> Iterator[list[Any]]:
        """Run `statements` in one round trip, and return an iterator over the rows of each.

        The iterator raises `psycopg.Error` on reaching a statement that the server refused. If
        this method itself raises, the connection is unusable.
        """
        pgconn = self._pgconn
        # The SQL that each request prepares, or "" if it executes, and the statement's name.
        requests = []
        pgconn.enter_pipeline_mode()
        for sql, values in statements:
            name = self._prepared_names.get(sql)
            if name is None:
                # A pooler can expose another client's statements, so each name is unique.
                name = secrets.token_hex(8).encode()
                pgconn.send_prepare(name, sql.encode())
                requests.append((sql, name))
            formats = [
                Format.BINARY if isinstance(value, bytes) else Format.TEXT for value in values
            ]
            encoded_values = [
                value if isinstance(value, bytes) else str(value).encode() for value in values
            ]
            pgconn.send_query_prepared(name, encoded_values, formats, Format.BINARY)
            requests.append(("", name))
        pgconn.pipeline_sync()
        while pgconn.flush():
            self._wait_for_socket(select.POLLIN | select.POLLOUT)
        results = []
        for (prepared_sql, name), result in zip(requests, self._receive_results(), strict=True):
            if prepared_sql and result.status == ExecStatus.COMMAND_OK:
                self._prepared_names[prepared_sql] = name
            else:
                results.append(result)
        pgconn.exit_pipeline_mode()
        return map(self._load_rows, results)

    def _receive_results(self) -> list[PGresult]:
        pgconn = self._pgconn
        results: list[PGresult] = []
        while True:
            while pgconn.is_busy():
                self._wait_for_socket(select.POLLIN)
            result = pgconn.get_result()
            if result is None:  # libpq separates the results of two statements with None.
                if pgconn.status == ConnStatus.BAD:
                    raise OperationalError(pgconn.get_error_message())
            elif result.status == ExecStatus.PIPELINE_SYNC:
                return results
            else:
                results.append(result)

    def _wait_for_socket(self, events: int) -> None:
        self._poller.register(self._pgconn.socket, events)
        try:
            self._poller.poll()
        except KeyboardInterrupt:
            # A session that waits for a lock keeps its other locks, even after its socket closes.
            with suppress(OperationalError):
                self._connection.cancel_safe(timeout=_CANCEL_TIMEOUT_SECONDS)
            raise
        self._pgconn.consume_input()

    def _load_rows(self, result: PGresult) -> list[Any]:
        if result.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(result)
        if not result.ntuples:
            return []
        self._transformer.set_pgresult(result)
        return self._transformer.load_rows(0, result.ntuples, tuple)
