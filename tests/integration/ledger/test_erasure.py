"""Erasing the bodies of operations and stored inputs."""

import pytest

from settleq.ledger.erasure import Eraser, iter_erasable_subjects
from settleq.ledger.views.fact_log import find_operation_details
from settleq.protocol.errors import RejectedError
from tests.support.commands import (
    build_admit,
    build_admit_stored,
    build_cancel,
    build_get,
    build_open,
    build_settle,
    build_store,
    build_transition,
    build_write,
)
from tests.support.ledger import (
    HOUR_SECONDS,
    build_queued_admissions,
    build_settlement,
    dump_tables,
    erase_subjects,
    send_and_summarize,
    shift_clock,
    summarize_reply,
)


def load_unerased_artifact_ids(ledger):
    return {row.id for row in ledger.execute_sql("SELECT id FROM artifacts WHERE body IS NOT NULL")}


def test_erasure_is_recorded_once_and_reported_to_retries(ledger):
    ledger.send_batch(*build_queued_admissions("ab"))
    settlement = build_settlement(ledger, "a", result="the result")
    original_reply = ledger.send(settlement)
    erase_subjects(ledger, "a")
    erase_subjects(ledger, "a")
    assert load_unerased_artifact_ids(ledger) == {"b/input", "b/preview"}
    erasures = [entry for entry in ledger.list_log_entries() if "of" in entry]
    assert [(entry["of"], entry["actor"]) for entry in erasures] == [("a", "admin")]
    expected = original_reply | {"adopted": True, "result": None, "erased": ["result"]}
    assert ledger.send_batch(build_admit("a"), settlement) == [expected, expected]
    assert ledger.send(build_get("a", input=True))["erased"] == ["input", "preview", "result"]
    assert find_operation_details(ledger.database, "w", "a").is_complete
    assert ledger.verify() == ledger.rebuild() == []

    # Without an `Erased` fact, a NULL body is corruption.
    ledger.execute_sql("UPDATE artifacts SET body = NULL WHERE id = 'b/input'")
    problems = [finding.problem for finding in ledger.verify()]
    assert problems == ["artifact b/input is missing or altered"]
    assert not find_operation_details(ledger.database, "w", "b").is_complete


def test_erasure_is_rejected_atomically_when_subject_is_unknown_or_has_not_ended(ledger):
    ledger.send_batch(
        *build_queued_admissions("abc"), build_cancel("c"), build_transition("open", "1")
    )
    snapshot = dump_tables(ledger)
    for subject, expected_message in [
        ("a", "is admitted"),
        ("b", "is waiting"),
        ("z", "has no operation"),
        ("", "has no operation"),
        ("stored/z", "has no operation"),
        ("episode/e/1", "has no operation"),
    ]:
        with pytest.raises(RejectedError, match=expected_message):
            erase_subjects(ledger, "c", subject)
    assert dump_tables(ledger) == snapshot


def test_stored_input_is_erased_only_when_every_operation_using_it_has_ended(ledger):
    reference = ledger.send_batch(build_open(), build_store("s"))[1]["stored"]
    ledger.send_batch(
        build_admit_stored("a", reference),
        build_admit("b"),
        build_admit("c"),
        build_admit_stored("d", reference),
    )
    for holder_id in "abc":
        ledger.send(build_settlement(ledger, holder_id))
        for subject in ("a", "stored/s"):
            with pytest.raises(RejectedError, match="d has not ended"):
                erase_subjects(ledger, subject)
    ledger.send(build_settlement(ledger, "d", result="retained"))
    erase_subjects(ledger, "a")
    reply = ledger.send(build_get("d", input=True))
    assert (reply["erased"], reply["result"]) == (["input", "preview"], "retained")
    summaries = send_and_summarize(
        ledger,
        build_store("s"),
        build_admit_stored("d", reference),
        build_admit_stored("e", reference),
    )
    assert summaries == ["stored adopted", "settled adopted", "rejected bad_artifact"]
    assert ledger.verify() == []


def test_erasure_deletes_dead_letters_even_when_subject_has_no_facts(ledger):
    _, admitted = ledger.send_batch(*build_queued_admissions("a"))
    ledger.send(build_settle("a", admitted))
    ledger.send_batch(
        build_write("a", "conflicts"), build_write("a", "", "../x"), build_write("z:1", "", "../x")
    )
    ledger.send_batch(
        build_store("s") | {"args": {}},
        build_write("retained", "", "../x"),
        build_write("nul\0", ""),
        build_write(7, ""),
    )
    erase_subjects(ledger, "a", "z:1", "stored/s")
    operation_ids = [dead_letter.operation for dead_letter in ledger.list_dead_letters()]
    assert operation_ids == ["retained", None, None]
    assert summarize_reply(ledger.send(build_admit("z:1"))) == "admitted"
    assert ledger.verify() == []


def test_erasable_subjects_are_old_operations_and_unreferenced_stored_inputs(ledger):
    ledger.send(build_open())
    replies = ledger.send_batch(*map(build_store, ("used", "shared", "unused")))
    used_reference, shared_reference, _ = (reply["stored"] for reply in replies)
    ledger.send_batch(
        build_admit_stored("a", used_reference),
        build_admit_stored("b", shared_reference),
        build_admit_stored("c", shared_reference),
    )
    for operation_id in "ab":
        ledger.send(build_settlement(ledger, operation_id))
    ledger.send_batch(*build_queued_admissions("xy", "other"), build_cancel("y", "other"))
    shift_clock(ledger, 2 * HOUR_SECONDS)
    ledger.send_batch(build_settlement(ledger, "c"), build_store("new"))
    with ledger.database.begin_read() as (_, clock):
        cutoff = clock() - HOUR_SECONDS * 1_000_000

    def list_erasable(workspace_id=None):
        return list(iter_erasable_subjects(ledger.database, cutoff, workspace_id))

    expected = [("w", subject) for subject in ("a", "b", "stored/used", "stored/unused")]
    assert list_erasable("w") == expected
    assert list_erasable() == [("other", "y"), *expected]
    with pytest.raises(RejectedError, match="has not been opened"):
        list_erasable("unknown")
    Eraser(ledger.database, "admin").erase_subjects(list_erasable())
    assert list_erasable() == []
    assert ledger.verify() == []
    remaining_subjects = {
        artifact_id.rpartition("/")[0] for artifact_id in load_unerased_artifact_ids(ledger)
    }
    assert remaining_subjects == {"c", "x", "stored/shared", "stored/new"}


@pytest.mark.parametrize("dialect", ["postgresql"])
def test_planner_statistics_contain_no_body(ledger):
    ledger.send_batch(*build_queued_admissions("abc"), build_write("a", "x"), build_write("b", "x"))
    ledger.execute_sql("ANALYZE")
    query = "SELECT attname FROM pg_stats WHERE tablename IN ('artifacts', 'dead_letters')"
    sampled_columns = {row.attname for row in ledger.execute_sql(query)}
    assert sampled_columns & {"id", "body", "preview", "message"} == {"id"}


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_storage_per_operation_matches_documented_size(ledger):
    def read_database_size():
        ((page_count,),) = ledger.execute_sql("PRAGMA page_count")
        ((page_size,),) = ledger.execute_sql("PRAGMA page_size")
        return page_count * page_size

    operation_count = 100
    ledger.send(build_open())
    initial_size = read_database_size()
    for number in range(operation_count):
        operation_id = f"agent-7:{number}"
        ledger.send(build_settle(operation_id, ledger.send(build_admit(operation_id))))
    assert round((read_database_size() - initial_size) / operation_count / 1024) == 4
