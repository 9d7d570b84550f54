"""Encryption at rest, key rotation, and missing or wrong keys."""

import pytest

from settleq.admin.dead_letters import DeadLetterSelection, export_dead_letters
from settleq.ledger.audit.verify import verify_ledger
from settleq.ledger.encryption import ArtifactCipher
from settleq.ledger.key_rotation import list_missing_keys, register_artifact_key, reseal_bodies
from settleq.ledger.views.fact_log import find_operation_details
from settleq.protocol.errors import SetupError
from settleq.settings import Settings
from tests.support.commands import (
    build_admit,
    build_admit_stored,
    build_get,
    build_open,
    build_store,
    build_write,
)
from tests.support.ledger import (
    build_queued_admissions,
    build_settlement,
    dump_tables,
    erase_subjects,
    find_files_containing,
    make_artifact_key,
    send_and_summarize,
    use_artifact_keys,
)

OLD_KEY, NEW_KEY = make_artifact_key("old"), make_artifact_key("new")
NEW_SECRET = NEW_KEY.partition(":")[2]


@pytest.fixture
def encrypted_ledger(ledger):
    """A ledger under `OLD_KEY`: `a` is settled, `b` admitted, `c` waiting, `x` a dead letter."""
    use_artifact_keys(ledger, OLD_KEY)
    register_artifact_key(ledger.database)
    ledger.send_batch(*build_queued_admissions("abc"), build_admit("x", "later"))
    ledger.send(build_settlement(ledger, "a", result="the result"))
    return ledger


def reseal_and_count(ledger):
    """Re-encrypt every body, and return the total counts of resealed and of failed rows."""
    batches = list(reseal_bodies(ledger.database))
    return (
        sum(batch.resealed_count for batch in batches),
        sum(batch.failed_count for batch in batches),
    )


def export_all(ledger):
    return list(export_dead_letters(ledger.database, DeadLetterSelection()))


def test_database_files_contain_neither_plaintext_nor_key(ledger, dialect, request, tmp_path):
    plaintext = "plum walrus at dusk"
    use_artifact_keys(ledger, OLD_KEY)
    register_artifact_key(ledger.database)
    reference = ledger.send_batch(build_open(), build_store("s", content=plaintext))[1]["stored"]
    ledger.send_batch(
        build_write("a", plaintext, "unencrypted-path", message=plaintext),
        build_admit_stored("b", reference),
    )
    ledger.send(build_settlement(ledger, "a", result=plaintext))
    ledger.send_batch(
        build_write("a", plaintext),
        build_write("c", plaintext, ".."),
        plaintext.encode(),
        build_admit("d", tool=plaintext),
    )
    previews = [dead_letter.preview for dead_letter in ledger.list_dead_letters()]
    assert [plaintext in preview for preview in previews] == [True] * 4
    assert ledger.send(build_get("a", input=True))["input"]["args"]["content"] == plaintext

    file_patterns = [(tmp_path, "ledger.db*")]
    if dialect == "postgresql":
        ledger.execute_sql("CHECKPOINT")
        query = "SELECT oid FROM pg_database WHERE datname = current_database()"
        ((oid,),) = ledger.execute_sql(query)
        data_directory = request.getfixturevalue("postgres").data
        file_patterns = [(data_directory, f"base/{oid}/*"), (data_directory, "pg_wal/*")]
    secret = OLD_KEY.partition(":")[2]
    confidential_values = plaintext.encode(), secret.encode(), bytes.fromhex(secret)
    for directory, pattern in file_patterns:
        assert find_files_containing(directory, pattern, b"unencrypted-path")
        assert not find_files_containing(directory, pattern, *confidential_values)


def test_grant_never_decrypts(encrypted_ledger, monkeypatch):
    ledger = encrypted_ledger
    reference = ledger.send(build_store("s"))["stored"]
    monkeypatch.delattr(ArtifactCipher, "decrypt")
    assert send_and_summarize(ledger, build_admit_stored("d", reference)) == ["waiting"]
    for operation_id in "bc":
        assert send_and_summarize(ledger, build_settlement(ledger, operation_id)) == ["settled"]
    assert send_and_summarize(ledger, build_get("d")) == ["admitted"]


def test_reseal_encrypts_old_and_plaintext_bodies_and_unregisters_old_key(encrypted_ledger):
    ledger = encrypted_ledger
    use_artifact_keys(ledger)
    ledger.send(build_admit("plain"))
    erase_subjects(ledger, "a")
    use_artifact_keys(ledger, NEW_KEY, OLD_KEY)
    assert reseal_and_count(ledger) == (7, 0)
    assert reseal_and_count(ledger) == (0, 0)

    use_artifact_keys(ledger, NEW_KEY)
    assert register_artifact_key(ledger.database) == []
    assert ledger.verify() == []
    key_ids = ledger.execute_sql("SELECT DISTINCT key_id FROM artifacts WHERE body IS NOT NULL")
    assert key_ids == [("new",)]
    assert ledger.send(build_get("b", input=True))["input"] == build_admit("b")
    ledger.send(build_open("later"))
    (dead_letter,) = export_all(ledger)
    assert send_and_summarize(ledger, dead_letter.text.encode()) == ["admitted"]


def test_ledger_reports_lost_key_and_works_with_new_key(encrypted_ledger):
    ledger = encrypted_ledger
    use_artifact_keys(ledger)
    with pytest.raises(SetupError, match="Give it the key old"):
        register_artifact_key(ledger.database)
    with pytest.raises(SetupError, match="no key to encrypt with"):
        reseal_and_count(ledger)
    (result,) = verify_ledger(ledger.database)
    assert (result.findings, result.unchecked_count) == ([], 7)

    use_artifact_keys(ledger, NEW_KEY)
    assert register_artifact_key(ledger.database) == ["old"]
    reply = ledger.send(build_admit("a"))
    assert (reply["adopted"], reply["unavailable"]) == (True, ["result"])
    for message in (
        reply["why_unavailable"],
        ledger.list_log_entries()[1]["preview"],
        ledger.list_dead_letters()[0].preview,
    ):
        assert "encrypted with the key old" in message
    with pytest.raises(SetupError, match="the key old"):
        export_all(ledger)
    for operation_id in "bc":
        assert send_and_summarize(ledger, build_settlement(ledger, operation_id)) == ["settled"]
    assert reseal_and_count(ledger) == (0, 8)
    assert list_missing_keys(ledger.database) == ["old"]


def test_wrong_secret_raises_setup_error_instead_of_reporting_corruption(encrypted_ledger):
    ledger = encrypted_ledger
    use_artifact_keys(ledger, make_artifact_key("old", "another secret"))
    snapshot = dump_tables(ledger)
    for action in (
        ledger.verify,
        ledger.list_log_entries,
        ledger.list_dead_letters,
        lambda: find_operation_details(ledger.database, "w", "a"),
        lambda: register_artifact_key(ledger.database),
        lambda: reseal_and_count(ledger),
    ):
        with pytest.raises(SetupError, match="key old does not match"):
            action()
    assert dump_tables(ledger) == snapshot


def test_ciphertext_does_not_decrypt_when_truncated_or_copied_to_another_row(encrypted_ledger):
    ledger = encrypted_ledger
    # The results of `a` and `b` have the same digest, so only the associated data differs.
    ledger.send(build_settlement(ledger, "b", result="the result"))
    other_body = "(SELECT body FROM artifacts WHERE id = 'a/result')"
    ledger.execute_sql(f"UPDATE artifacts SET body = {other_body} WHERE id = 'b/result'")
    ledger.execute_sql("UPDATE artifacts SET body = substr(body, 1, 5) WHERE id = 'b/input'")
    assert ledger.send(build_get("b", input=True))["unavailable"] == ["input", "result"]
    assert len(ledger.verify()) == 2
    use_artifact_keys(ledger, NEW_KEY, OLD_KEY)
    assert reseal_and_count(ledger) == (7, 2)


@pytest.fixture
def write_key_file(tmp_path, monkeypatch):
    """A function that writes the file that SETTLEQ_ARTIFACT_KEYS_FILE points to."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SETTLEQ_ARTIFACT_KEYS_FILE", "~/keys")

    def write_file(content, mode):
        (tmp_path / "keys").write_bytes(content)
        (tmp_path / "keys").chmod(mode)

    return write_file


@pytest.mark.parametrize(
    ("content", "mode"),
    [
        pytest.param(f"{NEW_KEY}\n{OLD_KEY}\n".encode(), 0o600, id="lf"),
        pytest.param(f"{NEW_KEY}\r\n\r\n {OLD_KEY} ".encode("utf-8-sig"), 0o400, id="crlf-bom"),
        pytest.param(f"new:{NEW_SECRET.upper()}, {OLD_KEY}".encode(), 0o600, id="comma-uppercase"),
    ],
)
def test_key_file_is_accepted_in_common_formats(write_key_file, content, mode):
    write_key_file(content, mode)
    cipher = ArtifactCipher(Settings().load_artifact_keys())
    assert cipher.current_key_id == "new"
    assert cipher.fingerprints == ArtifactCipher(f"{OLD_KEY},{NEW_KEY}").fingerprints


@pytest.mark.parametrize(
    ("content", "mode", "expected_message"),
    [
        pytest.param(NEW_KEY.encode(), 0o644, "chmod 600", id="world-readable"),
        pytest.param(NEW_KEY.encode("utf-16"), 0o600, "Save it as UTF-8", id="utf-16"),
        pytest.param(b"", 0o600, "holds no key", id="empty"),
        pytest.param(b"\n", 0o600, "holds no key", id="blank"),
        pytest.param(NEW_SECRET.encode(), 0o600, "Entry 1", id="missing-id"),
        pytest.param(NEW_KEY[:-1].encode(), 0o600, "Entry 1", id="short-secret"),
        pytest.param(f"{NEW_KEY}\n{NEW_KEY}".encode(), 0o600, "Entry 2", id="duplicate-id"),
    ],
)
def test_key_file_is_rejected_without_revealing_secret_when_invalid(
    write_key_file, content, mode, expected_message
):
    write_key_file(content, mode)
    with pytest.raises(SetupError, match=expected_message) as error_info:
        ArtifactCipher(Settings().load_artifact_keys())
    assert NEW_SECRET[:16] not in str(error_info.value)
