"""Erasure, key rotation, migration, verification and rebuilding."""

import pytest

from settleq.admin.erasure import ErasureCounts, erase_subject, execute_erasure, plan_erasure
from settleq.admin.key_rotation import ResealResult, reseal_bodies
from settleq.admin.maintenance import migrate_schema, rebuild_projections, verify_ledger
from settleq.protocol.errors import SetupError
from tests.support.commands import build_cancel, build_open, build_store
from tests.support.ledger import (
    HOUR_SECONDS,
    build_queued_admissions,
    make_artifact_key,
    shift_clock,
    use_artifact_keys,
)

pytestmark = pytest.mark.parametrize("dialect", ["sqlite"])


def list_erased_subjects(ledger):
    return [entry["of"] for entry in ledger.list_log_entries() if entry["type"] == "erased"]


def test_erasure_by_age_affects_only_the_planned_subjects(ledger):
    ledger.send_batch(*build_queued_admissions("abc"), build_cancel("b"), build_store("s"))
    assert not plan_erasure(ledger.database, 60).needs_confirmation
    shift_clock(ledger, HOUR_SECONDS)
    plan = plan_erasure(ledger.database, 60, "w")
    assert (plan.counts, plan.needs_confirmation) == (ErasureCounts(1, 1), True)
    assert list_erased_subjects(ledger) == []

    ledger.send(build_cancel("c"))
    batch_sizes = []
    assert execute_erasure(ledger.database, plan, "admin", batch_sizes.append) == plan.counts
    assert (list_erased_subjects(ledger), batch_sizes) == (["b", "stored/s"], [2])

    erase_subject(ledger.database, "w", "c", "admin")
    assert list_erased_subjects(ledger) == ["b", "stored/s", "c"]


def test_reseal_counts_rows_that_it_cannot_decrypt(ledger):
    with pytest.raises(SetupError, match="SETTLEQ_ARTIFACT_KEYS"):
        reseal_bodies(ledger.database)
    ledger.send_batch(build_open(), build_store("s"))
    use_artifact_keys(ledger, make_artifact_key("old"))
    assert reseal_bodies(ledger.database) == ResealResult("old", resealed_count=2, failed_count=0)
    use_artifact_keys(ledger, make_artifact_key("new"))
    assert reseal_bodies(ledger.database) == ResealResult("new", resealed_count=0, failed_count=2)


def test_migrate_schema_reports_no_change_when_schema_is_current(ledger):
    assert not migrate_schema(ledger.database).is_changed


def test_verify_suggests_the_rebuild_that_repairs_a_projection(ledger):
    ledger.send_batch(*build_queued_admissions("a"), build_open("x"))
    ledger.execute_unchecked_sql("DELETE FROM reservations")
    batch_reports = []
    report = verify_ledger(ledger.database, batch_reports.append)
    assert (report.workspace_count, report.fact_count) == (2, 4)
    assert report.findings == tuple([*batch.findings for batch in batch_reports]) != ()
    assert report.hints == ("Run `settleq rebuild` to restore the projections.",)

    assert rebuild_projections(ledger.database).rebuilt_workspace_ids == ("w",)
    report = verify_ledger(ledger.database)
    assert report.findings == report.hints == ()
