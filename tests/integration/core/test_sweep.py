"""The sweep's row limit, and its isolation of corrupt workspaces."""

import pytest

from settleq.core.rules.scheduling import MAX_REFUSALS_PER_COMMAND
from settleq.ledger.queries import MAX_SWEEP_WAITER_COUNT
from tests.support.commands import build_admit, build_get
from tests.support.ledger import (
    HOUR_SECONDS,
    build_queued_admissions,
    build_settlement,
    send_and_summarize,
    sweep_all,
)
from tests.unit.core.test_wait_queue import build_expiring_admissions


def test_sweep_expires_waiters_while_reservation_is_held(ledger):
    ledger.send_batch(
        *build_queued_admissions("ab"),
        *build_expiring_admissions(MAX_SWEEP_WAITER_COUNT + 5),
        build_admit("c"),
    )
    assert ledger.instance.sweep_waiters() is None
    ledger.shift_clock(2 * HOUR_SECONDS)
    ledger.instance.sweep_waiters()
    assert ledger.send(build_get())["waiting"] == 7
    assert [status for _, _, status in sweep_all(ledger)] == ["refused"] * 5 + ["admitted"]
    assert send_and_summarize(ledger, *map(build_get, "abc")) == ["admitted", "waiting", "waiting"]
    assert ledger.verify() == []


@pytest.mark.parametrize(
    ("waiter_count", "corrupting_statement"),
    [
        (MAX_SWEEP_WAITER_COUNT + 1, "DELETE FROM reservations WHERE workspace = 'bad'"),
        (
            1,
            "INSERT INTO facts SELECT workspace, 1000, 'x0', 'end', NULL, id, body FROM facts"
            " WHERE workspace = 'bad' AND position = 1",
        ),
        (1, "UPDATE facts SET id = 'other' WHERE workspace = 'bad' AND subject = 'x0'"),
    ],
    ids=["missing_reservation", "extra_fact", "altered_fact_id"],
)
def test_sweep_continues_when_one_workspace_is_corrupt(ledger, waiter_count, corrupting_statement):
    ledger.send_batch(
        *build_queued_admissions("a", "bad"),
        *build_expiring_admissions(waiter_count, "bad"),
        *build_queued_admissions("a"),
        *build_expiring_admissions(1),
    )
    ledger.execute_unchecked_sql(corrupting_statement)
    count_query = "SELECT count(*) FROM facts WHERE workspace = 'bad'"
    fact_count = ledger.execute_sql(count_query)
    ledger.shift_clock(2 * HOUR_SECONDS)
    assert sweep_all(ledger) == [("w", "x0", "refused"), ("w", "a", "admitted")]
    assert ledger.execute_sql(count_query) == fact_count


def test_sweep_continues_when_database_refuses_rows_of_one_workspace(ledger):
    ledger.send_batch(
        *build_queued_admissions("a", "bad"),
        *build_expiring_admissions(MAX_REFUSALS_PER_COMMAND, "bad"),
        build_admit("b", "bad"),
    )
    ledger.send_batch(*build_queued_admissions("a"), *build_expiring_admissions(1))
    ledger.shift_clock(2 * HOUR_SECONDS)
    ledger.send(build_settlement(ledger, "a", "bad"))
    ledger.execute_unchecked_sql("UPDATE bindings SET operation = 'b' WHERE workspace = 'bad'")
    assert sweep_all(ledger) == [("w", "x0", "refused"), ("w", "a", "admitted")]
