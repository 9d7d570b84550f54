"""Chunks: their admission, expiry, encryption and erasure."""

from base64 import b64decode

import pytest
from sqlalchemy.exc import IntegrityError

from settleq.admin.erasure import execute_erasure, plan_erasure
from settleq.admin.key_rotation import reseal_bodies
from settleq.cli.log_entries import format_log_entry
from settleq.ledger.audit.verify import verify_ledger
from settleq.ledger.chunk_deletion import sweep_uploads
from settleq.ledger.key_rotation import register_artifact_key
from settleq.ledger.views.fact_log import FactLogFilter, find_operation_details, iter_log_entries
from settleq.protocol.decoding import decode_command
from settleq.protocol.errors import RejectedError
from settleq.protocol.uploads import MAX_CHUNK_BYTES, UPLOAD_TTL_SECONDS
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_download,
    build_get,
    build_open,
    build_store,
    build_upload,
    build_upload_admit,
    build_uploaded_admission,
    convert_to_json,
    encode_json,
)
from tests.support.ledger import (
    build_settlement,
    dump_tables,
    erase_subjects,
    find_files_containing,
    make_artifact_key,
    send_and_summarize,
    shift_clock,
    summarize_reply,
    use_artifact_keys,
)

SECRET = b"a secret in a chunk"
CHUNKS = [SECRET, *(b"chunk %d" % index for index in range(9))]
"""More than one transaction deletes."""

on_sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


@pytest.fixture(autouse=True)
def _open_workspace(ledger):
    ledger.send(build_open())


def download_chunk(ledger, operation_id, chunk):
    """Return the stored `chunk`, or the message of the rejection."""
    reply = ledger.send(build_download(operation_id, chunk))
    return b64decode(reply["data"]) if reply["status"] == "chunk" else reply["message"]


def count_chunks(ledger):
    return dict(ledger.execute_sql("SELECT operation, count(*) FROM chunks GROUP BY operation"))


def sweep_all_uploads(ledger):
    assert not all(sweep_uploads(ledger.database) for _ in range(20))


def settle_upload(ledger, operation_id, *chunks, **fields):
    ledger.send_batch(*build_uploaded_admission(operation_id, *chunks, **fields))
    assert ledger.send(build_settlement(ledger, operation_id))["status"] == "settled"


def test_upload_is_idempotent_and_records_no_fact(ledger):
    upload = build_upload("a", SECRET)
    summaries = send_and_summarize(ledger, upload, upload, build_download("a", SECRET))
    assert summaries == ["uploaded", "uploaded adopted", "chunk"]
    (result,) = ledger.apply_commands(upload)
    assert (result.reply.adopted, list(result.wake_ups)) == (True, [])
    assert download_chunk(ledger, "a", SECRET) == SECRET
    assert "missing" in download_chunk(ledger, "b", SECRET)
    assert (len(ledger.list_log_entries()), ledger.list_dead_letters()) == (1, [])


def test_admit_is_rejected_and_id_stays_usable_until_upload_is_complete(ledger):
    admit = build_upload_admit("a", b"1", b"22", b"1")
    ledger.send_batch(build_upload("a", b"1"), build_upload("other", b"22"))
    rejection = ledger.send(admit)
    assert (rejection["code"], "index 1" in rejection["message"]) == ("bad_artifact", True)
    ledger.send(build_upload("a", b"22"))
    wrong_size = admit | {"args": {"upload": admit["args"]["upload"] | {"size": 3}}}
    assert "have 4 bytes" in ledger.send(wrong_size)["message"]
    store = build_store("s") | {"tool": "Apply", "args": admit["args"]}
    summaries = send_and_summarize(ledger, store, admit, admit)
    assert summaries == ["rejected malformed", "admitted", "admitted adopted"]
    assert convert_to_json(ledger.list_log_entries()[1]["upload"]) == admit["args"]["upload"]
    assert ledger.verify() == ledger.rebuild() == []


@on_sqlite_only
def test_upload_stores_nothing_when_operation_has_a_fact(ledger):
    ledger.send_batch(*build_uploaded_admission("a", b"1"), build_admit("b"), build_cancel("c"))
    uploads = (build_upload(*case) for case in [("a", b"1"), ("a", b"2"), ("b", b"1"), ("c", b"1")])
    expected = ["uploaded adopted", "rejected conflict", "rejected conflict", "refused cancelled"]
    assert send_and_summarize(ledger, *uploads) == expected
    assert count_chunks(ledger) == {"a": 1}


def test_grant_is_refused_when_a_chunk_is_missing(ledger):
    ledger.send_batch(build_admit("holder"), *build_uploaded_admission("a", b"1", b"2"))
    with pytest.raises(IntegrityError):
        ledger.execute_sql("DELETE FROM chunks")
    ledger.execute_unchecked_sql("DELETE FROM chunks WHERE body = :body", body=b"2")
    ledger.send(build_settlement(ledger, "holder"))
    assert send_and_summarize(ledger, build_get("a")) == ["refused evidence_unavailable"]
    details = find_operation_details(ledger.database, "w", "a")
    assert (details.evidence["upload"], details.is_complete) == ("it is missing", False)


@on_sqlite_only
def test_rejected_chunk_leaves_small_dead_letter_that_a_retry_resolves(ledger):
    upload = build_upload("a", bytes(MAX_CHUNK_BYTES), "later")
    assert send_and_summarize(ledger, upload) == ["rejected unknown_workspace"]
    (dead_letter,) = ledger.list_dead_letters()
    assert (dead_letter.operation, dead_letter.replayable) == ("a", False)
    assert ledger.execute_sql("SELECT length(body) < 200 FROM dead_letters") == [(True,)]
    assert ledger.verify() == []
    ledger.send_batch(build_open("later"), upload)
    assert ledger.list_dead_letters() == []


@on_sqlite_only
def test_batch_ends_early_when_downloads_are_large(ledger):
    chunk = bytes(MAX_CHUNK_BYTES)
    ledger.send(build_upload("a", chunk))
    download = decode_command(encode_json(build_download("a", chunk)))
    assert len(ledger.instance.apply_batch([download] * 100)) == 3


def test_sweep_deletes_only_unbound_chunks_after_the_last_upload_expires(ledger):
    ledger.send_batch(
        *(build_upload("abandoned", chunk) for chunk in CHUNKS),
        build_upload("slow", b"first"),
        build_upload("admitted", b"unused"),
        *build_uploaded_admission("admitted", *CHUNKS),
    )
    shift_clock(ledger, UPLOAD_TTL_SECONDS - 600)
    assert not sweep_uploads(ledger.database)
    ledger.send(build_upload("slow", b"second"))
    shift_clock(ledger, 1200)
    sweep_all_uploads(ledger)
    assert count_chunks(ledger) == {"slow": 2, "admitted": len(CHUNKS)}
    assert ledger.verify() == []
    commands = build_upload_admit("abandoned", SECRET), *build_uploaded_admission("abandoned", b"x")
    assert send_and_summarize(ledger, *commands) == ["rejected bad_artifact", "uploaded", "waiting"]


@on_sqlite_only
def test_sweep_stops_deleting_when_upload_resumes(ledger):
    commands = build_uploaded_admission("a", *CHUNKS)
    ledger.send_batch(*commands[:-1])
    shift_clock(ledger, UPLOAD_TTL_SECONDS + 1)
    assert sweep_uploads(ledger.database)
    assert 0 < count_chunks(ledger)["a"] < len(CHUNKS)
    for command in commands:
        reply = ledger.send(command)
        assert not sweep_uploads(ledger.database)
    assert reply["status"] == "admitted"


def test_erase_removes_chunks_of_one_operation_permanently(ledger, tmp_path):
    ledger.send(build_upload("a", b"unused"))
    settle_upload(ledger, "a", *CHUNKS)
    settle_upload(ledger, "b", CHUNKS[1])
    ledger.send_batch(build_upload("a", b"conflicting"), build_upload("unrequested", SECRET))
    erase_subjects(ledger, "a", "unrequested")
    assert send_and_summarize(ledger, build_upload("a", SECRET)) == ["uploaded adopted"]
    assert (count_chunks(ledger), ledger.list_dead_letters()) == ({"b": 1}, [])
    assert find_files_containing(tmp_path, "ledger.db*", SECRET) == []
    assert "erased" in download_chunk(ledger, "a", SECRET)
    assert download_chunk(ledger, "b", CHUNKS[1]) == CHUNKS[1]
    details = find_operation_details(ledger.database, "w", "a")
    assert (details.evidence["upload"], details.is_complete) == ("it was erased", True)
    assert ledger.verify() == []
    settle_upload(ledger, "unrequested", b"again")
    execute_erasure(ledger.database, plan_erasure(ledger.database, 0), "admin")
    assert count_chunks(ledger) == {}


@on_sqlite_only
def test_erase_keeps_chunks_when_operation_has_not_ended(ledger):
    ledger.send_batch(*build_uploaded_admission("a", SECRET))
    initial_rows = dump_tables(ledger)
    with pytest.raises(RejectedError, match="not_admitted"):
        erase_subjects(ledger, "a")
    assert dump_tables(ledger) == initial_rows


@on_sqlite_only
def test_sweep_finishes_erasure_when_it_was_interrupted(ledger, monkeypatch):
    settle_upload(ledger, "a", *CHUNKS)
    monkeypatch.setattr("settleq.ledger.erasure.delete_expired_chunks", lambda *_: False)
    erase_subjects(ledger, "a")
    assert "erased" in download_chunk(ledger, "a", SECRET)
    assert ledger.verify() == []
    sweep_all_uploads(ledger)
    assert count_chunks(ledger) == {}


def test_chunks_are_encrypted_resealed_and_admitted_without_their_key(ledger):
    old_key, new_key = make_artifact_key("old"), make_artifact_key("new")
    use_artifact_keys(ledger, old_key)
    register_artifact_key(ledger.database)
    ledger.send(build_upload("a", SECRET))
    assert SECRET not in ledger.execute_sql("SELECT body FROM chunks")[0][0]
    use_artifact_keys(ledger, new_key)
    register_artifact_key(ledger.database)
    assert send_and_summarize(ledger, build_upload_admit("a", SECRET)) == ["admitted"]
    assert "the key old" in download_chunk(ledger, "a", SECRET)
    assert sum(result.unchecked_count for result in verify_ledger(ledger.database)) == 1
    use_artifact_keys(ledger, new_key, old_key)
    assert reseal_bodies(ledger.database).resealed_count == 1
    use_artifact_keys(ledger, new_key)
    assert download_chunk(ledger, "a", SECRET) == SECRET
    assert ledger.verify() == []


def test_dry_run_sees_chunks_of_earlier_batches_and_writes_nothing(ledger):
    ledger.send(build_upload("a", b"1"))
    initial_rows = dump_tables(ledger)
    commands = [
        *build_uploaded_admission("a", b"1", b"2"),
        *(build_download("a", chunk) for chunk in (b"1", b"2", b"3")),
    ]
    batches = ([decode_command(encode_json(command))] for command in commands)
    results = ledger.apply_dry_run(batches)
    predictions = [summarize_reply(convert_to_json(result.reply)) for result in results]
    assert dump_tables(ledger) == initial_rows
    assert predictions == send_and_summarize(ledger, *commands)
    assert predictions[1:5] == ["uploaded", "admitted", "chunk", "chunk"]


@on_sqlite_only
def test_log_path_matches_operations_on_an_ancestor_or_the_whole_tree(ledger):
    paths_by_operation = {"all": [], "parent": ["src"], "child": ["src/a/b"], "other": ["sr", "x"]}
    for operation_id, paths in paths_by_operation.items():
        settle_upload(ledger, operation_id, b"1", paths=paths)
    entries = list(iter_log_entries(ledger.database, "w", FactLogFilter(path="src/a")))
    assert ".  Apply" in format_log_entry(entries[0])
    assert {entry.operation_id for entry in entries} == {"all", "parent", "child"}
