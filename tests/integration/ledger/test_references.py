"""Admissions that refer to a stored input, and the bindings that record the reference."""

import json
from hashlib import sha256

import pytest

from settleq.ledger.views.fact_log import find_operation_details
from tests.support.commands import (
    build_admit,
    build_admit_stored,
    build_get,
    build_open,
    build_store,
)
from tests.support.ledger import (
    build_queued_admissions,
    build_settlement,
    dump_tables,
    send_and_summarize,
    summarize_reply,
)


@pytest.fixture
def reference(ledger):
    """The reference to the stored input `s` in `w`, where `a` is admitted. `other` is open too."""
    ledger.send_batch(*build_queued_admissions("a"), build_open("other"))
    return ledger.send(build_store("s"))["stored"]


def test_admissions_by_reference_are_bound_to_same_stored_input(ledger, reference):
    store = build_store("s")
    assert ledger.send(store) == {"status": "stored", "adopted": True, "stored": reference}
    admissions = (build_admit_stored(operation_id, reference) for operation_id in "bcb")
    assert send_and_summarize(ledger, *admissions) == ["waiting", "waiting", "waiting adopted"]
    for operation_id in "ab":
        ledger.send(build_settlement(ledger, operation_id))
    assert ledger.send(build_get("c", input=True))["input"] == build_admit("c", args=store["args"])
    query = "SELECT input_id, input_digest, preview_digest FROM bindings WHERE operation > 'a'"
    expected_binding = "stored/s/input", reference["input"], reference["preview"]
    assert ledger.execute_sql(query) == [expected_binding] * 2
    assert ledger.verify() == []


def test_input_can_be_stored_and_admitted_in_one_batch(ledger, reference):
    store = build_store("s", "other")
    canonical_json = json.dumps(store, sort_keys=True, separators=(",", ":")).encode()
    computed_reference = reference | {"input": sha256(canonical_json).hexdigest()}
    *_, reply = ledger.send_batch(
        store,
        build_admit_stored("b", computed_reference, "other"),
        build_get("b", "other", input=True),
    )
    assert (reply["status"], reply["input"]["args"]) == ("admitted", store["args"])
    assert ledger.verify() == []


def test_invalid_reference_or_store_is_rejected_and_records_nothing(ledger, reference):
    lost_reference = ledger.send(build_store("lost"))["stored"]
    ledger.execute_sql("UPDATE artifacts SET body = NULL WHERE id = 'stored/lost/preview'")
    snapshot = dump_tables(ledger, "facts", "artifacts", "bindings")
    for command, expected_code in [
        (build_admit_stored("b", reference | {"id": "unknown"}), "bad_artifact"),
        (build_admit_stored("b", reference, "other"), "bad_artifact"),
        (build_admit_stored("b", reference | {"input": "0" * 64}), "bad_artifact"),
        (build_admit_stored("b", reference | {"preview": "0" * 64}), "bad_artifact"),
        (build_admit_stored("b", lost_reference), "bad_artifact"),
        (build_admit_stored("a", reference), "conflict"),
        (build_admit("b", stored=reference), "malformed"),
        (build_admit_stored("b", {"id": "s"}), "malformed"),
        (build_store("s", content="another"), "conflict"),
        (build_store("s", "unopened"), "unknown_workspace"),
        (build_store("t") | {"args": {"path": "../a", "content": ""}}, "bad_path"),
    ]:
        assert summarize_reply(ledger.send(command)) == f"rejected {expected_code}"
    assert dump_tables(ledger, *snapshot) == snapshot
    assert len(ledger.list_dead_letters()) == 11


def test_waiter_is_refused_and_next_is_granted_when_input_is_missing(ledger, reference):
    ledger.send_batch(build_admit_stored("b", reference), build_admit("c"), build_admit("d"))
    ledger.execute_unchecked_sql("DELETE FROM artifacts WHERE id = 'stored/s/input'")
    ledger.execute_sql("UPDATE artifacts SET body = NULL WHERE id = 'c/preview'")
    assert send_and_summarize(ledger, build_settlement(ledger, "a"), *map(build_get, "bcd")) == [
        "settled",
        "refused evidence_unavailable",
        "refused evidence_unavailable",
        "admitted",
    ]
    assert sorted(ledger.execute_sql("SELECT operation FROM bindings")) == [("a",), ("d",)]


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM bindings", "UPDATE bindings SET input_digest = preview_digest"],
    ids=["deleted", "altered"],
)
@pytest.mark.usefixtures("reference")
def test_corrupt_binding_is_reported_by_every_reader_and_never_backfilled(ledger, statement):
    ledger.execute_unchecked_sql(statement)
    ledger.execute_unchecked_sql("DELETE FROM heads")
    snapshot = dump_tables(ledger, "bindings")
    assert ledger.rebuild() == []
    assert summarize_reply(ledger.send(build_admit("a"))) == "admitted adopted"
    reply = ledger.send(build_get("a", input=True))
    assert (reply["status"], reply["unavailable"]) == ("admitted", ["binding"])
    details = find_operation_details(ledger.database, "w", "a")
    assert not details.is_complete
    assert [part for part, state in details.evidence.items() if state != "ok"] == ["binding"]
    problems = [finding.problem for finding in ledger.verify()]
    assert problems == ["the binding of a is missing or altered"]
    assert dump_tables(ledger, "bindings") == snapshot
