"""Scenarios for the wait queue: its order, its length limit, deadlines and the sweep."""

from settleq.core.rules.scheduling import MAX_REFUSALS_PER_COMMAND
from tests.support.commands import build_admit, build_cancel, build_get, build_open, make_deadline
from tests.support.ledger import (
    HOUR_SECONDS,
    build_queued_admissions,
    build_settlement,
    send_and_summarize,
    sweep_all,
)


def build_expiring_admissions(admission_count, workspace_id="w"):
    """Build the admissions `x0`, `x1` and so on, whose deadline is in one hour."""
    return [
        build_admit(f"x{index}", workspace_id, deadline=make_deadline(HOUR_SECONDS))
        for index in range(admission_count)
    ]


def test_wait_queue_stays_fifo_when_waiters_are_cancelled(ledger):
    ledger.send_batch(*build_queued_admissions("hgfedcb"))
    ledger.send_batch(build_cancel("g"), build_cancel("d"), build_cancel("b"), build_admit("a"))
    grants = []
    while holder_id := (current := ledger.send(build_get()))["reserved_by"]:
        settled = ledger.send(build_settlement(ledger, holder_id))
        assert settled["base"] == current["head"]
        grants.append((holder_id, current["waiting"], settled["committed_successor"]["revision"]))
    assert grants == [("h", 4, 2), ("f", 3, 3), ("e", 2, 4), ("c", 1, 5), ("a", 0, 6)]
    assert ledger.verify() == []


def test_wait_queue_is_limited_to_ten_thousand_waiters(ledger):
    commands = build_queued_admissions(map(str, range(10_001)))
    assert send_and_summarize(ledger, *commands)[-1] == "waiting"
    assert send_and_summarize(
        ledger,
        build_admit("overflow"),
        build_cancel("7"),
        build_admit("overflow"),
        build_admit("replacement"),
        build_admit("second-overflow"),
    ) == [
        "refused line_full",
        "refused cancelled",
        "refused line_full adopted",
        "waiting",
        "refused line_full",
    ]
    assert ledger.send(build_get())["waiting"] == 10_000


def test_deadline_expires_waiter_on_access_but_never_holder(ledger):
    ledger.send_batch(*build_queued_admissions("abcd", deadline=make_deadline(HOUR_SECONDS)))
    ledger.shift_clock(2 * HOUR_SECONDS)
    assert send_and_summarize(
        ledger, build_get("b"), build_admit("c"), build_cancel("d"), build_get("a")
    ) == ["refused expired", "refused expired adopted", "refused expired", "admitted"]
    assert ledger.instance.sweep_waiters() is None
    assert send_and_summarize(ledger, build_settlement(ledger, "a")) == ["settled"]


def test_sweep_finishes_expiry_when_command_reaches_refusal_limit(ledger):
    ledger.send_batch(
        *build_queued_admissions("a"),
        *build_expiring_admissions(2 * MAX_REFUSALS_PER_COMMAND + 5),
        build_admit("no-deadline"),
    )
    ledger.shift_clock(2 * HOUR_SECONDS)
    _, current = ledger.send_batch(build_settlement(ledger, "a"), build_get())
    assert (current["reserved_by"], current["waiting"]) == (None, MAX_REFUSALS_PER_COMMAND + 6)
    admission_with_base = build_admit("with-base", base=current["head"])
    assert send_and_summarize(ledger, admission_with_base) == ["refused busy"]
    assert sweep_all(ledger)[-1] == ("w", "no-deadline", "admitted")
    assert ledger.verify() == []


def test_sweep_grants_free_reservation_when_no_waiter_is_expired(ledger):
    ledger.send_batch(
        *build_queued_admissions("a"),
        *build_expiring_admissions(MAX_REFUSALS_PER_COMMAND),
        build_admit("no-deadline"),
    )
    ledger.shift_clock(2 * HOUR_SECONDS)
    ledger.send(build_settlement(ledger, "a"))
    assert sweep_all(ledger) == [("w", "no-deadline", "admitted")]


def test_grant_refuses_waiter_and_tries_next_when_input_is_missing(ledger):
    ledger.send_batch(*build_queued_admissions("abcd"))
    ledger.clear_artifact_body("b/input")
    ledger.clear_artifact_body("c/preview")
    assert send_and_summarize(
        ledger, build_settlement(ledger, "a"), build_get("b"), build_get("c"), build_get("d")
    ) == ["settled", "refused evidence_unavailable", "refused evidence_unavailable", "admitted"]


def test_admission_is_granted_when_clock_steps_back(ledger):
    opened = ledger.send(build_open())
    ledger.shift_clock(-2 * HOUR_SECONDS)
    admission = build_admit("a", base=opened["head"], deadline=make_deadline(-HOUR_SECONDS))
    assert send_and_summarize(ledger, admission, build_admit("b")) == ["admitted", "waiting"]
    assert ledger.verify() == []
