"""The cost of a decision does not grow with the batch, the ledger or the wait queue."""

from collections import Counter
from contextlib import contextmanager

import pytest
from sqlalchemy import event

from settleq.ledger import dead_letters
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_open,
    build_settle,
    make_deadline,
)
from tests.support.ledger import (
    HOUR_SECONDS,
    build_queued_admissions,
    build_settlement,
    send_and_summarize,
    shift_clock,
)

SELECT_ROWS_READ = (
    "SELECT relname, pg_stat_get_xact_tuples_returned(oid) FROM pg_class"
    " WHERE relnamespace = 'public'::regnamespace"
)
WORKLOADS = {
    "open": lambda workspace_id, _: build_queued_admissions("abc", f"new-{workspace_id}"),
    "enqueue": lambda workspace_id, _: [
        build_admit("y", workspace_id),
        build_admit("z", workspace_id),
    ],
    "read": lambda workspace_id, _: [
        build_get("d", workspace_id, input=True),
        build_get(None, workspace_id),
        build_admit("a", workspace_id),
    ],
    "settle": lambda workspace_id, admitted: [
        build_settle("a", admitted, workspace_id),
        build_admit("z", workspace_id),
        build_get("b", workspace_id),
    ],
    "cancel": lambda workspace_id, _: [
        build_cancel("b", workspace_id),
        build_cancel("h", workspace_id),
        build_admit("z", workspace_id),
    ],
    "reject": lambda workspace_id, _: [
        build_admit("a", workspace_id, actor="other"),
        workspace_id.encode(),
        build_get("a", workspace_id),
    ],
}
"""Builders of commands for a workspace in which a holds, given a's reply, and b to h wait."""


@contextmanager
def trace_statements(ledger, on_statement):
    """Call `on_statement(connection, sql)` before each statement, on every path to the driver."""
    database = ledger.database
    execute_all, write_changes = database.execute_all, database.write_changes
    listeners = {
        "before_cursor_execute": lambda connection, _, sql, *__: on_statement(connection, sql),
        "commit": lambda connection: on_statement(connection, "COMMIT"),
    }

    def trace_execute_all(connection, statements):
        for statement, values in statements:
            on_statement(connection, str(statement))
            yield from execute_all(connection, [(statement, values)])

    def trace_write_changes(connection, changes):
        on_statement(connection, "")
        write_changes(connection, changes)

    for event_name, listener in listeners.items():
        event.listen(database.engine, event_name, listener)
    database.execute_all, database.write_changes = trace_execute_all, trace_write_changes
    yield
    del database.execute_all, database.write_changes
    for event_name, listener in listeners.items():
        event.remove(database.engine, event_name, listener)


def count_statements(ledger, action, *arguments):
    statements = []
    with trace_statements(ledger, lambda _, sql: statements.append(sql)):
        action(*arguments)
    return len(statements)


def measure_read_cost(ledger, action):
    """Return the rows read from each PostgreSQL relation, or SQLite's instructions in hundreds."""
    costs, measured_connections = Counter(), set()

    def count_instructions():
        costs["instructions"] += 1

    def sample_counters(connection, *, is_start):
        driver = connection.connection.driver_connection
        if connection.dialect.name == "sqlite":
            driver.set_progress_handler(count_instructions if is_start else None, 100)
        else:
            for relation, row_count in driver.execute(SELECT_ROWS_READ):
                costs[relation] += -row_count if is_start else row_count

    def on_statement(connection, sql):
        if "settleq_version" in sql:  # Every transaction reads this table first.
            measured_connections.add(connection)
            sample_counters(connection, is_start=True)
        elif sql == "COMMIT" and connection in measured_connections:
            measured_connections.remove(connection)
            sample_counters(connection, is_start=False)

    with trace_statements(ledger, on_statement):
        action()
    return dict(costs)


def run_every_query(ledger, prefix):
    """Exercise each lookup and each write in workspace w, with ids that start with `prefix`."""
    holder = ledger.send(build_get())["reserved_by"]
    operation_ids = [f"{prefix}-{index}" for index in range(4)]
    forged_settlement = build_settlement(ledger, holder, secret="forged")
    ledger.send_batch(
        *map(build_admit, operation_ids), forged_settlement, build_open(), build_open(prefix)
    )
    ledger.send_batch(
        build_cancel(operation_ids[1]),
        build_admit(f"{prefix}-expiring", deadline=make_deadline(HOUR_SECONDS)),
    )
    replies = send_and_summarize(
        ledger,
        build_settlement(ledger, holder),
        build_get(holder, input=True),
        build_cancel(operation_ids[2]),
    )
    assert replies == ["settled", "settled", "refused cancelled"]
    ledger.send(build_get(workspace=prefix))
    dead_letters.resolve_by_id(ledger.database, ["none"])
    shift_clock(ledger, 2 * HOUR_SECONDS)
    assert ledger.instance.sweep_waiters()
    shift_clock(ledger, -2 * HOUR_SECONDS)


def test_batch_statement_count_is_independent_of_batch_size(ledger):
    for workload, build_commands in WORKLOADS.items():
        statement_counts = []
        for workspace_count in (1, 12):
            ids = [f"{workload}-{workspace_count}-{index}" for index in range(workspace_count)]
            ledger.send_batch(*[*build_queued_admissions("abcdefgh", key) for key in ids])
            admitted_replies = ledger.send_batch(*(build_get("a", key) for key in ids))
            batch = [*build_commands(*pair) for pair in zip(ids, admitted_replies, strict=True)]
            statement_counts.append(count_statements(ledger, ledger.send_batch, *batch))
        assert statement_counts[0] == statement_counts[1] <= 20, workload


def test_sweep_statement_count_is_independent_of_workspace_count(ledger):
    statement_counts = []
    for elapsed_hours, workspace_count in enumerate((1, 12)):
        deadline = make_deadline((elapsed_hours + 0.5) * HOUR_SECONDS)
        for index in range(workspace_count):
            workspace_id = f"w{workspace_count}-{index}"
            ledger.send_batch(
                *build_queued_admissions("abc", workspace_id, deadline=deadline),
                *build_queued_admissions("defg", workspace_id),
            )
        shift_clock(ledger, HOUR_SECONDS)
        statement_counts.append(count_statements(ledger, ledger.instance.sweep_waiters))
    assert statement_counts[0] == statement_counts[1]


@pytest.mark.parametrize("analyze_stage", ["never", "empty", "small", "skewed"])
def test_lookups_use_their_index_regardless_of_statistics(ledger, dialect, analyze_stage):
    def analyze_if_stage(stage):
        if stage == analyze_stage:
            ledger.execute_sql("ANALYZE")

    if dialect == "postgresql":  # Autovacuum's statistics would replace the plans under test.
        for table_name in ("facts", "artifacts", "bindings", "lines", "dead_letters"):
            ledger.execute_sql(f"ALTER TABLE {table_name} SET (autovacuum_enabled = off)")
    analyze_if_stage("empty")
    ledger.send_batch(*build_queued_admissions("a"))
    analyze_if_stage("small")
    run_every_query(ledger, "warm")  # PostgreSQL makes and caches its plans here.
    small_costs = measure_read_cost(ledger, lambda: run_every_query(ledger, "small"))

    deadline, unknown_profile = make_deadline(100 * HOUR_SECONDS), "sha256:" + "0" * 64
    ledger.send_batch(*(build_admit(f"fill{i}", deadline=deadline) for i in range(1000)))
    ledger.send_batch(*(build_admit(f"dead{i}", profile=unknown_profile) for i in range(1000)))
    analyze_if_stage("skewed")
    large_costs = measure_read_cost(ledger, lambda: run_every_query(ledger, "zlarge"))
    assert sum(small_costs.values()) > 0
    excess = {key: cost for key, cost in large_costs.items() if cost > 1.5 * small_costs[key] + 20}
    assert excess == {}
