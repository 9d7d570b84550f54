"""No operation is lost or applied twice under a random sequence of faults.

CAMPAIGN=long runs the full campaign, and CAMPAIGN_SEED selects another sequence.
"""

import os
import time
from collections import Counter
from contextlib import closing
from pprint import pformat

import pytest

from tests.fault_injection.campaign import Campaign
from tests.fault_injection.history_checker import TERMINAL_STATUSES, find_violations
from tests.support.failpoints import IS_LONG_CAMPAIGN
from tests.support.git import assert_fsck_passes
from tests.support.ledger import LedgerHarness
from tests.support.servers import PostgresServer

SEED = int(os.environ.get("CAMPAIGN_SEED", "1"))
OPERATION_COUNT = 100_000 if IS_LONG_CAMPAIGN else 1_000
FAULT_COUNT = 500 if IS_LONG_CAMPAIGN else 20
WORKSPACES_PER_CLIENT = 96 if IS_LONG_CAMPAIGN else 16
EXPECTED_OUTCOMES = {
    "successor",
    "no_workspace_change",
    "operation_failed_no_effect",
    "cancelled",
    "stale_base",
}


@pytest.fixture
def postgres(dialect):
    """A dedicated server to restart. No fault loses the page cache, so it needs no `fsync`."""
    if dialect == "sqlite":
        yield None
        return
    with PostgresServer("-c", "fsync=off") as server:
        yield server


@pytest.fixture
def ledger(postgres, tmp_path):
    url = postgres.create_database() if postgres else f"sqlite:///{tmp_path}/ledger.db"
    with closing(LedgerHarness(url)) as harness:
        yield harness


@pytest.mark.timeout(0 if IS_LONG_CAMPAIGN else 300)
def test_campaign_preserves_invariants_under_random_faults(deployment, postgres, dialect, capsys):
    campaign = Campaign(deployment, postgres, SEED, WORKSPACES_PER_CLIENT)
    start_time = time.monotonic()
    campaign.run(OPERATION_COUNT, FAULT_COUNT)
    duration = time.monotonic() - start_time
    history = campaign.load_history()
    outcome_counts = Counter(
        fact.get("code") or fact["outcome"]["kind"]
        for _, fact in history.iter_facts()
        if fact["type"] in TERMINAL_STATUSES
    )
    if IS_LONG_CAMPAIGN:
        totals = {"operations": outcome_counts, "faults": campaign.injector.fault_counts}
        with capsys.disabled():
            print(f"\n{dialect}, seed {SEED}: {duration:.0f} s, {len(history.calls):,} replies")
            for label, counts in totals.items():
                print(f"{counts.total():,} {label}: {dict(sorted(counts.items()))}")

    violations = find_violations(history)
    assert not violations, pformat(violations)
    assert deployment.ledger.verify() == []
    assert_fsck_passes(campaign.repository)
    assert outcome_counts.total() >= OPERATION_COUNT
    assert outcome_counts.keys() >= EXPECTED_OUTCOMES
