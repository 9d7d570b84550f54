"""Recording and resolving dead letters, and dry runs."""

import hashlib
import json

from settleq.ledger.dead_letters import load_bodies
from settleq.protocol.decoding import decode_command
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_open,
    build_settle,
    build_transition,
    convert_to_json,
    encode_json,
    make_deadline,
)
from tests.support.ledger import (
    HOUR_SECONDS,
    build_queued_admissions,
    build_settlement,
    send_and_summarize,
)


def list_codes_and_counts(ledger):
    return [(dead_letter.code, dead_letter.count) for dead_letter in ledger.list_dead_letters()]


def test_dead_letter_count_increments_when_same_bytes_are_rejected(ledger):
    malformed = b"\0\xff not JSON"
    replies = ledger.send_batch(malformed, build_admit("a"), malformed)
    replies += ledger.send_batch(malformed)
    first, second = ledger.list_dead_letters()
    assert [reply["dead_letter"] for reply in replies] == [first.id, second.id, first.id, first.id]
    assert (first.code, first.count) == ("malformed", 3)
    assert (second.code, second.count, second.workspace) == ("unknown_workspace", 1, "w")
    assert first.first_seen < second.first_seen < first.last_seen
    assert load_bodies(ledger.database, [first.id, second.id]) == {
        first.id: malformed,
        second.id: encode_json(build_admit("a")),
    }


def test_rejected_get_records_no_dead_letter(ledger):
    replies = ledger.send_batch(build_get(), build_get(extra=1))
    assert [reply["dead_letter"] for reply in replies] == [None, None]
    assert ledger.list_dead_letters() == []


def test_dead_letter_stores_prefix_and_digest_when_delivery_is_oversized(ledger):
    oversized = b"x" * 2**23
    ledger.send_batch(oversized + b"1", oversized + b"2")
    dead_letter, _ = ledger.list_dead_letters()
    assert (dead_letter.code, dead_letter.size) == ("too_large", 2**23 + 1)
    assert dead_letter.digest == hashlib.sha256(oversized + b"1").hexdigest()
    assert load_bodies(ledger.database, [dead_letter.id]) == {dead_letter.id: oversized[:4096]}
    assert not dead_letter.replayable


def test_retry_resolves_dead_letter_when_encoding_or_proof_differs(ledger):
    ledger.send_batch(
        build_admit("a"),
        build_admit("b"),
        build_admit("a", actor="other"),
        build_open(secret="forged"),
    )
    retry = build_admit("a", deadline=make_deadline(HOUR_SECONDS))
    ledger.send_batch(build_open(), json.dumps(retry, indent=1).encode())
    assert [dead_letter.operation for dead_letter in ledger.list_dead_letters()] == ["b", "a"]

    forged, signed = build_settlement(ledger, "a", secret="forged"), build_settlement(ledger, "a")
    summaries = send_and_summarize(ledger, forged, signed, build_admit("b"))
    assert summaries == ["rejected bad_proof", "settled", "admitted"]
    (unresolved,) = ledger.list_dead_letters()
    assert "other" in unresolved.preview


def test_dead_letter_becomes_unresolved_when_rejected_again(ledger):
    ledger.send_batch(build_cancel("a"), build_open(), build_cancel("a"))
    assert ledger.list_dead_letters() == []
    ledger.execute_unchecked_sql("UPDATE facts SET id = 'other'")
    ledger.send(build_cancel("a"))
    assert list_codes_and_counts(ledger) == [("corrupt", 2)]


def test_dry_run_predicts_replies_across_batches(ledger):
    ledger.send_batch(*build_queued_admissions(["holder", "old"]))
    settlement = build_settle("holder", ledger.send(build_get("holder")), result=[1])
    commands = [
        build_transition("open"),
        build_admit("a", episode="e"),
        build_admit("b"),
        build_cancel("old"),
        settlement,
        settlement,
        build_admit("c", episode="e"),
        build_admit("a", actor="other"),
        build_transition("close"),
        build_get("c"),
        build_get("b", input=True),
        build_get(revision=1),
        build_get(),
        build_open("new"),
        build_open("new"),
        build_admit("a", "new"),
    ]

    def select_deterministic_fields(reply):
        field_names = "status", "adopted", "code", "result", "input", "waiting", "reserved_by"
        return [reply.get(field_name) for field_name in field_names]

    batches = [[decode_command(encode_json(command))] for command in commands]
    predicted = [
        select_deterministic_fields(convert_to_json(result.reply))
        for result in ledger.apply_dry_run(batches)
    ]
    assert len(ledger.list_log_entries()) == 4
    assert predicted == list(map(select_deterministic_fields, ledger.send_batch(*commands)))
