"""Scenarios for `open`, `admit`, `settle`, `cancel` and `get`."""

import json
from datetime import UTC, datetime

import pytest

from tests.support.commands import (
    OWNER,
    build_admit,
    build_cancel,
    build_get,
    build_open,
    build_settle,
    make_deadline,
    make_object_id,
)
from tests.support.ledger import (
    HOUR_SECONDS,
    build_queued_admissions,
    build_settlement,
    summarize_reply,
)

PAST_DEADLINE = "2001-01-01T00:00:00Z"
FUTURE_DEADLINE = "2999-01-01T00:00:00+05:30"
UNKNOWN_PROFILE = "sha256:" + "f" * 64
WRONG_SECRET = "x" * 32
BAD_PATH_ARGS = {"path": "../a", "content": ""}
OVERSIZED_RESULT = "x" * 1023  # With its quotes, one byte over the lowest `max_result_bytes`.


def defer_settlement(operation_id, **options):
    """Return a function that builds a settlement from a ledger's grant to `operation_id`."""
    return lambda ledger: build_settlement(ledger, operation_id, **options)


def defer_admission_on_head(operation_id, fields=None, **head_overrides):
    """Return a function that builds an admission whose `base` is a ledger's current head."""

    def build_admission(ledger):
        base = ledger.send(build_get())["head"] | head_overrides
        return build_admit(operation_id, base=base, **fields or {})

    return build_admission


# Each step is a command, or a function that builds one, and the summary of the expected reply.
SCENARIOS = {
    "open": [
        (build_open("v", secret=WRONG_SECRET), "rejected bad_proof"),
        (build_open("v", owner="unknown-owner"), "rejected bad_proof"),
        (build_open("v") | {"tree": make_object_id("other")}, "rejected bad_proof"),
        (build_get(workspace="v"), "rejected unknown_workspace"),
        (build_admit("a", "v"), "rejected unknown_workspace"),
        (build_cancel("a", "v"), "rejected unknown_workspace"),
        (build_open("v"), "opened"),
        (build_open("v", secret=WRONG_SECRET), "opened adopted"),
        (build_open("v", commit=make_object_id("other"), secret=WRONG_SECRET), "rejected conflict"),
        (build_admit("a", "v"), "admitted"),
        (build_admit("a"), "admitted"),
        (build_admit("a", "V"), "rejected unknown_workspace"),
    ],
    "retry_adopts_current_state": [
        (build_get("a"), "unknown"),
        (build_admit("a"), "admitted"),
        (build_admit("b"), "waiting"),
        (build_admit("a"), "admitted adopted"),
        (build_admit("b"), "waiting adopted"),
        (defer_settlement("a"), "settled"),
        (defer_settlement("a"), "settled adopted"),
        (defer_settlement("a", secret=WRONG_SECRET), "settled adopted"),
        (build_admit("a"), "settled adopted"),
        (build_admit("b"), "admitted adopted"),
        (build_get("a"), "settled"),
    ],
    "body_comparison": [
        (build_admit("a"), "admitted"),
        (json.dumps(build_admit("a"), sort_keys=True, indent=2).encode(), "admitted adopted"),
        (build_admit("a", deadline=PAST_DEADLINE, base=None, actor=None), "admitted adopted"),
        (build_admit("a", actor="someone"), "rejected conflict"),
        (defer_settlement("a", result={"n": 1, "m": 2}), "settled"),
        (defer_settlement("a", result={"m": 2, "n": 1}), "settled adopted"),
        (defer_settlement("a", result={"n": 1.0, "m": 2}), "rejected conflict"),
        (defer_settlement("a", result={"n": True, "m": 2}), "rejected conflict"),
        (
            defer_settlement("a", result={"n": 1, "m": 2}, kind="no_workspace_change"),
            "rejected conflict",
        ),
    ],
    "base_is_decided_immediately": [
        (defer_admission_on_head("epoch", epoch=2), "refused stale_base"),
        (defer_admission_on_head("revision", revision=10**30), "refused stale_base"),
        (defer_admission_on_head("event", event="other"), "refused stale_base"),
        (defer_admission_on_head("commit", commit=make_object_id("other")), "refused stale_base"),
        (defer_admission_on_head("tree", tree=make_object_id("other")), "refused stale_base"),
        (defer_admission_on_head("a"), "admitted"),
        (defer_admission_on_head("busy"), "refused busy"),
        (defer_admission_on_head("stale", revision=2), "refused stale_base"),
        (
            defer_admission_on_head("late", {"deadline": PAST_DEADLINE}, revision=2),
            "refused expired",
        ),
        (defer_settlement("a", kind="no_workspace_change"), "settled"),
        (defer_admission_on_head("busy"), "refused busy adopted"),
        (build_admit("busy"), "rejected conflict"),
        (defer_settlement("busy"), "rejected not_admitted"),
        (defer_admission_on_head("b"), "admitted"),
    ],
    "retry_keeps_first_deadline": [
        (build_admit("late", deadline=PAST_DEADLINE), "refused expired"),
        (build_admit("late", deadline=FUTURE_DEADLINE), "refused expired adopted"),
        (build_admit("earliest", deadline="0001-01-01T00:00:00+23:59"), "refused expired"),
        (build_admit("a", deadline=FUTURE_DEADLINE), "admitted"),
        (build_admit("b", deadline="9999-12-31T23:59:59-23:59"), "waiting"),
        (build_admit("b", deadline=PAST_DEADLINE), "waiting adopted"),
    ],
    "cancel": [
        (build_cancel("early"), "refused cancelled"),
        (build_cancel("early"), "refused cancelled adopted"),
        (build_admit("early"), "refused cancelled"),
        (build_admit("a"), "admitted"),
        (build_admit("b"), "waiting"),
        (build_admit("c"), "waiting"),
        (build_cancel("b"), "refused cancelled"),
        (build_admit("b"), "refused cancelled adopted"),
        (build_cancel("a"), "admitted"),
        (build_cancel("a"), "admitted adopted"),
        (build_get("c"), "waiting"),
        (defer_settlement("a"), "settled"),
        (build_cancel("a"), "settled adopted"),
        (defer_settlement("c"), "settled"),
        (build_cancel("c"), "settled"),
    ],
    "admit_rejection_order": [
        (b"[" * (8 * 2**20 + 1), "rejected too_large"),
        (build_admit("a", "v", args=BAD_PATH_ARGS, extra=1), "rejected malformed"),
        (build_admit("a", "v", args=BAD_PATH_ARGS), "rejected bad_path"),
        (build_admit("a", "v", profile=UNKNOWN_PROFILE), "rejected unknown_workspace"),
        (
            build_admit("a", profile=UNKNOWN_PROFILE, deadline=PAST_DEADLINE),
            "rejected unknown_profile",
        ),
        (build_get("a"), "unknown"),
        (build_admit("a"), "admitted"),
        (build_admit("a", profile=UNKNOWN_PROFILE), "rejected conflict"),
    ],
    "settle_rejection_order": [
        (build_admit("a", max_result_bytes=1024), "admitted"),
        (build_admit("b"), "waiting"),
        (defer_settlement("c", result="x" * 2**20, paths=["../a"]), "rejected result_limit"),
        (defer_settlement("c", paths=["../a"]), "rejected bad_path"),
        (defer_settlement("c", secret=WRONG_SECRET), "rejected not_admitted"),
        (defer_settlement("b", secret=WRONG_SECRET), "rejected not_admitted"),
        (
            defer_settlement("a", result=OVERSIZED_RESULT, dispatch="x", secret=WRONG_SECRET),
            "rejected bad_proof",
        ),
        (defer_settlement("a", result=OVERSIZED_RESULT, dispatch="x"), "rejected mismatch"),
        (defer_settlement("a", result=OVERSIZED_RESULT), "rejected result_limit"),
        (defer_settlement("a", result=OVERSIZED_RESULT[1:]), "settled"),
    ],
    "signed_fields_must_match_grant": [
        (build_admit("a"), "admitted"),
        (
            defer_settlement("a", kind="operation_failed_no_effect", dispatch="x"),
            "rejected mismatch",
        ),
        (defer_settlement("a", parent=make_object_id("other")), "rejected mismatch"),
        (defer_settlement("a", paths=["b.txt"]), "rejected mismatch"),
        (defer_settlement("a", paths=["a.txt", "b.txt"]), "rejected mismatch"),
        (defer_settlement("a", paths=[]), "rejected mismatch"),
        (defer_settlement("a", profile=UNKNOWN_PROFILE), "rejected mismatch"),
        (defer_settlement("a", commit=build_open()["commit"]), "rejected mismatch"),
        (defer_settlement("a", tree=build_open()["tree"]), "rejected mismatch"),
        (build_get("a"), "admitted"),
    ],
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_rules_return_expected_replies(ledger, scenario):
    ledger.send(build_open())
    for step_index, (command, expected) in enumerate(SCENARIOS[scenario]):
        facts_before = ledger.dump_facts()
        reply = ledger.send(command(ledger) if callable(command) else command)
        assert summarize_reply(reply) == expected, (step_index, reply)
        assert len(reply.get("message", "").encode()) < 1024
        if reply["adopted"] or reply["status"] == "rejected":
            assert ledger.dump_facts() == facts_before, step_index
    assert ledger.verify() == []


def test_replies_have_documented_fields(ledger):
    files = [{"path": path, "content": ""} for path in ("é", "z", "Z")]
    opened, admitted, waiting = ledger.send_batch(
        build_open(), build_admit("a", tool="Patch", args={"files": files}), build_admit("b")
    )
    fact_ids = [entry["id"] for entry in ledger.list_log_entries()]
    base = {
        "epoch": 1,
        "revision": 1,
        "event": fact_ids[0],
        "commit": make_object_id("c"),
        "tree": make_object_id("t"),
    }
    grant_fields = {
        "adopted": False,
        "dispatch": fact_ids[2],
        "base": base,
        "paths": ["Z", "z", "é"],
        "profile": admitted["profile"],
    }
    grant_age = datetime.now(UTC) - datetime.fromisoformat(admitted.pop("admitted_at"))
    assert abs(grant_age.total_seconds()) < 60
    assert opened == {"status": "opened", "adopted": False, "head": base}
    assert admitted == {"status": "admitted", **grant_fields, "cancel_requested": False}
    assert waiting == {"status": "waiting", "adopted": False}
    assert ledger.send(build_cancel("a"))["cancel_requested"] is True

    result = {"big": 2**70, "text": "\0é"}
    settlement = build_settle("a", admitted, result=result)
    settled, current = ledger.send_batch(settlement, build_get())
    head = {
        "epoch": 1,
        "revision": 2,
        "event": ledger.list_log_entries()[-2]["id"],
        "commit": settlement["outcome"]["commit"],
        "tree": settlement["outcome"]["tree"],
    }
    outcome_fields = {"kind": "successor", "result": result, "committed_successor": head}
    assert settled == {"status": "settled", **grant_fields, **outcome_fields}
    assert current == {
        "status": "current",
        "adopted": False,
        "head": head,
        "owner": OWNER,
        "repository": "repo",
        "reserved_by": "b",
        "waiting": 0,
    }

    assert ledger.send(build_settlement(ledger, "b"))["base"] == head
    assert ledger.send_batch(build_get("a"), build_open()) == [settled, opened | {"adopted": True}]


@pytest.mark.parametrize("kind", ["no_workspace_change", "operation_failed_no_effect"])
def test_settle_releases_reservation_and_keeps_head_when_outcome_has_no_effect(ledger, kind):
    opened, admitted = ledger.send_batch(*build_queued_admissions("a"))
    settled, current = ledger.send_batch(build_settle("a", admitted, kind=kind), build_get())
    assert settled["kind"] == kind
    assert (settled["result"], settled["committed_successor"]) == (None, None)
    assert (current["head"], current["reserved_by"]) == (opened["head"], None)


def test_get_returns_input_as_first_recorded(ledger):
    first_admit = build_admit("a", deadline=FUTURE_DEADLINE, actor="me", message="\0why")
    second_admit = build_admit("b")
    input_reads = build_get("a", input=True), build_get("b", input=True)
    same_batch_replies = ledger.send_batch(build_open(), first_admit, second_admit, *input_reads)
    later_batch_replies = ledger.send_batch(
        first_admit | {"deadline": PAST_DEADLINE}, build_cancel("b"), *input_reads
    )
    for replies in (same_batch_replies, later_batch_replies):
        assert [reply["input"] for reply in replies[-2:]] == [first_admit, second_admit]
    replies_without_input = ledger.send_batch(
        build_get("a"),
        build_get("a", input=False),
        build_get("c", input=True),
        build_get(input=True),
    )
    assert not any("input" in reply for reply in replies_without_input)


def test_wake_ups_list_changed_operations_then_holder(ledger):
    ledger.send(build_open())
    for command, expected in [
        (build_admit("a"), ["a admitted"]),
        (build_admit("b", deadline=make_deadline(HOUR_SECONDS)), ["b waiting", "a admitted"]),
        (build_admit("c"), ["c waiting", "a admitted"]),
        (build_admit("c"), ["c waiting", "a admitted"]),
        (build_cancel("d"), ["d refused", "a admitted"]),
        (build_cancel("a"), ["a admitted"]),
        (build_get("a"), []),
        (build_admit("c", actor="other"), []),
        (defer_settlement("a"), ["a settled", "b refused", "c admitted"]),
        (defer_settlement("a"), ["a settled", "c admitted"]),
        (defer_settlement("c"), ["c settled"]),
    ]:
        if callable(command):
            ledger.shift_clock(2 * HOUR_SECONDS)
            command = command(ledger)
        (result,) = ledger.apply_commands(command)
        actual = [f"{wake_up.operation} {wake_up.status}" for wake_up in result.wake_ups]
        assert actual == expected, command
        assert result.workspace == "w" or not expected
