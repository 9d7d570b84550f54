"""Corruption blocks one workspace. `verify` reports it, and `rebuild` repairs only projections."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from settleq.ledger import tables
from settleq.ledger.audit import rebuild
from settleq.ledger.audit.rebuild import rebuild_projections
from settleq.protocol.errors import CorruptError
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_open,
    make_deadline,
    make_object_id,
)
from tests.support.ledger import (
    HOUR_SECONDS,
    build_queued_admissions,
    build_settlement,
    dump_tables,
    send_and_summarize,
    summarize_reply,
)
from tests.support.waiting import wait_until

PROJECTIONS = ("heads", "reservations", "lines")
CORRUPT = "rejected corrupt"

PROJECTION_CORRUPTIONS = {
    "no-reservation": "DELETE FROM reservations",
    "wrong-holder": "UPDATE reservations SET operation = 'a'",
    "no-head": "DELETE FROM heads",
    "stale-head": (
        f"UPDATE heads SET revision = 1, commit_id = '{make_object_id('c')}',"
        f" tree_id = '{make_object_id('t')}'"
    ),
    "no-wait-queue": "DELETE FROM lines",
    "no-first-node": "DELETE FROM lines WHERE operation = 'c'",
    "no-node-before-last": "DELETE FROM lines WHERE operation = 'f'",
    "wrong-next-link": "UPDATE lines SET behind = 'e' WHERE operation = 'c'",
    "no-previous-link": "UPDATE lines SET ahead = NULL WHERE operation = 'g'",
    "stale-position": "UPDATE workspaces SET position = 3",
    "no-workspace-row": "DELETE FROM workspaces",
}
FACT_CORRUPTIONS = {
    "wrong-id": ("UPDATE facts SET id = 'other' WHERE position = 11", build_admit("z")),
    "altered-body": (
        "UPDATE facts SET body = substr(body, 2) WHERE position = 2",
        build_admit("a"),
    ),
    "wrong-subject": ("UPDATE facts SET subject = 'z' WHERE position = 2", build_admit("z")),
    "no-opening": ("DELETE FROM facts WHERE position = 1", build_open()),
    "no-request": ("DELETE FROM facts WHERE position = 2", build_admit("a")),
    "no-settlement": ("DELETE FROM facts WHERE position = 10", build_admit("a")),
    "no-grant-or-settlement": ("DELETE FROM facts WHERE position IN (3, 10)", build_get("a")),
    "no-operation": ("DELETE FROM facts WHERE subject = 'a'", build_admit("a")),
    "no-latest-fact": ("DELETE FROM facts WHERE position = 11", build_admit("z")),
    "no-latest-two-facts": ("DELETE FROM facts WHERE position >= 10", build_admit("a")),
    "no-facts": ("DELETE FROM facts", build_open()),
}
"""Each statement, and a command that reads the facts that it corrupts."""


@pytest.fixture
def holder_settlement(ledger):
    """The unsent settlement of b in workspace w, where a has settled, b holds, and c to g wait.

    Fact 1 opens w, 2 and 3 admit a, 4 to 9 enqueue b to g, 10 settles a, and 11 admits b.
    """
    ledger.send_batch(
        *build_queued_admissions("abcdefg", deadline=make_deadline(HOUR_SECONDS)),
        *build_queued_admissions("a", "other"),
    )
    ledger.send(build_settlement(ledger, "a"))
    return build_settlement(ledger, "b")


def corrupt_rows(ledger, statement):
    """Run `statement` on the rows of workspace w only."""
    keyword = "AND" if "WHERE" in statement else "WHERE"
    ledger.execute_unchecked_sql(f"{statement} {keyword} workspace = 'w'")


def summarize_findings(findings):
    return {(finding.workspace, finding.part) for finding in findings}


def rebuild_and_count(ledger):
    """Rebuild `ledger`, and return the number of workspaces that were repaired."""
    return sum(len(page.rebuilt_workspaces) for page in rebuild_projections(ledger.database))


@pytest.mark.parametrize("case", PROJECTION_CORRUPTIONS)
def test_corrupt_projection_blocks_workspace_until_rebuilt(ledger, holder_settlement, case):
    table_names = "facts", "workspaces", *PROJECTIONS
    valid_rows = dump_tables(ledger, *table_names)
    corrupt_rows(ledger, PROJECTION_CORRUPTIONS[case])

    new_commands = [
        build_admit("z"),
        holder_settlement,
        build_cancel("c"),
        build_get(),
        build_admit("z", profile="sha256:" + "0" * 64),
    ]
    assert send_and_summarize(ledger, *new_commands) == [CORRUPT] * 5
    unaffected_commands = [
        build_admit("a"),
        build_open(),
        build_admit("a", actor="other"),
        build_get("a", "other"),
    ]
    expected = ["settled adopted", "opened adopted", "rejected conflict", "admitted"]
    assert send_and_summarize(ledger, *unaffected_commands) == expected
    assert summarize_findings(ledger.verify()) == {("w", "projections")}

    assert ledger.rebuild() == []
    assert dump_tables(ledger, *table_names) == valid_rows
    assert send_and_summarize(ledger, build_admit("z"), holder_settlement) == ["waiting", "settled"]


@pytest.mark.usefixtures("holder_settlement")
@pytest.mark.parametrize("case", FACT_CORRUPTIONS)
def test_corrupt_facts_are_reported_and_never_rebuilt_from(ledger, case):
    statement, command = FACT_CORRUPTIONS[case]
    corrupt_rows(ledger, statement)
    assert send_and_summarize(ledger, command, build_admit("b", "other")) == [CORRUPT, "waiting"]
    assert summarize_findings(ledger.verify()) == {("w", "facts")}
    expected_rows = dump_tables(ledger)
    ledger.execute_sql("DELETE FROM heads WHERE workspace = 'other'")
    assert summarize_findings(ledger.rebuild()) == {("w", "facts")}
    assert dump_tables(ledger) == expected_rows


def test_rebuild_never_restores_a_released_reservation(ledger):
    ledger.send_batch(*build_queued_admissions("a"))
    ledger.send(build_settlement(ledger, "a", kind="no_workspace_change"))
    ledger.execute_sql("INSERT INTO reservations VALUES ('w', 'a')")
    assert send_and_summarize(ledger, build_admit("b")) == [CORRUPT]
    assert ledger.rebuild() == []
    assert ledger.execute_sql("SELECT * FROM reservations") == []
    corrupt_rows(ledger, "DELETE FROM facts WHERE stage = 'end'")
    assert summarize_findings(ledger.rebuild()) == {("w", "facts")}
    assert ledger.execute_sql("SELECT * FROM reservations") == []


def test_missing_middle_node_blocks_wait_queue_but_not_settlement(ledger, holder_settlement):
    corrupt_rows(ledger, "DELETE FROM lines WHERE operation = 'e'")
    commands = build_get("e"), build_cancel("e"), holder_settlement, build_admit("z")
    assert send_and_summarize(ledger, *commands) == [CORRUPT, CORRUPT, "settled", CORRUPT]
    assert ledger.rebuild() == []
    assert ledger.send(build_get())["reserved_by"] == "c"


def test_stale_wait_queue_rows_never_reach_the_facts(ledger, holder_settlement):
    ledger.execute_sql("CREATE TABLE stale_lines AS SELECT * FROM lines")
    ledger.send_batch(build_cancel("d"), build_cancel("f"))
    ledger.execute_sql("DELETE FROM lines")
    ledger.execute_sql("INSERT INTO lines SELECT * FROM stale_lines")
    commands = build_cancel("g"), holder_settlement, build_admit("z")
    assert send_and_summarize(ledger, *commands) == [CORRUPT, "settled", CORRUPT]
    assert ledger.rebuild() == []
    ledger.instance.sweep_waiters()
    assert send_and_summarize(ledger, build_get("c"), build_get("e")) == ["admitted", "waiting"]
    assert ledger.verify() == []


@pytest.mark.usefixtures("holder_settlement")
def test_sweep_expires_no_waiter_when_node_deadlines_are_altered(ledger):
    corrupt_rows(ledger, "UPDATE lines SET deadline = 1")
    assert ledger.instance.sweep_waiters() == {}
    assert send_and_summarize(ledger, build_get("e")) == ["waiting"]
    assert summarize_findings(ledger.verify()) == {("w", "projections")}


@pytest.mark.usefixtures("holder_settlement")
def test_fact_log_raises_when_a_fact_is_altered(ledger):
    corrupt_rows(ledger, "UPDATE facts SET id = 'other' WHERE position = 4")
    with pytest.raises(CorruptError, match="position 4"):
        ledger.list_log_entries()


@pytest.mark.usefixtures("holder_settlement")
def test_rebuild_restores_every_projection_and_deletes_orphan_rows(ledger):
    ledger.send_batch(*[*build_queued_admissions("ab", f"w{index}") for index in range(300)])
    valid_rows = dump_tables(ledger)
    for table_name in PROJECTIONS:
        ledger.execute_sql(f"DELETE FROM {table_name}")
    ledger.execute_sql("INSERT INTO reservations VALUES ('orphan', 'a')")
    assert len(summarize_findings(ledger.verify())) == 303
    assert rebuild_and_count(ledger) == 303
    assert dump_tables(ledger) == valid_rows
    assert rebuild_and_count(ledger) == 0


def test_rebuild_replays_facts_appended_after_its_snapshot(ledger, holder_settlement, monkeypatch):
    corrupt_rows(ledger, "UPDATE lines SET deadline = NULL WHERE operation = 'e'")
    repair_projections = rebuild._repair_projections

    def settle_then_repair(*arguments):
        assert send_and_summarize(ledger, holder_settlement) == ["settled"]
        return repair_projections(*arguments)

    monkeypatch.setattr(rebuild, "_repair_projections", settle_then_repair)
    assert ledger.rebuild() == []
    assert ledger.send(build_get())["reserved_by"] == "c"
    assert ledger.verify() == []


def test_rebuild_is_safe_when_writers_run_concurrently(ledger):
    stop_event, settled_counts = threading.Event(), {"v": 0, "w": 0}

    def settle_until_stopped(workspace_id):
        # SQLite's write lock is not fair, so writers that never pause would starve the rebuild.
        while not stop_event.wait(0.001):
            operation_id = f"op{settled_counts[workspace_id]}"
            ledger.send(build_admit(operation_id, workspace_id))
            reply = ledger.send(build_settlement(ledger, operation_id, workspace_id))
            if summarize_reply(reply) == "settled":
                settled_counts[workspace_id] += 1

    def delete_head(workspace_id):
        with ledger.database.begin_write() as (connection, _):
            connection.execute(tables.heads.delete().filter_by(workspace=workspace_id))

    def wait_for_settlements():
        threshold = max(settled_counts.values()) + 1
        wait_until(lambda: min(settled_counts.values()) > threshold)

    ledger.send_batch(*map(build_open, settled_counts))
    with ThreadPoolExecutor() as executor:
        writers = [executor.submit(settle_until_stopped, key) for key in settled_counts]
        try:
            for _ in range(4):
                for workspace_id in settled_counts:
                    delete_head(workspace_id)
                assert ledger.rebuild() == []
                wait_for_settlements()
        finally:
            stop_event.set()
    assert [writer.result() for writer in writers] == [None, None]
    for workspace_id, settled_count in settled_counts.items():
        assert ledger.send(build_get(None, workspace_id))["head"]["revision"] == 1 + settled_count
    assert ledger.verify() == []
