"""Replaying dead letters. Each replay is also compared with its dry run."""

import pytest

from settleq.admin.dead_letters import DeadLetterSelection
from settleq.admin.replay import open_replay
from settleq.core.rules import scheduling
from settleq.protocol.deliveries import InvalidDelivery, build_poison_error
from settleq.protocol.errors import RejectedError
from settleq.protocol.generated_ids import generate_operation_id
from settleq.protocol.replies import get_reply_status
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_move,
    build_open,
    build_pause,
    build_store,
    build_transition,
    build_unpause,
    encode_json,
    make_deadline,
    make_object_id,
)
from tests.support.ledger import (
    HOUR_SECONDS,
    build_settlement,
    dump_tables,
    send_and_summarize,
    shift_clock,
    sweep_all,
)

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])
SELECT_ALL = DeadLetterSelection(select_all=True)
YEAR_SECONDS = 365 * 24 * HOUR_SECONDS


@pytest.fixture
def run_replay(settings, ledger):
    """A function that replays its ids, or all dead letters, and returns each outcome's summary."""

    def summarize_outcomes(outcomes):
        return [f"{item.status} {item.reason or get_reply_status(item.reply)}" for item in outcomes]

    def run(*ids):
        with open_replay(settings, DeadLetterSelection(ids=ids, select_all=True)) as replay:
            tables_before = dump_tables(ledger)
            predicted = summarize_outcomes(replay.iter_outcomes(dry_run=True))
            assert dump_tables(ledger) == tables_before
            outcomes = list(replay.iter_outcomes())
        assert summarize_outcomes(outcomes) == predicted
        unresolved_ids = {dead_letter.id for dead_letter in ledger.list_dead_letters()}
        for outcome in outcomes:
            assert outcome.is_resolved == (outcome.dead_letter_id not in unresolved_ids)
            assert outcome.is_resolved or outcome.message
        return predicted

    return run


def build_timed_admit(operation, timeout=HOUR_SECONDS, **fields):
    return build_admit(operation, deadline=make_deadline(timeout), **fields)


def send_rejected(ledger, *commands):
    return [reply["dead_letter"] for reply in ledger.send_batch(*commands)]


def send_while_corrupt(ledger, *commands):
    """Make a dead letter of each of `commands` for the open workspace, and return their ids."""
    ledger.execute_unchecked_sql("DELETE FROM heads")
    dead_letter_ids = send_rejected(ledger, *commands)
    ledger.rebuild()
    return dead_letter_ids


def record_undecoded(ledger, command, error):
    delivery = InvalidDelivery.from_error(encode_json(command), error, {})
    return ledger.instance.apply_batch([delivery])[0].reply.dead_letter


@sqlite_only
def test_bulk_replay_skips_unsafe_commands_and_applies_them_by_id(ledger, run_replay):
    head = ledger.send(build_open())["head"]
    ledger.send(build_transition("open"))
    cases = [
        ("move", "moved", build_move("rebase", "m", head, make_object_id("other"))),
        ("generated_id", "admitted", build_timed_admit(generate_operation_id())),
        ("generated_id", "waiting", build_timed_admit("19b00000000-0123456789abcdef")),
        ("open_ended", "waiting", build_admit("a")),
        ("expired", "waiting", build_timed_admit("b", -1)),
        ("pause", "waiting", build_pause("p", deadline=make_deadline(-1))),
        ("transition", "episode", build_transition("checkpoint")),
        ("ambiguous", "waiting", build_timed_admit("c")),
        ("ambiguous", "refused", build_cancel("c")),
    ]
    ids = send_while_corrupt(ledger, *(command for *_, command in cases))
    tables_before = dump_tables(ledger)
    assert run_replay() == [f"skipped {reason}" for reason, *_ in cases]
    assert dump_tables(ledger) == tables_before
    assert run_replay(*ids) == [f"applied {status}" for _, status, _ in cases]
    assert ledger.verify() == []


@sqlite_only
def test_bulk_replay_spares_later_holder_of_the_same_id(ledger, run_replay):
    send_rejected(ledger, build_unpause("p"), build_cancel("a"))
    ledger.send_batch(build_open(), build_pause("p"), build_admit("a"))
    assert run_replay() == ["skipped early_unpause", "skipped active_operation"]


@sqlite_only
def test_bulk_replay_applies_commands_that_are_safe_when_late(ledger, run_replay):
    ledger.send_batch(build_open(), build_admit("a"), build_pause("p"))
    send_while_corrupt(
        ledger,
        build_settlement(ledger, "a"),
        build_unpause("p"),
        build_store("s"),
        build_transition("open"),
        build_cancel("c"),
    )
    statuses = "settled", "unpaused", "stored", "episode", "refused"
    assert run_replay() == [f"applied {status}" for status in statuses]


def test_replayed_admission_does_not_expire_when_it_waits(ledger, run_replay):
    *_, expired_id = send_rejected(
        ledger, *map(build_timed_admit, "ab"), build_timed_admit("c", -1)
    )
    ledger.send(build_open())
    assert run_replay() == ["applied admitted", "applied waiting", "skipped expired"]
    assert run_replay(expired_id) == ["applied waiting"]
    shift_clock(ledger, YEAR_SECONDS)
    assert sweep_all(ledger) == []
    for operation_id in "abc":
        reply = ledger.send(build_admit(operation_id))
        assert (reply["status"], reply["adopted"]) == ("admitted", True)
        assert not reply.get("deadline_passed")
        ledger.send(build_settlement(ledger, operation_id))


def test_replay_records_nothing_when_command_would_be_refused(ledger, run_replay, monkeypatch):
    head = ledger.send(build_open())["head"]
    stale_head, tree = head | {"revision": 2}, make_object_id("other")
    ledger.send_batch(
        build_transition("open", episode="closed"),
        build_transition("close", episode="closed"),
        build_transition("open"),
        build_admit("holder"),
        build_admit("waiter", episode="e"),
    )
    cases = [
        ("stale_base", build_admit("a", base=stale_head)),
        ("busy", build_admit("b", base=head)),
        ("line_full", build_admit("c")),
        ("line_full", build_pause("p")),
        ("episode_closed", build_admit("d", episode="closed")),
        ("stale_base", build_move("rebase", "m", stale_head, tree)),
        ("busy", build_move("rebase", "n", head, tree)),
        ("bad_transition", build_transition("recover")),
        ("still_alive", build_transition("detach", older_than=HOUR_SECONDS)),
        ("episode_closed", build_transition("checkpoint", episode="closed")),
        ("busy", build_transition("close")),
    ]
    ids = send_while_corrupt(ledger, *(command for _, command in cases))
    monkeypatch.setattr(scheduling, "MAX_WAITERS", 1)
    tables_before = dump_tables(ledger)
    assert run_replay(*ids) == [f"failing {reason}" for reason, _ in cases]
    assert dump_tables(ledger) == tables_before


def test_replay_decides_each_command_after_the_previous_ones(ledger, run_replay):
    head = ledger.send(build_open())["head"]
    first, second = (build_admit(operation_id, base=head) for operation_id in "ab")
    send_while_corrupt(ledger, first, second, build_timed_admit("c"))
    assert run_replay() == ["applied admitted", "failing busy", "applied waiting"]
    assert send_and_summarize(ledger, build_get("b")) == ["unknown"]
    assert ledger.verify() == []


@sqlite_only
def test_replay_fails_when_operation_was_cancelled_or_has_ended(ledger, run_replay):
    send_rejected(ledger, build_timed_admit("a"), build_cancel("b"))
    ledger.send_batch(build_open(), build_cancel("a"), build_admit("b"))
    ledger.send_batch(build_settlement(ledger, "b"), build_timed_admit("d", -1))
    record_undecoded(ledger, build_timed_admit("d"), RejectedError("malformed", "Unknown field."))
    assert run_replay() == ["failing cancelled", "failing ended", "failing expired"]


@sqlite_only
def test_replay_loads_poison_only_when_selected_by_id(ledger, run_replay):
    ledger.send_batch(build_open(), build_admit("a"))
    error = build_poison_error("3 workers crashed.")
    ids = [record_undecoded(ledger, build_timed_admit(name), error) for name in "ab"]
    ids += send_rejected(ledger, b"x" * (2**23 + 1))
    assert run_replay() == ["skipped poison", "skipped poison", "skipped incomplete"]
    assert run_replay(*ids) == ["adopted admitted", "applied waiting", "failing incomplete"]


@sqlite_only
def test_replay_continues_when_a_body_is_corrupt(ledger, run_replay):
    corrupt_id, _ = send_rejected(ledger, *map(build_timed_admit, "ab"))
    ledger.send(build_open())
    statement = "UPDATE dead_letters SET body = :body WHERE id = :id"
    ledger.execute_sql(statement, body=b"{}", id=corrupt_id)
    assert run_replay() == ["failing unreadable", "applied admitted"]


def test_replay_resolves_retries_of_the_same_command(ledger, run_replay):
    first_id, _ = send_rejected(ledger, build_timed_admit("a", -2), build_timed_admit("a", -1))
    ledger.send(build_open())
    assert run_replay(first_id) == ["applied admitted"]
    assert ledger.list_dead_letters() == []
    assert run_replay(first_id) == ["adopted admitted"]


def test_replay_preserves_order_across_batches(ledger, run_replay):
    operation_ids = [f"op{number}" for number in range(300, 0, -1)]
    send_rejected(ledger, *map(build_timed_admit, [*operation_ids, "op300"]), b"{oops")
    ledger.send(build_open())
    expected = ["applied admitted", *["applied waiting"] * 299, "adopted admitted"]
    assert run_replay() == [*expected, "failing malformed"]
    requests = [entry for entry in ledger.list_log_entries() if entry["type"] == "requested"]
    assert [entry["operation"] for entry in requests] == operation_ids
    assert [dead_letter.count for dead_letter in ledger.list_dead_letters()] == [2]


@sqlite_only
def test_replay_resumes_when_interrupted(settings, ledger, run_replay):
    send_rejected(ledger, *(build_cancel(f"op{index}") for index in range(260)))
    ledger.send(build_open())
    with open_replay(settings, SELECT_ALL) as replay:
        next(replay.iter_outcomes())
    assert run_replay() == ["applied refused"] * 4
