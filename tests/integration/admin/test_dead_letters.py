import msgspec
import pytest

from settleq.admin.dead_letters import (
    DeadLetterSelection,
    execute_purge,
    export_dead_letters,
    iter_dead_letters,
    plan_purge,
)
from settleq.protocol.errors import ArgumentError
from tests.support.commands import build_cancel
from tests.support.ledger import HOUR_SECONDS, shift_clock

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])
SELECT_ALL = DeadLetterSelection(select_all=True)


def list_ids(ledger, **conditions):
    selection = DeadLetterSelection(**conditions)
    return [dead_letter.id for dead_letter in iter_dead_letters(ledger.database, selection)]


def send_rejected(ledger, *commands):
    return [reply["dead_letter"] for reply in ledger.send_batch(*commands)]


@sqlite_only
def test_selection_combines_ids_and_filters(ledger):
    (old_id,) = send_rejected(ledger, build_cancel("a"))
    shift_clock(ledger, HOUR_SECONDS)
    (new_id,) = send_rejected(ledger, b"{oops")
    assert list_ids(ledger) == [old_id, new_id]
    assert list_ids(ledger, older_than=60) == list_ids(ledger, workspace_id="w") == [old_id]
    assert list_ids(ledger, newer_than=60) == list_ids(ledger, code="malformed") == [new_id]
    assert list_ids(ledger, ids=(old_id,), code="malformed") == []
    with pytest.raises(ArgumentError, match="has the id 'unknown'"):
        list_ids(ledger, ids=(old_id, "unknown"))


@sqlite_only
def test_export_encodes_either_text_or_base64(ledger):
    send_rejected(ledger, b"{oops", b"\xff")
    text, binary = msgspec.to_builtins(list(export_dead_letters(ledger.database, SELECT_ALL)))
    assert (text["text"], binary["base64"]) == ("{oops", "/w==")
    assert text.keys() ^ binary.keys() == {"text", "base64"}


@sqlite_only
def test_purge_spares_dead_letters_that_arrive_after_the_plan(ledger):
    send_rejected(ledger, b"one", b"two")
    with pytest.raises(ArgumentError, match="No dead letter is selected"):
        plan_purge(ledger.database, DeadLetterSelection())
    plan = plan_purge(ledger.database, SELECT_ALL)
    assert (plan.dead_letter_count, plan.needs_confirmation) == (2, True)

    late_ids, batch_sizes = send_rejected(ledger, b"three"), []
    assert execute_purge(ledger.database, plan, batch_sizes.append) == sum(batch_sizes) == 2
    assert list_ids(ledger) == late_ids
    plan_by_id = plan_purge(ledger.database, DeadLetterSelection(ids=tuple(late_ids)))
    assert not plan_by_id.needs_confirmation
