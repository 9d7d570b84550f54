import pytest

from settleq.admin.fact_log import (
    FactLogFilter,
    LogFollower,
    fetch_log_page,
    flatten_log_entry,
    iter_log_entries,
)
from settleq.admin.operations import UnknownOperationError, fetch_operation_report
from settleq.core import facts
from settleq.protocol.errors import ArgumentError, CorruptError, RejectedError
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_open,
    build_pause,
    build_store,
    build_transition,
    build_write,
)
from tests.support.ledger import build_settlement, erase_subjects

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


def get_positions(entries):
    return [entry.position for entry in entries]


def list_pages(ledger, log_filter, **options):
    """Follow the cursors from the first page to the last, and return each page's positions."""
    pages, cursor = [], None
    while cursor is not None or not pages:
        page = fetch_log_page(ledger.database, "w", log_filter, cursor=cursor, **options)
        pages.append(get_positions(page.entries))
        cursor = page.next_cursor
    return pages


def test_filter_matches_every_event_of_an_operation(ledger):
    ledger.send_batch(build_open(), build_transition("open"), build_write("a", "", "docs/a.md"))
    ledger.send_batch(build_admit("b", episode="e"), build_settlement(ledger, "a"))

    def list_positions(**conditions):
        return get_positions(iter_log_entries(ledger.database, "w", FactLogFilter(**conditions)))

    assert list_positions(path="docs/") == [3, 4, 6]
    assert list_positions(path="docs/a.md", operation_id="a") == [3, 4, 6]
    assert list_positions(operation_id="a") == [3, 4, 6]
    assert list_positions(episode_id="e") == [2, 5, 7]
    assert list_positions(path="doc") == list_positions(path="docs", episode_id="e") == []


def test_pages_are_complete_in_both_orders_when_operations_span_scans(ledger):
    ledger.send_batch(
        build_open(),
        build_transition("open"),  # Position 2
        build_write("a", "", "docs/a.md"),  # 3 and 4
        build_admit("b", episode="e"),  # 5
        *(build_cancel(f"unrelated{index}") for index in range(260)),
    )
    ledger.send(build_settlement(ledger, "a"))  # 266, and 267 for the grant of b
    ledger.send(build_settlement(ledger, "b"))  # 268
    erase_subjects(ledger, "a")  # 269

    for log_filter, limits, positions in [
        (FactLogFilter(), [100, 269, 1000], list(range(1, 270))),
        (FactLogFilter(path="docs"), [1, 2, 3], [3, 4, 266]),
        (FactLogFilter(episode_id="e"), [1, 2, 5], [2, 5, 267, 268]),
        (FactLogFilter(operation_id="a"), [1, 3], [3, 4, 266, 269]),
    ]:
        for limit in limits:
            for newest_first in (False, True):
                expected = sorted(positions, reverse=newest_first)
                assert list_pages(ledger, log_filter, limit=limit, newest_first=newest_first) == [
                    expected[start : start + limit] for start in range(0, len(expected), limit)
                ]
    assert list_pages(ledger, FactLogFilter(path="missing")) == [[]]


@sqlite_only
def test_cursor_is_unaffected_when_facts_are_appended(ledger):
    ledger.send_batch(build_open(), *map(build_cancel, "abc"))
    first_page = fetch_log_page(ledger.database, "w", limit=2, newest_first=True)
    ledger.send(build_cancel("d"))
    second_page = fetch_log_page(
        ledger.database, "w", limit=2, newest_first=True, cursor=first_page.next_cursor
    )
    assert get_positions(first_page.entries + second_page.entries) == [4, 3, 2, 1]
    assert second_page.next_cursor is None


@sqlite_only
def test_fetch_log_page_rejects_invalid_arguments(ledger):
    for parameter, value in [("limit", 0), ("limit", 1001), ("cursor", -1), ("cursor", 2**63)]:
        with pytest.raises(ArgumentError) as error_info:
            fetch_log_page(ledger.database, "w", **{parameter: value})
        assert error_info.value.parameter == parameter
    with pytest.raises(RejectedError, match="unknown_workspace"):
        fetch_log_page(ledger.database, "w")


@sqlite_only
def test_entries_are_typed_and_redacted(ledger):
    secret = "password = hunter2"
    ledger.send_batch(
        build_open(), build_store("s", content=secret), build_pause("p", actor=secret)
    )
    _, stored, pause_requested, _ = entries = list(iter_log_entries(ledger.database, "w"))
    assert isinstance(stored.event, facts.Stored)
    assert (stored.type, stored.operation_id, pause_requested.operation_id) == ("stored", None, "p")
    assert stored.preview.endswith("password = [redacted]")
    assert pause_requested.event.actor == "password = [redacted]"
    assert "hunter2" not in repr(entries)
    expected_keys = "position id at type stored tool paths input head preview"
    assert list(flatten_log_entry(stored)) == expected_keys.split()


@sqlite_only
def test_follower_returns_each_matching_entry_once(ledger):
    ledger.send_batch(build_open(), build_admit("a"), build_cancel("other"))
    follower = LogFollower(ledger.database, "w", FactLogFilter(path="a.txt"))
    assert get_positions(follower.iter_new_entries()) == [2, 3]
    assert (follower.cursor, list(follower.iter_new_entries())) == (4, [])
    ledger.send(build_settlement(ledger, "a"))
    assert get_positions(follower.iter_new_entries()) == [5]


@sqlite_only
def test_operation_report_has_entries_bodies_and_dead_letters(ledger):
    *_, conflict = ledger.send_batch(build_open(), build_admit("a"), build_write("a", "other"))
    report = fetch_operation_report(ledger.database, "w", "a")
    assert (report.status, report.is_complete) == ("admitted", True)
    assert [entry.type for entry in report.entries] == ["requested", "admitted"]
    assert [dead_letter.id for dead_letter in report.dead_letters] == [conflict["dead_letter"]]
    assert b"from a" in report.get_body("input")
    with pytest.raises(CorruptError, match="none was recorded"):
        report.get_body("result")
    with pytest.raises(UnknownOperationError, match="has not recorded 'b'"):
        fetch_operation_report(ledger.database, "w", "b")
