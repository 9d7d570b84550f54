"""Proofs across several keyrings and several stores."""

from contextlib import closing

from tests.support.commands import KEYS, OWNER, SECRET, build_settle
from tests.support.ledger import (
    LedgerHarness,
    build_queued_admissions,
    build_settlement,
    send_and_summarize,
)

NEW_SECRET = "x" * 32


def test_owner_keys_rotate_and_only_fingerprints_are_stored(ledger):
    _, admitted, *_ = ledger.send_batch(*build_queued_admissions("abc"))
    old_key_settlement = build_settle("a", admitted)
    with closing(LedgerHarness(ledger.url, f"{OWNER}:{NEW_SECRET},{KEYS}")) as both_keys_ledger:
        assert send_and_summarize(both_keys_ledger, old_key_settlement) == ["settled"]
        new_key_settlement = build_settlement(ledger, "b", secret=NEW_SECRET)
        assert send_and_summarize(both_keys_ledger, new_key_settlement) == ["settled"]
    rotated_keys = f"{OWNER}:{NEW_SECRET},other-owner:{SECRET}"
    with closing(LedgerHarness(ledger.url, rotated_keys)) as new_key_ledger:
        assert send_and_summarize(
            new_key_ledger, old_key_settlement, build_settlement(ledger, "c")
        ) == ["settled adopted", "rejected bad_proof"]
    open_fingerprint, old_fingerprint, new_fingerprint = (
        entry["key"] for entry in ledger.list_log_entries() if "key" in entry
    )
    assert open_fingerprint == old_fingerprint != new_fingerprint
    assert SECRET not in str(ledger.execute_sql("SELECT * FROM facts"))


def test_settlement_is_rejected_when_signed_for_another_store(ledger, tmp_path):
    with closing(LedgerHarness(f"sqlite:///{tmp_path}/other.db")) as other_ledger:
        _, other_admitted = other_ledger.send_batch(*build_queued_admissions("a"))
        other_store_id = other_ledger.execute_sql("SELECT id FROM store")[0].id
    _, admitted = ledger.send_batch(*build_queued_admissions("a"))
    other_settlement = build_settle("a", other_admitted)
    assert send_and_summarize(
        ledger, other_settlement, other_settlement | {"dispatch": admitted["dispatch"]}
    ) == ["rejected mismatch", "rejected bad_proof"]
    assert ledger.execute_sql("SELECT id FROM store")[0].id != other_store_id
