"""A batch behaves as its commands would one at a time, and isolates a command that fails."""

import gc
import json
import random
import re

import pytest

from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.rules import dispatch
from settleq.ledger.dry_run import Overlay
from settleq.protocol.decoding import decode_command
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_open,
    build_settle,
    convert_to_json,
    encode_json,
    make_object_id,
)
from tests.support.ledger import (
    NOT_ADMITTED,
    build_queued_admissions,
    build_settlement,
    dump_tables,
    make_artifact_key,
    send_and_summarize,
    summarize_reply,
    use_artifact_keys,
)


def iter_random_commands(ledger, workspace_id, seed):
    generator = random.Random(seed)
    state = ledger.send(build_get(workspace=workspace_id))
    holder = state["reserved_by"] or "nobody"
    admitted = (
        ledger.send(build_get(holder, workspace_id)) if state["reserved_by"] else NOT_ADMITTED
    )
    object_id = make_object_id(seed)
    for _ in range(20):
        operation_id = f"op{generator.randrange(8 + 4 * seed)}"
        yield generator.choice(
            [
                *[build_admit(operation_id, workspace_id)] * 3,
                build_admit(operation_id, workspace_id, base=state["head"]),
                build_cancel(operation_id, workspace_id),
                build_get(operation_id, workspace_id),
                build_get(workspace=workspace_id),
                build_settle(
                    holder, admitted, workspace_id, commit=object_id, tree=object_id, result=seed
                ),
                build_settle(holder, admitted, workspace_id, secret="forged"),
                build_open(workspace_id),
                b"malformed",
            ]
        )


def normalize_replies(replies):
    """Return `replies` as JSON, without the fields that depend on the time or the workspace id."""
    return re.sub(r'"(event|dispatch|admitted_at|dead_letter)": "[^"]*"', "", json.dumps(replies))


def decode_commands(commands):
    return [decode_command(encode_json(command)) for command in commands]


def run_dry(ledger, batches):
    results = ledger.apply_dry_run(map(decode_commands, batches))
    return [convert_to_json(result.reply) for result in results]


def test_batch_gives_same_replies_as_single_commands(ledger):
    ledger.send_batch(build_open("single"), build_open("batched"))
    statuses = set()
    for seed in range(8):
        expected = [
            ledger.send(command) for command in iter_random_commands(ledger, "single", seed)
        ]
        actual = ledger.send_batch(*iter_random_commands(ledger, "batched", seed))
        assert normalize_replies(actual) == normalize_replies(expected)
        statuses |= {reply["status"] for reply in expected}
    assert len(statuses) == 8
    assert ledger.verify() == []


def test_batch_rejects_only_the_command_whose_rows_are_refused(ledger):
    ledger.send_batch(build_open(), *build_queued_admissions("a", "bad"))
    ledger.send(build_settlement(ledger, "a", "bad"))
    ledger.execute_unchecked_sql("UPDATE bindings SET operation = 'b'")
    commands = build_admit("a"), build_admit("b", "bad"), build_admit("b"), build_admit("c", "bad")
    expected = ["admitted", "rejected corrupt", "waiting", "admitted"]
    assert send_and_summarize(ledger, *commands) == expected
    assert [dead_letter.count for dead_letter in ledger.list_dead_letters()] == [1]


def test_batch_rejects_and_rolls_back_only_the_command_that_raises(ledger, monkeypatch):
    decide_command = dispatch.decide_command

    def decide_then_raise(workspace, delivery, *arguments):
        decision = decide_command(workspace, delivery, *arguments)
        if b"from b" in delivery.text:
            raise ZeroDivisionError
        return decision

    monkeypatch.setattr(dispatch, "decide_command", decide_then_raise)
    expected = ["opened", "admitted", "rejected poison", "waiting", "unknown"]
    assert send_and_summarize(ledger, *build_queued_admissions("abc"), build_get("b")) == expected
    assert ledger.verify() == []


@pytest.mark.parametrize("field", ["result", "input"])
def test_batch_ends_early_when_replies_are_large(ledger, field):
    large_text = "x" * 1_000_000
    arguments = {"path": "a", "content": large_text if field == "input" else ""}
    _, admitted = ledger.send_batch(build_open(), build_admit("a", args=arguments))
    ledger.send(build_settle("a", admitted, result=large_text if field == "result" else None))
    commands = [*[build_get("a", input=True)] * 20, build_admit("last")]
    assert 1 < len(ledger.instance.apply_batch(decode_commands(commands))) < 20
    assert summarize_reply(ledger.send(build_get("last"))) == "unknown"
    *get_replies, last_reply = ledger.send_batch(*commands)
    assert [large_text in str(reply[field]) for reply in get_replies] == [True] * 20
    assert summarize_reply(last_reply) == "admitted"


def test_batch_is_freed_without_the_cycle_collector(ledger):
    gc.collect()
    gc.disable()
    try:
        ledger.send_batch(*build_queued_admissions("abc"))
        assert not [value for value in gc.get_objects() if isinstance(value, WorkspaceAggregate)]
    finally:
        gc.enable()


@pytest.mark.parametrize("batch_size", [1, 7])
def test_dry_run_gives_same_replies_as_real_batches(ledger, batch_size):
    ledger.send_batch(*build_queued_admissions("abc"))
    # These change the stored node of c, and then restore it.
    prefix = [build_admit("d"), build_cancel("d"), build_get("c")]
    for seed in range(4):
        commands = [*prefix, *iter_random_commands(ledger, "w", seed)]
        batches = [commands[i : i + batch_size] for i in range(0, len(commands), batch_size)]
        initial_rows = dump_tables(ledger)
        predicted = run_dry(ledger, batches)
        assert dump_tables(ledger) == initial_rows
        assert normalize_replies(predicted) == normalize_replies(ledger.send_batch(*commands))


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_dry_run_encrypts_bodies_in_its_overlay(ledger, monkeypatch):
    use_artifact_keys(ledger, make_artifact_key("key"))
    overlay_images, close = [], Overlay.close

    def serialize_then_close(overlay):
        overlay_images.append(overlay.connection.connection.driver_connection.serialize())
        close(overlay)

    monkeypatch.setattr(Overlay, "close", serialize_then_close)
    *_, reply = run_dry(ledger, [build_queued_admissions("ab"), [build_get("b", input=True)]])
    assert "from b" in str(reply["input"])
    (image,) = overlay_images
    assert b"b/input" in image
    assert b"from b" not in image
