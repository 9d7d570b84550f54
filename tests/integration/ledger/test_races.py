"""Concurrent batches, from threads that each have their own connections, as workers do."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import build_admit, build_cancel, build_get, build_open, make_object_id
from tests.support.ledger import (
    LedgerHarness,
    build_queued_admissions,
    build_settlement,
    send_and_summarize,
    summarize_reply,
)

WORKER_COUNT = 4
WORKSPACE_IDS = [f"w{index}" for index in range(5)]
"""Each race is repeated once in each of these workspaces."""


@pytest.fixture
def race_batches(ledger):
    """A function that sends `WORKER_COUNT` batches concurrently, and counts each kind of reply."""
    workers = [LedgerHarness(ledger.url, migrate=False) for _ in range(WORKER_COUNT)]
    barrier = threading.Barrier(WORKER_COUNT)

    def send_batch(worker, batch):
        barrier.wait(30)
        return send_and_summarize(worker, *batch)

    with ThreadPoolExecutor(WORKER_COUNT) as executor:
        yield lambda batches: Counter(
            [*replies for replies in executor.map(send_batch, workers, batches)]
        )
    for worker in workers:
        worker.close()
    assert ledger.verify() == []


def test_concurrent_admissions_grant_one_reservation(ledger, race_batches):
    for workspace_id in WORKSPACE_IDS:
        queued_id = f"{workspace_id}-queued"
        head = ledger.send_batch(build_open(workspace_id), build_open(queued_id))[0]["head"]
        counts = race_batches([build_admit(key, workspace_id, base=head)] for key in "abcd")
        assert counts == {"admitted": 1, "refused busy": 3}
        counts = race_batches([build_admit(key, queued_id)] for key in "abcd")
        assert counts == {"admitted": 1, "waiting": 3}


def test_concurrent_commands_with_one_operation_id_are_recorded_once(ledger, race_batches):
    for workspace_id in WORKSPACE_IDS:
        ledger.send(build_open(workspace_id))
        counts = race_batches([build_admit("a", workspace_id, actor=actor)] for actor in "xxyy")
        assert counts == {"admitted": 1, "admitted adopted": 1, "rejected conflict": 2}
        settlements = [
            build_settlement(ledger, "a", workspace_id, commit=make_object_id(seed))
            for seed in "xxyy"
        ]
        counts = race_batches([settlement] for settlement in settlements)
        assert counts == {"settled": 1, "settled adopted": 1, "rejected conflict": 2}
        assert ledger.send(build_get(None, workspace_id))["head"]["revision"] == 2


def test_concurrent_opens_record_one_opening(race_batches):
    for workspace_id in WORKSPACE_IDS:
        commits = map(make_object_id, "xxyy")
        counts = race_batches([build_open(workspace_id, commit=commit)] for commit in commits)
        assert counts == {"opened": 1, "opened adopted": 1, "rejected conflict": 2}


def test_concurrent_batches_do_not_deadlock_when_workspace_orders_differ(race_batches):
    workspace_ids = [f"w{index}" for index in range(40)]
    orders = [workspace_ids[::step] for step in (1, -1, 2, -2)]
    counts = race_batches(map(build_open, order) for order in orders)
    assert counts == {"opened": 40, "opened adopted": 80}
    counts = race_batches([build_admit("a", key) for key in order] for order in orders)
    assert counts == {"admitted": 40, "admitted adopted": 80}


def test_concurrent_cancel_either_precedes_grant_or_keeps_reservation(ledger, race_batches):
    for workspace_id in WORKSPACE_IDS:
        ledger.send_batch(*build_queued_admissions("abc", workspace_id))
        settlement = build_settlement(ledger, "a", workspace_id)
        race_batches([[settlement], [build_cancel("b", workspace_id)]] * 2)
        b_reply, c_reply = ledger.send_batch(*(build_get(key, workspace_id) for key in "bc"))
        actual = summarize_reply(b_reply), b_reply.get("cancel_requested"), summarize_reply(c_reply)
        assert actual in [("refused cancelled", None, "admitted"), ("admitted", True, "waiting")]
